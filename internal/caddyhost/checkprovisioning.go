package caddyhost

import (
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// These are the checks of what a policy can see and change while it is provisioned. assumptions.go says what each is for.

func inspectEventsApp(ctx caddy.Context) error {
	if serverOf(ctx) != nil && !hasEventsApp(ctx) {
		return errors.New("it was not loaded")
	}
	return nil
}

func inspectServer(ctx caddy.Context) error {
	inHTTPApp := slices.ContainsFunc(ctx.Modules(), func(module caddy.Module) bool {
		_, is := module.(*caddyhttp.App)
		return is
	})
	if inHTTPApp && serverOf(ctx) == nil {
		return errors.New("the context had none")
	}
	return nil
}

func checkParentProxy(ctx caddy.Context) error {
	t := new(trial)
	if err := t.load(ctx); err != nil {
		return err
	}
	if t.handler != t.proxy {
		return errors.New("the proxy that it found was not the one that serves")
	}
	return nil
}

func checkTransportReplaced(ctx caddy.Context) error {
	t := new(trial)
	if err := t.run(ctx, http.MethodGet); err != nil {
		return err
	}
	if t.sent == 0 {
		return errors.New("the policy's transport got no request")
	}
	return nil
}

// checkRetryOptionsChanged has the matcher say the opposite of what Caddy would do by itself for each method.
func checkRetryOptionsChanged(ctx caddy.Context) error {
	allowed := &trial{errs: []error{errTrial}, retriesErrors: true}
	if err := allowed.run(ctx, http.MethodPost); err != nil {
		return err
	}
	if err := allowed.expect("a POST that the policy's matcher retries", 2, 1); err != nil {
		return err
	}
	forbidden := &trial{errs: []error{errTrial}}
	if err := forbidden.run(ctx, http.MethodGet); err != nil {
		return err
	}
	return forbidden.expect("a GET that the policy's matcher does not retry", 1, 1)
}

// countingSource is a dynamic source with no upstreams.
type countingSource struct{ lookups int }

func (s *countingSource) GetUpstreams(*http.Request) ([]*reverseproxy.Upstream, error) {
	s.lookups++
	return nil, nil
}

func checkSourceReplaced(ctx caddy.Context) error {
	t := &trial{options: `"dynamic_upstreams": {"source": "multi"},`}
	source := new(countingSource)
	t.onProvision = func(ctx caddy.Context) error {
		if t.proxy.DynamicUpstreamsRaw == nil {
			return errors.New("the source was loaded before the policy")
		}
		_, err := ctx.LoadModule(t.proxy, "DynamicUpstreamsRaw")
		t.proxy.DynamicUpstreams = source
		return err
	}
	if err := t.run(ctx, http.MethodGet); err != nil {
		return err
	}
	if source.lookups == 0 {
		return errors.New("the policy's source was not asked")
	}
	return nil
}

func checkResponseRouteAdded(ctx caddy.Context) error {
	t := &trial{retriesErrors: true}
	route := &marker{err: errTrial}
	t.onProvision = func(caddy.Context) error {
		t.proxy.HandleResponse = append(t.proxy.HandleResponse, caddyhttp.ResponseHandler{
			Routes: caddyhttp.RouteList{{Handlers: []caddyhttp.MiddlewareHandler{route}}},
		})
		return nil
	}
	if err := t.run(ctx, http.MethodGet); err != nil {
		return err
	}
	if !route.hasRun {
		return errors.New("the policy's route did not run")
	}
	return t.expect("an error in that route", 1, 0)
}

// staticRoutes is the JSON of a list of routes that answers every request.
const staticRoutes = `[{"handle": [{"handler": "static_response"}]}]`

func checkErrorRoutesOfSubroute(ctx caddy.Context) error {
	t := &trial{errs: []error{errTrial}}
	return t.expectGuarded(ctx, `
		"routes": [{"handle": [{"handler": "reverse_proxy", `+t.proxyJSON()+`}]}],
		"errors": {"routes": `+staticRoutes+`}`)
}

func checkInterceptFound(ctx caddy.Context) error {
	t := new(trial)
	return t.expectGuarded(ctx, `
		"routes": [{"handle": [
			{"handler": "intercept", "handle_response": [{"routes": `+staticRoutes+`}]},
			{"handler": "reverse_proxy", `+t.proxyJSON()+`}
		]}]`)
}

// expectGuarded loads a subroute in which other routes take a request over from the proxy.
// It returns an error unless the policy can put a handler ahead of those.
func (t *trial) expectGuarded(ctx caddy.Context, members string) error {
	guard := new(marker)
	t.onProvision = func(ctx caddy.Context) error { return guardLaterRoutes(ctx, t.proxy, guard) }
	if err := t.loadIn(ctx, "subroute", members); err != nil {
		return err
	}
	subroute := t.handler.(*caddyhttp.Subroute)
	if slices.ContainsFunc(subroute.Routes, isUnprovisioned) {
		return errors.New("a route kept its HandlersRaw")
	}
	_ = t.serve(trialRequest(http.MethodGet))
	if !guard.hasRun {
		return errors.New("a handler that the policy put into those routes did not run")
	}
	return nil
}

// inspectErrorRoutesOfServer looks at the real server, since one for a trial would need a TLS app and its storage.
func inspectErrorRoutesOfServer(ctx caddy.Context) error {
	server := serverOf(ctx)
	if server == nil || server.Errors == nil || !slices.ContainsFunc(server.Routes, isUnprovisioned) {
		return nil
	}
	for _, route := range server.Errors.Routes {
		// The handlers that rings put there are no modules.
		if slices.ContainsFunc(route.Handlers, isModule) {
			return errors.New("the server provisioned an error route first")
		}
	}
	return nil
}

func isModule(handler caddyhttp.MiddlewareHandler) bool {
	_, is := handler.(caddy.Module)
	return is
}

// isOtherCaddyTransport reports whether a transport is Caddy's own but not its HTTP transport, as FastCGI is.
// The methods of a plugin's transport say nothing about what Caddy asks for.
func isOtherCaddyTransport(transport http.RoundTripper) bool {
	if _, isHTTP := transport.(*reverseproxy.HTTPTransport); isHTTP {
		return false
	}
	kind := reflect.Indirect(reflect.ValueOf(transport)).Type()
	return strings.HasPrefix(kind.PkgPath(), caddy.ImportPath+"/")
}

func inspectTransportMethods(ctx caddy.Context) error {
	return checkMethodsPassedOn(proxyOf(ParentProxy(ctx)).transport)
}

// calledOnTransportItself has the methods that Caddy calls on the transport that it has loaded, and never on the wrapper.
var calledOnTransportItself = []string{
	"CaddyModule", "UnmarshalCaddyfile", "Provision", "Validate", "Cleanup", "DefaultBufferSizes",
}

func checkMethodsPassedOn(transport http.RoundTripper) error {
	wrapper := reflect.TypeFor[wrappedOther]()
	for method := range reflect.TypeOf(transport).Methods() {
		_, isPassedOn := wrapper.MethodByName(method.Name)
		if !isPassedOn && !slices.Contains(calledOnTransportItself, method.Name) {
			return fmt.Errorf("%T has the method %s", transport, method.Name)
		}
	}
	return nil
}
