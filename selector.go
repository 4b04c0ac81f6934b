package consistentring

import (
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/affinity"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// selection is the work of one Select.
type selection struct {
	attempt *attempt
	request cluster.Request
	route   cluster.Route
	view    *cluster.View
	// pool is what may be chosen from. whole is the handler's pool, which another ring may have narrowed for its fallback.
	pool, whole reverseproxy.UpstreamPool
	vars        map[string]any
}

// Select returns the upstream for a request, or nil if none is available.
func (s *Selection) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	a := &attempt{policy: s, request: r}
	n := selection{attempt: a}
	n.vars, _ = r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	a.earlier, _ = n.vars[attemptVar].(*attempt)
	var unread error
	failed := a.retried()
	if failed != nil {
		a.key, a.session, a.stream, n.request.Tried = failed.key, failed.session, failed.stream, failed.tried()
		failed.abandon()
	} else {
		a.stream, unread = isStream(r, n.vars), a.read(w)
	}
	n.describe()

	if s.findView(&n, pool); n.view != nil {
		defer n.view.Release()
		n.route.Picker, n.request.Upstreams = n.view.Picker, n.view.Upstreams
	}
	if s.choose(&n, w); a.selected == nil && n.request.Tried != nil {
		// Every available upstream has failed once. Start over, or lb_try_duration could never succeed.
		if n.request.Tried = nil; n.view != nil {
			n.request.Upstreams, n.request.Leaving = n.view.Upstreams, nil
		}
		s.choose(&n, w)
	}

	a.picker, a.outcome, a.pin, a.retries = n.route.Picker, n.route.Outcome, n.route.Pin, n.request.Tried != nil
	if failed != nil && failed.pin == affinity.Made {
		// The pin that a retry finds or moves is the request's own.
		a.pin = affinity.Made
	}
	// A fallback that is a ring too has counted the request's load already.
	delegated := a.publish(n.vars)
	n.route.Begin(&n.request, !delegated)
	a.keep(n.request.Visit)
	s.revision.Count(&n.request.Request, &n.route)
	if failed == nil {
		a.countKey(unread)
	}
	return a.selected
}

func (n *selection) describe() {
	a, r := n.attempt, &n.request
	r.Context, r.Basis, r.Prompt, r.Stream, r.Dice = a.request.Context(), a.basis(), a.key.Prompt, a.stream, rand.Uint64()
	switch r.Key = ring.NewKey(a.key.Text); r.Basis {
	case cluster.ByChance:
		r.Key = ring.NewKey(strconv.FormatUint(r.Dice, 36))
	case cluster.ByCookie:
		r.Cookie = a.session.cookie
	}
}

// streamVar is the request variable with which an operator marks streams.
const streamVar = "ring_stream"

// isStream reports whether a request stays open without giving its backend work. By now
// Caddy has made an upgrade of an extended CONNECT. An offer of h2c comes with ordinary requests.
func isStream(r *http.Request, vars map[string]any) bool {
	if marked := vars[streamVar]; marked != nil && isWord(caddy.ToString(marked), "true") {
		return true
	}
	if upgrade := r.Header["Upgrade"]; len(upgrade) > 0 && !strings.EqualFold(upgrade[0], "h2c") {
		return true
	}
	if r.Method != http.MethodGet {
		return slices.Contains(r.Header["Mcp-Method"], "subscriptions/listen")
	}
	return slices.ContainsFunc(r.Header["Accept"], func(line string) bool {
		return len(line) >= len("text/event-stream") && strings.Contains(strings.ToLower(line), "text/event-stream")
	})
}

func (s *Selection) findView(n *selection, pool reverseproxy.UpstreamPool) {
	if s.nested {
		if whole, narrowed := n.vars[wholePoolVar].(reverseproxy.UpstreamPool); narrowed {
			if n.view, n.whole = s.view(whole, n.attempt.request); n.view != nil {
				n.view, n.pool = cluster.Restrict(n.view, pool), pool
			}
			return
		}
	}
	n.view, n.pool = s.view(pool, n.attempt.request)
	n.whole = n.pool
}

// choose sets the route and the attempt's upstream, from the ring or else from the fallback.
func (s *Selection) choose(n *selection, w http.ResponseWriter) {
	a := n.attempt
	n.route.Choice = balance.Choice{Member: ring.None, Owner: ring.None, Outcome: balance.Keyless}
	switch hasKey := n.request.Basis != cluster.ByChance; {
	case len(n.pool) == 0 && (!hasKey || n.view == nil || !n.view.Pinned()):
		if hasKey {
			n.route.Outcome = balance.Unavailable
		}
	case len(n.pool) > 0 && (n.view.Table.Ring == nil || !hasKey && s.fallback != nil):
		if hasKey {
			n.route.Outcome = balance.BadPool
		}
		if a.selected = s.fallBack(n, w); a.selected != nil {
			if member, known := n.view.Table.MemberAt(a.selected.Dial); known {
				n.route.Member, n.route.Upstream = member, a.selected
			}
		}
	default:
		// An empty pool may still have members that linger.
		n.route = n.view.Route(&n.request)
		a.selected, _ = n.route.Upstream.(*reverseproxy.Upstream)
	}
}
