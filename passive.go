package consistentring

import (
	"fmt"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// Caddy's loop has side effects that the ring's own retries must not have: it counts each failure
// against its upstream for passive checks, and it drops the cached DNS answer before each retry.

// hasPassiveChecks reports whether a failed try can make its upstream unhealthy.
func (p *proxy) hasPassiveChecks() bool {
	checks := p.HealthChecks
	return p.CB != nil || checks != nil && checks.Passive != nil && checks.Passive.FailDuration > 0
}

// latencyLimit returns unhealthy_latency, or 0.
func (p *proxy) latencyLimit() time.Duration {
	if checks := p.HealthChecks; checks != nil && checks.Passive != nil && checks.Passive.FailDuration > 0 {
		return time.Duration(checks.Passive.UnhealthyLatency)
	}
	return 0
}

// standIn returns an upstream that has only a dial address, so that nothing which Caddy counts against it matters.
func standIn(dial string) *reverseproxy.Upstream {
	return &reverseproxy.Upstream{Dial: dial, Host: new(reverseproxy.Host)}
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

// wrapSource loads the proxy's dynamic source, which also clears the raw field that Caddy would load it from.
func (p *proxy) wrapSource(ctx caddy.Context) error {
	if p.DynamicUpstreamsRaw == nil {
		return nil
	}
	module, err := ctx.LoadModule(p.Handler, "DynamicUpstreamsRaw")
	if err != nil {
		return fmt.Errorf("loading upstream source module: %w", err)
	}
	p.DynamicUpstreams = upstreamSource{module.(reverseproxy.UpstreamSource), p}
	return nil
}

// upstreamSource is the source that the config asks for, and keeps its cache through the ring's own retries.
type upstreamSource struct {
	reverseproxy.UpstreamSource
	proxy *proxy
}

// ResetCache implements reverseproxy.CachingUpstreamSource.
func (s upstreamSource) ResetCache(r *http.Request) error {
	caching, caches := s.UpstreamSource.(reverseproxy.CachingUpstreamSource)
	if !caches || !s.proxy.limits.AreWritten() {
		return nil
	}
	if e := s.proxy.routed(r); e != nil && e.step.IsOwn {
		return nil
	}
	return caching.ResetCache(r)
}
