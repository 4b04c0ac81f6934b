package proxy_test

import (
	"net/http"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

// inProxy runs a test with three backends, and then checks that it has left nothing open on them.
func inProxy(t *testing.T, test func(*testing.T, *fakeproxy.Process, []*fakeproxy.Backend)) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		backends := fakeproxy.Backends("a:1", "b:1", "c:1")
		test(t, p, backends)
		p.Sleep(0)
		for _, b := range backends {
			if open := b.OpenBodies.Load(); open != 0 {
				t.Errorf("%d responses of %s were never closed", open, b)
			}
			if load := b.Load.Load(); load != 0 {
				t.Errorf("%s still has a load of %d", b, load)
			}
		}
	})
}

// hook gives a ring a feature that joins each request.
func hook(c *fakeproxy.Config, join func(*proxy.Exchange, *proxy.Hooks)) {
	next := c.Read
	c.Read = func(e *proxy.Exchange, given source.Given) {
		next(e, given)
		join(e, e.EditHooks())
	}
}

type rescuer func(*http.Response) *http.Response

func (f rescuer) Rescue(response *http.Response) *http.Response { return f(response) }

type observer func(*http.Response)

func (f observer) Observe(response *http.Response) { f(response) }

// sender is called before each try is sent.
type sender func()

func (f sender) Send(r *http.Request, next func(*http.Request) proxy.Outcome) proxy.Outcome {
	f()
	return next(r)
}

func wantResponse(t *testing.T, call *fakeproxy.Call, status int, body string) {
	t.Helper()
	if call.Status != status {
		t.Errorf("the status is %d, want %d; the error is %v", call.Status, status, call.Err)
	}
	if call.Body != body {
		t.Errorf("the body is %q, want %q", call.Body, body)
	}
}
