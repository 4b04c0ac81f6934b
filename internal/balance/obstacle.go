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
}

// Obstacle says why a member is not a first choice for an attempt, and how far
// back that puts it. It returns Owner and Usable if nothing is in the way.
func (b *Balancer) Obstacle(member int, a *Attempt) (reason Outcome, rank Rank) {
	m, u := b.Members[member], a.Upstreams[member]
	switch {
	case m.Has(Draining):
		reason, rank = Drained, LastResort
	case m.Has(Suspect):
		reason, rank = Unhealthy, Suspected
	case b.Backup[member]:
		reason, rank = Backup, Standby
	case m.Has(Awaited), a.MovesPin && m.Has(Disputed):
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

// Standing is Drained or Unhealthy for a member that is off the ring, else Owner.
func (b *Balancer) Standing(member int, upstreams []Upstream) Outcome {
	if reason, _ := b.Obstacle(member, &Attempt{Upstreams: upstreams}); reason == Drained || reason == Unhealthy {
		return reason
	}
	return Owner
}

// PinObstacle says why a member cannot serve a key that is pinned to it, or
// returns Owner. Of all obstacles only these outrank a pin.
func (b *Balancer) PinObstacle(member int, a *Attempt) Outcome {
	switch u := a.Upstreams[member]; {
	case slices.Contains(a.Tried, u.String()):
		return Retry
	case b.Members[member].Has(Suspect), !u.Healthy():
		return Unhealthy
	case u.Full():
		return Full
	}
	return Owner
}
