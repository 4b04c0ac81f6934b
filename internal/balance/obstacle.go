package balance

import "slices"

// Rank orders the members that could take a request. One of a higher rank
// gets requests only while none of a lower rank is available.
type Rank uint8

// The ranks, from the first to be tried to the last.
const (
	Usable Rank = iota
	Unshared
	Standby
	Suspected
	LastResort
	// Barred is for a member that cannot take the request at all.
	Barred
)

// Attempt is what an obstacle depends on, apart from the member itself.
type Attempt struct {
	// Upstreams is in the ring's order.
	Upstreams []Upstream
	// Tried holds the dial addresses that have failed this request.
	Tried []string
	// MovesPin is set if the key's pin will follow the request.
	MovesPin bool
	// Leaving is a member that the pin has given up on, although Caddy may hold it healthy.
	Leaving *Member
}

// Obstacle says why a member is not a first choice for an attempt, and how far
// back that puts it. It returns NoObstacle and Usable if nothing is in the way.
func (b *Balancer) Obstacle(member int, a *Attempt) (reason Outcome, rank Rank) {
	m, u := b.Members[member], a.Upstreams[member]
	switch {
	case m.Has(Draining):
		reason, rank = Drained, LastResort
	case m.Has(Suspect | Refusing), m == a.Leaving:
		reason, rank = Unhealthy, Suspected
	case b.Backup[member]:
		reason, rank = Backup, Standby
	case m.Has(HeldBack), a.MovesPin && m.Has(NotInFleet):
		reason, rank = SlowStart, Unshared
	}
	var barrier Outcome
	switch {
	case !u.Healthy():
		barrier = Unhealthy
	case len(a.Tried) > 0 && slices.Contains(a.Tried, u.String()):
		barrier = Retry
	case u.Full():
		barrier = Full
	default:
		return reason, rank
	}
	if rank < Suspected {
		reason = barrier
	}
	return reason, Barred
}

// Standing is Drained or Unhealthy for a member that is off the ring, else NoObstacle.
func (b *Balancer) Standing(member int, upstreams []Upstream) Outcome {
	if reason, _ := b.Obstacle(member, &Attempt{Upstreams: upstreams}); reason == Drained || reason == Unhealthy {
		return reason
	}
	return NoObstacle
}

// PinObstacle says why a member cannot serve a key that is pinned to it, or
// returns NoObstacle. Of all obstacles only these outrank a pin.
func (b *Balancer) PinObstacle(member int, a *Attempt) Outcome {
	switch u := a.Upstreams[member]; {
	case slices.Contains(a.Tried, u.String()):
		return Retry
	case b.Members[member].Has(Suspect | Refusing), !u.Healthy():
		return Unhealthy
	case u.Full():
		return Full
	}
	return NoObstacle
}
