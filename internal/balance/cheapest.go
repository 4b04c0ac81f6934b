package balance

import (
	"math"
	"slices"
)

// PickCheapest is Pick by a cost: of the members that the ring would allow, it takes the cheapest, with ties in
// the key's order. favoured is the one that Pick would take on an idle pool. A member that wins on cost alone gives the outcome byCost.
func (b *Balancer) PickCheapest(r *Request, byCost Outcome, cost func(member int, favoured bool) float64) Choice {
	if b.Ring == nil {
		return NoChoice
	}
	s := newSearch(b, r)
	defer s.release()
	// Requests of one key may go anywhere, so none has to overflow first.
	s.hot, s.rank = false, s.bestRank()
	owner, order := b.owner(r), s.ringOfRank()
	s.found = order.Preferred(s.found[:0], r.Key, 1, s.ready)
	if len(s.found) == 0 {
		return NoChoice
	}
	favoured, least := s.found[0], math.Inf(1)
	var cheapest []int
	for member := range b.Members {
		if !s.hasRoom(member) {
			continue
		}
		switch c := cost(member, member == favoured); {
		case c < least:
			least, cheapest = c, append(cheapest[:0], member)
		case c == least:
			cheapest = append(cheapest, member)
		}
	}
	if len(cheapest) == 0 {
		return s.choose(owner)
	}
	s.found = order.Preferred(s.found[:0], r.Key, 1, func(member int) bool {
		_, found := slices.BinarySearch(cheapest, member)
		return found
	})
	// A member may be too light to have a point on the ring.
	member := cheapest[0]
	if len(s.found) > 0 {
		member = s.found[0]
	}
	outcome := s.explain(member, owner)
	if s.hasRoom(favoured) && (outcome == Overloaded || outcome == Replica) {
		outcome = byCost
	}
	return Choice{member, owner, outcome, s.crowded(member)}
}

// Work counts a member's requests in flight that are not streams.
func (b *Balancer) Work(member int, r *Request) int {
	return b.Members[member].Load(r.Upstreams[member], false)
}
