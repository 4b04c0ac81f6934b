package balance

import (
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// Rank orders the members that could take a request. One of a higher rank
// gets requests only while none of a lower rank is available.
type Rank uint8

// The ranks, from the first to be tried to the last.
const (
	Usable Rank = iota
	Unshared
	OtherVersion
	// Unlisted is for one that only a kept answer from DNS has.
	Unlisted
	NoShare
	Standby
	Doubted
	Suspected
	LastResort
	// Outdated is for one that works, and whose content is out of date.
	Outdated
	// Failing is for one that fails the ring's own probe.
	Failing
	// Barred is for a member that cannot take the request at all.
	Barred
)

// Obstacle says why a member is not a first choice for an attempt, and how far
// back that puts it. It returns NoObstacle and Usable if nothing is in the way.
func (b *Balancer) Obstacle(member int, r *Request) (reason Outcome, rank Rank) {
	m, u := b.Members[member], r.Upstreams[member]
	isOutdated := m.IsOutdated()
	isTriedOut := r.IsTryout && m.HasNewBuild() && b.VersionOf[member] == r.Version
	isDrained := m.Has(backend.Draining) && !isTriedOut
	switch {
	case m.Has(backend.FailsProbe|backend.Unproven) && isDrained:
		reason, rank = Drained, Failing
	case m.Has(backend.FailsProbe | backend.Unproven):
		reason, rank = Unhealthy, Failing
	case isOutdated:
		reason, rank = outdatedObstacle(m)
	case isDrained:
		reason, rank = Drained, LastResort
	case m.Has(backend.Suspect), m.Has(backend.Refusing) && m != r.Trial:
		reason, rank = Unhealthy, Suspected
	case r.Free && m.Has(backend.Erring) && m != r.Trial:
		reason, rank = Unhealthy, Doubted
	case b.Backup[member]:
		reason, rank = Backup, Standby
	case r.InVersion && b.VersionOf[member] != r.Version && b.IdleVersion[b.VersionOf[member]]:
		reason, rank = Unhealthy, NoShare
	case r.Free && m.Has(backend.Kept):
		reason, rank = Unhealthy, Unlisted
	case r.InVersion && b.VersionOf[member] != r.Version:
		reason, rank = Unhealthy, OtherVersion
	case m.Has(backend.HeldBack), r.MovesPin && m.Has(backend.NotInFleet):
		reason, rank = SlowStart, Unshared
	}
	var barrier Outcome
	switch {
	case !u.Healthy():
		barrier = Unhealthy
	case len(r.Tried) > 0 && slices.Contains(r.Tried, u.String()):
		barrier = Retry
	case len(r.Excluded) > 0 && slices.Contains(r.Excluded, u.String()):
		barrier = Unhealthy
	case r.Closed != nil && r.Closed[member] != NoObstacle:
		barrier = r.Closed[member]
	case isOutdated && b.hasCurrentMember(r):
		// That holds even if the other is full, or has failed this request.
		barrier = Unhealthy
	case !r.HasSlot && u.Full():
		barrier = Full
	default:
		return reason, rank
	}
	if rank < Doubted {
		reason = barrier
	}
	return reason, Barred
}

// hasCurrentMember reports whether some member with a share is up and not outdated.
func (b *Balancer) hasCurrentMember(r *Request) bool {
	for member, m := range b.Members {
		if b.Weights[member] > 0 && m.IsCurrent(r.Upstreams[member]) {
			return true
		}
	}
	return false
}

// outdatedObstacle ranks a backend whose content is out of date. Among those, one that is also down comes last.
func outdatedObstacle(m *backend.Backend) (reason Outcome, rank Rank) {
	reason, rank = Unhealthy, Outdated
	if m.Has(backend.Draining) {
		reason = Drained
	}
	if m.Has(backend.Suspect | backend.Refusing) {
		rank = Failing
	}
	return reason, rank
}

// Standing is Drained or Unhealthy for a member that is off the ring, else NoObstacle.
func (b *Balancer) Standing(member int, upstreams []backend.Upstream) Outcome {
	if reason, _ := b.Obstacle(member, &Request{Upstreams: upstreams}); reason == Drained || reason == Unhealthy {
		return reason
	}
	return NoObstacle
}

// PinObstacle says why a member cannot serve a key that is pinned to it, or
// returns NoObstacle. Of all obstacles only these outrank a pin.
func (b *Balancer) PinObstacle(member int, r *Request) Outcome {
	switch u := r.Upstreams[member]; {
	case slices.Contains(r.Tried, u.String()):
		return Retry
	case b.Members[member].Has(backend.Suspect | backend.Refusing | backend.FailsProbe | backend.Unproven), !u.Healthy():
		return Unhealthy
	case u.Full():
		return Full
	}
	return NoObstacle
}
