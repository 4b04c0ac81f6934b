package consistentring

import (
	"math/rand/v2"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
)

// fallBack asks the fallback policy, keeping it from upstreams that are drained, suspect or tried.
func (s *Selection) fallBack(a *attempt, tried []string, pool reverseproxy.UpstreamPool, w http.ResponseWriter) *reverseproxy.Upstream {
	if len(pool) == 0 {
		return nil
	}
	if w == nil {
		// Caddy's header and query policies pass no writer on, and its cookie policy needs one.
		w = discardedResponse{}
	}
	if tried == nil && !a.view.Withholds() {
		return s.fallback.Select(pool, a.request, w)
	}
	for _, withheld := range [...]balance.Flag{balance.Draining | balance.Suspect, balance.Draining} {
		excluded := func(u *reverseproxy.Upstream) bool {
			return !u.Available() || a.view.Has(u.Dial, withheld) || slices.Contains(tried, u.Dial)
		}
		if weighted, ok := s.fallback.(*reverseproxy.WeightedRoundRobinSelection); ok {
			if upstream := drawWeighted(pool, weighted.Weights, excluded); upstream != nil {
				return upstream
			}
		} else if rest := slices.DeleteFunc(slices.Clone(pool), excluded); len(rest) > 0 {
			return s.fallback.Select(rest, a.request, w)
		}
	}
	return nil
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
