package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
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

// Drain keeps new keys from backends. It acts on all of them or on none.
func (g *Registry) Drain(o Order) (report.Drain, error) {
	g.orders.Lock()
	defer g.orders.Unlock()
	parts, err := g.resolve(o, 0)
	if err != nil {
		return report.Drain{}, err
	}
	err = firstError(parts, func(p part) error {
		p.mu.Lock()
		changes := slices.ContainsFunc(p.subjects, func(s subject) bool { return s.listed && (o.Now || o.Within > 0 || !p.isDrained(s.address)) })
		p.mu.Unlock()
		if !changes {
			return nil
		}
		return p.checkRemaining(p.subjects, false)
	})
	if err != nil {
		return report.Drain{}, err
	}
	now := time.Now()
	for _, p := range parts {
		p.steer(p.subjects, func(s subject) (dropPins bool) { return p.drain(s, o, now) })
	}
	return progressOf(parts), nil
}

// drain carries out an order for one subject, and reports whether its users are to move now. It needs mu.
func (c *Cluster) drain(s subject, o Order, now time.Time) (dropPins bool) {
	drains := c.ledger.Drains
	if s.listed && !c.isDrained(s.address) {
		drain := fleet.Drain{Names: s.pinNames, Source: s.source, Changed: now.UnixMilli()}
		if s.isName {
			drain.Names = []string{s.address}
		}
		drains.Adopt(s.address, drain, s.load)
	}
	if s.version != "" {
		drains.SetVersion(s.address, s.version)
	}
	switch {
	case !drains.Knows(s.address):
	case o.Now:
		c.clear(s, now)
	case o.Within > 0:
		drains.SetDeadline(s.address, now.Add(o.Within))
	}
	return o.Now
}

// ErrNameDrained refuses to undrain one address of a DNS name that is drained as a whole.
var ErrNameDrained = errors.New("is drained with its whole DNS name")

// Undrain puts backends back.
func (g *Registry) Undrain(o Order) (report.Drain, error) {
	g.orders.Lock()
	defer g.orders.Unlock()
	parts, err := g.resolve(o, 0)
	if err == nil {
		err = firstError(parts, part.checkNamesUndrained)
	}
	if err != nil {
		return report.Drain{}, err
	}
	for _, p := range parts {
		p.steer(p.subjects, func(s subject) (dropPins bool) {
			p.undrain(s)
			for _, b := range s.backends() {
				p.readmit(b.dial)
			}
			return false
		})
	}
	return progressOf(parts), nil
}

func (p part) checkNamesUndrained() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.subjects {
		for _, source := range s.sources {
			if p.isDrained(source) && !p.includes(source) {
				return fmt.Errorf("%s %w; undrain %s", s.dial, ErrNameDrained, source)
			}
		}
	}
	return nil
}

// undrain also ends the drains of a DNS name's single addresses, present or past. It needs mu.
func (c *Cluster) undrain(s subject) {
	drains := c.ledger.Drains
	drains.Remove(s.address)
	if !s.isName {
		return
	}
	for address, drain := range drains.All() {
		if drain.Source == s.address || slices.ContainsFunc(s.members, func(m subject) bool { return m.address == address }) {
			drains.Remove(address)
		}
	}
}

// DrainState says how far the drain of some backends has come.
func (g *Registry) DrainState(o Order) (report.Drain, error) {
	parts, err := g.resolve(o, discovery.Gap)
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

// steer changes drains, and has that logged before it returns.
func (c *Cluster) steer(subjects []subject, change func(subject) (dropPins bool)) {
	c.followEdits(c.edit(subjects, change))
}

// edit changes drains under the mutex. It returns the names of the backends whose users are to move now.
func (c *Cluster) edit(subjects []subject, change func(subject) (dropPins bool)) (cleared []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range subjects {
		if change(s) {
			cleared = append(cleared, s.pinNames...)
		}
	}
	return cleared
}

// followEdits has requests, the store and the log follow a change of the drains.
func (c *Cluster) followEdits(cleared []string) {
	c.mu.Lock()
	l := c.ledger
	c.mu.Unlock()
	l.announceDrains(cleared)
	c.registry.watchMu.Lock()
	defer c.registry.watchMu.Unlock()
	c.observe()
	c.closeOrphanedSockets(time.Now())
}

// firstError checks all parts at once.
func firstError(parts []part, check func(part) error) error {
	errs := make([]error, len(parts))
	var all sync.WaitGroup
	for i, p := range parts {
		all.Go(func() { errs[i] = check(p) })
	}
	all.Wait()
	return cmp.Or(errs...)
}
