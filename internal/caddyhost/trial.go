package caddyhost

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// runCheck runs the check of an assumption in a context of its own, and then cleans up all that it has loaded.
func runCheck(ctx caddy.Context, check func(caddy.Context) error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the check panicked: %v", cause)
		}
	}()
	// Ending a context runs the OnCancel functions of its parent. So a parent that has none, and never ends, comes between.
	ctx.Context = context.Background()
	parent, _ := caddy.NewContext(withoutLogs(ctx))
	own, end := caddy.NewContext(parent)
	defer end()
	return check(own)
}

// withoutLogs returns a context whose modules log nothing, or the same one if its config cannot be had.
func withoutLogs(ctx caddy.Context) caddy.Context {
	config := configOf(ctx)
	if config == nil {
		return ctx
	}
	quiet := *config
	quiet.Logging = nil
	field := reflect.ValueOf(&ctx).Elem().FieldByName("cfg")
	*(**caddy.Config)(field.Addr().UnsafePointer()) = &quiet
	return ctx
}

// trialAddress is in a network that does not exist, so not even a real transport could open a socket for it.
const trialAddress = "none/localhost:1"

// errTrial is a failure that a trial has staged.
var errTrial = errors.New("staged failure")

// trial is a real reverse proxy in memory, with a scripted policy, transport and retry matchers that record what Caddy does.
// The proxy lists no upstream, since Caddy would enter that in its table of hosts and in its metrics.
type trial struct {
	// options has more members for the proxy's JSON, each followed by a comma.
	options string
	// onProvision runs while the policy is provisioned, after the changes that every trial makes. It may be nil.
	onProvision func(caddy.Context) error
	// onSelect and onSend run in each try, and may be nil. If onSelect returns false, no upstream is selected.
	onSelect func(*http.Request) bool
	onSend   func(*http.Request)
	// errs has the errors of the first tries. The rest get response, or an empty one if that is nil.
	errs     []error
	response *http.Response
	// retriesErrors is the answer of the retry matcher for errors.
	retriesErrors bool

	// handler is the outermost that the trial has loaded, and proxy the one that the policy has found.
	handler  caddyhttp.MiddlewareHandler
	proxy    *reverseproxy.Handler
	upstream *reverseproxy.Upstream
	// selected has the requests that Select has got, and sent counts those of the transport.
	selected []*http.Request
	sent     int
}

// proxyJSON returns the members of the proxy's JSON. As written, it has no time for a retry.
func (t *trial) proxyJSON() string {
	return t.options + `
		"health_checks": {"passive": {"fail_duration": "1h"}},
		"load_balancing": {"try_duration": 1, "selection_policy": {"policy": "` + trialPolicyName + `"}}`
}

// load provisions the proxy by itself.
func (t *trial) load(ctx caddy.Context) error { return t.loadIn(ctx, "reverse_proxy", t.proxyJSON()) }

// loadIn provisions a handler that has the proxy in its JSON, whose members are given.
func (t *trial) loadIn(ctx caddy.Context, handler, members string) error {
	registerTrialPolicy()
	t.upstream = StandIn(trialAddress)
	module, err := ctx.WithValue(trialKey{}, t).LoadModuleByID("http.handlers."+handler, json.RawMessage("{"+members+"}"))
	if err != nil {
		return fmt.Errorf("a proxy for the check did not load: %w", err)
	}
	t.handler = module.(caddyhttp.MiddlewareHandler)
	return nil
}

// run loads the proxy and sends it one request. A failure of that request is no error.
func (t *trial) run(ctx caddy.Context, method string) error {
	if err := t.load(ctx); err != nil {
		return err
	}
	_ = t.serve(trialRequest(method))
	return nil
}

func (t *trial) serve(r *http.Request) error {
	return t.handler.ServeHTTP(discardedResponse{}, r, noHandler)
}

var noHandler = caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error { return nil })

// trialRequest returns a request as Caddy's server would give it to a handler.
func trialRequest(method string) *http.Request {
	return prepared(bareTrialRequest(method), caddy.NewReplacer())
}

func bareTrialRequest(method string) *http.Request {
	return &http.Request{
		Method:     method,
		URL:        &url.URL{Path: "/"},
		Proto:      "HTTP/1.1",
		ProtoMajor: 1,
		ProtoMinor: 1,
		Header:     http.Header{},
		Host:       "localhost",
		RemoteAddr: "127.0.0.1:1",
	}
}

func prepared(r *http.Request, repl *caddy.Replacer) *http.Request {
	return caddyhttp.PrepareRequest(r, repl, discardedResponse{}, new(caddyhttp.Server))
}

// attach changes the proxy as a ring does.
func (t *trial) attach(ctx caddy.Context) error {
	t.proxy = ParentProxy(ctx)
	if t.proxy == nil {
		return errors.New("the policy found no proxy")
	}
	t.proxy.Transport = t
	lb := t.proxy.LoadBalancing
	lb.TryDuration = 0
	lb.Retries = 3
	lb.RetryMatch = caddyhttp.MatcherSets{{trialMatcher(func() bool { return t.retriesErrors })}}
	if t.onProvision == nil {
		return nil
	}
	return t.onProvision(ctx)
}

// Select implements reverseproxy.Selector.
func (t *trial) Select(_ reverseproxy.UpstreamPool, r *http.Request, _ http.ResponseWriter) *reverseproxy.Upstream {
	t.selected = append(t.selected, r)
	if t.onSelect != nil && !t.onSelect(r) {
		return nil
	}
	return t.upstream
}

// RoundTrip implements http.RoundTripper.
func (t *trial) RoundTrip(r *http.Request) (*http.Response, error) {
	t.sent++
	if t.onSend != nil {
		t.onSend(r)
	}
	if t.sent <= len(t.errs) {
		return nil, t.errs[t.sent-1]
	}
	if t.response != nil {
		return t.response, nil
	}
	response := blankResponse()
	response.StatusCode = http.StatusNoContent
	return response, nil
}

// expect returns an error unless the transport has had so many tries, and the upstream so many passive failures.
func (t *trial) expect(subject string, tries, failures int) error {
	if t.sent != tries {
		return fmt.Errorf("the number of tries for %s was %d, not %d", subject, t.sent, tries)
	}
	if counted := t.upstream.Fails(); counted != failures {
		return fmt.Errorf("the number of passive failures for %s was %d, not %d", subject, counted, failures)
	}
	return nil
}

// trialMatcher is a retry matcher with a scripted answer.
type trialMatcher func() bool

func (m trialMatcher) MatchWithError(*http.Request) (bool, error) { return m(), nil }

// marker is a handler that notes that it has run, and ends the request with err.
type marker struct {
	hasRun bool
	err    error
}

func (m *marker) ServeHTTP(http.ResponseWriter, *http.Request, caddyhttp.Handler) error {
	m.hasRun = true
	return m.err
}

const trialPolicyName = "consistent_ring_check"

// trialKey is the context's key for the trial that is being loaded.
type trialKey struct{}

// trialPolicy is the module by which a trial acts at the very moment at which a ring would.
type trialPolicy struct{ trial *trial }

// registerTrialPolicy is not called from init, so that "caddy list-modules" does not show the policy.
var registerTrialPolicy = sync.OnceFunc(func() { caddy.RegisterModule(new(trialPolicy)) })

func (*trialPolicy) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.reverse_proxy.selection_policies." + trialPolicyName,
		New: func() caddy.Module { return new(trialPolicy) },
	}
}

func (p *trialPolicy) Provision(ctx caddy.Context) error {
	p.trial, _ = ctx.Value(trialKey{}).(*trial)
	if p.trial == nil {
		return errors.New("this policy is not for configs; use consistent_ring")
	}
	return p.trial.attach(ctx)
}

func (p *trialPolicy) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	return p.trial.Select(pool, r, w)
}
