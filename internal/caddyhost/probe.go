package caddyhost

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

const (
	probeUserAgent = "caddy-consistent-ring"
	// defaultCheckInterval is Caddy's default health_interval.
	defaultCheckInterval = 30 * time.Second
	// maxCheckedBody is how much of a response is searched for health_body, unless the config has a max_size.
	maxCheckedBody = 1 << 20
	maxRedirects   = 10
)

// prober sends a ring's probes through its proxy's transport and header_up.
type prober struct {
	proxy  *Proxy
	server *caddyhttp.Server
	// check is the operator's health check, or nil for the ring's own probe.
	check *healthCheck
}

// healthCheck is a copy of the options of active checks, since Caddy goes on to edit its own.
type healthCheck struct {
	reverseproxy.ActiveHealthChecks
	uri *url.URL
	// body is nil without health_body.
	body *regexp.Regexp
}

// NewProbes returns the way in which a ring of this proxy probes its backends.
func (p *Proxy) NewProbes(ctx caddy.Context) (*route.Probes, error) {
	sender := &prober{proxy: p, server: cmp.Or(serverOf(ctx), new(caddyhttp.Server))}
	probes := &route.Probes{Send: sender.send, Silence: route.DefaultSilence}
	if transport, isHTTP := p.transport.(*reverseproxy.HTTPTransport); isHTTP {
		probes.ResponseTimeout = time.Duration(transport.ResponseHeaderTimeout)
	}
	if p.HealthChecks == nil || p.HealthChecks.Active == nil || !p.HealthChecks.Active.IsEnabled() {
		return probes, nil
	}
	check := &healthCheck{ActiveHealthChecks: *p.HealthChecks.Active}
	var err error
	uri := cmp.Or(check.URI, check.Path, "/") //nolint:staticcheck // Caddy still takes health_path.
	if check.uri, err = url.Parse(uri); err != nil {
		return nil, fmt.Errorf("health_uri: %w", err)
	}
	if check.ExpectBody != "" {
		if check.body, err = regexp.Compile(check.ExpectBody); err != nil {
			return nil, fmt.Errorf("health_body: %w", err)
		}
	}
	sender.check = check
	probes.Silence = max(probes.Silence, time.Duration(check.Timeout))
	if p.DynamicUpstreamsRaw != nil {
		// Caddy runs no active checks on a dynamic pool.
		probes.Interval = cmp.Or(time.Duration(check.Interval), defaultCheckInterval)
	}
	return probes, nil
}

// send is route.Probes.Send.
func (p *prober) send(ctx context.Context, address string, site backend.Site) (backend.ProbeResult, int) {
	// This closes the response, and with it the connection: some servers send a body after HEAD.
	ctx, cancel := context.WithCancel(context.WithValue(ctx, caddyhttp.ServerCtxKey, p.server))
	defer cancel()
	if p.check != nil {
		return p.runCheck(ctx, address)
	}
	// The query keeps a cache from answering.
	target := &url.URL{Path: "/", RawQuery: "ring-probe=" + rand.Text()}
	c := p.carrierTo(address)
	c.rewrite = p.proxy.probeRewrite()
	c.vars["root"] = site.Root
	o := c.carry(newProbeRequest(ctx, http.MethodHead, target, cmp.Or(site.Host, hostOf(address))), true)
	if o.Err != nil {
		return resultOfError(ctx, o), 0
	}
	// 501 and 505 are how a working server says that it does not know HEAD, or this version of HTTP.
	status := o.Status()
	if status < http.StatusInternalServerError || status == http.StatusNotImplemented || status == http.StatusHTTPVersionNotSupported {
		return backend.Passed, status
	}
	return backend.Failed, status
}

// probeRewrite returns what takes the ring's own probe to where a client's request for / would go, or nil.
func (p *Proxy) probeRewrite() *rewrite.Rewrite {
	switch {
	case p.Rewrite != nil:
		own := *p.Rewrite
		own.Method = ""
		return &own
	case p.IsFastCGI:
		// This is the default of php_fastcgi. Without a script, php-fpm would answer by itself.
		return &rewrite.Rewrite{URI: "/index.php"}
	}
	return nil
}

func newProbeRequest(ctx context.Context, method string, target *url.URL, host string) *http.Request {
	r := &http.Request{
		Method:     method,
		URL:        target,
		RequestURI: target.RequestURI(),
		Host:       host,
		Proto:      "HTTP/1.1",
		ProtoMajor: 1,
		ProtoMinor: 1,
		Header:     http.Header{"User-Agent": {probeUserAgent}},
		Close:      true,
		// proxy_protocol and FastCGI have to name some client.
		RemoteAddr: "127.0.0.1:0",
	}
	return r.WithContext(ctx)
}

// hostOf returns a Host header for a dial address.
func hostOf(address string) string {
	parsed, err := caddy.ParseNetworkAddress(caddy.NewReplacer().ReplaceAll(address, ""))
	if err != nil || parsed.IsUnixNetwork() || parsed.IsFdNetwork() {
		return "localhost"
	}
	return parsed.JoinHostPort(0)
}

// carrierTo sends a probe to a stand-in, so that it is no load and counts for nothing in passive checks.
func (p *prober) carrierTo(address string) *carrier {
	c := p.proxy.newCarrier(StandIn(address))
	c.isProbe = true
	return c
}

func resultOfError(ctx context.Context, o proxy.Outcome) backend.ProbeResult {
	if o.TimedOut || ctx.Err() != nil {
		return backend.Unanswered
	}
	return backend.Undecided
}

// runCheck sends the operator's health check, and judges it as Caddy would.
func (p *prober) runCheck(ctx context.Context, address string) (backend.ProbeResult, int) {
	check := p.check
	dial := check.dialFor(address)
	// Caddy's own check has the backend's address as its Host, and that is what the operator has tried it with.
	host := hostOf(dial)
	target := &url.URL{Path: check.uri.Path, RawQuery: check.uri.RawQuery}
	for redirects := 0; ; redirects++ {
		o := p.carrierTo(dial).carry(check.newRequest(ctx, target, address, host), true)
		if o.Err != nil {
			return resultOfError(ctx, o), 0
		}
		next, err := target.Parse(o.Response.Header.Get("Location"))
		isRedirect := o.Status()/100 == 3 && o.Response.Header["Location"] != nil && err == nil
		if !isRedirect || !check.FollowRedirects || redirects == maxRedirects {
			return check.judge(o.Response), o.Status()
		}
		// A probe is about one backend, and so follows a redirect only there.
		target = &url.URL{Path: next.Path, RawQuery: next.RawQuery}
	}
}

// dialFor returns where the check of a backend goes, by health_upstream and health_port.
func (c *healthCheck) dialFor(address string) string {
	if c.Upstream != "" {
		return c.Upstream
	}
	host, _, err := net.SplitHostPort(hostOf(address))
	switch {
	case c.Port == 0:
		return address
	case err != nil:
		host = "localhost"
	}
	return net.JoinHostPort(host, strconv.Itoa(c.Port))
}

func (c *healthCheck) newRequest(ctx context.Context, target *url.URL, address, host string) *http.Request {
	r := newProbeRequest(ctx, cmp.Or(c.Method, http.MethodGet), target, host)
	repl := caddy.NewReplacer()
	repl.Set("http.reverse_proxy.active.target_upstream", address)
	for field, lines := range c.Headers {
		field = http.CanonicalHeaderKey(repl.ReplaceAll(field, ""))
		r.Header.Del(field)
		for _, line := range lines {
			r.Header.Add(field, repl.ReplaceKnown(line, ""))
		}
	}
	r.Host = cmp.Or(r.Header.Get("Host"), host)
	r.Header.Del("Host")
	if c.Body != "" {
		body := repl.ReplaceKnown(c.Body, "")
		r.Body = io.NopCloser(strings.NewReader(body))
		r.ContentLength = int64(len(body))
	}
	return r
}

func (c *healthCheck) judge(response *http.Response) backend.ProbeResult {
	if !caddyhttp.StatusCodeMatches(response.StatusCode, cmp.Or(c.ExpectStatus, 2)) {
		return backend.Failed
	}
	if c.body == nil {
		return backend.Passed
	}
	text, err := io.ReadAll(io.LimitReader(response.Body, cmp.Or(c.MaxSize, maxCheckedBody)))
	if err != nil || !c.body.Match(text) {
		return backend.Failed
	}
	return backend.Passed
}
