package caddyhost

import (
	"reflect"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/intercept"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// GuardLaterRoutes puts a handler ahead of all routes that can take a request over from a ring's proxy, which may be
// nil: those of handle_response, which is how forward_auth works, of handle_errors and of intercept.
func GuardLaterRoutes(ctx caddy.Context, parent *reverseproxy.Handler, guard caddyhttp.MiddlewareHandler) error {
	if err := requireAssumptions(ctx, withBrowser); err != nil {
		return err
	}
	return guardLaterRoutes(ctx, parent, guard)
}

func guardLaterRoutes(ctx caddy.Context, parent *reverseproxy.Handler, guard caddyhttp.MiddlewareHandler) error {
	var later laterRoutes
	if parent != nil {
		for i := range parent.HandleResponse {
			if handler := &parent.HandleResponse[i]; handler.StatusCode == "" {
				later.pending = append(later.pending, &handler.Routes)
			}
		}
	}
	if server := serverOf(ctx); server != nil {
		later.addErrors(server.Routes, server.Errors)
		if isInNamedRoute(server) && server.Errors != nil {
			later.addSubroutes(server.Errors.Routes)
		}
	}
	for _, module := range ctx.Modules() {
		if subroute, is := module.(*caddyhttp.Subroute); is {
			later.addErrors(subroute.Routes, subroute.Errors)
		}
	}
	later.addIntercepts(ctx)
	return later.prepend(ctx, guard)
}

// laterRoutes has the lists of routes that may run after a proxy, by whether Caddy has provisioned them yet.
type laterRoutes struct{ pending, provisioned []*caddyhttp.RouteList }

// addErrors takes the routes of a server or subroute that has the proxy in it.
func (l *laterRoutes) addErrors(ordinary caddyhttp.RouteList, errors *caddyhttp.HTTPErrorConfig) {
	// Caddy provisions the routes for errors after the ordinary ones.
	if errors != nil && slices.ContainsFunc(ordinary, isUnprovisioned) {
		l.pending = append(l.pending, &errors.Routes)
	}
}

// addIntercepts adds the routes of the intercept handlers that Caddy has loaded so far.
// One that shares a route with the proxy is in no route yet, but only in the context's private list of modules.
func (l *laterRoutes) addIntercepts(ctx caddy.Context) {
	modules := reflect.ValueOf(ctx).FieldByName("moduleInstances")
	if !modules.IsValid() || modules.Type() != reflect.TypeFor[map[string][]caddy.Module]() {
		return
	}
	loaded := modules.MapIndex(reflect.ValueOf("http.handlers.intercept"))
	if !loaded.IsValid() {
		return
	}
	for _, module := range loaded.Seq2() {
		if module.Elem().Type() != reflect.TypeFor[*intercept.Intercept]() {
			continue
		}
		handlers := (*intercept.Intercept)(module.Elem().UnsafePointer()).HandleResponse
		for i := range handlers {
			if routes := &handlers[i].Routes; len(*routes) > 0 {
				l.provisioned = append(l.provisioned, routes)
			}
		}
	}
}

// addSubroutes is for routes that Caddy has compiled, where only a subroute can still take another route.
func (l *laterRoutes) addSubroutes(routes caddyhttp.RouteList) {
	for _, route := range routes {
		for _, handler := range route.Handlers {
			if subroute, is := handler.(*caddyhttp.Subroute); is {
				l.provisioned = append(l.provisioned, &subroute.Routes)
			}
		}
	}
}

func (l *laterRoutes) prepend(ctx caddy.Context, guard caddyhttp.MiddlewareHandler) error {
	for i, routes := range slices.Concat(l.pending, l.provisioned) {
		if hasHandler(*routes, guard) {
			continue
		}
		first := caddyhttp.RouteList{{Handlers: []caddyhttp.MiddlewareHandler{guard}}}
		if i >= len(l.pending) {
			if err := first.Provision(ctx); err != nil {
				return err
			}
		}
		*routes = append(first, *routes...)
	}
	return nil
}
