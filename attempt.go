package consistentring

import (
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/state"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// attemptVar is the request variable that holds the latest attempt.
const attemptVar = "consistent_ring.attempt"

// attempt records one Select. Caddy gives no attempt number, but hands the same
// request pointer to a retry, and another to forward_auth or handle_errors.
type attempt struct {
	policy  *Selection
	request *http.Request
	// key is read once, since a retry carries the last attempt's header_up edits.
	key      string
	view     *state.View
	selected *reverseproxy.Upstream
	// earlier is the attempt before, by any policy, for the same client request.
	earlier *attempt
	owner   int32
	outcome balance.Outcome
	// retries is set if the attempt avoided the upstreams of those before it.
	retries bool
}

// selectsOnce reports whether a request can reach this handler's Select only once.
func selectsOnce(parent *reverseproxy.Handler, server *caddyhttp.Server) bool {
	return parent != nil && parent.LoadBalancing.Retries == 0 && parent.LoadBalancing.TryDuration == 0 &&
		(server == nil || len(server.NamedRoutes) == 0)
}

// sharedVariables returns where attempts find each other, or nil if this is sure to be the request's only one.
func (s *Selection) sharedVariables(r *http.Request) map[string]any {
	if s.selectsOnce && s.generation.policies == 1 {
		return nil
	}
	vars, _ := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	return vars
}

// retried returns the attempt whose failure led to this one, or nil.
func (a *attempt) retried() *attempt {
	before := a.earlier
	for before != nil && (before.policy != a.policy || before.request != a.request) {
		before = before.earlier
	}
	return before
}

// tried lists the upstreams of a failed attempt and of those that it avoided, in order.
func (a *attempt) tried() (dials []string) {
	for ; a.selected != nil; a = a.retried() {
		if dials = append(dials, a.selected.Dial); !a.retries {
			break
		}
	}
	slices.Reverse(dials)
	return dials
}

// publish allocates only now, which overlaps with the ring lookup's wait for memory.
func (a *attempt) publish(vars map[string]any) {
	repl, _ := a.request.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	switch {
	case vars != nil:
		if vars[attemptVar] = new(*a); repl != nil && a.earlier == nil {
			repl.Map(func(name string) (any, bool) {
				if latest, ok := vars[attemptVar].(*attempt); ok {
					return latest.placeholder(name)
				}
				return nil, false
			})
		}
	case repl != nil:
		repl.Map(a.placeholder)
	}
}

// placeholder works a value out only when it is asked for. The receiver is a
// value, so that the method and its attempt take one allocation.
func (a attempt) placeholder(name string) (any, bool) {
	name, ours := strings.CutPrefix(name, "http.reverse_proxy.ring.")
	if !ours {
		return nil, false
	}
	switch placed := a.owner != ring.None; {
	case name == "reason":
		return a.outcome.String(), true
	case name == "key_hash" && a.key != "":
		return state.FormatHash(ring.NewKey(a.key).Hash()), true
	case name == "owner" && placed:
		return a.view.Table.Addresses[a.owner], true
	case name == "replicas" && placed:
		return strings.Join(a.view.Table.Preferred(ring.NewKey(a.key), a.view.Balancer.Replicas), ","), true
	}
	return "", name == "key_hash" || name == "owner" || name == "replicas"
}

// String keeps the key out of anything that prints a request's variables.
func (a *attempt) String() string { return a.outcome.String() }
