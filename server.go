package consistentring

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// describeServer adds what the server that is being provisioned says about a ring.
func (s *Selection) describeServer(server *caddyhttp.Server, d *cluster.Definition) {
	// Caddy provisions named routes last.
	d.Server, d.InNamedRoute = server.Name(), !slices.ContainsFunc(listedRoutes(server), isUnprovisioned)
	for _, field := range s.keys.Headers() {
		for _, rule := range [...]struct {
			mark, option string
			expected     []string
		}{{"_", "expected_underscore_headers", server.ExpectedUnderscoreHeaders}, {".", "expected_dot_headers", server.ExpectedDotHeaders}} {
			if strings.Contains(field, rule.mark) && !expects(rule.expected, field) {
				caution := fmt.Sprintf(`Caddy drops the request header %s for the %q in its name; add "%[3]s %[1]s" to the global servers options`, field, rule.mark, rule.option)
				d.Cautions, d.NoKeyCause = append(d.Cautions, caution), caution
			}
		}
	}
}

// scope is a server, or a subroute in it.
type scope struct {
	server   *caddyhttp.Server
	subroute *caddyhttp.Subroute
}

// scopesOf returns those that the module being provisioned is in, the innermost last.
func scopesOf(ctx caddy.Context) []scope {
	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	scopes := []scope{{server: server}}
	for _, module := range ctx.Modules() {
		if subroute, is := module.(*caddyhttp.Subroute); is {
			scopes = append(scopes, scope{server, subroute})
		}
	}
	return scopes
}

// cautionOfCutBodies is for a body that the ring has begun to read, and that a proxy for errors would then get only the rest of.
func (s *Selection) cautionOfCutBodies(ctx caddy.Context, server *caddyhttp.Server, d *cluster.Definition) {
	inErrorRoutes := !d.InNamedRoute && !slices.ContainsFunc(server.Routes, isUnprovisioned)
	if inErrorRoutes || !slices.ContainsFunc(s.keys.Sources, source.Source.InBody) {
		return
	}
	exposed, covered := false, d.InNamedRoute && len(s.generation.learnedIn) > 0
	for _, in := range scopesOf(ctx) {
		errorRoutes := server.Errors
		if in.subroute != nil {
			errorRoutes = in.subroute.Errors
		}
		exposed, covered = exposed || errorRoutes != nil && hasProxy(errorRoutes.Routes), covered || s.generation.learnedIn[in]
	}
	const cut = "if this proxy fails, one in handle_errors gets only a part of the request's body"
	if exposed && s.buffersBodies {
		d.Cautions = append(d.Cautions, cut+", because this one buffers requests; remove request_buffers, or list the spare as a backup of the ring")
	} else if exposed && !covered {
		d.Cautions = append(d.Cautions, cut+`, because the ring has read the key from it; add "ring_learn" to the site, which keeps the body whole`)
	}
}

// Caddy clears a route's raw handlers when it is done with them.
func isUnprovisioned(r caddyhttp.Route) bool { return r.HandlersRaw != nil }

func hasProxy(routes caddyhttp.RouteList) bool {
	return slices.ContainsFunc(routes, func(r caddyhttp.Route) bool {
		return slices.ContainsFunc(r.HandlersRaw, func(raw json.RawMessage) bool { return bytes.Contains(raw, []byte(`"reverse_proxy"`)) }) ||
			slices.ContainsFunc(r.Handlers, func(h caddyhttp.MiddlewareHandler) bool {
				_, isProxy := h.(*reverseproxy.Handler)
				subroute, isSubroute := h.(*caddyhttp.Subroute)
				return isProxy || isSubroute && hasProxy(subroute.Routes)
			})
	})
}

func listedRoutes(server *caddyhttp.Server) caddyhttp.RouteList {
	if server.Errors == nil {
		return server.Routes
	}
	return slices.Concat(server.Routes, server.Errors.Routes)
}

func expects(patterns []string, field string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		prefix, wildcard := strings.CutSuffix(strings.ToLower(pattern), "*")
		return strings.EqualFold(pattern, field) || wildcard && strings.HasPrefix(strings.ToLower(field), prefix)
	})
}
