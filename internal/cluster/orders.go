package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// Order is an operator's word about some backends.
type Order struct {
	// Ring is a name or a host, and is empty for all that have the backends.
	Ring string
	// Names has addresses, identities and versions.
	Names []string
	// Now moves their users at once, and Within after that time.
	Now    bool
	Within time.Duration
}

var (
	// ErrNoneRemains refuses a drain that would leave requests nowhere to go.
	ErrNoneRemains = errors.New("no other usable backend would remain")
	// ErrNoRing is also the answer of a Caddy that is starting or stopping.
	ErrNoRing = errors.New("the running config has no lb_policy consistent_ring")
	// ErrSeveralRings refuses a request that has to name its ring.
	ErrSeveralRings = errors.New("there are several rings")
)

// Find returns a ring of the running config, by its name or one of its sites' hosts. name may be empty if there is only one.
func (g *Registry) Find(name string) (*Cluster, error) {
	rings, err := g.FindAll(name)
	if err != nil {
		return nil, err
	}
	if len(rings) > 1 {
		return nil, fmt.Errorf("%w; choose one of %s with --ring", ErrSeveralRings, placement.Summary(namesOf(rings)))
	}
	return rings[0], nil
}

// FindAll returns the ring with a name, or else all rings of the site with that host. An empty name stands for all rings.
func (g *Registry) FindAll(name string) (found []*Cluster, err error) {
	rings := g.Live()
	if len(rings) == 0 {
		return nil, ErrNoRing
	}
	traits := make([]Traits, len(rings))
	for i, c := range rings {
		traits[i] = c.current.Load().Traits()
	}
	for _, i := range Choose(traits, name) {
		found = append(found, rings[i])
	}
	if found == nil {
		return nil, fmt.Errorf("there is no ring %q; the running config has %s", strings.TrimSpace(name), Choices(traits))
	}
	return found, nil
}

func namesOf(rings []*Cluster) (names []string) {
	for _, c := range rings {
		names = append(names, c.Name())
	}
	return names
}

// subject is a member that an operator means.
type subject struct {
	dial, address string
	pinNames      []string
	load          fleet.Load
	// listed is false for a member that is known only by its drain.
	listed bool
}

func (p *Snapshot) subject(member int) subject {
	return subject{p.Table.Addresses[member], p.Table.Canonicals[member], p.Table.PinNames(member), p.Upstreams()[member], true}
}

// find returns the members of a version, or the one with an address or identity. It needs mu.
func (c *Cluster) find(text string) (found []subject) {
	typed := placement.Canonical(text)
	for _, p := range c.snapshots() {
		if member, listed := p.Table.Find(text); listed {
			return []subject{p.subject(member)}
		}
		for member := range p.Backends {
			if text != "" && strings.EqualFold(p.Table.VersionName(member), text) {
				found = append(found, p.subject(member))
			}
		}
		for _, d := range p.Lingering(time.Now()) {
			if address := placement.Canonical(d.Upstream.String()); placement.Means(typed, address) || slices.Contains(d.Names, text) {
				return []subject{{d.Upstream.String(), address, d.Names, d.Upstream, true}}
			}
		}
	}
	for address, d := range c.ledger.Drains.All() {
		if found == nil && (placement.Means(typed, address) || slices.Contains(d.Names, text)) && c.concerns(address) {
			return []subject{{address, address, d.Names, d.Load, false}}
		}
	}
	return found
}

// errUnknown says what a name could have been.
func errUnknown(rings []*Cluster, name string) error {
	var known []string
	for _, c := range rings {
		for _, p := range c.lockedSnapshots() {
			for member, address := range p.Table.Addresses {
				known = append(known, address, cmp.Or(p.Table.VersionName(member), address))
			}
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
		if !slices.ContainsFunc(p.subjects, func(other subject) bool { return other.address == s.address }) {
			p.subjects = append(p.subjects, s)
		}
	}
}

func addressesOf(subjects []subject) (addresses []string) {
	for _, s := range subjects {
		addresses = append(addresses, s.address)
	}
	return slices.Compact(slices.Sorted(slices.Values(addresses)))
}

func (g *Registry) resolve(o Order) ([]part, error) {
	rings, err := g.FindAll(o.Ring)
	if err != nil {
		return nil, err
	}
	parts := make([]part, len(rings))
	for i, c := range rings {
		c.current.Load().readyForOperator()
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
			widened = append(widened, l.reach(addressesOf(first.subjects))...)
			// One ring is enough to answer for the backends that none of them lists any more.
			first.subjects = slices.DeleteFunc(first.subjects, func(s subject) bool { return s.listed })
		}
		if len(first.subjects) > 0 {
			widened = append(widened, first)
		}
	}
	return widened
}

// Drain keeps new keys from backends. It acts on all of them or on none.
func (g *Registry) Drain(o Order) (report.Drain, error) {
	g.orders.Lock()
	defer g.orders.Unlock()
	parts, err := g.resolve(o)
	for _, p := range parts {
		p.mu.Lock()
		changes := slices.ContainsFunc(p.subjects, func(s subject) bool { return s.listed && (o.Now || !p.isDrained(s.address)) })
		p.mu.Unlock()
		if changes && err == nil {
			err = p.checkRemaining(p.subjects, false)
		}
	}
	if err != nil {
		return report.Drain{}, err
	}
	now := time.Now()
	for _, p := range parts {
		p.steer(p.subjects, func(s subject) (dropPins bool) {
			if s.listed && !p.isDrained(s.address) {
				p.ledger.Drains.Add(s.address, s.pinNames, s.load)
			}
			switch {
			case !p.ledger.Drains.Knows(s.address):
			case o.Now:
				p.ledger.Drains.Clear(s.address, now)
			case o.Within > 0:
				p.ledger.Drains.SetDeadline(s.address, now.Add(o.Within))
			}
			return o.Now
		})
	}
	return progressOf(parts), nil
}

// Undrain puts backends back.
func (g *Registry) Undrain(o Order) (report.Drain, error) {
	g.orders.Lock()
	defer g.orders.Unlock()
	parts, err := g.resolve(o)
	for _, p := range parts {
		p.steer(p.subjects, func(s subject) (dropPins bool) {
			p.ledger.Drains.Remove(s.address)
			return false
		})
	}
	return progressOf(parts), err
}

// DrainState says how far the drain of some backends has come.
func (g *Registry) DrainState(o Order) (report.Drain, error) {
	parts, err := g.resolve(o)
	return progressOf(parts), err
}

func progressOf(parts []part) report.Drain {
	var all []report.Drain
	for _, p := range parts {
		for _, s := range p.subjects {
			all = append(all, p.progress(s))
		}
	}
	return report.SumOf(all)
}

// steer changes drains under the mutex, and has that logged before it returns.
func (c *Cluster) steer(subjects []subject, change func(subject) (dropPins bool)) {
	var cleared []string
	c.mu.Lock()
	for _, s := range subjects {
		if change(s) {
			cleared = append(cleared, s.pinNames...)
		}
	}
	l := c.ledger
	c.mu.Unlock()
	l.ApplyDrains()
	if l.Store != nil {
		l.Store.DrainsChanged(cleared)
	}
	c.registry.watchMu.Lock()
	defer c.registry.watchMu.Unlock()
	c.observe()
	c.closeOrphanedSockets(time.Now())
}

// maxTried is how many of a pool's remaining backends are tried at once.
const maxTried = 32

// checkRemaining requires of each pool with one of the subjects that another of its backends takes a connection now.
// With answering, one whose app errs will not do.
func (c *Cluster) checkRemaining(subjects []subject, answering bool) error {
	leaving := addressesOf(subjects)
	for _, p := range c.lockedSnapshots() {
		if !slices.ContainsFunc(p.Table.Canonicals, func(address string) bool { return slices.Contains(leaving, address) }) {
			continue
		}
		obstacles := p.obstaclesOfOthers(leaving, answering)
		if obstacles != nil {
			return fmt.Errorf("cannot drain %s in ring %q: %w (%s); undrain, start or add one first",
				placement.Summary(leaving), c.Name(), ErrNoneRemains, placement.Summary(obstacles))
		}
	}
	return nil
}

// obstaclesOfOthers returns nil if one of the members that are not leaving is usable.
func (p *Snapshot) obstaclesOfOthers(leaving []string, answering bool) (obstacles []string) {
	name := func(member int) string {
		return report.WithVersion(p.Table.Addresses[member], p.Table.VersionName(member))
	}
	var likely, unlikely []int
	for member, finding := range p.poll() {
		switch b := p.Backends[member]; {
		case slices.Contains(leaving, p.Table.Canonicals[member]):
		case b.Has(backend.Draining):
			obstacles = append(obstacles, name(member)+" is drained")
		case p.Table.Members[member].Weight == 0:
			obstacles = append(obstacles, name(member)+" has weight 0")
		case finding != backend.Healthy:
			obstacles = append(obstacles, name(member)+" fails its health checks")
		case b.Has(backend.FailsProbe | backend.Unproven):
			obstacles = append(obstacles, name(member)+" fails the ring's probe")
		case answering && b.Has(backend.Erring):
			obstacles = append(obstacles, name(member)+" errs")
		case b.Has(backend.Refusing):
			unlikely = append(unlikely, member)
		default:
			likely = append(likely, member)
		}
	}
	tried := slices.Concat(likely, unlikely)
	tried = tried[:min(len(tried), maxTried)]
	accepted := make(chan bool, len(tried))
	for _, member := range tried {
		obstacles = append(obstacles, name(member)+" is not listening")
		go func() { accepted <- p.Backends[member].TakesConnection(p.Dialer(p.Table.Addresses[member])) }()
	}
	for range tried {
		if <-accepted {
			return nil
		}
	}
	if obstacles == nil {
		return []string{"the pool has no other"}
	}
	return obstacles
}
