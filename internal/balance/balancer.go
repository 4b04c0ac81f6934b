// Package balance picks a member for a key: its owner, unless health, load,
// a failed attempt or a slow start stands in the way.
package balance

import (
	"math"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Rule holds the options that decide when a request leaves its owner.
type Rule struct {
	// Factor is the balance factor, or 0 for no bound.
	Factor float64
	// Headroom is the least that the bound can be. Ordinary keys may pass the
	// bound by as much again, or with AutoHeadroom by an amount that grows with the load.
	Headroom     int
	AutoHeadroom bool
	Replicas     int
	SlowStart    time.Duration
}

// DefaultRule is the rule of a policy with no options.
func DefaultRule() Rule { return Rule{Factor: 1.25, Headroom: 8, AutoHeadroom: true, Replicas: 1} }

// Automatic headroom is leastHeadroom, or else headroomPerRoot times the root of the fair load,
// which is how the swings of random arrivals grow.
const (
	leastHeadroom   = 16
	headroomPerRoot = 5
)

// Balancer applies a rule to one pool. Its slices are in the ring's order.
type Balancer struct {
	Rule
	// Ring is nil for a pool that forms none, and Backups for one without backups.
	Ring, Backups *ring.Ring
	Weights       []float64
	Backup        []bool
	Members       []*backend.Backend
	// VersionOf is nil for a ring without versions. IdleVersion marks the versions that have no share.
	VersionOf   []int
	IdleVersion []bool
	Hot         *HotKeys
	Clock       func() time.Time

	recent recentLoads
}

// Request is one attempt to place a key.
type Request struct {
	// Upstreams is in the ring's order.
	Upstreams []backend.Upstream
	// Tried holds the dial addresses that have failed this request, and Excluded those that a ring rules out for its fallback.
	Tried, Excluded []string
	// Closed is nil, or has for each member why it cannot take this request. One that is Unavailable is not the key's owner either.
	Closed []Outcome
	// Trial is a backend that may be chosen although it refuses connections or errs.
	Trial *backend.Backend
	Key   ring.Key
	// Random is a random number, for sampling and for ties between replicas.
	Random uint64
	// Version counts only if InVersion is set.
	Version   int
	InVersion bool
	// IsTryout is set if the request has asked for its version, and so may reach a new build there although that is drained.
	IsTryout bool
	// Free is set if the request has no home yet, and so avoids a backend that errs.
	Free bool
	// HasSlot is set if the ring counts the request limits itself. Caddy's count falls a moment after a slot is free.
	HasSlot bool
	// MovesPin is set if the key's pin will follow the request.
	MovesPin bool
	// Stream is set for a request that stays open and does no work, such as a WebSocket.
	Stream bool
	// DryRun leaves no trace, so that a lookup does not count as traffic.
	DryRun bool
}

// Choice is where a request goes and why.
type Choice struct {
	// Member is ring.None if none is available that was not tried.
	Member, Owner int
	Outcome       Outcome
	// crowded is set if the member is close to its cap.
	crowded bool
}

// NoChoice is the choice of no member.
var NoChoice = Choice{Member: ring.None, Owner: ring.None, Outcome: Unavailable}

// Pick chooses a member.
func (b *Balancer) Pick(r *Request) Choice {
	if b.Ring == nil {
		return NoChoice
	}
	owner := b.owner(r)
	if m, u := b.Members[owner], r.Upstreams[owner]; b.Replicas == 1 && m.Plain() {
		if _, rank := b.Obstacle(owner, r); rank == Usable && (b.Factor == 0 || m.Load(u, r.Stream) < b.Headroom) {
			return Choice{Member: owner, Owner: owner, Outcome: Owner}
		}
	}
	s := newSearch(b, r)
	choice := s.choose(owner)
	s.release()
	return choice
}

// owner is the first member of the key's walk that is in the request's version and has its model.
func (b *Balancer) owner(r *Request) int {
	if r.InVersion || r.Closed != nil {
		var room [1]int
		inVersion, version, closed := r.InVersion, r.Version, r.Closed
		found := b.Ring.Preferred(room[:0], r.Key, 1, func(member int) bool {
			return (!inVersion || b.VersionOf[member] == version) && (closed == nil || closed[member] != Unavailable)
		})
		if len(found) > 0 {
			return found[0]
		}
	}
	return b.Ring.Owner(r.Key)
}

// Holders returns the first n members of a key that can take requests, whatever their load.
func (b *Balancer) Holders(r *Request, n int) []int {
	if b.Ring == nil {
		return nil
	}
	s := newSearch(b, r)
	defer s.release()
	s.rank = s.bestRank()
	if s.rank == Barred {
		return nil
	}
	return s.ringOfRank().Preferred(nil, r.Key, n, s.isHome)
}

// Caps returns for each member the load at which it turns every key away, or 0 if there is none.
func (b *Balancer) Caps(upstreams []backend.Upstream) []int {
	caps := make([]int, len(b.Members))
	for version := range max(len(b.IdleVersion), 1) {
		s := newSearch(b, &Request{Upstreams: upstreams, Version: version, InVersion: b.VersionOf != nil, DryRun: true})
		s.rank = s.bestRank()
		for i := range caps {
			if b.Factor != 0 && s.inVersion(i) && s.available(i) {
				caps[i] = b.limit(i, s.fairLoad(i), false)
			}
		}
		s.release()
	}
	return caps
}

// limit is the load below which a member takes a key.
func (b *Balancer) limit(member, fairLoad int, hot bool) int {
	switch bound, slow := max(fairLoad, b.Headroom), b.Members[member].Has(backend.Slow); {
	case slow && b.AutoHeadroom:
		// A slow member is always at its limit, and the place that rounding up adds would show in the p99.
		return max(fairLoad-1, 1)
	case slow:
		return fairLoad
	case hot:
		return bound
	case b.AutoHeadroom:
		return bound + max(leastHeadroom, int(headroomPerRoot*math.Sqrt(float64(fairLoad))))
	default:
		return bound + b.Headroom
	}
}

// roundUp forgives the rounding error of a product that should be a whole number.
func roundUp(x float64) int { return int(math.Ceil(x - 1e-9)) }

// Progress returns how much of its slow start a member has behind it, from 0 to 1.
func (b *Balancer) Progress(member int, now time.Time) float64 {
	if b.SlowStart == 0 {
		return 1
	}
	if b.Members[member].Has(backend.Cold) {
		return 0
	}
	start, running := b.Members[member].Ramp()
	if !running {
		return 1
	}
	return min(max(float64(now.Sub(start))/float64(b.SlowStart), 0), 1)
}
