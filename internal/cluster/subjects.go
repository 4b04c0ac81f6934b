package cluster

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// subject is a backend that an operator means, or a DNS name with all the backends that it has and gets.
type subject struct {
	// dial is how it is shown, and address is the canonical form that its drain goes by.
	dial, address string
	pinNames      []string
	load          fleet.Load
	// listed is false for a backend that is known only by its drain.
	listed bool
	// version is set if the operator has named a whole version.
	version string
	// sources has the DNS names that list a backend. source is the first of them, or "".
	sources []string
	source  string
	isKept  bool
	// members has the present backends of a DNS name.
	isName  bool
	members []subject
}

// backends returns the members of a DNS name, or else the subject itself.
func (s subject) backends() []subject {
	if s.isName {
		return s.members
	}
	return []subject{s}
}

// usersLoad counts a backend's requests in flight, apart from those that try out a drained version.
type usersLoad struct {
	upstream backend.Upstream
	backend  *backend.Backend
}

func (l usersLoad) NumRequests() int {
	return max(l.upstream.NumRequests()-int(l.backend.Tryouts.Load()), 0)
}

// totalLoad counts the requests in flight on several backends.
type totalLoad []fleet.Load

func (loads totalLoad) NumRequests() (total int) {
	for _, l := range loads {
		total += l.NumRequests()
	}
	return total
}

func (p *Snapshot) subject(member int) subject {
	b := p.Backends[member]
	s := subject{
		dial:     p.Table.Addresses[member],
		address:  p.Table.Canonicals[member],
		pinNames: p.Table.PinNames(member),
		load:     usersLoad{p.Upstreams()[member], b},
		listed:   true,
		isKept:   b.Has(backend.Kept),
	}
	return s.listedBy(p.Table.SourcesOf(member))
}

func subjectOfDeparted(d *route.Departed) subject {
	dial := d.Upstream.String()
	return subject{dial: dial, address: placement.Canonical(dial), pinNames: d.Names, load: d.Upstream, listed: true}.listedBy(d.Sources)
}

func (s subject) listedBy(sources []string) subject {
	s.sources = sources
	if len(sources) > 0 {
		s.source = sources[0]
	}
	return s
}

// subjectOfName needs mu.
func (c *Cluster) subjectOfName(source *discovery.Source) subject {
	name := subject{dial: source.Name, address: source.Key, listed: true, isName: true}
	for _, p := range c.snapshots() {
		for member := range p.Backends {
			if slices.Contains(p.Table.SourcesOf(member), source.Key) {
				name.members = append(name.members, p.subject(member))
			}
		}
		for _, d := range p.Lingering(time.Now()) {
			if slices.Contains(d.Sources, source.Key) {
				name.members = append(name.members, subjectOfDeparted(d))
			}
		}
	}
	var loads totalLoad
	for _, member := range name.members {
		name.pinNames = append(name.pinNames, member.pinNames...)
		loads = append(loads, member.load)
	}
	name.load = loads
	return name
}

// find returns the upstreams of a version, or else the one DNS name or backend that a text means. It needs mu.
func (c *Cluster) find(text string) (found []subject) {
	version := c.current.Load().Placement.VersionNamed(text)
	if version == nil {
		return c.findUpstream(text)
	}
	for _, typed := range version.Upstreams {
		upstream := c.findUpstream(typed)
		if upstream == nil {
			// A dynamic pool may get it later.
			upstream = []subject{{dial: typed, address: typed, pinNames: []string{typed}}}
		}
		upstream[0].listed = true
		upstream[0].version = version.Name
		found = append(found, upstream[0])
	}
	return found
}

// findUpstream returns the DNS name, or the backend with an address or identity. It needs mu.
func (c *Cluster) findUpstream(text string) []subject {
	typed := placement.Canonical(text)
	if source := c.current.Load().DNS.Source(typed); source != nil {
		return []subject{c.subjectOfName(source)}
	}
	for _, p := range c.snapshots() {
		if member, listed := p.Table.Find(text); listed {
			return []subject{p.subject(member)}
		}
		for _, d := range p.Lingering(time.Now()) {
			if s := subjectOfDeparted(d); placement.Means(typed, s.address) || slices.Contains(d.Names, text) {
				return []subject{s}
			}
		}
	}
	for address, d := range c.ledger.Drains.All() {
		if (placement.Means(typed, address) || slices.Contains(d.Names, text)) && c.concerns(address) {
			return []subject{{dial: address, address: address, pinNames: d.Names, load: d.Load}}
		}
	}
	return nil
}

// errUnknown says what a name could have been.
func errUnknown(rings []*Cluster, name string) error {
	var known []string
	for _, c := range rings {
		r := c.current.Load()
		for _, version := range r.Placement.Versions {
			known = append(known, version.Name)
		}
		if r.DNS != nil {
			for _, source := range r.DNS.Sources {
				known = append(known, source.Name)
			}
		}
		for _, p := range c.lockedSnapshots() {
			known = append(known, p.Table.Addresses...)
		}
	}
	summary := placement.Summary(slices.Compact(slices.Sorted(slices.Values(known))))
	switch {
	case len(rings) > 1:
		return fmt.Errorf("no ring has a backend or version %q; they have %s", name, summary)
	case known == nil:
		return rings[0].errNoPool()
	}
	return fmt.Errorf("ring %q has no backend or version %q; it has %s", rings[0].Name(), name, summary)
}

// part is what an order means in one ring.
type part struct {
	*Cluster
	subjects []subject
}

// add leaves out the subjects that the part has already.
func (p *part) add(subjects []subject) {
	for _, s := range subjects {
		if !p.includes(s.address) {
			p.subjects = append(p.subjects, s)
		}
	}
}

func (p *part) includes(address string) bool {
	return slices.ContainsFunc(p.subjects, func(s subject) bool { return s.address == address })
}

// takeVersions notes which of the part's subjects the operator has named by their version.
func (p *part) takeVersions(named []subject) {
	for i, s := range p.subjects {
		if at := slices.IndexFunc(named, func(other subject) bool { return other.address == s.address }); at >= 0 {
			p.subjects[i].version = named[at].version
		}
	}
}

func addressesOf(subjects []subject) (addresses []string) {
	for _, s := range subjects {
		addresses = append(addresses, s.address)
	}
	return slices.Compact(slices.Sorted(slices.Values(addresses)))
}

// resolve returns what an order means in each ring that it reaches, by look-ups that are no older than maxAge.
func (g *Registry) resolve(o Order, maxAge time.Duration) ([]part, error) {
	rings, err := g.FindAll(o.Ring)
	if err != nil {
		return nil, err
	}
	parts := make([]part, len(rings))
	lookUpRings(rings, maxAge)
	for i, c := range rings {
		parts[i].Cluster = c
	}
	for _, name := range o.Names {
		var meant []string
		var first *Cluster
		for i, c := range rings {
			c.mu.Lock()
			found := c.find(strings.TrimSpace(name))
			c.mu.Unlock()
			switch {
			case found == nil:
			case first == nil:
				meant, first = addressesOf(found), c
			case !slices.Equal(meant, addressesOf(found)):
				return nil, fmt.Errorf("%w in which %q means different backends; choose %s or %s with --ring", ErrSeveralRings, name, first.Name(), c.Name())
			}
			parts[i].add(found)
		}
		if first == nil {
			return nil, errUnknown(rings, name)
		}
	}
	return widen(parts), nil
}

// widen extends an order to every ring that shares its drains with one of the parts, and has one of its backends.
func widen(parts []part) (widened []part) {
	var ledgers []*Ledger
	// byLedger has one of each ledger's rings, with the subjects of them all.
	byLedger := map[*Ledger]*part{}
	for _, p := range parts {
		l := p.current.Load().Group.Ledger
		if byLedger[l] == nil {
			ledgers, byLedger[l] = append(ledgers, l), &part{Cluster: p.Cluster}
		}
		byLedger[l].add(p.subjects)
	}
	for _, l := range ledgers {
		first := *byLedger[l]
		if l.IsShared() {
			reached := l.reach(addressesOf(first.subjects))
			for _, p := range reached {
				p.takeVersions(first.subjects)
			}
			widened = append(widened, reached...)
			// One ring is enough to answer for the backends that none of them lists any more.
			first.subjects = slices.DeleteFunc(first.subjects, func(s subject) bool {
				return slices.ContainsFunc(reached, func(p part) bool { return p.includes(s.address) })
			})
		}
		if len(first.subjects) > 0 {
			widened = append(widened, first)
		}
	}
	return widened
}
