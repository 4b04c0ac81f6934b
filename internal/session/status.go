package session

import (
	"maps"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Describe implements cluster.Feature.
func (f *Feature) Describe(d *cluster.Description) {
	byName := f.ownPins()
	d.Status.Pins = f.describePins(byName)
	if d.IsForMetrics && f.revision.Group.Rings[0] != f.revision {
		// These belong to the table that the rings share. Counted once, they can be summed over rings.
		d.Status.Pins.Expired = 0
		d.Status.Pins.Dropped = 0
	}
	for snapshot, status := range d.Pools {
		p := Of(snapshot)
		if p == nil {
			continue
		}
		p.describe(status, byName, time.Now())
		if d.IsForMetrics {
			continue
		}
		for member, pins := range p.fleetPins() {
			status.Members[member].FleetPins = &pins
		}
	}
}

// ownPins counts pins by the name of their backend. It leaves out the backends of other rings that share the pins.
func (f *Feature) ownPins() map[string]int {
	byName := f.Pins.ByMember()
	if f.revision.Group.IsShared() {
		maps.DeleteFunc(byName, func(name string, _ int) bool { return !f.revision.HasBackend(pin.Named(pin.StoodFor(name))) })
	}
	return byName
}

func (f *Feature) describePins(byName map[string]int) *report.Pins {
	status := &report.Pins{
		Idle:       f.Idle.Seconds(),
		Max:        f.Max,
		Hold:       f.Hold.Seconds(),
		Linger:     f.Linger.Seconds(),
		Strict:     f.Strict,
		Fewest:     f.Fewest,
		Store:      f.Pins.State(),
		SharedWith: f.revision.SharesWith(),
		Made:       f.Pins.Made.Load(),
		Learned:    f.Pins.Learned.Load(),
		Moved:      f.Pins.Moved.Load(),
		Expired:    f.Pins.Expired.Load(),
		Dropped:    f.Pins.Dropped.Load(),
		Unreadable: f.revision.Count(unreadable),
	}
	for name, pins := range byName {
		if !pin.IsStandIn(name) {
			status.Live += pins
		}
	}
	return status
}

func (p *Pool) describe(status *report.Pool, byName map[string]int, now time.Time) {
	for member, pins := range p.pinsByMember(byName) {
		m, b := &status.Members[member], p.Backends[member]
		m.Pins = pins
		m.Waiting = b.Waiting()
		m.WaitedFor = p.isWaitedFor(member)
		if b.Has(backend.HeldBack) && !m.OffRing() {
			m.Awaits = p.Sessions.awaited(p, member, now)
		}
		if until := p.lingersUntil(member, now); !until.IsZero() {
			status.Lingering = append(status.Lingering, report.Lingering{Upstream: m.Upstream, Until: until, Pins: pins, InFlight: m.InFlight})
		}
	}
	for _, d := range p.lingering(now) {
		status.Lingering = append(status.Lingering, report.Lingering{
			Upstream: d.Upstream.String(),
			Until:    d.Left.Add(p.Sessions.Linger),
			Pins:     sum(byName, d.Names),
			InFlight: d.Upstream.NumRequests(),
		})
	}
}

// isWaitedFor reports whether a member's users would wait for it now.
func (p *Pool) isWaitedFor(member int) bool {
	b := p.Backends[member]
	if !b.Troubled() {
		return false
	}
	v := p.preview(ring.Key{})
	return !v.judge(p, b, v.Upstreams[member]).wait.Until.IsZero()
}

// preview returns a visit that leaves no trace. It stands for a request that has met whatever the last one has.
func (p *Pool) preview(key ring.Key) *Visit {
	t := p.Preview(key)
	if plan := t.EditPlan(); p.Sessions.Fewest {
		plan.Picker = fewestPins{}
	}
	r := &Request{Homes: pinTable{}, feature: p.Sessions, arrived: time.Now().Add(-returnTime)}
	return r.VisitOf(t)
}

func sum(pins map[string]int, names []string) (total int) {
	for _, name := range names {
		total += pins[name]
	}
	return total
}

// LookUp implements cluster.Users.
func (f *Feature) LookUp(snapshot *route.Pool, text string, found *report.Lookup) (ring.Key, *route.Try) {
	p := Of(snapshot)
	home, left := f.Pins.Lookup(p.DigestOf(text))
	key, preview := p.DescribePin(text, home, left, found)
	if found.Pin == "" && found.Earlier == nil {
		found.Unknown = "this Caddy has no pin for that key and remembers none; the rest is where a new key would go"
	}
	return key, preview
}

// DescribePin tells a lookup that a key is on a backend, or on Nobody, for some more time. It returns where the key would go now.
func (p *Pool) DescribePin(text string, home pin.Member, left time.Duration, found *report.Lookup) (ring.Key, *route.Try) {
	found.Pin = p.addressOf(home)
	found.PinLeft = left.Seconds()
	// A pin that has lapsed here may live on in a shared store, or have been made again on the same member.
	last := p.Sessions.Pins.Earlier(p.DigestOf(text))
	isHarmless := last.From == home && (last.Cause == pin.Lapsed || last.Cause == pin.Dropped)
	if last.Cause != "" && !isHarmless {
		found.Earlier = &report.Departure{Upstream: p.addressOrUnknown(last.From), Time: time.UnixMilli(last.At), Cause: string(last.Cause)}
	}
	v := p.preview(ring.NewKey(text))
	v.Home = home
	if home == Nobody {
		v.Take(v.PlaceNewcomer())
	} else {
		v.GoHome()
	}
	return v.Key, v.Try
}

// DescribeDrain implements cluster.Users.
func (f *Feature) DescribeDrain(d cluster.Draining, state *report.Drain) {
	state.InMemory = f.Store == "memory"
	f.describeFleetsDrain(d, state)
	// A pin to a backend that nobody lists moves with its next request, and so does any once all Caddys have heard of "--now".
	isListed := d.IsListed || f.store.ListedElsewhere(d.Names)
	isCleared := d.Cleared != 0 && time.Since(time.UnixMilli(d.Cleared)) > fleet.ReportTime
	if !isListed || isCleared {
		return
	}
	var standIns []string
	for _, name := range d.Names {
		standIns = append(standIns, pin.StandIn(name))
	}
	own := f.Pins.ByMember()
	state.Pins = sum(own, d.Names)
	hasUncounted := sum(own, standIns) > 0 || f.CountsOnly && d.Cleared == 0 && f.Pins.HasDropped(d.Names)
	if shared := f.Pins.Shared(); shared != nil {
		stored, partial, err := shared.Count(slices.Concat(d.Names, standIns))
		state.Pins = max(state.Pins, sum(stored, d.Names))
		hasUncounted = hasUncounted || sum(stored, standIns) > 0
		switch {
		case err != nil:
			state.Unconfirmed = "the store is away, so the rest of the fleet is not counted and may not know"
		case partial:
			state.Unconfirmed = "the store is new or being refilled, so the rest of the fleet may have more pins"
		}
	}
	if hasUncounted && state.Unconfirmed == "" {
		state.Unconfirmed = "it has users who are not counted, as they have sent only one request, came from another ring, or the ring is at its max"
	}
}

// describeFleetsDrain adds the other Caddys' requests to a drain, and names those that have yet to hear of it.
func (f *Feature) describeFleetsDrain(d cluster.Draining, state *report.Drain) {
	// Each Caddy meets a deadline by its own clock, and the first to do so takes everyone's pins out of the store.
	overdue := !d.Pending().IsZero() && time.Now().After(d.Pending())
	f.store.withPeers(func(peers *fleet.Peers) {
		inFlight, unaware := peers.Draining(d.Address, overdue || d.Cleared != 0)
		if overdue && peers.Names() != nil {
			unaware = append(unaware, fleet.ProcessName)
		}
		state.InFlight += inFlight
		if d.IsActive && len(unaware) > 0 {
			state.Unconfirmed = "no word yet from " + placement.Summary(unaware)
		}
	})
}
