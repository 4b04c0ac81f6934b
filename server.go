package consistentring

import (
	"fmt"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
)

// describeServer adds what the server that is being provisioned says about a ring.
func (s *Selection) describeServer(server *caddyhttp.Server, d *cluster.Definition) {
	// Caddy provisions named routes last.
	d.Server, d.InNamedRoute = server.Name(), !slices.ContainsFunc(listedRoutes(server), isUnprovisioned)
	d.Sites = cluster.SiteNames(hostsOf(listedRoutes(server)), server.Listen)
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
