package caddyhost

import (
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// maxPoolID is the length beyond which the name of a pool is shortened.
const maxPoolID = 256

// View implements proxy.Host. It fills an empty pool with the last known backends, if the source has a grace period.
func (p *pass) View() *cluster.View {
	revision := p.Ring.Revision
	if revision.Static != nil && p.policy.isListed(p.offered) {
		return revision.Listed()
	}
	id := p.policy.poolID(p.offered, p.HTTP)
	// A client that hangs up cuts the lookup short, and Caddy hands over what is left of the pool.
	trusted := p.Context.Err() == nil && !p.usesLastKnown
	if len(p.offered) == 0 && trusted {
		for _, known := range revision.LastKnown(id) {
			if upstream, ok := known.(*reverseproxy.Upstream); ok {
				p.offered = append(p.offered, upstream)
				p.usesLastKnown = true
				trusted = false
			}
		}
	}
	return cluster.ViewOf(revision, id, p.offered, trusted)
}

// isListed reports whether a pool is the proxy's own list of upstreams.
func (policy *Policy) isListed(pool reverseproxy.UpstreamPool) bool {
	return len(pool) > 0 && len(pool) == len(policy.Listed) && &pool[0] == &policy.Listed[0]
}

// poolID names the pool that a request's placeholders stand for, so that
// another tenant's answer is not taken for a change of membership.
func (policy *Policy) poolID(pool reverseproxy.UpstreamPool, r *http.Request) string {
	if policy.Scope == nil {
		return ""
	}
	repl := ReplacerOf(r.Context())
	if repl == nil || policy.isListed(pool) {
		// Caddy hands over the listed upstreams for any name that does not resolve.
		return "(static)"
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
