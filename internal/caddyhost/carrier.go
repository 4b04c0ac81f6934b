package caddyhost

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

// carrier takes one subrequest through a copy of the reverse proxy, in which it is both the policy and the transport.
// So the subrequest gets its upstream's header_up, TLS and counts.
type carrier struct {
	optionalMethods
	proxy *Proxy
	// upstream is nil for one that is not in the pool.
	upstream *reverseproxy.Upstream
	// placeholders has the values of the client's, and vars the variables that the proxy reads. Both are any, as in Caddy.
	placeholders, vars map[string]any
	send               func(*http.Request) proxy.Outcome
	// rewrite is nil for a request whose URI is final.
	rewrite *rewrite.Rewrite
	isProbe bool

	// request is as it goes to the backend, but for header_up.
	request  *http.Request
	outcomes chan proxy.Outcome
}

// NewCarrier implements proxy.Host.
func (p *pass) NewCarrier(ctx context.Context, upstream backend.Upstream, counted bool) proxy.Carrier {
	template := p.carrierTo(ctx, upstream, counted)
	if pool := p.Pool; pool != nil && pool.Directory != nil {
		if member, isListed := pool.Table.MemberAt(upstream.String()); isListed {
			template.send = func(r *http.Request) proxy.Outcome {
				return template.proxy.sendIfListed(r, pool, pool.Backends[member], upstream.String())
			}
		}
	}
	return func(r *http.Request, hasOwnURI bool) proxy.Outcome {
		c := *template
		c.outcomes = make(chan proxy.Outcome, 1)
		return c.carry(r, hasOwnURI)
	}
}

func (p *Proxy) newCarrier(upstream *reverseproxy.Upstream) *carrier {
	return &carrier{
		optionalMethods: optionalMethods{p.transport},
		proxy:           p,
		upstream:        upstream,
		vars:            map[string]any{},
		send:            p.send,
		outcomes:        make(chan proxy.Outcome, 1),
	}
}

// carrierTo copies what a carrier needs of the client's request, which no other goroutine may read.
func (p *pass) carrierTo(ctx context.Context, upstream backend.Upstream, counted bool) *carrier {
	host := p.policy.Proxy
	target, _ := upstream.(*reverseproxy.Upstream)
	if !counted {
		target = StandIn(upstream.String())
	}
	c := host.newCarrier(target)
	origin := host.SaveOrigin(ctx)
	c.placeholders = origin.Placeholders
	c.vars = origin.Vars
	return c
}

// Name implements proxy.Resender.
func (p *Proxy) Name() string { return p.name }

// SaveOrigin implements proxy.Resender.
func (p *Proxy) SaveOrigin(ctx context.Context) proxy.Origin {
	origin := proxy.Origin{Placeholders: map[string]any{}, Vars: map[string]any{}, Original: ctx.Value(caddyhttp.OriginalRequestCtxKey)}
	for _, name := range p.placeholders {
		if value, known := ReplacerOf(ctx).Get(name); known {
			origin.Placeholders[name] = value
		}
	}
	for _, name := range [...]string{caddyhttp.ClientIPVarKey, caddyhttp.TrustedProxyVarKey} {
		origin.Vars[name] = caddyhttp.GetVar(ctx, name)
	}
	return origin
}

// NewLateCarrier implements proxy.Resender.
func (p *Proxy) NewLateCarrier(origin proxy.Origin, address string) proxy.Carrier {
	return func(r *http.Request, hasOwnURI bool) proxy.Outcome {
		c := p.newCarrier(StandIn(address))
		c.placeholders = origin.Placeholders
		c.vars = origin.Vars
		ctx := context.WithValue(r.Context(), caddyhttp.ServerCtxKey, p.server)
		ctx = context.WithValue(ctx, caddyhttp.OriginalRequestCtxKey, origin.Original)
		return c.carry(r.WithContext(ctx), hasOwnURI)
	}
}

// carry is a proxy.Carrier.
func (c *carrier) carry(r *http.Request, hasOwnURI bool) proxy.Outcome {
	if c.upstream == nil {
		return proxy.Outcome{Err: errors.New("the upstream is not in the pool"), Unsent: true}
	}
	c.request = r
	go c.serve(hasOwnURI)
	return <-c.outcomes
}

func (c *carrier) serve(hasOwnURI bool) {
	defer func() {
		// No server is above this goroutine, so a panic would end the process.
		if cause := recover(); cause != nil {
			c.proxy.log.Error("panic in a request of the ring's own", zap.Any("error", cause), zap.Stack("stack"))
			c.deliver(proxy.Outcome{Err: fmt.Errorf("panic: %v", cause), Blameless: true})
		}
	}()
	handler := *c.proxy.Handler
	handler.Rewrite = c.rewrite
	handler.DynamicUpstreams = nil
	handler.LoadBalancing = &reverseproxy.LoadBalancing{SelectionPolicy: c}
	handler.Transport = c
	err := handler.ServeHTTP(discardedResponse{}, c.asFromServer(hasOwnURI), nil)
	c.deliver(proxy.Outcome{Err: cmp.Or(err, context.Canceled), Blameless: true})
}

// deliver drops any outcome but the first.
func (c *carrier) deliver(o proxy.Outcome) {
	select {
	case c.outcomes <- o:
	default:
	}
}

var aboutURI = regexp.MustCompile(`^http\.(request\.(orig_)?(uri|method)|matchers\.file\.)`)

// asFromServer returns the subrequest as Caddy's server would give it to the proxy, with a replacer and variables of its own.
func (c *carrier) asFromServer(hasOwnURI bool) *http.Request {
	clients := c.request.Context()
	repl := caddy.NewReplacer()
	// This comes before the provider that Caddy adds, which would read a request that the proxy has already edited.
	repl.Map(func(name string) (any, bool) {
		value, known := c.placeholders[name]
		return value, known && (!hasOwnURI || !aboutURI.MatchString(name))
	})
	r := c.request.Clone(clients)
	r.Body = nil
	r.ContentLength = 0
	server, _ := clients.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	r = caddyhttp.PrepareRequest(r, repl, discardedResponse{}, server)
	// A probe has no client, and so no value for what other handlers set. Caddy would send the placeholder's own text.
	repl.Map(func(name string) (any, bool) { return "", c.isProbe && strings.HasPrefix(name, "http.") })
	for name, value := range c.vars {
		caddyhttp.SetVar(r.Context(), name, value)
	}
	if hasOwnURI {
		return r
	}
	// FastCGI takes the URI from there.
	original := clients.Value(caddyhttp.OriginalRequestCtxKey)
	return r.WithContext(context.WithValue(r.Context(), caddyhttp.OriginalRequestCtxKey, original))
}

// Select implements reverseproxy.Selector. It undoes what the proxy has done to the request a second time.
func (c *carrier) Select(_ reverseproxy.UpstreamPool, r *http.Request, _ http.ResponseWriter) *reverseproxy.Upstream {
	r.Body = c.request.Body
	r.ContentLength = c.request.ContentLength
	r.Close = c.request.Close
	// Caddy has kept this map, to apply header_up to.
	clear(r.Header)
	maps.Copy(r.Header, c.request.Header)
	return c.upstream
}

// RoundTrip hands the outcome to carry, and keeps the upstream's count until the subrequest's context ends.
// Its error is the one that Caddy neither retries nor counts.
func (c *carrier) RoundTrip(r *http.Request) (*http.Response, error) {
	o := c.send(r)
	if o.Err != nil {
		c.deliver(o)
		return nil, context.Canceled
	}
	body := o.Response.Body
	c.deliver(o)
	<-r.Context().Done()
	_ = body.Close()
	return nil, context.Canceled
}
