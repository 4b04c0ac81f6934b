package consistentring

import (
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
)

// Select returns the upstream for a request, or nil if none is available.
func (s *Selection) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	s.revision.Ready()
	e, isRetry := s.exchangeOf(r, w)
	e.holdBody()
	e.tries++
	if e.refusal != nil {
		return e.refuse(isRetry)
	}
	if isRetry && !e.mayRetry() {
		return nil
	}
	if isRetry {
		s.revision.Counters.CountRetry(&e.Attempt)
		e.Retry()
	}
	e.sent, e.delegated, e.setAsideNow, e.offered = false, false, false, pool
	if e.outer != nil {
		// The outer ring has narrowed the pool, which must not be taken for a change of membership.
		e.outer.delegated, e.offered, e.Excluded = true, e.outer.offered, e.outer.excluded
	}
	view := s.view(&e.offered, r)
	if view == nil {
		e.Route(nil, nil)
	} else {
		e.Route(view.Pool, view.Upstreams)
		view.Release()
	}
	s.revision.Counters.Count(&e.Attempt)
	if !isRetry {
		e.noteKeys()
	}
	selected, _ := e.Upstream.(*reverseproxy.Upstream)
	if e.outer == nil {
		e.goesElsewhere = false
	}
	if selected == nil {
		e.giveUpBody()
	}
	return selected
}

// mayRetry has the last word on a retry that Caddy has begun. A fallback ring is asked only if the outer one has agreed.
func (e *exchange) mayRetry() bool {
	p := e.policy.proxy
	return e.outer != nil || e.body.Whole() && (p == nil || !p.own || e.goesElsewhere)
}

// refuse returns an upstream that stands for no backend, since only the transport can give the client a response.
func (e *exchange) refuse(isRetry bool) *reverseproxy.Upstream {
	if isRetry {
		return nil
	}
	e.Route(nil, nil)
	e.Outcome = balance.Unavailable
	e.policy.revision.Counters.Count(&e.Attempt)
	return &reverseproxy.Upstream{Dial: "refused.invalid:0", Host: new(reverseproxy.Host)}
}

// streamVar is the request variable with which an operator marks streams.
const streamVar = "ring_stream"

func isMarkedAsStream(vars map[string]any) bool {
	marked := vars[streamVar]
	return marked != nil && isWord(caddy.ToString(marked), "true")
}
