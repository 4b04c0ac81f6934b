package consistentring

import (
	"cmp"
	"context"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Select returns the upstream for a request, or nil if none is available.
func (s *Selection) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	vars, _ := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	if t, is := vars[errandVar].(*errand); is {
		return t.choose(r)
	}
	s.revision.Ready()
	e, isRetry := s.exchangeOf(pool, r, w, vars)
	if isRetry && !e.isKept() {
		return nil
	}
	e.holdBody()
	e.tries++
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
	e.choose()
	s.revision.Counters.Count(&e.Attempt)
	if e.respond != nil {
		// Only the transport can give the client a response. This upstream takes the counts that no backend should.
		return unlisted(cmp.Or(e.standsFor, "none.invalid:0"))
	}
	if e.Basis == route.ByPrompt && e.Upstream != nil && s.proxy != nil {
		// A prompt holds its slot already, and Caddy may give up before it sends the request.
		e.keep = context.AfterFunc(e.Context, e.End)
	}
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

// isKept takes back the end that Select has arranged for a prompt. It is false if that has come, since the client has gone.
func (e *exchange) isKept() bool {
	if e.keep != nil && e.keep() {
		e.keep = nil
	}
	return e.keep == nil
}

func unlisted(dial string) *reverseproxy.Upstream {
	return &reverseproxy.Upstream{Dial: dial, Host: new(reverseproxy.Host)}
}

// mayRetry has the last word on a retry that Caddy has begun. A fallback ring is asked only if the outer one has agreed.
func (e *exchange) mayRetry() bool {
	p := e.policy.proxy
	if e.respond != nil {
		return false
	}
	return e.outer != nil || e.body.Whole() && (p == nil || !p.own || e.goesElsewhere)
}

// choose routes the try, or has the ring respond in a backend's place.
func (e *exchange) choose() {
	if e.respond != nil {
		e.Choice = balance.NoChoice
		return
	}
	view := e.policy.view(&e.offered, e.request)
	if view == nil {
		e.Route(nil, nil)
		return
	}
	defer view.Release()
	e.Pool = view.Pool
	e.planCopies(view.Upstreams)
	e.planList(view.Upstreams)
	if e.respond == nil {
		e.learnModels(view.Upstreams)
		e.Route(view.Pool, view.Upstreams)
	}
	// The browser's other requests may have overruled a fallback ring.
	e.delegated = e.delegated && (e.inner.Upstream == e.Upstream || e.inner.respond != nil)
}

// streamVar is the request variable with which an operator marks streams.
const streamVar = "ring_stream"

func isMarkedAsStream(vars map[string]any) bool {
	marked := vars[streamVar]
	return marked != nil && isWord(caddy.ToString(marked), "true")
}
