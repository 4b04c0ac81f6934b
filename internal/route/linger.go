package route

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Departed is a backend that has left the pool and lingers.
type Departed struct {
	*backend.Backend
	Upstream backend.Upstream
	// Names are those that pins know it by.
	Names []string
	Left  time.Time
	// over stays set once it is, because another program may take the address.
	over atomic.Bool
}

func (p *Pool) keepDeparted(earlier *Pool, now time.Time) {
	p.departed = map[pin.Member]*Departed{}
	leavers := map[int]*Departed{}
	for name, member := range earlier.ByName {
		if _, stays := p.ByName[name]; stays {
			continue
		}
		if leavers[member] == nil {
			leavers[member] = &Departed{Backend: earlier.Backends[member], Upstream: earlier.Upstreams()[member], Left: now}
		}
		d := leavers[member]
		d.Names = append(d.Names, name.String())
		p.departed[name] = d
	}
	for name, d := range earlier.departed {
		_, back := p.ByName[name]
		if !back && p.lingers(d, now) && len(p.departed) < 2*ring.MaxMembers {
			p.departed[name] = d
		}
	}
}

func (p *Pool) lingers(d *Departed, now time.Time) bool {
	if since := d.Trouble(0).RefusingSince; !since.IsZero() {
		start, witnessed := p.clockStart(d.Backend, since, true, now)
		if witnessed && now.Sub(start) >= p.Pin.Hold {
			d.over.Store(true)
		}
	}
	return now.Sub(d.Left) < p.Pin.Linger && !d.over.Load()
}

// Lingering returns the backends that have left the pool and still keep their pins.
func (p *Pool) Lingering(now time.Time) (lingering []*Departed) {
	for name, d := range p.departed {
		if name.String() == d.Names[0] && p.lingers(d, now) {
			lingering = append(lingering, d)
		}
	}
	slices.SortFunc(lingering, func(a, b *Departed) int { return a.Left.Compare(b.Left) })
	return lingering
}

// LingersUntil returns how long a member that fails active checks keeps its pins, or the zero time.
func (p *Pool) LingersUntil(member int, now time.Time) time.Time {
	t := p.Backends[member].Trouble(0)
	until := t.FailsChecksSince.Add(p.Pin.Linger)
	if t.RefusingSince.IsZero() && now.Before(until) {
		return until
	}
	return time.Time{}
}
