package consistentring

import (
	"context"
	"fmt"
	"math"
	"net"
	"net/http"
	"net/url"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// proxy is a reverse proxy whose transport is wrapped. All rings of one proxy share it.
type proxy struct {
	*reverseproxy.Handler
	// inner is the transport that the config asks for.
	inner http.RoundTripper
	retries
	// hasSpare is set if a proxy in handle_errors may get the requests that fail here, and sealsBodies if their bodies cannot be restored for it.
	hasSpare, sealsBodies bool
	// placeholders has those that the proxy may need for a request.
	placeholders []string
	// keepsSockets is set if the ring, and not Caddy, closes sockets after a reload.
	keepsSockets bool
}

// wrapTransport lets the policy see how each attempt ends, of which Caddy tells it nothing. A client trace
// would not do: FastCGI has none, and its hooks run on another goroutine, where no cookie can be set safely.
func wrapTransport(ctx caddy.Context, parent *reverseproxy.Handler) (*proxy, error) {
	switch wrapped := parent.Transport.(type) {
	case watchedHTTP:
		return wrapped.proxy, nil
	case watchedOther:
		return wrapped.proxy, nil
	case nil:
		// Caddy would make this once the policy is provisioned.
		standard := new(reverseproxy.HTTPTransport)
		if err := standard.Provision(ctx); err != nil {
			return nil, fmt.Errorf("provisioning default transport: %w", err)
		}
		parent.Transport = standard
	}
	p := &proxy{Handler: parent, inner: parent.Transport}
	p.matched = len(parent.LoadBalancing.RetryMatchRaw) > 0
	p.placeholders = requestPlaceholders(slices.Concat(caddyconfig.JSON(parent.Headers, nil), caddyconfig.JSON(parent.Upstreams, nil), caddyconfig.JSON(p.inner, nil), parent.DynamicUpstreamsRaw))
	if transport, isHTTP := p.inner.(*reverseproxy.HTTPTransport); isHTTP {
		parent.Transport = watchedHTTP{transport, p}
	} else {
		parent.Transport = watchedOther{p.inner, p}
	}
	return p, nil
}

// keepSockets keeps Caddy from closing the proxy's sockets at a reload, unless the operator has said when.
func (p *proxy) keepSockets() {
	if p.StreamCloseDelay == 0 {
		p.StreamCloseDelay, p.keepsSockets = math.MaxInt64, true
	}
}

// dialer returns nil if a plain connection to an upstream would say nothing about the backend.
func (p *proxy) dialer(upstream string) backend.Dialer {
	address, err := caddy.ParseNetworkAddress(caddy.NewReplacer().ReplaceAll(upstream, ""))
	if err != nil || variesByRequest(upstream) {
		return nil
	}
	dial := new(net.Dialer).DialContext
	transport, isHTTP := p.inner.(*reverseproxy.HTTPTransport)
	own, dials := p.inner.(contextDialer)
	switch {
	case dials:
		dial = own.DialContext
	case !isHTTP && caddy.GetModuleID(p.inner) == "http.reverse_proxy.transport.fastcgi":
	case !isHTTP, slices.Contains(transport.Versions, "3"), isForwarded(transport, address):
		return nil
	case transport.ProxyProtocol == "":
		dial = transport.Transport.DialContext
	case transport.Resolver != nil:
		// Only the transport's own dialer knows the resolvers, and with proxy_protocol that needs a client to speak of.
		return nil
	}
	return func(ctx context.Context) (net.Conn, error) {
		return dial(ctx, address.Network, address.JoinHostPort(0))
	}
}

// contextDialer is a plugin's transport that says how to reach its backends.
type contextDialer interface {
	DialContext(ctx context.Context, network, address string) (net.Conn, error)
}

// isForwarded reports whether requests reach an address through a forward proxy.
func isForwarded(transport *reverseproxy.HTTPTransport, address caddy.NetworkAddress) bool {
	if transport.Transport.Proxy == nil || address.IsUnixNetwork() {
		return false
	}
	sample := &http.Request{URL: &url.URL{Host: address.JoinHostPort(0)}, Header: http.Header{}}
	ctx := context.WithValue(context.Background(), caddy.ReplacerCtxKey, caddy.NewReplacer())
	sample = sample.WithContext(ctx)
	transport.SetScheme(sample)
	via, err := transport.Transport.Proxy(sample)
	return via != nil || err != nil
}

// watchedHTTP has every method of Caddy's transport, also those that a later Caddy may ask for.
type watchedHTTP struct {
	*reverseproxy.HTTPTransport
	proxy *proxy
}

func (t watchedHTTP) RoundTrip(r *http.Request) (*http.Response, error) {
	return t.proxy.roundTrip(r)
}

// watchedOther passes on the questions that Caddy asks a transport once the policy is provisioned.
type watchedOther struct {
	inner http.RoundTripper
	proxy *proxy
}

func (t watchedOther) RoundTrip(r *http.Request) (*http.Response, error) {
	return t.proxy.roundTrip(r)
}

func (t watchedOther) RequiresContentLength() bool {
	inner, asks := t.inner.(reverseproxy.ContentLengthRequiredTransport)
	return asks && inner.RequiresContentLength()
}

func (t watchedOther) ProxyProtocolEnabled() bool {
	inner, asks := t.inner.(reverseproxy.ProxyProtocolTransport)
	return asks && inner.ProxyProtocolEnabled()
}

func (t watchedOther) RequestHeaderOps() *headers.HeaderOps {
	if inner, asks := t.inner.(reverseproxy.RequestHeaderOpsTransport); asks {
		return inner.RequestHeaderOps()
	}
	return nil
}

func (t watchedOther) OverrideHealthCheckScheme(base *url.URL, port string) {
	if inner, asks := t.inner.(reverseproxy.HealthCheckSchemeOverriderTransport); asks {
		inner.OverrideHealthCheckScheme(base, port)
	}
}
