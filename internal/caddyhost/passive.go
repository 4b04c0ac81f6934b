package caddyhost

import (
	"context"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

// Caddy's loop has side effects that the ring's own retries must not have: it counts each failure
// against its upstream for passive checks, and it drops the cached DNS answer before each retry.

// passiveChecks returns nil unless the proxy remembers failures.
func (p *Proxy) passiveChecks() *reverseproxy.PassiveHealthChecks {
	if checks := p.HealthChecks; checks != nil && checks.Passive != nil && checks.Passive.FailDuration > 0 {
		return checks.Passive
	}
	return nil
}

// latencyLimit returns unhealthy_latency, or 0.
func (p *Proxy) latencyLimit() time.Duration {
	if checks := p.passiveChecks(); checks != nil {
		return time.Duration(checks.UnhealthyLatency)
	}
	return 0
}

// usesStandIn reports whether the present try has to be kept out of the passive checks, and away from a circuit breaker.
func (p *pass) usesStandIn() bool {
	return p.hasSpentFailures && (p.policy.Proxy.passiveChecks() != nil || p.policy.Proxy.CB != nil)
}

// StandIn returns an upstream that has only a dial address, so that nothing which Caddy counts against it matters.
func StandIn(dial string) *reverseproxy.Upstream {
	return &reverseproxy.Upstream{Dial: dial, Host: new(reverseproxy.Host)}
}

// countOnUpstream has Caddy count one more request in flight on the try's upstream, for which a stand-in takes the
// failures. Only a request can do that, so a subrequest waits in the transport until release is called.
func (p *pass) countOnUpstream() (release func()) {
	ctx, release := context.WithCancel(p.Context)
	c := p.carrierTo(ctx, p.Upstream, true)
	c.send = func(*http.Request) proxy.Outcome { return proxy.Outcome{Response: blankResponse()} } //nolint:bodyclose // It has none.
	c.carry(p.BareRequest(ctx), false)
	return release
}

// blankResponse takes Caddy round its loop in place of an error, which would count as a passive failure.
func blankResponse() *http.Response {
	return &http.Response{Proto: "HTTP/1.1", Header: http.Header{}, Body: http.NoBody}
}

// forgetBlankResponse removes the placeholders that Caddy has set for one.
func forgetBlankResponse(repl *caddy.Replacer) {
	for _, name := range [...]string{"status_code", "status_text", "upstream.latency", "upstream.latency_ms"} {
		repl.Delete(proxyPrefix + name)
	}
}

// upstreamSource is a plugin's dynamic source. It keeps its cache through the ring's own retries.
type upstreamSource struct {
	reverseproxy.UpstreamSource
	proxy *Proxy
}

// ResetCache implements reverseproxy.CachingUpstreamSource.
func (s upstreamSource) ResetCache(r *http.Request) error {
	caching, caches := s.UpstreamSource.(reverseproxy.CachingUpstreamSource)
	if !caches || !s.proxy.Limits.AreWritten() {
		return nil
	}
	if ours := s.proxy.passOf(r); ours != nil && ours.isOwnRetry {
		return nil
	}
	return caching.ResetCache(r)
}
