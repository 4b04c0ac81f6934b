package cluster

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Ticket is what an attempt holds until its request ends or it fails. The zero value holds nothing.
type Ticket struct {
	visit balance.Visit
	hold  pin.Hold
}

// End is called once for each Ticket.
func (t Ticket) End(failed bool) {
	t.visit.End(time.Now, failed)
	t.hold.Release()
}

// Route is the result of an attempt.
type Route struct {
	balance.Choice
	Ticket Ticket
	// left is the member that the key's pin was moved from.
	left pin.Member
}

// Pick routes a request with a key, on a view that has a ring.
func (v *View) Pick(r *balance.Request) Route {
	if v.Pinned() {
		return v.pickPinned(r)
	}
	return Route{Choice: v.Balancer.Pick(r)}
}

// Begin notes that the request goes to the route's member.
func (v *View) Begin(r *balance.Request, route *Route) {
	route.Ticket.visit = v.Balancer.Begin(r, route.Choice)
	if route.Outcome != balance.Pinned && v.members[route.Member].Has(balance.Draining) {
		v.revision.cluster.lastResorts.Add(1)
	}
}

// pinRounds bounds how often a request starts over because another request, or another Caddy, changed its pin first.
const pinRounds = 3

func (v *View) pickPinned(r *balance.Request) (route Route) {
	pins, digest := v.revision.keeper.Table, pin.DigestOf(v.pool.id, r.Key.Text())
	hold, found := pins.Open(digest)
	for range pinRounds {
		var settled bool
		if route.Choice, settled = v.obey(hold.Member, r); settled && route.Member != ring.None {
			route.Ticket.hold = hold
			return route
		}
		// The key's other requests on a member show that it still has the key, whatever became of this one.
		if settled || found && route.Outcome == balance.Retry && v.stillServes(hold) {
			break
		}
		next, changed := pins.Swap(digest, hold.Member, v.pinNames[route.Member])
		if hold.Release(); changed {
			route.Ticket.hold, route.left = next, hold.Member
			return route
		}
		hold, found = next, true
	}
	hold.Release()
	return route
}

func (v *View) stillServes(hold pin.Hold) bool {
	member, listed := v.byPin[hold.Member]
	return listed && v.Upstreams[member].Healthy() && !hold.Alone()
}

// obey chooses for a key that is pinned to a member, or to none. It reports whether the pin is to stay as it is.
// A pin that decides spares the lookup of the owner.
func (p *Picker) obey(pinned pin.Member, r *balance.Request) (choice balance.Choice, settled bool) {
	member, listed := p.byPin[pinned]
	obstacle := balance.Unhealthy
	if listed {
		obstacle = p.Balancer.PinObstacle(member, &r.Attempt)
	}
	switch obstacle {
	case balance.Owner:
		return balance.Choice{Member: member, Owner: ring.None, Outcome: balance.Pinned}, true
	case balance.Full:
		return balance.Choice{Member: ring.None, Owner: ring.None, Outcome: balance.Unavailable}, true
	}
	r.MovesPin = pinned != pin.Member{}
	switch choice = p.Balancer.Pick(r); {
	case listed && choice.Member == member:
		// It is only suspect, and there is no better.
		choice.Outcome = balance.Pinned
	case choice.Member == ring.None:
	case r.MovesPin && choice.Outcome != balance.Backup:
		choice.Outcome = obstacle
		return choice, false
	default:
		return choice, false
	}
	return choice, true
}

// Pinned reports whether the ring has pins.
func (p *Picker) Pinned() bool { return p.revision.keeper != nil }

// Learn pins a key to a member that has issued it. The pin lives at least until release is called.
func (p *Picker) Learn(key string, member int) (release func()) {
	return p.revision.keeper.Learn(pin.DigestOf(p.pool.id, key), p.pinNames[member]).Release
}

// Forget ends a key's pin.
func (p *Picker) Forget(key string) { p.revision.keeper.End(pin.DigestOf(p.pool.id, key)) }
