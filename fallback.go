package consistentring

import (
	"math/rand/v2"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
)

// wholePoolVar is the request variable that holds the handler's pool while a fallback has a narrowed one,
// so that a fallback which is a ring too does not take that for a change of membership.
const wholePoolVar = "consistent_ring.pool"

// fallBack asks the fallback policy, keeping it from upstreams that were tried and from all but the best rank.
func (s *Selection) fallBack(n *selection, w http.ResponseWriter) *reverseproxy.Upstream {
	if w == nil {
		// Caddy's header and query policies pass no writer on, and its cookie policy needs one.
		w = discardedResponse{}
	}
	rankOf := func(u *reverseproxy.Upstream) (rank balance.Rank) {
		if member, known := n.view.Table.MemberAt(u.Dial); known {
			_, rank = n.view.Balancer.Obstacle(member, &n.request.Attempt)
		}
		return rank
	}
	best := balance.Barred
	for i := 0; i < len(n.pool) && best > balance.Usable; i++ {
		best = min(best, rankOf(n.pool[i]))
	}
	// Policies pass over an upstream that is unavailable by themselves.
	excluded := func(u *reverseproxy.Upstream) bool {
		rank := rankOf(u)
		return rank > best && rank != balance.Barred || slices.Contains(n.request.Tried, u.Dial)
	}
	policy := s.fallback
	if policy == nil {
		policy = reverseproxy.RandomSelection{}
	}
	if !slices.ContainsFunc(n.pool, excluded) {
		return policy.Select(n.pool, n.attempt.request, w)
	}
	if weighted, ok := policy.(*reverseproxy.WeightedRoundRobinSelection); ok {
		return drawWeighted(n.pool, weighted.Weights, func(u *reverseproxy.Upstream) bool { return excluded(u) || !u.Available() })
	}
	if best == balance.Barred {
		return nil
	}
	if n.vars != nil {
		n.vars[wholePoolVar] = n.whole
		defer delete(n.vars, wholePoolVar)
	}
	return policy.Select(slices.DeleteFunc(slices.Clone(n.pool), excluded), n.attempt.request, w)
}

// drawWeighted stands in for weighted_round_robin, whose weights go by position and would shift in a filtered pool.
func drawWeighted(pool reverseproxy.UpstreamPool, weights []int, excluded func(*reverseproxy.Upstream) bool) (drawn *reverseproxy.Upstream) {
	total := 0
	for i, upstream := range pool[:min(len(pool), len(weights))] {
		if weights[i] > 0 && !excluded(upstream) {
			if total += weights[i]; rand.IntN(total) < weights[i] {
				drawn = upstream
			}
		}
	}
	return drawn
}

type discardedResponse struct{}

func (discardedResponse) Header() http.Header         { return http.Header{} }
func (discardedResponse) Write(b []byte) (int, error) { return len(b), nil }
func (discardedResponse) WriteHeader(int)             {}
