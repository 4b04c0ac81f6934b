package consistentring

import (
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/state"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// passesVar is the request variable that holds the first pass.
const passesVar = "consistent_ring.passes"

// pass is one policy's record of one trip through a proxy, with all its attempts.
// Caddy gives Select no attempt number, but hands the same request pointer to
// every attempt of a pass, and another to forward_auth or handle_errors.
type pass struct {
	policy  *Selection
	request *http.Request
	// key is read once, since a retry carries the last attempt's header_up edits.
	key ring.Key
	// tried is a pointer to keep the record small for the many requests without a retry.
	tried *[]string

	// The latest attempt.
	view     *state.View
	selected *reverseproxy.Upstream
	owner    int32
	outcome  balance.Outcome

	// next links the passes of one client request. On the first, latest is the one that selected last.
	next, latest *pass
}

// passOf returns the record for this attempt, which notes the one before as failed.
func (s *Selection) passOf(r *http.Request) *pass {
	ctx := r.Context()
	vars, _ := ctx.Value(caddyhttp.VarsCtxKey).(map[string]any)
	first, _ := vars[passesVar].(*pass)
	for p := first; p != nil; p = p.next {
		if p.policy == s && p.request == r {
			if p.selected != nil {
				p.tried = new(append(p.triedSoFar(), p.selected.Dial))
			}
			s.ring.CountRetry(p.outcome)
			first.latest = p
			return p
		}
	}
	p := &pass{policy: s, request: r, key: ring.NewKey(s.keys.Read(r))}
	if first != nil {
		p.next, first.next, first.latest = first.next, p, p
		return p
	}
	p.latest = p
	if vars != nil {
		vars[passesVar] = p
	}
	if repl, ok := ctx.Value(caddy.ReplacerCtxKey).(*caddy.Replacer); ok {
		repl.Map(p.placeholder)
	}
	return p
}

func (p *pass) triedSoFar() []string {
	if p.tried == nil {
		return nil
	}
	return *p.tried
}

// placeholder works a value out only when it is asked for.
func (p *pass) placeholder(name string) (any, bool) {
	name, ours := strings.CutPrefix(name, "http.reverse_proxy.ring.")
	if !ours {
		return nil, false
	}
	p = p.latest
	placed := p.view != nil && p.owner != ring.None
	switch {
	case name == "reason":
		return p.outcome.String(), true
	case name == "key_hash" && p.key.Text() != "":
		return state.FormatHash(p.key.Hash()), true
	case name == "owner" && placed:
		return p.view.Table.Addresses[p.owner], true
	case name == "replicas" && placed:
		return strings.Join(p.view.Table.Preferred(p.key, p.view.Balancer.Replicas), ","), true
	}
	return "", name == "key_hash" || name == "owner" || name == "replicas"
}

// String keeps the key out of anything that prints a request's variables.
func (p *pass) String() string { return p.latest.outcome.String() }
