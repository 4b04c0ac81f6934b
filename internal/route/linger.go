package route

import (
	"cmp"
	"maps"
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

// IsOver reports whether the backend has refused connections for so long that it lingers no more.
func (d *Departed) IsOver() bool { return d.over.Load() }

// nameIndex finds what Pool.ByName cannot. It is immutable.
type nameIndex struct {
	departed map[pin.Member]*Departed
	// byCookie has the names that a browser's cookie may give.
	byCookie map[string]pin.Member
}

func (p *Pool) departed(name pin.Member) *Departed { return p.index.Load().departed[name] }

func (p *Pool) byCookie(field string) pin.Member { return p.index.Load().byCookie[field] }

func (p *Pool) setDeparted(departed map[pin.Member]*Departed) {
	p.index.Store(&nameIndex{departed, p.indexCookies(departed)})
}

// Departed returns the backends that have left the pool, also those that linger no more.
func (p *Pool) Departed() (all []*Departed) {
	if p.Pin == nil {
		return nil
	}
	for name, d := range p.index.Load().departed {
		if name.String() == d.Names[0] {
			all = append(all, d)
		}
	}
	slices.SortFunc(all, func(a, b *Departed) int { return cmp.Or(a.Left.Compare(b.Left), cmp.Compare(a.Names[0], b.Names[0])) })
	return all
}

// departedSince returns the backends that linger now that this pool follows an earlier one, which may be nil.
func (p *Pool) departedSince(earlier *Pool, now time.Time) map[pin.Member]*Departed {
	departed := map[pin.Member]*Departed{}
	if earlier == nil || earlier.Pin == nil || p.Pin.Linger == 0 {
		return departed
	}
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
		departed[name] = d
	}
	for name, d := range earlier.index.Load().departed {
		_, back := p.ByName[name]
		if !back && p.lingers(d, now) && len(departed) < 2*ring.MaxMembers {
			departed[name] = d
		}
	}
	return departed
}

// Restore lets backends linger that left the pool before this process had it. Calls must not overlap.
func (p *Pool) Restore(leavers []*Departed) {
	departed := maps.Clone(p.index.Load().departed)
	for _, d := range leavers {
		for _, name := range d.Names {
			departed[pin.Named(name)] = d
		}
	}
	p.setDeparted(departed)
}

func (p *Pool) lingers(d *Departed, now time.Time) bool {
	if since := d.Trouble(0).RefusingSince; !since.IsZero() {
		start, witnessed := p.clockStart(d.Backend, since, true, now)
		if witnessed && now.Sub(start) >= p.Pin.Hold {
			d.over.Store(true)
		}
	}
	return now.Sub(d.Left) < p.Pin.Linger && !d.IsOver()
}

// Lingering returns the backends that have left the pool and still keep their pins.
func (p *Pool) Lingering(now time.Time) []*Departed {
	return slices.DeleteFunc(p.Departed(), func(d *Departed) bool { return !p.lingers(d, now) })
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
