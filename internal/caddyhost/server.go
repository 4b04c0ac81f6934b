package caddyhost

import (
	"fmt"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
)

// serverOf returns the server that is being provisioned, or nil.
func serverOf(ctx caddy.Context) *caddyhttp.Server {
	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	return server
}

// isInNamedRoute reports whether a server is provisioning its named routes, which it does last.
func isInNamedRoute(server *caddyhttp.Server) bool {
	return !slices.ContainsFunc(listedRoutes(server), isUnprovisioned)
}

// DescribeServer adds what the server that is being provisioned says about a ring. keyHeaders has those that its keys are in.
func DescribeServer(ctx caddy.Context, keyHeaders []string, d *cluster.Definition) {
	server := serverOf(ctx)
	if server == nil {
		return
	}
	d.Server = server.Name()
	d.InNamedRoute = isInNamedRoute(server)
	d.Sites = cluster.SiteNames(hostsOf(listedRoutes(server)), server.Listen)
	droppedUnless := [...]struct {
		mark, option string
		expected     []string
	}{
		{"_", "expected_underscore_headers", server.ExpectedUnderscoreHeaders},
		{".", "expected_dot_headers", server.ExpectedDotHeaders},
	}
	const text = `Caddy drops the request header %s for the %q in its name; add "%[3]s %[1]s" to the global servers options`
	for _, field := range keyHeaders {
		for _, rule := range droppedUnless {
			if strings.Contains(field, rule.mark) && !expects(rule.expected, field) {
				d.NoKeyCause = fmt.Sprintf(text, field, rule.mark, rule.option)
				d.Cautions = append(d.Cautions, d.NoKeyCause)
			}
		}
	}
}

// hostsOf returns the hosts of the route that is being provisioned.
func hostsOf(routes caddyhttp.RouteList) (hosts []string) {
	current := slices.IndexFunc(routes, isUnprovisioned)
	if current < 0 {
		return nil
	}
	for _, matcher := range slices.Concat(routes[current].MatcherSets...) {
		if listed, is := matcher.(*caddyhttp.MatchHost); is {
			hosts = append(hosts, *listed...)
		}
	}
	return hosts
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
