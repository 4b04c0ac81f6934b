// Package caddyhost fits a ring into Caddy's reverse proxy.
//
// Caddy asks a policy for an upstream and tells it nothing more. So this package wraps the proxy's transport and upstream
// source, steers its retries, and sends requests of the ring's own through it. All that relies on more than Caddy's
// documented interfaces is here, and assumptions.go lists it.
package caddyhost

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

// Proxy is a reverse proxy that has a ring. All rings of one proxy share it.
type Proxy struct {
	*reverseproxy.Handler
	proxy.Settings
	loop
	// transport is the one that the config asks for.
	transport http.RoundTripper
	// usesTLS is set for an HTTP transport with TLS, and namesByRequest if its tls_server_name has a request's placeholder.
	usesTLS, namesByRequest bool
	// placeholders has those that the proxy may need for a request.
	placeholders []string
	log          *zap.Logger
	// name is the config of its headers and its transport, as a hash.
	name   string
	server *caddyhttp.Server
	// isRetired reports whether the proxy's config has ended.
	isRetired func() bool
}

// ParentProxy returns the reverse proxy that a policy is being provisioned for, or nil.
// It looks past other policies and no further, since under handle_response an outer proxy is an ancestor too.
func ParentProxy(ctx caddy.Context) *reverseproxy.Handler {
	for _, module := range slices.Backward(ctx.Modules()) {
		if _, isPolicy := module.(reverseproxy.Selector); !isPolicy {
			handler, _ := module.(*reverseproxy.Handler)
			return handler
		}
	}
	return nil
}

// Attach takes over a reverse proxy that is being provisioned, unless an outer ring has done so. isFirst says which.
// The first ring calls Finish once its fallback is provisioned too.
func Attach(ctx caddy.Context, parent *reverseproxy.Handler, config *Config) (p *Proxy, isFirst bool, err error) {
	if p := proxyOf(parent); p != nil {
		return p, false, nil
	}
	if parent.Transport == nil {
		// Caddy would make this once the policy is provisioned.
		standard := new(reverseproxy.HTTPTransport)
		if err := standard.Provision(ctx); err != nil {
			return nil, false, fmt.Errorf("provisioning default transport: %w", err)
		}
		parent.Transport = standard
	}
	p = &Proxy{Handler: parent, transport: parent.Transport, log: ctx.Logger(), isRetired: func() bool { return ctx.Err() != nil }}
	p.HasTransport = true
	p.Resender = p
	p.name = fmt.Sprintf("%x", sha256.Sum256(slices.Concat(caddyconfig.JSON(parent.Headers, nil), p.TransportJSON())))
	p.server = cmp.Or(serverOf(ctx), new(caddyhttp.Server))
	p.IsFastCGI = caddy.GetModuleID(p.transport) == "http.reverse_proxy.transport.fastcgi"
	p.LatencyLimit = p.latencyLimit()
	p.placeholders = RequestPlaceholders(slices.Concat(
		caddyconfig.JSON(parent.Headers, nil),
		caddyconfig.JSON(parent.Upstreams, nil),
		p.TransportJSON(),
		parent.DynamicUpstreamsRaw,
	))
	p.wrapTransport()
	if err := p.borrowLoop(ctx, config); err != nil {
		return nil, false, err
	}
	p.MayAbandonResponses = len(parent.HandleResponse) > 0
	return p, true, nil
}

// Finish wraps or replaces the proxy's dynamic source. That comes last, since each ring of the proxy reads the source's config.
// first is the policy of the proxy's first ring, and usesDNS is set if that looks the pool up itself.
func (p *Proxy) Finish(ctx caddy.Context, first *Policy, usesDNS bool) error {
	if err := requireAssumptions(ctx, p.usage(ctx)); err != nil {
		return err
	}
	if p.DynamicUpstreamsRaw == nil {
		return nil
	}
	// This also clears the raw field, from which Caddy would load the source again.
	module, err := ctx.LoadModule(p.Handler, "DynamicUpstreamsRaw")
	if err != nil {
		return fmt.Errorf("loading upstream source module: %w", err)
	}
	if usesDNS {
		p.DynamicUpstreams = ringSource{policy: first, isForOuterPolicy: !p.isOutermost}
		return nil
	}
	p.DynamicUpstreams = upstreamSource{module.(reverseproxy.UpstreamSource), p}
	return nil
}

// TransportJSON returns the config of the proxy's transport.
func (p *Proxy) TransportJSON() json.RawMessage { return caddyconfig.JSON(p.transport, nil) }

// KeepSockets keeps Caddy from closing the proxy's sockets at a reload, unless the operator has said when.
func (p *Proxy) KeepSockets(config *Config) {
	if p.StreamCloseDelay != 0 {
		return
	}
	p.StreamCloseDelay = math.MaxInt64
	p.KeepsSockets = true
	config.socketKeepers = append(config.socketKeepers, p)
}

// ReplacerOf returns a request's replacer, or nil for a request that has not come through a Caddy server.
func ReplacerOf(ctx context.Context) *caddy.Replacer {
	repl, _ := ctx.Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	return repl
}

// In JSON an object's brace is followed by a quote, and a placeholder's is not.
var placeholderInJSON = regexp.MustCompile(`\{([^{}"\s]+)\}`)

// RequestPlaceholders lists the placeholders in a part of a config that can differ between requests.
func RequestPlaceholders(config json.RawMessage) (names []string) {
	for _, match := range placeholderInJSON.FindAllStringSubmatch(string(config), -1) {
		if family, _, _ := strings.Cut(match[1], "."); family != "env" && family != "system" && family != "file" {
			names = append(names, match[1])
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// VariesByRequest reports whether a text has a placeholder that can differ between requests.
func VariesByRequest(text string) bool {
	return strings.Contains(text, "{") && RequestPlaceholders([]byte(text)) != nil
}
