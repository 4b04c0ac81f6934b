package caddyhost

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy/fastcgi"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

// assumeOnly replaces the list of assumptions for one test.
func assumeOnly(t *testing.T, a *assumption) {
	listed := assumptions
	assumptions = []*assumption{a}
	t.Cleanup(func() { assumptions = listed })
}

func failingCheck(caddy.Context) error { return errors.New("it was green") }

func TestRefusalNamesVersionAssumptionAndFix(t *testing.T) {
	assumeOnly(t, &assumption{name: "SkyIsBlue", statement: "the sky is blue", neededBy: withRetryMatch, check: failingCheck})
	err := requireAssumptions(configContext(t, discardLogs), withRetryMatch|withErrorRoutes)
	if err == nil {
		t.Fatal("the config was accepted")
	}
	_, version := caddy.Version()
	parts := []string{
		"in Caddy " + version, "the sky is blue (SkyIsBlue), but it was green",
		"build with Caddy " + knownGoodCaddy, "remove lb_retry_match",
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("%q lacks %q", err, part)
		}
	}
}

func TestBrokenAssumptionRefusesOnlyConfigsThatNeedIt(t *testing.T) {
	const plain = `"handler": "reverse_proxy", "load_balancing": {"selection_policy": {"policy": "minimal"}}`
	cases := []struct {
		name    string
		used    usage
		handler string
	}{
		{"every ring", everyRing, plain},
		{"dynamic upstreams", withDynamicUpstreams, plain + `, "dynamic_upstreams": {"source": "multi"}`},
		{"FastCGI", withOtherCaddyTransport, plain + `, "transport": {"protocol": "fastcgi"}`},
		{"lb_retry_match", withRetryMatch, strings.Replace(plain, `{"sel`, `{"retry_match": [{"method": ["PUT"]}], "sel`, 1)},
		{"kept sockets", withKeptSockets, strings.Replace(plain, `"minimal"`, `"minimal", "keeps_sockets": true`, 1)},
		{"browser", withBrowser, strings.Replace(plain, `"minimal"`, `"minimal", "guards": true`, 1)},
		{"error routes", withErrorRoutes, `"handler": "subroute", "errors": {}, "routes": [{"handle": [{` + plain + `}]}]`},
	}
	for _, broken := range cases {
		t.Run(broken.name, func(t *testing.T) {
			assumeOnly(t, &assumption{neededBy: broken.used, check: failingCheck})
			for _, config := range cases {
				routes := json.RawMessage(`{"routes": [{"handle": [{` + config.handler + `}]}]}`)
				_, err := configContext(t, discardLogs).LoadModuleByID("http.handlers.subroute", routes)
				isRefused := err != nil
				if want := broken.used == everyRing || broken.used == config.used; isRefused != want {
					t.Errorf("%s: got the error %v, want a refusal: %t", config.name, err, want)
				}
			}
		})
	}
}

// minimalPolicy takes a ring's steps in this package while it is provisioned, and never selects.
type minimalPolicy struct {
	poolRecorder
	KeepsSockets bool `json:"keeps_sockets"`
	Guards       bool `json:"guards"`
	config       *Config
}

func init() { caddy.RegisterModule(new(minimalPolicy)) }

func (*minimalPolicy) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.reverse_proxy.selection_policies.minimal",
		New: func() caddy.Module { return new(minimalPolicy) },
	}
}

func (m *minimalPolicy) Provision(ctx caddy.Context) (err error) {
	if m.config, err = JoinConfig(ctx); err != nil {
		return err
	}
	p, _, err := Attach(ctx, ParentProxy(ctx), m.config)
	if err != nil {
		return err
	}
	if m.KeepsSockets {
		p.KeepSockets(m.config)
	}
	if m.Guards {
		if err := GuardLaterRoutes(ctx, p.Handler, new(marker)); err != nil {
			return err
		}
	}
	return p.Finish(ctx, nil, false)
}

func (m *minimalPolicy) Cleanup() error {
	if m.config == nil {
		return nil
	}
	return m.config.Leave()
}

func TestCheckRunsOnce(t *testing.T) {
	runs := 0
	assumeOnly(t, &assumption{neededBy: everyRing, check: func(ctx caddy.Context) error {
		runs++
		return failingCheck(ctx)
	}})
	for range 2 {
		if requireAssumptions(configContext(t, discardLogs), everyRing) == nil {
			t.Error("the config was accepted")
		}
	}
	if runs != 1 {
		t.Errorf("the check ran %d times", runs)
	}
}

func TestPanicInCheckIsAnError(t *testing.T) {
	err := runCheck(configContext(t, discardLogs), func(caddy.Context) error { panic("changed") })
	if err == nil {
		t.Error("the check passed")
	}
}

// keptLog is a log writer that writes to logged.
type keptLog struct{ caddy.DiscardWriter }

var logged strings.Builder

func init() { caddy.RegisterModule(keptLog{}) }

func (keptLog) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.logging.writers.kept", New: func() caddy.Module { return new(keptLog) }}
}
func (keptLog) WriterKey() string                     { return "kept" }
func (l keptLog) OpenWriter() (io.WriteCloser, error) { return l, nil }
func (keptLog) Write(b []byte) (int, error)           { return logged.Write(b) }
func (keptLog) Close() error                          { return nil }

// A bubble ends only if all its goroutines do, so this also shows that the checks leave none.
func TestChecksLeaveNoTrace(t *testing.T) {
	listedBefore := listedUpstreams(t)
	bubble.Test(t, func(t *testing.T) {
		ctx := configContext(t, `{"level": "DEBUG", "writer": {"output": "kept"}}`)
		ctx.OnCancel(func() { t.Error("a check ran a cleanup function of the config's") })
		logged.Reset()
		began := time.Now()
		for _, a := range assumptions {
			if a.check == nil {
				continue
			}
			if err := runCheck(ctx, a.check); err != nil {
				t.Errorf("%s: %v", a.name, err)
			}
		}
		synctest.Wait()

		if waited := time.Since(began); waited != 0 {
			t.Errorf("the checks waited for %v", waited)
		}
		if logged.Len() > 0 {
			t.Errorf("the checks logged %s", &logged)
		}
		if upstreams := listedUpstreams(t); upstreams != listedBefore {
			t.Errorf("Caddy lists the upstreams %s", upstreams)
		}
		families, err := ctx.GetMetricsRegistry().Gather()
		if err != nil {
			t.Fatal(err)
		}
		for _, family := range families {
			if strings.Contains(family.GetName(), "reverse_proxy") {
				t.Errorf("the config has the metric %s", family.GetName())
			}
		}
	})
}

// listedUpstreams returns the answer of the admin API about Caddy's table of hosts.
func listedUpstreams(t *testing.T) string {
	module, err := caddy.GetModule("admin.api.reverse_proxy")
	if err != nil {
		t.Fatal(err)
	}
	route := module.New().(caddy.AdminRouter).Routes()[0]
	w := httptest.NewRecorder()
	if err := route.Handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, route.Pattern, nil)); err != nil {
		t.Fatal(err)
	}
	return strings.TrimSpace(w.Body.String())
}

type laterFastCGI struct{ fastcgi.Transport }

func (laterFastCGI) WantsTrailers() bool { return true }

func TestNewMethodOfTransportIsNoticed(t *testing.T) {
	if checkMethodsPassedOn(new(laterFastCGI)) == nil {
		t.Error("a method that the wrapper lacks was accepted")
	}
}

func TestErrorRoutesThatComeFirstAreNoticed(t *testing.T) {
	server := &caddyhttp.Server{
		Routes: caddyhttp.RouteList{{HandlersRaw: []json.RawMessage{nil}}},
		Errors: &caddyhttp.HTTPErrorConfig{Routes: caddyhttp.RouteList{{Handlers: []caddyhttp.MiddlewareHandler{new(spy)}}}},
	}
	ctx := configContext(t, discardLogs)
	if inspectErrorRoutesOfServer(ctx.WithValue(caddyhttp.ServerCtxKey, server)) == nil {
		t.Error("a server that has provisioned its error routes first was accepted")
	}
}

func TestConfigCannotUseTrialPolicy(t *testing.T) {
	registerTrialPolicy()
	config := json.RawMessage("{" + new(trial).proxyJSON() + "}")
	if _, err := configContext(t, discardLogs).LoadModuleByID("http.handlers.reverse_proxy", config); err == nil {
		t.Error("the config was accepted")
	}
}

func TestMentionsSaysYesWithoutTheAppsJSON(t *testing.T) {
	ctx := configContext(t, discardLogs)
	config, err := JoinConfig(ctx)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = config.Leave() }()
	inServer := ctx.WithValue(caddyhttp.ServerCtxKey, new(caddyhttp.Server))
	if !config.Mentions(inServer, new(reverseproxy.Handler), "some.placeholder") {
		t.Error("the answer is no, though any other handler of the server may use the placeholder")
	}
}
