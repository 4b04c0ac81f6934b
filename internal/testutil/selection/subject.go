// Package selection calls a selection policy directly, under a real reverse proxy handler that dials nothing.
package selection

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	_ "github.com/caddyconsistentring/caddy-consistent-ring" // the policy
)

// Subject is a provisioned policy and its pool.
type Subject struct {
	Case
	Policy reverseproxy.Selector
	Pool   reverseproxy.UpstreamPool
	// Close cleans up, and may be called again.
	Close func()

	handler   *reverseproxy.Handler
	transport http.RoundTripper
	// cookies has what the policy has given each user, for the source browser.
	cookies []string
}

// Caddy keeps health and load by address for the whole process, so each troubled pool gets its own.
var troubledPools atomic.Int32

// Provision loads the case's handler into a config of its own, and starts that.
func (c Case) Provision() (*Subject, error) {
	base, err := caddy.ProvisionContext(&caddy.Config{Logging: &caddy.Logging{Logs: map[string]*caddy.CustomLog{
		"default": {BaseLog: caddy.BaseLog{WriterRaw: json.RawMessage(`{"output": "discard"}`)}},
	}}})
	if err != nil {
		return nil, err
	}
	network := int32(0)
	if c.HalfDown || c.OverBound {
		network = 1 + troubledPools.Add(1)%250
	}
	dials := make([]string, c.Upstreams)
	for i := range dials {
		dials[i] = fmt.Sprintf("10.%d.%d.%d:8080", network, i/250, 1+i%250)
	}
	pool, stopDNS, err := c.poolJSON(dials)
	if err != nil {
		return nil, err
	}
	ctx, end := caddy.NewContext(base)
	cancel := func() {
		end()
		stopDNS()
	}
	module, err := ctx.LoadModuleByID("http.handlers.reverse_proxy", c.handlerJSON(pool))
	if err != nil {
		cancel()
		return nil, err
	}
	handler := module.(*reverseproxy.Handler)
	s := &Subject{Case: c, Policy: handler.LoadBalancing.SelectionPolicy, Pool: handler.Upstreams, Close: sync.OnceFunc(cancel), handler: handler, transport: handler.Transport}
	if c.Dynamic {
		for _, dial := range dials {
			s.Pool = append(s.Pool, &reverseproxy.Upstream{Dial: dial, Host: new(reverseproxy.Host)})
		}
	}
	events, err := ctx.App("events")
	if err != nil {
		return nil, err
	}
	events.(*caddyevents.App).Emit(ctx, "started", nil)
	if c.Dynamic {
		// The first request waits for the look-up.
		s.serve(s.Pool, s.request(context.Background(), 0))
	}
	if c.Source == "browser" {
		return s, s.collectCookies()
	}
	return s, s.trouble(ctx)
}

func (c Case) handlerJSON(pool string) json.RawMessage {
	policy := `"policy": "header", "field": "X-Key"`
	if c.Policy == "cookie" {
		policy = `"policy": "cookie", "name": "lb", "secret": "s3cret"`
	} else if c.Policy != "header" {
		fields := []string{`"policy": "consistent_ring"`, `"key": [` + sourceJSON[cmp.Or(c.Source, "header")] + `]`}
		if c.Options != "" {
			fields = append(fields, c.Options)
		}
		if c.Pinned {
			fields = append(fields, `"pin": {"store": "memory"}`)
		}
		policy = strings.Join(fields, ", ")
	}
	if c.HalfDown {
		pool += `, "health_checks": {"passive": {"fail_duration": "1h"}}`
	}
	retries := "0"
	if c.Retries {
		retries = "1"
	}
	return json.RawMessage(`{"transport": {"protocol": "instant"}, "load_balancing": {"retries": ` + retries + `, "selection_policy": {` + policy + `}}, ` + pool + `}`)
}

var server = new(caddyhttp.Server)

// Prepare gives a request the variables and the replacer that Caddy's server would.
func Prepare(r *http.Request) *http.Request {
	return caddyhttp.PrepareRequest(r, caddy.NewReplacer(), nil, server)
}

// collectCookies sends each user's first request through the handler, with the HTTP client's work replaced.
func (s *Subject) collectCookies() error {
	for user := range users {
		w := httptest.NewRecorder()
		if err := s.handler.ServeHTTP(w, s.request(context.Background(), user), nil); err != nil {
			return err
		}
		cookie, _, _ := strings.Cut(w.Header().Get("Set-Cookie"), ";")
		s.cookies = append(s.cookies, cookie)
		if cookie == "" {
			return errors.New("a user got no cookie")
		}
	}
	return nil
}

// SendWithoutCookies has the handler of a case with the source browser answer so many clients that keep none.
func (s *Subject) SendWithoutCookies(requests int) (err error) {
	s.cookies = nil
	for n := 0; n < requests && err == nil; n++ {
		ctx, end := context.WithCancel(context.Background())
		err = s.handler.ServeHTTP(httptest.NewRecorder(), s.request(ctx, n), nil)
		end()
	}
	return err
}

// trouble sends requests through the handler, since Caddy has no other way to set health and load.
func (s *Subject) trouble(ctx context.Context) error {
	stub := new(stubBackend)
	s.handler.LoadBalancing.SelectionPolicy, s.handler.Transport = stub, stub
	serve := func() { _ = s.handler.ServeHTTP(httptest.NewRecorder(), s.request(context.Background(), 0), nil) }
	for i := 0; s.HalfDown && i < len(s.Pool); i += 2 {
		stub.target = s.Pool[i]
		serve()
		if stub.target.Healthy() {
			return errors.New("a failed request left its upstream healthy")
		}
	}
	if !s.OverBound {
		return nil
	}
	stub.target, stub.holding, stub.released = s.Policy.Select(s.Pool, s.request(context.Background(), 0), nil), make(chan struct{}), ctx.Done()
	for range 64 {
		go serve()
		<-stub.holding
	}
	if s.Case.Policy != "header" && s.Policy.Select(s.Pool, s.request(context.Background(), 0), nil) == stub.target {
		return errors.New("the owner is not over its bound")
	}
	return nil
}

// stubBackend is both policy and transport. It fails every request, at once or when released.
type stubBackend struct {
	target   *reverseproxy.Upstream
	holding  chan struct{}
	released <-chan struct{}
}

func (b *stubBackend) Select(reverseproxy.UpstreamPool, *http.Request, http.ResponseWriter) *reverseproxy.Upstream {
	return b.target
}

func (b *stubBackend) RoundTrip(*http.Request) (*http.Response, error) {
	if b.holding != nil {
		b.holding <- struct{}{}
		<-b.released
	}
	return nil, errors.New("no backend")
}

// instantBackend is a transport that answers at once.
type instantBackend struct{}

func init() { caddy.RegisterModule(instantBackend{}) }

func (instantBackend) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.reverse_proxy.transport.instant", New: func() caddy.Module { return new(instantBackend) }}
}

func (instantBackend) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Proto: "HTTP/1.1", Header: http.Header{}, Body: http.NoBody}, nil
}
