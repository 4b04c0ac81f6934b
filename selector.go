package consistentring

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Select returns the upstream for a request, or nil if none is available.
func (s *Selection) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	vars, _ := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	s.revision.Ready()
	e, isRetry := s.exchangeOf(pool, r, w, vars)
	e.passes++
	e.sent, e.isStale = false, false
	if isRetry && !e.beginRetry() {
		return e.giveUp()
	}
	e.holdBody()
	e.delegated, e.offered = false, pool
	if e.outer != nil {
		// The outer ring has narrowed the pool, which must not be taken for a change of membership.
		e.outer.delegated, e.offered, e.Excluded = true, e.outer.offered, e.outer.excluded
	}
	e.choose()
	s.revision.Counters.Count(&e.Attempt)
	if e.respond != nil {
		// Only the transport can give the client a response. This upstream takes the counts that no backend should.
		return standIn(cmp.Or(e.standsFor, noAddress))
	}
	if !isRetry {
		e.noteKeys()
	}
	selected, _ := e.Upstream.(*reverseproxy.Upstream)
	if selected == nil {
		e.End()
		return e.findNone()
	}
	if e.HoldsPlace() && s.proxy != nil {
		// Caddy may give up before it sends the request.
		e.keep = context.AfterFunc(e.Context, e.End)
	}
	e.usesStandIn = e.overdrawn > 0 && s.proxy.hasPassiveChecks()
	if e.usesStandIn {
		return standIn(selected.Dial)
	}
	return selected
}

// noAddress is the dial address of a stand-in for no backend at all.
const noAddress = "none.invalid:0"

// beginRetry ends the last try and waits for lb_try_interval. It reports false if the request cannot go on.
func (e *exchange) beginRetry() bool {
	if e.gaveBlank {
		e.gaveBlank = false
		forgetBlankResponse(replacerOf(e.Context))
	}
	if e.isOver || !e.isKept() || e.respond != nil || !e.body.Whole() {
		return false
	}
	if p := e.policy.proxy; p != nil && p.interval > 0 && e.outer == nil && !e.step.IsOwn {
		select {
		case <-time.After(p.interval):
		case <-e.Context.Done():
			return false
		}
	}
	e.policy.revision.Counters.CountRetry(&e.Attempt)
	e.Retry()
	return true
}

// findNone is for a pass in which no backend is available. Caddy asks again if the operator's limits allow that.
func (e *exchange) findNone() *reverseproxy.Upstream {
	p := e.policy.proxy
	if p == nil || e.outer != nil {
		return nil
	}
	// Caddy too stops waiting for a backend when its config ends.
	isCutShort := e.Context.Err() != nil || p.interval > 0 && p.retired()
	if !p.limits.AreWritten() || !e.Budget.HasRetry() || isCutShort || !p.loopHasRoom(e) {
		return e.giveUp()
	}
	e.Budget.Spend()
	e.goesOn, e.step = true, route.Step{}
	return nil
}

// giveUp ends Caddy's loop. That takes one more pass through the transport, since Caddy would ask again after nil.
func (e *exchange) giveUp() *reverseproxy.Upstream {
	if e.policy.proxy == nil || e.outer != nil {
		return nil
	}
	e.isOver = true
	if e.sentAt.IsZero() {
		return standIn(noAddress)
	}
	last, _ := replacerOf(e.Context).GetString(proxyPrefix + "upstream.address")
	return standIn(last)
}

// isKept takes back the end that Select has arranged for a try that holds a place. It is false if that has come, since the client has gone.
func (e *exchange) isKept() bool {
	if e.keep != nil && e.keep() {
		e.keep = nil
	}
	return e.keep == nil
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
