package caddyhost

import (
	"encoding/json"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy/fastcgi"
)

func TestPolicyCanFindItsProxy(t *testing.T)              { holds(t) }
func TestTransportCanBeReplaced(t *testing.T)             { holds(t) }
func TestRetryOptionsCanBeChanged(t *testing.T)           { holds(t) }
func TestUpstreamSourceCanBeReplaced(t *testing.T)        { holds(t) }
func TestResponseRoutesCanBeAdded(t *testing.T)           { holds(t) }
func TestStreamCloseDelayCanBeChanged(t *testing.T)       { holds(t) }
func TestEveryTryReachesTransport(t *testing.T)           { holds(t) }
func TestRetryKeepsRequestPointer(t *testing.T)           { holds(t) }
func TestVariablesLastForRequest(t *testing.T)            { holds(t) }
func TestNoUpstreamIsRetriedUnasked(t *testing.T)         { holds(t) }
func TestDialErrorIsRetriedUnasked(t *testing.T)          { holds(t) }
func TestRejectedResponseIsRetriedUncounted(t *testing.T) { holds(t) }
func TestCanceledIsNeitherRetriedNorCounted(t *testing.T) { holds(t) }
func TestDialErrorsCanBeSorted(t *testing.T)              { holds(t) }
func TestCopyOfProxyServes(t *testing.T)                  { holds(t) }
func TestEarlierPlaceholderProviderWins(t *testing.T)     { holds(t) }
func TestContextListsLoadedModules(t *testing.T)          { holds(t) }
func TestDeferredHeadersCanBeRead(t *testing.T)           { holds(t) }

// holds runs the check of the assumption that a test is named after.
func holds(t *testing.T) {
	t.Helper()
	a := assumptionNamed(t, strings.TrimPrefix(t.Name(), "Test"))
	if err := runCheck(configContext(t, discardLogs), a.check); err != nil {
		t.Errorf("the module assumes that %s, but %v", a.statement, err)
	}
}

func assumptionNamed(t *testing.T, name string) *assumption {
	t.Helper()
	i := slices.IndexFunc(assumptions, func(a *assumption) bool { return a.name == name })
	if i < 0 {
		t.Fatalf("no assumption is named %s", name)
	}
	return assumptions[i]
}

func TestEachAssumptionHasItsTest(t *testing.T) {
	tests, err := os.ReadFile("assumptions_test.go")
	if err != nil {
		t.Fatal(err)
	}
	for _, a := range assumptions {
		if !strings.Contains(string(tests), "\nfunc Test"+a.name+"(") {
			t.Errorf("there is no Test%s", a.name)
		}
	}
}

func TestEventsAppIsLoadedFirst(t *testing.T) {
	validate(t, `"routes": `+spyRoutes("route"), func(ctx caddy.Context, _ string) {
		if !hasEventsApp(ctx) {
			t.Error("the events app is not loaded")
		}
	})
}

func TestContextHasServer(t *testing.T) {
	validate(t, `"routes": `+spyRoutes("route"), func(ctx caddy.Context, _ string) {
		if serverOf(ctx) == nil {
			t.Error("the context has no server")
		}
	})
}

func TestContextHasConfig(t *testing.T) {
	validate(t, `"routes": `+spyRoutes("some label"), func(ctx caddy.Context, _ string) {
		config := configOf(ctx)
		if config == nil {
			t.Fatal("the context has no config")
		}
		if app := string(config.AppsRaw["http"]); !strings.Contains(app, "some label") {
			t.Errorf("the JSON of the HTTP app is %q", app)
		}
	})
}

// allKindsOfRoutes has them in the opposite of the order that is assumed.
var allKindsOfRoutes = `
	"named_routes": {"a": {"handle": [{"handler": "spy", "label": "named"}]}},
	"errors": {"routes": ` + spyRoutes("error") + `},
	"routes": ` + spyRoutes("ordinary")

func TestErrorRoutesAreProvisionedLater(t *testing.T) {
	holds(t)
	var order []string
	validate(t, allKindsOfRoutes, func(ctx caddy.Context, label string) {
		order = append(order, label)
		if err := inspectErrorRoutesOfServer(ctx); err != nil {
			t.Errorf("in the %s route: %v", label, err)
		}
	})
	if slices.Index(order, "error") < slices.Index(order, "ordinary") {
		t.Errorf("the routes were provisioned in the order %v", order)
	}
}

func TestNamedRoutesAreProvisionedLast(t *testing.T) {
	validate(t, allKindsOfRoutes, func(ctx caddy.Context, label string) {
		if got := isInNamedRoute(serverOf(ctx)); got != (label == "named") {
			t.Errorf("isInNamedRoute is %t in the %s route", got, label)
		}
	})
}

func TestOptionalTransportMethodsAreKnown(t *testing.T) {
	transport := new(fastcgi.Transport)
	if !isOtherCaddyTransport(transport) {
		t.Error("FastCGI is not taken for a transport of Caddy's")
	}
	if err := checkMethodsPassedOn(transport); err != nil {
		t.Error(err)
	}
}

func TestOnlyRunningConfigEmitsStarted(t *testing.T) {
	var events eventLog
	subscribe := func(ctx caddy.Context, _ string) {
		app, _ := ctx.AppIfConfigured("events")
		if err := app.(*caddyevents.App).On("started", &events); err != nil {
			t.Fatal(err)
		}
	}
	server := `"routes": ` + spyRoutes("route")
	validate(t, server, subscribe)
	if len(events) != 0 {
		t.Fatalf("validation emitted %d events", len(events))
	}

	setSpy(t, subscribe)
	if err := caddy.Load(configJSON(t, server), true); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = caddy.Stop() }()
	if len(events) != 1 {
		t.Fatalf("a start emitted %d events, want 1", len(events))
	}
	if origin := events[0].Origin(); origin != nil {
		t.Errorf("the event has the origin %T", origin)
	}
}

// poolRecorder is a policy that selects nothing.
type poolRecorder struct{ pool reverseproxy.UpstreamPool }

func (p *poolRecorder) Select(pool reverseproxy.UpstreamPool, _ *http.Request, _ http.ResponseWriter) *reverseproxy.Upstream {
	p.pool = pool
	return nil
}

func TestStaticPoolIsProxysOwnSlice(t *testing.T) {
	proxy := &trial{options: `"upstreams": [{"dial": "` + trialAddress + `"}],`}
	var policy Policy
	proxy.onProvision = func(caddy.Context) error {
		policy.Listed = proxy.proxy.Upstreams
		return nil
	}
	if err := proxy.load(configContext(t, discardLogs)); err != nil {
		t.Fatal(err)
	}
	recorder := new(poolRecorder)
	proxy.proxy.LoadBalancing.SelectionPolicy = recorder
	_ = proxy.serve(trialRequest(http.MethodGet))
	if !policy.isListed(recorder.pool) {
		t.Error("Select got another slice")
	}
}

func TestRetryDefaultsAreKnown(t *testing.T) {
	config := json.RawMessage(`{"load_balancing": {"try_duration": "1h"}}`)
	module, err := configContext(t, discardLogs).LoadModuleByID("http.handlers.reverse_proxy", config)
	if err != nil {
		t.Fatal(err)
	}
	handler := module.(*reverseproxy.Handler)
	if interval := time.Duration(handler.LoadBalancing.TryInterval); interval != defaultTryInterval {
		t.Errorf("lb_try_interval is %v, want %v", interval, defaultTryInterval)
	}

	handler.LoadBalancing.TryInterval = 0
	for _, method := range []string{http.MethodGet, http.MethodHead, http.MethodPut, http.MethodPost} {
		backend := &trial{handler: handler, upstream: StandIn(trialAddress), errs: []error{errTrial}}
		handler.LoadBalancing.SelectionPolicy = backend
		handler.Transport = backend
		r := trialRequest(method)
		_ = backend.serve(r)
		if byCaddy, byRing := backend.sent > 1, new(Proxy).wouldRetryError(r); byCaddy != byRing {
			t.Errorf("%s: retried by Caddy: %t, by the ring: %t", method, byCaddy, byRing)
		}
	}
}

func TestDynamicUpstreamsAreSetUpInPlace(t *testing.T) {
	assumptionNamed(t, "DynamicUpstreamsAreSetUpInPlace")
	proxy := new(trial)
	if err := runCheck(configContext(t, discardLogs), proxy.load); err != nil {
		t.Fatal(err)
	}
	proxy.proxy.HealthChecks.Passive.UnhealthyRequestCount = 7
	first := register(proxy.proxy, []string{"192.0.2.1:80"})[0].(*reverseproxy.Upstream)
	again := register(proxy.proxy, []string{"192.0.2.1:80"})[0].(*reverseproxy.Upstream)
	if first.MaxRequests != 7 {
		t.Errorf("the upstream has the request limit %d, want 7", first.MaxRequests)
	}
	if first.Host != again.Host {
		t.Error("two upstreams with one address have counts of their own")
	}
}
