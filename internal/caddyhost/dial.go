package caddyhost

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// contextDialer is a plugin's transport that says how to reach its backends.
type contextDialer interface {
	DialContext(ctx context.Context, network, address string) (net.Conn, error)
}

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// Dialer returns what connects to an upstream as the proxy's transport would.
// It returns nil if such a connection would say nothing about the backend.
func (p *Proxy) Dialer(upstream string) backend.Dialer {
	address, err := caddy.ParseNetworkAddress(caddy.NewReplacer().ReplaceAll(upstream, ""))
	if err != nil || VariesByRequest(upstream) {
		return nil
	}
	dial := p.dialFunc(address)
	if dial == nil {
		return nil
	}
	plain := func(ctx context.Context) (net.Conn, error) {
		return dial(ctx, address.Network, address.JoinHostPort(0))
	}
	if config := p.tlsConfig(address); config != nil {
		return withHandshake(plain, config)
	}
	return plain
}

// dialFunc returns nil for a transport whose way to an address is not known.
func (p *Proxy) dialFunc(address caddy.NetworkAddress) dialFunc {
	if own, dials := p.transport.(contextDialer); dials {
		return own.DialContext
	}
	transport, isHTTP := p.transport.(*reverseproxy.HTTPTransport)
	switch {
	case p.IsFastCGI:
		return new(net.Dialer).DialContext
	case !isHTTP, slices.Contains(transport.Versions, "3"), isForwarded(transport, address):
		return nil
	case transport.ProxyProtocol == "":
		return transport.Transport.DialContext
	case transport.Resolver != nil:
		// Only the transport's own dialer knows the resolvers, and with proxy_protocol that needs a client to speak of.
		return nil
	}
	return new(net.Dialer).DialContext
}

// tlsConfig returns that of a handshake with an address, or nil if there is to be none.
func (p *Proxy) tlsConfig(address caddy.NetworkAddress) *tls.Config {
	transport, _ := p.transport.(*reverseproxy.HTTPTransport)
	// With proxy_protocol, a backend expects that header before any handshake.
	if !p.usesTLS || p.namesByRequest || transport.ProxyProtocol != "" || sampleFor(transport, address).URL.Scheme != "https" {
		return nil
	}
	config := cmp.Or(transport.Transport.TLSClientConfig, new(tls.Config)).Clone()
	config.ServerName = cmp.Or(caddy.NewReplacer().ReplaceAll(config.ServerName, ""), address.Host)
	return config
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

// DescribeTransport returns a text that is equal for proxies whose transports connect in the same way.
func (p *Proxy) DescribeTransport() string {
	// Caddy has cleared a transport's network_proxy by now, but a forward proxy shows in the lack of a dialer.
	canCheckPort := p.Dialer("backend.invalid:80") != nil
	return fmt.Sprint(caddy.GetModuleID(p.transport), string(p.TransportJSON()), canCheckPort)
}
