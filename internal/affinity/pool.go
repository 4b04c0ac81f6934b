package affinity

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Pool is one membership as pins see it. It does not change once requests use it.
type Pool struct {
	ID string
	*Options
	// FailDuration and MaxFails are those of Caddy's passive checks, or 0.
	FailDuration time.Duration
	MaxFails     int

	Pins     *Pins
	Table    *placement.Table
	Balancer *balance.Balancer
	// Browser is nil for a ring without that source.
	Browser *Browser
	// Backends and Names are in the table's order. Names has those that new pins use.
	Backends []*Backend
	Names    []pin.Member
	ByName   map[pin.Member]int

	departed map[pin.Member]*Departed
	// byCookie has the names that a browser's cookie may give.
	byCookie map[string]pin.Member
}

// Departed is a member that has left the pool and lingers.
type Departed struct {
	*Backend
	Upstream balance.Upstream
	// Names are those that pins know it by.
	Names []string
	Since time.Time
	// over stays set once it is, because another program may take the address.
	over atomic.Bool
}

// Index completes a pool whose fields up to Backends are set. earlier, which may be nil,
// is the membership before it, whose members linger if they are gone. upstreams are earlier's.
func (p *Pool) Index(earlier *Pool, upstreams []balance.Upstream, now time.Time) {
	p.ByName, p.departed = map[pin.Member]int{}, map[pin.Member]*Departed{}
	for name, member := range p.Table.ByPinName() {
		p.ByName[pin.Named(name)] = member
	}
	for member := range p.Backends {
		p.Names = append(p.Names, pin.Named(p.Table.PinNames(member)[0]))
	}
	if earlier != nil && p.Linger > 0 {
		p.inherit(earlier, upstreams, now)
	}
	if p.Browser != nil {
		p.indexCookies()
	}
}

func (p *Pool) inherit(earlier *Pool, upstreams []balance.Upstream, now time.Time) {
	leavers := map[int]*Departed{}
	for name, member := range earlier.ByName {
		if _, stays := p.ByName[name]; stays {
			continue
		}
		if leavers[member] == nil {
			leavers[member] = &Departed{Backend: earlier.Backends[member], Upstream: upstreams[member], Since: now}
		}
		p.departed[name], leavers[member].Names = leavers[member], append(leavers[member].Names, name.String())
	}
	for name, d := range earlier.departed {
		if _, back := p.ByName[name]; !back && p.lingers(d, now) && len(p.departed) < 2*ring.MaxMembers {
			p.departed[name] = d
		}
	}
}

func (p *Pool) lingers(d *Departed, now time.Time) bool {
	if d.refusedFor(p.Hold, now) {
		d.over.Store(true)
	}
	return now.Sub(d.Since) < p.Linger && !d.over.Load()
}

// Lingering returns the members that have left the pool and still keep their pins.
func (p *Pool) Lingering(now time.Time) (lingering []*Departed) {
	for name, d := range p.departed {
		if name.String() == d.Names[0] && p.lingers(d, now) {
			lingering = append(lingering, d)
		}
	}
	slices.SortFunc(lingering, func(a, b *Departed) int { return a.Since.Compare(b.Since) })
	return lingering
}

// LingersUntil returns how long a member that fails active checks keeps its pins, or the zero time.
func (p *Pool) LingersUntil(member int, now time.Time) time.Time {
	b := p.Backends[member]
	b.mu.Lock()
	defer b.mu.Unlock()
	if until := b.unhealthySince.Add(p.Linger); !b.passive && b.refusingSince.IsZero() && now.Before(until) {
		return until
	}
	return time.Time{}
}

// Observe starts and stops the members' clocks while no request does. It is called several times a second.
func (p *Pool) Observe(upstreams []balance.Upstream, now time.Time) {
	for member, b := range p.Backends {
		h := p.health(member, upstreams[member])
		if h == Healthy && !b.troubled.Load() {
			continue
		}
		b.mu.Lock()
		if b.needUntil(now); b.noteHealth(h, now) && b.isBack(now) {
			p.Pins.Hasty.Add(1)
		}
		b.unlock()
	}
	for _, d := range p.Lingering(now) {
		d.mu.Lock()
		d.needUntil(now)
		d.mu.Unlock()
	}
}

// PinsOf turns counts of pins by name into counts by member.
func (p *Pool) PinsOf(byName map[string]int) []int {
	counts := make([]int, len(p.Backends))
	for name, pins := range byName {
		if member, listed := p.ByName[pin.Named(name)]; listed {
			counts[member] += pins
		}
	}
	return counts
}

// Place chooses a member for a request that has no session yet.
func (p *Pool) Place(r *balance.Request) balance.Choice {
	if !p.Fewest {
		return p.Balancer.Pick(r)
	}
	choice := p.Balancer.PickCheapest(r, balance.Fewest, func(member int, _ bool) float64 {
		return float64(p.Backends[member].pins.Load()) / p.Balancer.Weights[member]
	})
	if choice.Member != ring.None && !r.DryRun {
		// This spreads a burst, until the pins are next counted.
		p.Backends[choice.Member].pins.Add(1)
	}
	return choice
}
