package session

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Departures returns the backends that have left the pool. The pointer changes whenever they do.
func (p *Pool) Departures() *Departures { return p.departures.Load() }

// DepartedNamed returns the backend with a name that has left the pool, or nil.
func (p *Pool) DepartedNamed(name pin.Member) *route.Departed { return (*p.Departures())[name] }

// departed lists the backends that have left the pool, the earliest first. It includes those that linger no more.
func (p *Pool) departed() (all []*route.Departed) {
	for name, d := range *p.Departures() {
		if name.String() == d.Names[0] {
			all = append(all, d)
		}
	}
	slices.SortFunc(all, func(a, b *route.Departed) int {
		return cmp.Or(a.Left.Compare(b.Left), cmp.Compare(a.Names[0], b.Names[0]))
	})
	return all
}

// departuresSince returns the backends that linger or may be restarting, now that this pool follows an earlier one, which may be nil.
func (p *Pool) departuresSince(earlier *Pool, now time.Time) Departures {
	departures := Departures{}
	if earlier == nil || p.Sessions.Linger == 0 && earlier.Directory == nil {
		return departures
	}
	leavers := map[int]*route.Departed{}
	for name, member := range earlier.ByName {
		if _, stays := p.ByName[name]; stays {
			continue
		}
		if leavers[member] == nil {
			leavers[member] = earlier.depart(member, now)
		}
		d := leavers[member]
		d.Names = append(d.Names, name.String())
		departures[name] = d
	}
	for name, d := range *earlier.Departures() {
		_, isBack := p.ByName[name]
		if !isBack && (p.lingers(d, now) || now.Sub(d.Left) < p.Sessions.Hold) && len(departures) < 2*ring.MaxMembers {
			departures[name] = d
		}
	}
	return departures
}

// depart returns a member as one that leaves the pool now.
func (p *Pool) depart(member int, now time.Time) *route.Departed {
	d := &route.Departed{Backend: p.Backends[member], Upstream: p.Upstreams()[member], Left: now, Sources: p.Table.SourcesOf(member)}
	if p.Directory != nil {
		d.Appeared = p.Appeared[member]
		// Whether its users wait for it depends on whether it refuses.
		d.CheckPort(p.DialerOf(member))
	}
	return d
}

// restore lets backends linger that left the pool before this process had it. Calls must not overlap.
func (p *Pool) restore(leavers []*route.Departed) {
	departures := maps.Clone(*p.Departures())
	for _, d := range leavers {
		for _, name := range d.Names {
			departures[pin.Named(name)] = d
		}
	}
	p.departures.Store(&departures)
}

// lingers reports whether a backend that has left the pool still keeps its pins. It marks one as gone that has refused for hold.
func (p *Pool) lingers(d *route.Departed, now time.Time) bool {
	if since := d.Trouble(0).RefusingSince; !since.IsZero() {
		start, witnessed := p.clockStart(d.Backend, since, ofPort, now)
		if witnessed && now.Sub(start) >= p.Sessions.Hold {
			d.Gone.Store(true)
		}
	}
	return now.Sub(d.Left) < p.Sessions.Linger && !d.Gone.Load()
}

// lingering returns the backends that have left the pool and still keep their pins.
func (p *Pool) lingering(now time.Time) []*route.Departed {
	return slices.DeleteFunc(p.departed(), func(d *route.Departed) bool { return !p.lingers(d, now) })
}

// lingersUntil returns how long a member that fails active checks keeps its pins, or the zero time.
func (p *Pool) lingersUntil(member int, now time.Time) time.Time {
	t := p.Backends[member].Trouble(0)
	until := t.FailsChecksSince.Add(p.Sessions.Linger)
	if t.RefusingSince.IsZero() && now.Before(until) {
		return until
	}
	return time.Time{}
}

// IsOutgoing reports whether a member is drained or lingers. One that is ring.None has left the pool.
func (p *Pool) IsOutgoing(member int) bool {
	return member == ring.None || p.Backends[member].Has(backend.Draining) || !p.lingersUntil(member, time.Now()).IsZero()
}
