package consistentring

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/affinity"
)

// watchTransport lets the policy see how each attempt ends, of which Caddy tells it nothing. A client trace
// would not do: FastCGI has none, and its hooks run on another goroutine, where no cookie can be set safely.
func watchTransport(ctx caddy.Context, parent *reverseproxy.Handler) error {
	switch transport := parent.Transport.(type) {
	case watchedHTTP, watchedOther:
	case nil:
		// Caddy would make this once the policy is provisioned.
		standard := new(reverseproxy.HTTPTransport)
		if err := standard.Provision(ctx); err != nil {
			return fmt.Errorf("provisioning default transport: %w", err)
		}
		parent.Transport = watchedHTTP{standard}
	case *reverseproxy.HTTPTransport:
		parent.Transport = watchedHTTP{transport}
	default:
		parent.Transport = watchedOther{transport}
	}
	return nil
}

// watchedHTTP has every method of Caddy's transport, also those that a later Caddy may ask for.
type watchedHTTP struct{ *reverseproxy.HTTPTransport }

func (t watchedHTTP) RoundTrip(r *http.Request) (*http.Response, error) {
	return roundTrip(t.HTTPTransport, r, func() affinity.Dialer { return t.dialer(r) })
}

// dialer returns nil if a plain connection would say nothing about the backend.
func (t watchedHTTP) dialer(r *http.Request) affinity.Dialer {
	if proxy := t.Transport.Proxy; proxy != nil {
		if via, err := proxy(r); via != nil || err != nil {
			return nil
		}
	}
	switch {
	case slices.Contains(t.Versions, "3"):
		return nil
	case t.ProxyProtocol == "":
		return dialerOf(r, t.Transport.DialContext)
	case t.Resolver == nil:
		// The transport's own dialer needs a client to speak of.
		return dialerOf(r, new(net.Dialer).DialContext)
	}
	return nil
}

func dialerOf(r *http.Request, dial func(ctx context.Context, network, address string) (net.Conn, error)) affinity.Dialer {
	info, known := reverseproxy.GetDialInfo(r.Context())
	// An address that a request has filled in says nothing about the backend for other requests.
	if !known || requestPlaceholders([]byte(info.Upstream.Dial)) != nil {
		return nil
	}
	return func(ctx context.Context) (net.Conn, error) { return dial(ctx, info.Network, info.Address) }
}

// watchedOther passes on the questions that Caddy asks a transport once the policy is provisioned.
type watchedOther struct{ inner http.RoundTripper }

func (t watchedOther) RoundTrip(r *http.Request) (*http.Response, error) {
	return roundTrip(t.inner, r, func() affinity.Dialer {
		if caddy.GetModuleID(t.inner) != "http.reverse_proxy.transport.fastcgi" {
			return nil
		}
		return dialerOf(r, new(net.Dialer).DialContext)
	})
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

// roundTrip also carries health checks, and attempts that another policy has routed.
func roundTrip(transport http.RoundTripper, r *http.Request, dial func() affinity.Dialer) (*http.Response, error) {
	response, err := transport.RoundTrip(r)
	for a := range latestAttempts(r.Context(), selected) {
		if err == nil {
			a.answered(response)
		} else {
			a.failed(err, dial)
		}
	}
	return response, err
}
