package caddyhost

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

// Policy is a ring as Caddy's selection policy.
type Policy struct {
	Ring proxy.Ring
	// Proxy is nil for a policy that is provisioned outside one.
	Proxy *Proxy
	// Fallback is nil unless one is configured.
	Fallback reverseproxy.Selector
	// Listed is the proxy's own list of upstreams.
	Listed reverseproxy.UpstreamPool
	// Scope has the request placeholders in a dynamic source.
	Scope []string
}

// passVar is the request variable that holds the latest pass.
const passVar = "consistent_ring.exchange"

// pass is a request's way through one ring of one reverse proxy. It is its exchange's proxy.Host.
// Caddy numbers no tries, but hands a retry the same request pointer, and another to forward_auth or handle_errors.
type pass struct {
	proxy.Exchange
	policy *Policy
	// offered is the proxy's pool in the present try.
	offered reverseproxy.UpstreamPool
	// fallback is nil until the ring asks its fallback.
	fallback *fallback
	// loopState is used only in the outermost ring's pass.
	loopState
}

func latestPass(ctx context.Context) *pass {
	p, _ := caddyhttp.GetVar(ctx, passVar).(*pass)
	return p
}

// LatestExchange returns that of the last proxy that has routed a request by a ring, or nil.
func LatestExchange(ctx context.Context) *proxy.Exchange {
	if p := latestPass(ctx); p != nil {
		return &p.Exchange
	}
	return nil
}

// Select returns the upstream for a try. If the ring has something else to tell Caddy, which only
// the transport can do, that is a stand-in. It returns nil if Caddy is to ask again, or may give up by itself.
func (policy *Policy) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	policy.Ring.Revision.Ready()
	p, outer := policy.findPass(r)
	isRetry := p != nil
	var excluded []string
	if outer != nil {
		// The outer ring has narrowed the pool, which must not be taken for a change of membership.
		pool = outer.offered
		excluded = outer.fallback.excluded
	}
	if !isRetry {
		p = policy.newPass(pool, r, w, outer)
	}
	p.offered = pool
	p.beginRound()
	if isRetry && !p.beginRetry() {
		return p.giveUp()
	}

	upstream, reply := p.Route(excluded)
	if reply != nil {
		p.stage = selected
		return StandIn(cmp.Or(reply.Address, noAddress))
	}
	chosen, _ := upstream.(*reverseproxy.Upstream)
	if chosen == nil {
		return p.findNone()
	}
	p.stage = selected
	if p.usesStandIn() {
		return StandIn(chosen.Dial)
	}
	return chosen
}

// findPass returns the request's pass through this ring, or nil before its first try.
// outer is the pass of a ring that is asking this one as its fallback, or nil.
func (policy *Policy) findPass(r *http.Request) (own, outer *pass) {
	for p := latestPass(r.Context()); p != nil && p.HTTP == r; p = p.fallback.innerPass() {
		if p.policy == policy {
			return p, outer
		}
		if p.fallback != nil && p.fallback.isAsked {
			outer = p
		}
	}
	return nil, outer
}

func (policy *Policy) newPass(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter, outer *pass) *pass {
	p := &pass{policy: policy, offered: pool}
	if _, isDiscarded := w.(discardedResponse); isDiscarded {
		w = nil
	}
	if outer != nil {
		outer.fallback.inner = p
		p.Init(&policy.Ring, p, r, w, &outer.Exchange)
		return p
	}
	p.Init(&policy.Ring, p, r, w, nil)
	if latestPass(r.Context()) == nil {
		providePlaceholders(r)
	}
	caddyhttp.SetVar(r.Context(), passVar, p)
	return p
}

// providePlaceholders lets the request's replacer work out the placeholders of its latest pass when it is asked for them.
func providePlaceholders(r *http.Request) {
	repl := ReplacerOf(r.Context())
	if repl == nil {
		return
	}
	repl.Map(func(name string) (any, bool) {
		name, isOurs := strings.CutPrefix(name, proxyPrefix+"ring.")
		if !isOurs {
			return nil, false
		}
		latest := latestPass(r.Context())
		if latest == nil {
			return nil, false
		}
		return latest.Placeholder(name)
	})
}

// Transmit implements proxy.Host.
func (p *pass) Transmit(r *http.Request) proxy.Outcome {
	if p.Backend == nil {
		return p.policy.Proxy.send(r)
	}
	return p.policy.Proxy.sendIfListed(r, p.Pool, p.Backend, p.Upstream.String())
}
