package consistentring

import (
	"context"
	"iter"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/affinity"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/key"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// attemptVar is the request variable that holds the latest attempt.
const attemptVar = "consistent_ring.attempt"

// attempt records one Select. Caddy gives no attempt number, but hands the same
// request pointer to a retry, and another to forward_auth or handle_errors.
type attempt struct {
	policy  *Selection
	request *http.Request
	// key and session are read once, since a retry carries the last attempt's header_up edits. session is nil for a ring without pins.
	key      key.Found
	session  *session
	picker   *cluster.Picker
	selected *reverseproxy.Upstream
	// earlier is the attempt before, by any policy, for the same client request.
	earlier *attempt
	// visit is nil for an attempt that has nothing to give back at its end.
	visit *cluster.Visit
	// closeStream is set once a stream has been answered.
	closeStream func()
	outcome     balance.Outcome
	pin         affinity.Fate
	stage       stage
	// retries is set if the attempt avoided the upstreams of those before it.
	retries, stream bool
}

type stage uint8

const (
	selected stage = iota
	answered
	over
)

// latestAttempts gives those behind a request's last selection that are at a stage and have a visit. There are several if one ring is another's fallback.
func latestAttempts(ctx context.Context, at stage) iter.Seq[*attempt] {
	return func(yield func(*attempt) bool) {
		latest, _ := caddyhttp.GetVar(ctx, attemptVar).(*attempt)
		for a := latest; a != nil && a.selected != nil && a.request == latest.request && a.selected == latest.selected; a = a.earlier {
			if a.stage == at && a.visit != nil && !yield(a) {
				return
			}
		}
	}
}

// keep goes by the request's context, since Caddy tells a policy nothing of a request's end.
func (a *attempt) keep(visit *cluster.Visit) {
	switch {
	case visit == nil:
	case a.selected == nil || a.outcome == balance.Unavailable:
		visit.End(true)
	default:
		a.visit = visit
		context.AfterFunc(a.request.Context(), func() { visit.End(false) })
	}
}

// abandon ends an attempt that is being retried.
func (a *attempt) abandon() {
	a.policy.revision.CountRetry(a.outcome)
	if a.stage = over; a.visit != nil {
		a.visit.End(true)
	}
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

// publish makes the attempt the request's latest. It reports whether a fallback has published one of its own meanwhile.
func (a *attempt) publish(vars map[string]any) (delegated bool) {
	if vars == nil {
		return false
	}
	if a.outcome == balance.Keyless || a.outcome == balance.BadPool {
		latest, _ := vars[attemptVar].(*attempt)
		delegated, a.earlier = latest != a.earlier, latest
	}
	if vars[attemptVar] = a; a.earlier != nil {
		return delegated
	}
	if repl, ok := a.request.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer); ok {
		repl.Map(func(name string) (any, bool) {
			if latest, ok := vars[attemptVar].(*attempt); ok {
				return latest.placeholder(name)
			}
			return nil, false
		})
	}
	return delegated
}

// placeholder works a value out only when it is asked for.
func (a *attempt) placeholder(name string) (any, bool) {
	name, ours := strings.CutPrefix(name, "http.reverse_proxy.ring.")
	if !ours {
		return nil, false
	}
	switch placed := a.key.Text != "" && a.picker != nil && a.picker.Table.Ring != nil; {
	case name == "reason":
		return a.outcome.String(), true
	case name == "pin":
		return a.pin.String(), true
	case name == "key_hash" && a.key.Text != "":
		return report.FormatHash(ring.NewKey(a.key.Text).Hash()), true
	case name == "owner" && placed:
		return a.picker.Table.Addresses[a.picker.Table.Ring.Owner(ring.NewKey(a.key.Text))], true
	case name == "replicas" && placed:
		return strings.Join(a.picker.Table.Preferred(ring.NewKey(a.key.Text), a.picker.Balancer.Replicas), ","), true
	}
	return "", name == "key_hash" || name == "owner" || name == "replicas"
}

// String keeps the key out of anything that prints a request's variables.
func (a *attempt) String() string { return a.outcome.String() }
