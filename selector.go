package consistentring

import (
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/key"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// selection is the work of one Select.
type selection struct {
	attempt *attempt
	request balance.Request
	route   cluster.Route
	view    *cluster.View
	// pool is what may be chosen from. whole is the handler's pool, which another ring may have narrowed for its fallback.
	pool, whole reverseproxy.UpstreamPool
	vars        map[string]any
}

// Select returns the upstream for a request, or nil if none is available.
func (s *Selection) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	a := &attempt{policy: s, request: r}
	n := selection{attempt: a, request: balance.Request{Stream: isStream(r), Dice: rand.Uint64()}}
	n.vars, _ = r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	a.earlier, _ = n.vars[attemptVar].(*attempt)
	failed := a.retried()
	if failed != nil {
		a.key, n.request.Tried = failed.key, failed.tried()
		failed.abandon()
	} else {
		a.key = s.keys.Read(r)
	}
	if n.request.Key = ring.NewKey(a.key); a.key == "" {
		n.request.Key = ring.NewKey(strconv.FormatUint(n.request.Dice, 36))
	}

	if s.seat(&n, pool); n.view != nil {
		defer n.view.Release()
		a.picker, n.request.Upstreams = n.view.Picker, n.view.Upstreams
	}
	if s.choose(&n, w); a.selected == nil && n.request.Tried != nil {
		// Every available upstream has failed once. Start over, or lb_try_duration could never succeed.
		n.request.Tried = nil
		s.choose(&n, w)
	}

	a.member, a.outcome, a.retries = int32(n.route.Member), n.route.Outcome, n.request.Tried != nil
	delegated := a.publish(n.vars)
	// A fallback that is a ring too has counted the request's load already.
	if n.route.Member != ring.None && !delegated {
		n.view.Begin(&n.request, &n.route)
		a.holdUntilTheEnd(n.route.Ticket)
	}
	s.revision.Count(a.picker, &n.request, &n.route)
	if _, unread := key.ReadAhead(r); failed == nil && unread != nil {
		s.revision.CountUnreadBody()
	}
	return a.selected
}

// isStream reports whether a request stays open without giving its backend work. By now
// Caddy has made an upgrade of an extended CONNECT. An offer of h2c comes with ordinary requests.
func isStream(r *http.Request) bool {
	if upgrade := r.Header["Upgrade"]; len(upgrade) > 0 && !strings.EqualFold(upgrade[0], "h2c") {
		return true
	}
	accept := r.Header["Accept"]
	return r.Method == http.MethodGet && slices.ContainsFunc(accept, func(line string) bool {
		return len(line) >= len("text/event-stream") && strings.Contains(strings.ToLower(line), "text/event-stream")
	})
}

func (s *Selection) seat(n *selection, pool reverseproxy.UpstreamPool) {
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
	switch hasKey := a.key != ""; {
	case len(n.pool) == 0:
		if hasKey {
			n.route.Outcome = balance.Unavailable
		}
		return
	case n.view.Table.Ring == nil || !hasKey && s.fallback != nil:
		if hasKey {
			n.route.Outcome = balance.BadPool
		}
		if a.selected = s.fallBack(n, w); a.selected != nil {
			if member, known := n.view.Table.MemberAt(a.selected.Dial); known {
				n.route.Member = member
			}
		}
		return
	case hasKey:
		n.route = n.view.Pick(&n.request)
	default:
		n.route.Member = n.view.Balancer.Pick(&n.request).Member
	}
	if n.route.Member != ring.None {
		a.selected = n.view.Upstreams[n.route.Member].(*reverseproxy.Upstream)
	}
}
