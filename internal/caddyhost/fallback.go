package caddyhost

import (
	"math/rand/v2"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// fallback is a request's use of a ring's fallback policy.
type fallback struct {
	// isAsked is set while that policy chooses, and excluded has the dial addresses that it must not choose.
	isAsked  bool
	excluded []string
	// inner is the request's pass through a ring within that policy, or nil.
	inner *pass
}

// innerPass takes a nil fallback too.
func (f *fallback) innerPass() *pass {
	if f == nil {
		return nil
	}
	return f.inner
}

// AskFallback implements proxy.Host.
func (p *pass) AskFallback(excluded []string) backend.Upstream {
	if p.fallback == nil {
		p.fallback = new(fallback)
	}
	p.fallback.excluded = excluded
	p.fallback.isAsked = true
	chosen := p.selectByFallback(excluded)
	p.fallback.isAsked = false
	if chosen == nil {
		return nil
	}
	return chosen
}

func (p *pass) selectByFallback(excluded []string) *reverseproxy.Upstream {
	w := p.Writer
	if w == nil {
		// Caddy's header and query policies pass no writer on, and its cookie policy needs one.
		w = discardedResponse{}
	}
	policy := p.policy.Fallback
	if policy == nil {
		policy = reverseproxy.RandomSelection{}
	}
	pool := p.pool()
	if len(excluded) == 0 {
		return policy.Select(pool, p.HTTP, w)
	}
	isExcluded := func(u *reverseproxy.Upstream) bool { return slices.Contains(excluded, u.Dial) }
	if weighted, ok := policy.(*reverseproxy.WeightedRoundRobinSelection); ok {
		return drawWeighted(pool, weighted.Weights, func(u *reverseproxy.Upstream) bool { return isExcluded(u) || !u.Available() })
	}
	return policy.Select(slices.DeleteFunc(slices.Clone(pool), isExcluded), p.HTTP, w)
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
