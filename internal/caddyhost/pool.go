package caddyhost

import (
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// maxPoolID is the length beyond which the name of a pool is shortened.
const maxPoolID = 256

// standbyPool is that of the listed upstreams, which take the requests for any name with placeholders that does not resolve.
const standbyPool = "(static)"

// View implements proxy.Host.
func (p *pass) View() *cluster.View {
	revision := p.Ring.Revision
	switch {
	case revision.DNS != nil:
		return p.policy.discover(p.HTTP)
	case revision.Static != nil && p.policy.isListed(p.offered):
		return revision.Listed()
	}
	id := standbyPool
	if p.policy.Scope == nil || !p.policy.isListed(p.offered) {
		id = p.policy.poolID(p.HTTP)
	}
	// A client that hangs up cuts the lookup short, and Caddy hands over what is left of the pool.
	return cluster.ViewOf(revision, id, p.offered, p.Context.Err() == nil)
}

// discover returns the view of a pool that the ring looks up itself, or nil.
func (policy *Policy) discover(r *http.Request) *cluster.View {
	revision := policy.Ring.Revision
	id := policy.poolID(r)
	view := revision.Discovered(r.Context(), id, func() discovery.Expander { return policy.expanderFor(r) })
	if view == nil && id != "" && len(policy.Listed) > 0 {
		return cluster.ViewOf(revision, standbyPool, policy.Listed, true)
	}
	return view
}

// expanderFor returns what fills in a request's placeholders also after that request has ended.
func (policy *Policy) expanderFor(r *http.Request) discovery.Expander {
	own := caddy.NewReplacer()
	if repl := ReplacerOf(r.Context()); repl != nil {
		for _, name := range policy.Scope {
			value, _ := repl.GetString(name)
			own.Set(name, strings.Clone(value))
		}
	}
	return func(text string) string { return own.ReplaceAll(text, "") }
}

// offeredBy returns a discovered pool as Caddy's own source would give it to a policy.
func (policy *Policy) offeredBy(view *cluster.View) reverseproxy.UpstreamPool {
	if view.Directory == nil {
		return policy.Listed
	}
	pool := make(reverseproxy.UpstreamPool, len(view.Offered))
	for i, upstream := range view.Offered {
		pool[i], _ = upstream.(*reverseproxy.Upstream)
	}
	return pool
}

// pool returns the upstreams that the ring's fallback chooses from.
func (p *pass) pool() reverseproxy.UpstreamPool {
	if p.Ring.Revision.DNS == nil {
		return p.offered
	}
	view := p.View()
	if view == nil {
		return nil
	}
	defer view.Release()
	return p.policy.offeredBy(view)
}

// isListed reports whether a pool is the proxy's own list of upstreams.
func (policy *Policy) isListed(pool reverseproxy.UpstreamPool) bool {
	return len(pool) > 0 && len(pool) == len(policy.Listed) && &pool[0] == &policy.Listed[0]
}

// poolID names the pool that a request's placeholders stand for, so that
// another tenant's answer is not taken for a change of membership.
func (policy *Policy) poolID(r *http.Request) string {
	if policy.Scope == nil {
		return ""
	}
	repl := ReplacerOf(r.Context())
	if repl == nil {
		return standbyPool
	}
	values := make([]string, 0, 4)
	for _, name := range policy.Scope {
		value, _ := repl.GetString(name)
		values = append(values, value)
	}
	switch id := strings.ToLower(strings.Join(values, " ")); {
	case id == "":
		return "(empty)"
	case len(id) > maxPoolID:
		return balance.Excerpt(id) + report.FormatHash(ring.NewKey(id).Hash())
	default:
		return id
	}
}
