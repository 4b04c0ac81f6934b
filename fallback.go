package consistentring

import (
	"math/rand/v2"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// FallBack implements route.Caller.
func (e *exchange) FallBack(excluded []string) backend.Upstream {
	e.fallingBack, e.excluded = true, excluded
	chosen := e.askFallback()
	e.fallingBack = false
	if chosen == nil {
		return nil
	}
	return chosen
}

func (e *exchange) askFallback() *reverseproxy.Upstream {
	w := e.writer
	if w == nil {
		// Caddy's header and query policies pass no writer on, and its cookie policy needs one.
		w = discardedResponse{}
	}
	policy := e.policy.fallback
	if policy == nil {
		policy = reverseproxy.RandomSelection{}
	}
	if len(e.excluded) == 0 {
		return policy.Select(e.offered, e.request, w)
	}
	isExcluded := func(u *reverseproxy.Upstream) bool { return slices.Contains(e.excluded, u.Dial) }
	if weighted, ok := policy.(*reverseproxy.WeightedRoundRobinSelection); ok {
		return drawWeighted(e.offered, weighted.Weights, func(u *reverseproxy.Upstream) bool { return isExcluded(u) || !u.Available() })
	}
	return policy.Select(slices.DeleteFunc(slices.Clone(e.offered), isExcluded), e.request, w)
}

// drawWeighted stands in for weighted_round_robin, whose weights go by position and would shift in a filtered pool.
func drawWeighted(pool reverseproxy.UpstreamPool, weights []int, excluded func(*reverseproxy.Upstream) bool) (drawn *reverseproxy.Upstream) {
	total := 0
	for i, upstream := range pool[:min(len(pool), len(weights))] {
		if weights[i] > 0 && !excluded(upstream) {
			total += weights[i]
			if rand.IntN(total) < weights[i] {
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
