package consistentring

import (
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// Select returns the upstream for a request, or nil if none is available.
func (s *Selection) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	s.revision.Ready()
	e, isRetry := s.exchangeOf(r, w)
	if isRetry {
		s.revision.Counters.CountRetry(&e.Attempt)
		e.Retry()
	}
	e.sent, e.delegated, e.offered = false, false, pool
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
	return selected
}

// streamVar is the request variable with which an operator marks streams.
const streamVar = "ring_stream"

func isMarkedAsStream(vars map[string]any) bool {
	marked := vars[streamVar]
	return marked != nil && isWord(caddy.ToString(marked), "true")
}
