// Package balance picks a member for a key: its owner, unless health, load,
// a failed attempt or a slow start stands in the way.
package balance

import (
	"math"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Rule holds the options that decide when a request leaves its owner.
type Rule struct {
	// Factor is the balance factor, or 0 for no bound.
	Factor    float64
	Headroom  int
	Replicas  int
	SlowStart time.Duration
}

// Balancer applies a rule to one ring. Its slices are in the ring's order.
type Balancer struct {
	Rule
	Ring    *ring.Ring
	Weights []float64
	Members []*Member
	Hot     *HotKeys
}

// New returns a balancer. members is in the ring's order.
func New(rule Rule, r *ring.Ring, members []*Member, hot *HotKeys) *Balancer {
	b := &Balancer{Rule: rule, Ring: r, Members: members, Hot: hot}
	for _, m := range r.Members() {
		b.Weights = append(b.Weights, m.Weight)
	}
	return b
}

// Request is one attempt to place a key.
type Request struct {
	Key ring.Key
	// Upstreams is in the ring's order.
	Upstreams []Upstream
	// Tried holds the dial addresses that have failed this request.
	Tried []string
	// Dice is a random number, for sampling and for ties between replicas.
	Dice uint64
	// DryRun leaves no trace, so that a lookup does not count as traffic.
	DryRun bool
}

// Choice is where a request goes and why.
type Choice struct {
	// Member is ring.None if none is available that was not tried.
	Member, Owner int
	Outcome       Outcome
}

// Pick chooses a member.
func (b *Balancer) Pick(r *Request) Choice {
	if !r.DryRun && len(r.Tried) == 0 {
		b.Hot.Count(r.Key, r.Dice)
	}
	owner := b.Ring.Owner(r.Key)
	if m := b.Members[owner]; b.Replicas == 1 && len(r.Tried) == 0 && m.flags.Load()|uint32(m.strain.Load()) == 0 {
		if u := r.Upstreams[owner]; (b.Factor == 0 || u.NumRequests() < b.Headroom) && u.Healthy() && !u.Full() {
			return Choice{owner, owner, Owner}
		}
	}
	s := newSearch(b, r)
	choice := s.choose(owner)
	s.release()
	return choice
}

// Caps returns for each member the load at which it turns every key away, or 0 if there is none.
func (b *Balancer) Caps(upstreams []Upstream) []int {
	caps := make([]int, len(b.Members))
	s := newSearch(b, &Request{Upstreams: upstreams})
	defer s.release()
	for i := range caps {
		if b.Factor != 0 && b.Weights[i] > 0 && s.unavailable(i) == Owner {
			caps[i] = b.limit(i, s.fairLoad(i), false)
		}
	}
	return caps
}

// limit is the load below which a member takes a key.
func (b *Balancer) limit(member, fairLoad int, hot bool) int {
	bound, strainedBound := max(fairLoad, b.Headroom), max(fairLoad, (b.Headroom+1)/2)
	switch isStrained := b.Members[member].Has(strained); {
	case isStrained && hot:
		// Were hot keys to keep it at its bound, it would never have its headroom back.
		return strainedBound / 2
	case isStrained:
		return strainedBound
	case hot:
		return bound
	}
	return bound + b.Headroom
}

// roundUp forgives the rounding error of a product that should be a whole number.
func roundUp(x float64) int { return int(math.Ceil(x - 1e-9)) }

// Progress returns how much of its slow start a member has behind it, from 0 to 1.
func (b *Balancer) Progress(member int, now time.Time) float64 {
	if b.SlowStart == 0 {
		return 1
	}
	if b.Members[member].Has(Cold) {
		return 0
	}
	start, running := b.Members[member].Ramp()
	if !running {
		return 1
	}
	return min(max(float64(now.Sub(start))/float64(b.SlowStart), 0), 1)
}
