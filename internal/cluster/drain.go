package cluster

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// ErrLastMember refuses a drain that would leave requests nowhere to go.
var ErrLastMember = errors.New("it is the last usable member; undrain, add or repair another first")

// isDrained, applyDrains and markDrained need mu.
func (c *Cluster) isDrained(address string) bool {
	_, drained := c.drains.Of(address)
	return drained
}

func (c *Cluster) applyDrains() {
	for _, p := range c.allPools() {
		for _, picker := range [...]*Picker{p.picker.Load(), p.guest.Load()} {
			if picker != nil {
				c.markDrained(picker)
			}
		}
	}
}

func (c *Cluster) markDrained(p *Picker) {
	for i, m := range p.Backends {
		drain, drained := c.drains.Of(p.Table.Canonicals[i])
		m.Set(backend.Draining, drained)
		m.Set(backend.Cleared, drain.Cleared != 0)
	}
	for _, d := range p.Lingering(time.Now()) {
		drain, _ := c.drains.Of(placement.Canonical(d.Upstream.String()))
		d.Set(backend.Cleared, drain.Cleared != 0)
	}
}

// subject is the member that an operator means.
type subject struct {
	dial, address string
	pinNames      []string
	load          fleet.Load
	// listed is false for a member that is known only by its drain.
	listed bool
}

// find needs mu.
func (c *Cluster) find(text string) (subject, error) {
	pickers, known := c.pickers(), map[string]bool{}
	for _, p := range pickers {
		if i, found := p.Table.Find(text); found {
			return subject{p.Table.Addresses[i], p.Table.Canonicals[i], p.Table.PinNames(i), p.Upstreams()[i], true}, nil
		}
		for _, address := range p.Table.Addresses {
			known[address] = true
		}
		for _, d := range p.Lingering(time.Now()) {
			if address := placement.Canonical(d.Upstream.String()); placement.Means(placement.Canonical(text), address) || slices.Contains(d.Names, text) {
				return subject{d.Upstream.String(), address, d.Names, d.Upstream, true}, nil
			}
		}
	}
	for address, d := range c.drains.All() {
		if placement.Means(placement.Canonical(text), address) || slices.Contains(d.Names, text) {
			return subject{address, address, d.Names, d.Load, false}, nil
		}
	}
	if len(pickers) == 0 {
		return subject{}, c.errNoPool()
	}
	return subject{}, fmt.Errorf("ring %q has no upstream %q; it has %s", c.Name(), text, placement.Summary(slices.Sorted(maps.Keys(known))))
}

// Drain keeps new keys from a member, given by address or identity. With now, its pins are dropped too.
func (c *Cluster) Drain(upstream string, now bool) (report.Drain, error) {
	// Health is polled first, without the mutex, to see who else could serve.
	usable := map[*Picker][]bool{}
	for _, p := range c.lockedPickers() {
		for i, f := range p.poll() {
			usable[p] = append(usable[p], f == backend.Healthy && p.Table.Members[i].Weight > 0)
		}
	}
	return c.steer(upstream, now, func(s subject) error {
		if s.listed && !c.isDrained(s.address) {
			for p, healthy := range usable {
				if p.dependsOn(s.address, healthy) {
					return fmt.Errorf("cannot drain %s: %w", s.dial, ErrLastMember)
				}
			}
			c.drains.Add(s.address, s.pinNames, s.load)
		}
		if now {
			c.drains.Clear(s.address, time.Now())
		}
		return nil
	})
}

// Undrain puts a member back.
func (c *Cluster) Undrain(upstream string) (report.Drain, error) {
	return c.steer(upstream, false, func(s subject) error {
		c.drains.Remove(s.address)
		return nil
	})
}

// steer changes a drain under the mutex, and has it logged before it answers.
func (c *Cluster) steer(upstream string, dropPins bool, change func(subject) error) (report.Drain, error) {
	r := c.current.Load()
	r.readyForOperator()
	c.mu.Lock()
	s, err := c.find(upstream)
	if err == nil {
		err = change(s)
	}
	if err != nil {
		c.mu.Unlock()
		return report.Drain{}, err
	}
	c.applyDrains()
	c.mu.Unlock()
	if r.Pins != nil {
		if dropPins {
			r.Pins.EndAll(s.pinNames)
		}
		r.Pins.Wake()
	}
	c.registry.turn.Lock()
	c.observe()
	c.registry.turn.Unlock()
	return c.progress(r, s), nil
}

// dependsOn reports whether the pool has this member and no usable other.
func (p *Picker) dependsOn(address string, healthy []bool) bool {
	for i, m := range p.Backends {
		if healthy[i] && !m.Has(backend.Draining|backend.Suspect|backend.Refusing) && p.Table.Canonicals[i] != address {
			return false
		}
	}
	return slices.Contains(p.Table.Canonicals, address)
}

// DrainState finds a member by address or identity, and says how far its drain has come.
func (c *Cluster) DrainState(upstream string) (report.Drain, error) {
	r := c.current.Load()
	r.readyForOperator()
	c.mu.Lock()
	s, err := c.find(upstream)
	c.mu.Unlock()
	if err != nil {
		return report.Drain{}, err
	}
	return c.progress(r, s), nil
}

func (c *Cluster) progress(r *Revision, s subject) report.Drain {
	c.mu.Lock()
	active := c.isDrained(s.address)
	inFlight, unaware := c.peers.Draining(s.address)
	// A pin to a member that nobody lists moves with its next request.
	countPins := r.Pins != nil && (s.listed || c.peers.List(s.pinNames))
	state := report.Drain{Ring: r.Name, Upstream: s.dial, Drained: active || !s.listed && c.drains.Knows(s.address), InFlight: inFlight}
	c.mu.Unlock()
	if s.load != nil {
		state.InFlight += s.load.NumRequests()
	}
	if active && len(unaware) > 0 {
		state.Unconfirmed = "no word yet from " + placement.Summary(unaware)
	}
	if !countPins {
		return state
	}
	var standIns []string
	for _, name := range s.pinNames {
		standIns = append(standIns, pin.StandIn(name))
	}
	own := r.Pins.ByMember()
	state.Pins = sum(own, s.pinNames)
	uncounted := sum(own, standIns) > 0 || r.Browser != nil && r.Pins.HasDropped(s.pinNames)
	if store := r.Pins.Shared(); store != nil {
		stored, partial, err := store.Count(slices.Concat(s.pinNames, standIns))
		state.Pins = max(state.Pins, sum(stored, s.pinNames))
		uncounted = uncounted || sum(stored, standIns) > 0
		switch {
		case err != nil:
			state.Unconfirmed = "the store is away, so the rest of the fleet is not counted and may not know"
		case partial:
			state.Unconfirmed = "the store is new or being refilled, so the rest of the fleet may have more pins"
		}
	}
	if uncounted && state.Unconfirmed == "" {
		state.Unconfirmed = "it has users who are not counted, as they have sent only one request or the ring is at its max"
	}
	return state
}

func sum(pins map[string]int, names []string) (total int) {
	for _, name := range names {
		total += pins[name]
	}
	return total
}

// expireDrains ends the drains of members that neither this Caddy nor any other of its fleet lists.
func (c *Cluster) expireDrains(r *Revision, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	pickers := c.pickers()
	// A Caddy that has a stored drain and has had no request yet does not know its pool.
	if c.staged != nil || len(pickers) == 0 && r.Pins != nil {
		return
	}
	c.drains.Expire(func(address string) fleet.Load {
		for _, p := range pickers {
			if i := slices.Index(p.Table.Canonicals, address); i >= 0 {
				return p.Upstreams()[i]
			}
		}
		return nil
	}, func(drain fleet.Drain) bool {
		return c.peers.List(drain.Names) || slices.ContainsFunc(pickers, func(p *Picker) bool {
			return slices.ContainsFunc(p.Lingering(time.Now()), func(d *route.Departed) bool { return slices.Contains(drain.Names, d.Names[0]) })
		})
	}, r.Static != nil, now)
}
