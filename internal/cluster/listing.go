package cluster

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
)

// This file has what the answers from DNS mean for each backend.

// noteListing tells each backend what the last look-ups say of it.
func (p *Snapshot) noteListing(addresses []*discovery.Address) {
	for _, a := range addresses {
		member, _ := p.Table.MemberAt(a.Dial)
		b := p.Backends[member]
		b.Set(backend.Kept, a.IsKept)
		// A backend that lingers is used although DNS does not list it.
		needsListing := a.Sources != nil && discovery.IsIP(a.Dial) && p.Revision.Linger == 0
		needsListing = needsListing && p.DialerOf(member) != nil
		b.NoteListing(needsListing, a.ListedAt, a.AskedAt)
		if needsListing && !b.Has(backend.Refusing) && p.mayBeStranger(a, b) {
			b.Refused(time.Now(), p.DialerOf(member))
		}
	}
}

// denialGrace is how long an IP address is still used while DNS says that its name has none. A resolver that is starting may say so by mistake.
const denialGrace = 10 * time.Second

// mayBeStranger reports whether the program at a kept IP address is likely to be another than the backend, though no refusal has been seen.
// A drained backend is expected to stop, and nothing has watched the ports of a pool that only requests have looked up.
func (p *Snapshot) mayBeStranger(a *discovery.Address, b *backend.Backend) bool {
	if a.DeniedSince.IsZero() {
		return false
	}
	return b.Has(backend.Draining) || p.ID != "" || time.Since(a.DeniedSince) >= denialGrace
}

// endOutagesOfPassedOn is for addresses that have passed from one name to another. Each has a new backend, of which no refusal is known.
func (p *Snapshot) endOutagesOfPassedOn(before map[string][]string) {
	for member, dial := range p.Table.Addresses {
		isSameName := func(source string) bool { return slices.Contains(before[dial], source) }
		if before[dial] != nil && !slices.ContainsFunc(p.directory.sources[dial], isSameName) {
			p.Backends[member].EndOutage()
		}
	}
}
