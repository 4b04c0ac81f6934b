package session

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Nobody is the name of no backend.
var Nobody pin.Member

// Pool is a snapshot of a ring's backends, with the names that pins know them by.
type Pool struct {
	*route.Pool
	Sessions *Feature
	// Names has the name that a new pin uses for each member, and ByName all that a pin may have.
	Names  []pin.Member
	ByName map[pin.Member]int

	departures atomic.Pointer[Departures]
}

// Departures has the backends that have left a pool, under each of their names. It is immutable.
type Departures map[pin.Member]*route.Departed

// Of returns the sessions' part of a snapshot, or nil for a ring without pins.
func Of(p *route.Pool) *Pool { return route.PartOf[*Pool](p) }

// Follow implements route.Feature.
func (f *Feature) Follow(next *route.Pool, earlier []*route.Pool) route.Part {
	p := &Pool{Pool: next, Sessions: f, ByName: map[pin.Member]int{}}
	for name, member := range next.Table.ByPinName() {
		p.ByName[pin.Named(name)] = member
	}
	for member := range next.Backends {
		p.Names = append(p.Names, pin.Named(next.Table.PinNames(member)[0]))
	}
	p.departures.Store(new(p.departuresSince(Of(route.Previous(earlier)), time.Now())))
	next.FindLingering = p.lingering
	return p
}

// Round implements route.Part.
func (p *Pool) Round(now time.Time) (busy bool) {
	refuses := func(b *backend.Backend) bool { return b.Has(backend.Refusing) }
	lingering := p.lingering(now)
	if slices.ContainsFunc(p.Backends, refuses) || slices.ContainsFunc(lingering, func(d *route.Departed) bool { return refuses(d.Backend) }) {
		p.checkWitnesses(now)
	}
	return len(lingering) > 0
}

// MemberNamed returns ring.None for a name that is not in the pool.
func (p *Pool) MemberNamed(name pin.Member) int {
	if member, listed := p.ByName[name]; listed {
		return member
	}
	return ring.None
}

// Has implements cluster.Roster.
func (p *Pool) Has(name pin.Member) bool {
	_, listed := p.ByName[name]
	return listed || p.DepartedNamed(name) != nil
}

// AllNames implements cluster.Roster.
func (p *Pool) AllNames() iter.Seq[pin.Member] {
	return func(yield func(pin.Member) bool) {
		for _, names := range [...]iter.Seq[pin.Member]{maps.Keys(p.ByName), maps.Keys(*p.Departures())} {
			for name := range names {
				if !yield(name) {
					return
				}
			}
		}
	}
}

// IsNameOf reports whether a name is one of a backend's.
func (p *Pool) IsNameOf(name pin.Member, b *backend.Backend) bool {
	if member, listed := p.ByName[name]; listed {
		return p.Backends[member] == b
	}
	d := p.DepartedNamed(name)
	return d != nil && d.Backend == b
}

// addressOf gives the name itself for a backend that is not in the pool.
func (p *Pool) addressOf(name pin.Member) string {
	if member, listed := p.ByName[name]; listed {
		return p.Table.Addresses[member]
	}
	return name.String()
}

// addressOrUnknown is addressOf for the log, where the name may be Nobody.
func (p *Pool) addressOrUnknown(name pin.Member) string { return cmp.Or(p.addressOf(name), "unknown") }

// DigestOf returns where the table has a key's pin.
//
// Rings that share a table count a browser by one pin, as long as that is to a backend that they have.
// If the browser uses another backend in a second ring, that counts it in a scope of its own.
func (p *Pool) DigestOf(key string) pin.Digest {
	pins := p.Sessions.Pins
	common := pin.DigestOf(p.ID, key)
	if pins.AnyRingHas == nil {
		return common
	}
	scoped := common.Within(pins.Scope)
	if own, _ := pins.Peek(scoped); own.Member != Nobody {
		return scoped
	}
	known, _ := pins.Peek(common)
	if known.Member == Nobody || p.Has(known.Member) || !pins.AnyRingHas(known.Member) {
		return common
	}
	return scoped
}

// FindPin returns a key's pin, also from a shared store, which gets as long as timeout if that
// is more than its usual time. The record has no member if there is no pin.
func (p *Pool) FindPin(d pin.Digest, timeout time.Duration) pin.Record {
	known, _ := p.Sessions.Pins.Peek(d)
	if known.Member != Nobody {
		return known
	}
	stored, _, err := p.Sessions.Pins.Ask(pin.Record{Digest: d}, timeout)
	if err != nil {
		return known
	}
	return stored
}

// pinsByMember turns counts of pins by name into counts by member.
func (p *Pool) pinsByMember(byName map[string]int) []int {
	counts := make([]int, len(p.Backends))
	for name, pins := range byName {
		if member, listed := p.ByName[pin.Named(name)]; listed {
			counts[member] += pins
		}
	}
	return counts
}

// fleetPins returns a shared store's pins for each member, or nil if there is no such store, or no answer.
func (p *Pool) fleetPins() []int {
	if p.Sessions.Pins.Shared() == nil {
		return nil
	}
	names := make([]string, 0, len(p.ByName))
	for name := range p.ByName {
		names = append(names, name.String())
	}
	byName := p.Sessions.Pins.CountFleet(names)
	if byName == nil {
		return nil
	}
	return p.pinsByMember(byName)
}
