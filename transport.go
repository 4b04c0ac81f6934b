package consistentring

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"math"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"slices"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// proxy is a reverse proxy whose transport is wrapped. All rings of one proxy share it.
type proxy struct {
	*reverseproxy.Handler
	// inner is the transport that the config asks for.
	inner http.RoundTripper
	retries
	log *zap.Logger
	// retired reports whether the proxy's config has ended.
	retired func() bool
	// mayHandshake is set for an HTTP transport with TLS, and namesByRequest if its tls_server_name has a request's placeholder.
	mayHandshake, namesByRequest bool
	// hasSpare is set if a proxy in handle_errors may get the requests that fail here, and sealsBodies if their bodies cannot be restored for it.
	hasSpare, sealsBodies bool
	// placeholders has those that the proxy may need for a request.
	placeholders []string
	// keepsSockets is set if the ring, and not Caddy, closes sockets after a reload.
	keepsSockets bool
}

// wrapTransport lets the policy see how each attempt ends, of which Caddy tells it nothing. A client trace
// would not do: FastCGI has none, and its hooks run on another goroutine, where no cookie can be set safely.
func wrapTransport(ctx caddy.Context, parent *reverseproxy.Handler) (p *proxy, isNew bool, err error) {
	switch wrapped := parent.Transport.(type) {
	case watchedHTTP:
		return wrapped.proxy, false, nil
	case watchedOther:
		return wrapped.proxy, false, nil
	case nil:
		// Caddy would make this once the policy is provisioned.
		standard := new(reverseproxy.HTTPTransport)
		if err := standard.Provision(ctx); err != nil {
			return nil, false, fmt.Errorf("provisioning default transport: %w", err)
		}
		parent.Transport = standard
	}
	p = &proxy{Handler: parent, inner: parent.Transport, log: ctx.Logger(), retired: func() bool { return ctx.Err() != nil }}
	p.placeholders = requestPlaceholders(slices.Concat(caddyconfig.JSON(parent.Headers, nil), caddyconfig.JSON(parent.Upstreams, nil), caddyconfig.JSON(p.inner, nil), parent.DynamicUpstreamsRaw))
	if transport, isHTTP := p.inner.(*reverseproxy.HTTPTransport); isHTTP {
		p.mayHandshake = transport.TLS != nil
		p.namesByRequest = p.mayHandshake && variesByRequest(transport.TLS.ServerName)
		parent.Transport = watchedHTTP{transport, p}
	} else {
		// FastCGI reads these without naming them in its config.
		p.placeholders = append(p.placeholders, "http.matchers.file.remainder", "http.auth.user.id")
		parent.Transport = watchedOther{passedOn{p.inner}, p}
	}
	return p, true, nil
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
	plain := func(ctx context.Context) (net.Conn, error) {
		return dial(ctx, address.Network, address.JoinHostPort(0))
	}
	// With proxy_protocol, a backend expects that header before any handshake.
	if !p.mayHandshake || p.namesByRequest || transport.ProxyProtocol != "" || sampleFor(transport, address).URL.Scheme != "https" {
		return plain
	}
	config := transport.Transport.TLSClientConfig.Clone()
	if config == nil {
		config = new(tls.Config)
	}
	config.ServerName = cmp.Or(caddy.NewReplacer().ReplaceAll(config.ServerName, ""), address.Host)
	return withHandshake(plain, config)
}

// withHandshake keeps a backend with a bad certificate from passing for one that is back.
func withHandshake(dial backend.Dialer, config *tls.Config) backend.Dialer {
	return func(ctx context.Context) (net.Conn, error) {
		conn, err := dial(ctx)
		if err != nil {
			return nil, err
		}
		secure := tls.Client(conn, config)
		if err := secure.HandshakeContext(ctx); err != nil {
			_ = conn.Close()
			return nil, err
		}
		return secure, nil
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
	via, err := transport.Transport.Proxy(sampleFor(transport, address))
	return via != nil || err != nil
}

// sampleFor returns a request to an address, with the scheme that the transport would use.
func sampleFor(transport *reverseproxy.HTTPTransport, address caddy.NetworkAddress) *http.Request {
	sample := &http.Request{URL: &url.URL{Host: address.JoinHostPort(0)}, Header: http.Header{}}
	sample = sample.WithContext(context.WithValue(context.Background(), caddy.ReplacerCtxKey, caddy.NewReplacer()))
	transport.SetScheme(sample)
	return sample
}

// send is the transport's RoundTrip, and also reports whether a handshake has failed, so that nothing was written.
// Only a trace can tell that, since a connection may end with the same error before and after.
func (p *proxy) send(r *http.Request) (o outcome) {
	if !p.mayHandshake {
		o.response, o.err = p.inner.RoundTrip(r) //nolint:bodyclose // The caller hands it on or closes it.
		return o
	}
	var connecting atomic.Bool
	trace := &httptrace.ClientTrace{
		GetConn: func(string) { connecting.Store(true) },
		GotConn: func(httptrace.GotConnInfo) { connecting.Store(false) },
	}
	o.response, o.err = p.inner.RoundTrip(r.WithContext(httptrace.WithClientTrace(r.Context(), trace))) //nolint:bodyclose // The same.
	o.failedHandshake = o.err != nil && connecting.Load() && !isDialError(o.err)
	return o
}

// watchedHTTP has every method of Caddy's transport, also those that a later Caddy may ask for.
type watchedHTTP struct {
	*reverseproxy.HTTPTransport
	proxy *proxy
}

func (t watchedHTTP) RoundTrip(r *http.Request) (*http.Response, error) {
	return t.proxy.roundTrip(r)
}

type watchedOther struct {
	passedOn
	proxy *proxy
}

func (t watchedOther) RoundTrip(r *http.Request) (*http.Response, error) {
	return t.proxy.roundTrip(r)
}

// passedOn passes on the questions that Caddy asks a transport once the policy is provisioned.
type passedOn struct{ inner http.RoundTripper }

func (t passedOn) RequiresContentLength() bool {
	inner, asks := t.inner.(reverseproxy.ContentLengthRequiredTransport)
	return asks && inner.RequiresContentLength()
}

func (t passedOn) ProxyProtocolEnabled() bool {
	inner, asks := t.inner.(reverseproxy.ProxyProtocolTransport)
	return asks && inner.ProxyProtocolEnabled()
}

func (t passedOn) RequestHeaderOps() *headers.HeaderOps {
	if inner, asks := t.inner.(reverseproxy.RequestHeaderOpsTransport); asks {
		return inner.RequestHeaderOps()
	}
	return nil
}

func (t passedOn) OverrideHealthCheckScheme(base *url.URL, port string) {
	if inner, asks := t.inner.(reverseproxy.HealthCheckSchemeOverriderTransport); asks {
		inner.OverrideHealthCheckScheme(base, port)
	}
}
