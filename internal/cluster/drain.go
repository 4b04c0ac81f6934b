package cluster

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// A drain outlasts a gap in DNS, but is not left for the next holder of the address.
const absentDrainLife = 10 * time.Minute

// ErrLastMember refuses a drain that would leave requests nowhere to go.
var ErrLastMember = errors.New("it is the last usable member; undrain, add or repair another first")

// drain is kept by canonical address.
type drain struct {
	pin.Drain
	// upstream goes on counting the member's requests after it has left the pool. It is nil if this process never had the member.
	upstream    balance.Upstream
	absentSince time.Time
	// ended is set once the member is removed from the config. The drain then only answers for its last requests.
	ended bool
}

// isDrained, applyDrains, edit and activeDrains need mu.
func (c *Cluster) isDrained(address string) bool {
	return c.drains[address] != nil && !c.drains[address].ended
}

func (c *Cluster) applyDrains() {
	for _, p := range c.allPools() {
		for _, picker := range [...]*Picker{p.picker.Load(), p.guest.Load()} {
			for i := 0; picker != nil && i < len(picker.members); i++ {
				picker.members[i].Set(balance.Draining, c.isDrained(picker.Table.Canonicals[i]))
			}
		}
	}
}

func (c *Cluster) edit(address string) {
	if c.keeper != nil {
		c.lastEdit++
		c.edits[address] = c.lastEdit
		c.keeper.wake()
	}
}

func (c *Cluster) activeDrains() map[string]pin.Drain {
	drains := map[string]pin.Drain{}
	for address, d := range c.drains {
		if !d.ended {
			drains[address] = d.Drain
		}
	}
	return drains
}

// subject is the member that an operator means.
type subject struct {
	dial, address string
	pinNames      []string
	upstream      balance.Upstream
	// listed is false for a member that is known only by its drain.
	listed bool
}

// find needs mu.
func (c *Cluster) find(text string) (subject, error) {
	pickers, known := c.pickers(), map[string]bool{}
	for _, p := range pickers {
		if i, found := p.Table.Find(text); found {
			return subject{p.Table.Addresses[i], p.Table.Canonicals[i], p.Table.PinNames(i), (*p.upstreams.Load())[i], true}, nil
		}
		for _, address := range p.Table.Addresses {
			known[address] = true
		}
	}
	for address, d := range c.drains {
		if placement.Means(placement.Canonical(text), address) || slices.Contains(d.Names, text) {
			return subject{address, address, d.Names, d.upstream, false}, nil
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
			usable[p] = append(usable[p], f.healthy && p.Table.Members[i].Weight > 0)
		}
	}
	return c.steer(upstream, now, func(s subject) error {
		if s.listed && !c.isDrained(s.address) {
			for p, healthy := range usable {
				if p.dependsOn(s.address, healthy) {
					return fmt.Errorf("cannot drain %s: %w", s.dial, ErrLastMember)
				}
			}
			c.drains[s.address] = &drain{Drain: pin.Drain{Names: s.pinNames}, upstream: s.upstream}
		}
		if now {
			c.drains[s.address].Cleared = time.Now().UnixMilli()
		}
		return nil
	})
}

// Undrain puts a member back.
func (c *Cluster) Undrain(upstream string) (report.Drain, error) {
	return c.steer(upstream, false, func(s subject) error {
		delete(c.drains, s.address)
		return nil
	})
}

// steer changes a drain under the mutex, and has it logged before it answers.
func (c *Cluster) steer(upstream string, dropPins bool, change func(subject) error) (report.Drain, error) {
	r := c.current.Load()
	r.ready()
	c.mu.Lock()
	s, err := c.find(upstream)
	if err == nil {
		err = change(s)
	}
	if err != nil {
		c.mu.Unlock()
		return report.Drain{}, err
	}
	c.edit(s.address)
	c.applyDrains()
	c.mu.Unlock()
	if dropPins && r.keeper != nil {
		r.keeper.EndAll(s.pinNames)
	}
	c.registry.turn.Lock()
	c.observe()
	c.registry.turn.Unlock()
	return c.progress(r, s), nil
}

// dependsOn reports whether the pool has this member and no usable other.
func (p *Picker) dependsOn(address string, healthy []bool) bool {
	for i, m := range p.members {
		if healthy[i] && !m.Has(balance.Draining|balance.Suspect) && p.Table.Canonicals[i] != address {
			return false
		}
	}
	return slices.Contains(p.Table.Canonicals, address)
}

// DrainState finds a member by address or identity, and says how far its drain has come.
func (c *Cluster) DrainState(upstream string) (report.Drain, error) {
	r := c.current.Load()
	r.ready()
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
	state := report.Drain{Ring: r.Name, Upstream: s.dial, Drained: c.isDrained(s.address) || !s.listed && c.drains[s.address] != nil}
	active, peers := c.isDrained(s.address), c.fleet.peers
	// A pin to a member that nobody lists moves with its next request.
	countPins := r.keeper != nil && (s.listed || c.fleet.lists(s.pinNames))
	c.mu.Unlock()
	if s.upstream != nil {
		state.InFlight = s.upstream.NumRequests()
	}
	var behind []string
	for _, peer := range peers {
		inFlight, knows := peer.Draining[s.address]
		if state.InFlight += inFlight; active && !knows {
			behind = append(behind, peer.Name)
		}
	}
	if len(behind) > 0 {
		state.Unconfirmed = "no word yet from " + placement.Summary(behind)
	}
	if countPins {
		fleet := r.keeper.Fleet(s.pinNames)
		if state.Pins = max(sum(r.keeper.ByMember(), s.pinNames), sum(fleet, s.pinNames)); fleet == nil && r.Pin.Store == "redis" {
			state.Unconfirmed = "the store is away, so the rest of the fleet is not counted and may not know"
		}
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
	if len(c.drains) == 0 || c.staged != nil {
		return
	}
	pickers := c.pickers()
	for address, d := range c.drains {
		listed := false
		for _, p := range pickers {
			if i := slices.Index(p.Table.Canonicals, address); i >= 0 {
				listed, d.upstream = true, (*p.upstreams.Load())[i]
			}
		}
		switch {
		case listed && d.ended:
			delete(c.drains, address)
		case listed, !d.ended && c.fleet.lists(d.Names), len(pickers) == 0 && r.keeper != nil:
			// The last is a Caddy that has a stored drain and has had no request yet.
			d.absentSince = time.Time{}
		case d.absentSince.IsZero():
			d.absentSince = now
		case now.Sub(d.absentSince) >= absentDrainLife:
			delete(c.drains, address)
			c.edit(address)
			continue
		}
		if r.Static != nil && !d.ended && !d.absentSince.IsZero() {
			d.ended = true
			c.edit(address)
		}
	}
}
