package caddyhost

import (
	"bytes"
	"encoding/json"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// ProtectErrorRoutes sees to it that a proxy in handle_errors gets a request's whole body, or none.
// Caddy gives that proxy the server's request, whose body lacks whatever the ring has read.
func (p *Proxy) ProtectErrorRoutes(ctx caddy.Context) error {
	server := serverOf(ctx)
	if server == nil {
		return nil
	}
	if isInNamedRoute(server) && server.Errors != nil {
		return p.protectCompiled(ctx, server.Errors.Routes)
	}
	p.protect(server.Routes, server.Errors)
	for _, module := range ctx.Modules() {
		if subroute, is := module.(*caddyhttp.Subroute); is {
			p.protect(subroute.Routes, subroute.Errors)
		}
	}
	return nil
}

// protect relies on Caddy provisioning the routes for errors after the ordinary ones.
func (p *Proxy) protect(ordinary caddyhttp.RouteList, errors *caddyhttp.HTTPErrorConfig) {
	inErrorRoutes := !slices.ContainsFunc(ordinary, isUnprovisioned)
	if errors == nil || inErrorRoutes || !mayProxy(errors.Routes) {
		return
	}
	p.HasSpare = true
	if !restoresBody(errors.Routes) {
		errors.Routes = slices.Concat(caddyhttp.RouteList{restoringRoute()}, errors.Routes)
	}
}

// protectCompiled is for a named route, which Caddy provisions last. By then only a subroute can still take another route.
func (p *Proxy) protectCompiled(ctx caddy.Context, routes caddyhttp.RouteList) error {
	if !mayProxy(routes) {
		return nil
	}
	p.HasSpare = true
	if restoresBody(routes) {
		return nil
	}
	for _, route := range routes {
		for _, handler := range route.Handlers {
			subroute, is := handler.(*caddyhttp.Subroute)
			if !is {
				p.SealsBodies = p.SealsBodies || isProxy(handler)
				continue
			}
			if restoresBody(subroute.Routes) {
				continue
			}
			first := caddyhttp.RouteList{restoringRoute()}
			if err := first.Provision(ctx); err != nil {
				return err
			}
			subroute.Routes = append(first, subroute.Routes...)
		}
	}
	return nil
}

func restoringRoute() caddyhttp.Route {
	return caddyhttp.Route{Handlers: []caddyhttp.MiddlewareHandler{bodyRestorer{}}}
}

func restoresBody(routes caddyhttp.RouteList) bool {
	return hasHandler(routes, bodyRestorer{})
}

func hasHandler(routes caddyhttp.RouteList, handler caddyhttp.MiddlewareHandler) bool {
	return slices.ContainsFunc(routes, func(r caddyhttp.Route) bool { return slices.Contains(r.Handlers, handler) })
}

// bodyRestorer gives a request the body that the ring holds for it.
type bodyRestorer struct{}

func (bodyRestorer) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	p := latestPass(r.Context())
	if p == nil || p.Body == nil {
		return next.ServeHTTP(w, r)
	}
	r.Body = p.Body.Open(nil)
	// The rest of such a body is in a buffer that Caddy has given back.
	if _, complete := p.Body.Progress(); p.policy.Proxy.RequestBuffers != 0 && !complete {
		_ = r.Body.Close()
	}
	return next.ServeHTTP(w, r)
}

// Caddy clears a route's raw handlers when it is done with them.
func isUnprovisioned(r caddyhttp.Route) bool { return r.HandlersRaw != nil }

func mayProxy(routes caddyhttp.RouteList) bool {
	return slices.ContainsFunc(routes, func(r caddyhttp.Route) bool {
		return slices.ContainsFunc(r.Handlers, isProxy) || slices.ContainsFunc(r.HandlersRaw, func(raw json.RawMessage) bool {
			return bytes.Contains(raw, []byte(`"reverse_proxy"`)) || bytes.Contains(raw, []byte(`"invoke"`))
		})
	})
}

func isProxy(handler caddyhttp.MiddlewareHandler) bool {
	switch h := handler.(type) {
	case *reverseproxy.Handler, *caddyhttp.Invoke:
		return true
	case *caddyhttp.Subroute:
		return mayProxy(h.Routes)
	}
	return false
}
