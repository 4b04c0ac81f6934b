package caddyhost

import (
	"errors"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// wrapTransport lets the ring see how each try ends, of which Caddy tells a policy nothing. A client trace
// would not do: FastCGI has none, and its hooks run on another goroutine, where no cookie can be set safely.
func (p *Proxy) wrapTransport() {
	transport, isHTTP := p.transport.(*reverseproxy.HTTPTransport)
	if !isHTTP {
		// FastCGI reads these without naming them in its config.
		p.placeholders = append(p.placeholders, "http.matchers.file.remainder", "http.auth.user.id")
		p.Transport = wrappedOther{optionalMethods{p.transport}, p}
		return
	}
	p.usesTLS = transport.TLS != nil
	p.namesByRequest = p.usesTLS && VariesByRequest(transport.TLS.ServerName)
	p.Transport = wrappedHTTP{transport, p}
}

// proxyOf returns nil for a reverse proxy whose transport is not wrapped.
func proxyOf(handler *reverseproxy.Handler) *Proxy {
	switch wrapped := handler.Transport.(type) {
	case wrappedHTTP:
		return wrapped.proxy
	case wrappedOther:
		return wrapped.proxy
	}
	return nil
}

// roundTrip also carries health checks, and tries that another policy has routed.
func (p *Proxy) roundTrip(r *http.Request) (*http.Response, error) {
	ours := p.passOf(r)
	if ours != nil && (ours.stage == selected || ours.stage == givingUp) {
		return ours.roundTrip(r)
	}
	if ours != nil {
		ours.stage = overtaken
	}
	began := time.Now()
	response, err := p.transport.RoundTrip(r)
	if !p.ownsLoop {
		return response, err
	}
	// The operator has asked for no retries, so Caddy must not use those that the ring has given it.
	if err == nil && ReplacerOf(r.Context()) != nil && p.rejects(r, response, time.Since(began)) {
		markRejected(response)
	}
	return response, final(err)
}

// sendIfListed is send for a backend of a pool. One whose address may have passed to another program counts as refusing.
func (p *Proxy) sendIfListed(r *http.Request, pool *route.Pool, b *backend.Backend, address string) proxy.Outcome {
	err := pool.AwaitListing(r.Context(), b, address)
	if err == nil {
		return p.send(r)
	}
	if r.Body != nil {
		_ = r.Body.Close()
	}
	return proxy.Outcome{Err: reverseproxy.NewDialError(err), Unsent: true, TimedOut: proxy.IsTimeout(err)}
}

// send is the RoundTrip of the transport that the config asks for.
func (p *Proxy) send(r *http.Request) (o proxy.Outcome) {
	watch := p.watchConnections(r)
	o.Response, o.Err = p.transport.RoundTrip(r) //nolint:bodyclose // The caller hands it on or closes it.
	if o.Err == nil {
		return o
	}
	o.TimedOut = proxy.IsTimeout(o.Err)
	isDial := isDialError(o.Err)
	if isDial {
		// Such an error cannot be unwrapped.
		o.TimedOut = strings.HasSuffix(o.Err.Error(), "i/o timeout") || strings.HasSuffix(o.Err.Error(), "timed out")
	}
	isHandshake := !isDial && p.usesTLS && watch != nil && watch.isConnecting.Load()
	// If a kept connection ends with no response, Go sends some requests again by itself. What has failed is then only its second attempt.
	mayHaveArrived := watch != nil && watch.hadConnection.Load() && isResentByGo(r)
	o.Unsent = (isDial || isHandshake) && !mayHaveArrived
	// Go does not export this error.
	o.MetClosedConnection = o.Err.Error() == "http: server closed idle connection"
	o.Blameless = isHandshake && p.namesByRequest
	return o
}

// isResentByGo reports whether Go's HTTP client sends a request again that may have arrived.
func isResentByGo(r *http.Request) bool {
	if r.Body != nil && r.Body != http.NoBody {
		return false
	}
	switch r.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	return r.Header["Idempotency-Key"] != nil || r.Header["X-Idempotency-Key"] != nil
}

// connectionWatch has what a request's trace has said of its connections.
type connectionWatch struct{ isConnecting, hadConnection atomic.Bool }

// watchConnections adds to the trace that Caddy makes for each try. It returns nil for a request that has none.
// Only a trace can tell whether a request was written, since a connection may end with the same error before and after that.
func (p *Proxy) watchConnections(r *http.Request) *connectionWatch {
	trace := httptrace.ContextClientTrace(r.Context())
	if trace == nil {
		return nil
	}
	watch := new(connectionWatch)
	gotConn := trace.GotConn
	trace.GotConn = func(info httptrace.GotConnInfo) {
		watch.isConnecting.Store(false)
		watch.hadConnection.Store(true)
		if gotConn != nil {
			gotConn(info)
		}
	}
	if !p.usesTLS {
		return watch
	}
	getConn := trace.GetConn
	trace.GetConn = func(address string) {
		watch.isConnecting.Store(true)
		if getConn != nil {
			getConn(address)
		}
	}
	return watch
}

func isDialError(err error) bool {
	_, is := errors.AsType[reverseproxy.DialError](err)
	return is
}

// wrappedHTTP has every method of Caddy's transport, also those that a later Caddy may ask for.
type wrappedHTTP struct {
	*reverseproxy.HTTPTransport
	proxy *Proxy
}

func (t wrappedHTTP) RoundTrip(r *http.Request) (*http.Response, error) { return t.proxy.roundTrip(r) }

// wrappedOther is for any other transport.
type wrappedOther struct {
	optionalMethods
	proxy *Proxy
}

func (t wrappedOther) RoundTrip(r *http.Request) (*http.Response, error) { return t.proxy.roundTrip(r) }

// optionalMethods passes on the questions that Caddy asks a transport once the policy is provisioned.
type optionalMethods struct{ inner http.RoundTripper }

func (t optionalMethods) RequiresContentLength() bool {
	inner, asks := t.inner.(reverseproxy.ContentLengthRequiredTransport)
	return asks && inner.RequiresContentLength()
}

func (t optionalMethods) ProxyProtocolEnabled() bool {
	inner, asks := t.inner.(reverseproxy.ProxyProtocolTransport)
	return asks && inner.ProxyProtocolEnabled()
}

func (t optionalMethods) RequestHeaderOps() *headers.HeaderOps {
	if inner, asks := t.inner.(reverseproxy.RequestHeaderOpsTransport); asks {
		return inner.RequestHeaderOps()
	}
	return nil
}

func (t optionalMethods) OverrideHealthCheckScheme(base *url.URL, port string) {
	if inner, asks := t.inner.(reverseproxy.HealthCheckSchemeOverriderTransport); asks {
		inner.OverrideHealthCheckScheme(base, port)
	}
}
