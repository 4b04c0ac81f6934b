package proxy_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

// failFirstTry has the first backend that gets a request respond with a 502, and then calls after.
func failFirstTry(backends []*fakeproxy.Backend, after func()) {
	for _, b := range backends {
		b.Handler = func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusBadGateway)
			_, _ = io.WriteString(w, "the first error page")
			for _, other := range backends {
				other.Handler = nil
			}
			after()
		}
	}
}

func TestAResponseThatWasSetAsideGivesWayToALaterOne(t *testing.T) {
	for result, status := range map[backend.Result]int{backend.Answered: http.StatusOK, backend.GatewayError: http.StatusBadGateway} {
		inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
			failFirstTry(backends, func() {
				for _, b := range backends {
					b.EndWith(result)
				}
			})
			call := p.Load(backends...).Do(fakeproxy.Get(""))
			if len(call.Went) != 2 {
				t.Fatalf("the request went to %v, want two tries", call.Went)
			}
			wantResponse(t, call, status, call.Went[1])
		})
	}
}

func TestAResponseThatWasSetAsideIsBetterThanAnError(t *testing.T) {
	inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		failFirstTry(backends, func() {
			for _, b := range backends {
				b.Refuses.Store(true)
			}
		})
		call := p.Load(backends...).Do(fakeproxy.Get(""))
		if len(call.Went) != 3 {
			t.Errorf("the request went to %v, want three tries", call.Went)
		}
		wantResponse(t, call, http.StatusBadGateway, "the first error page")
	})
}

func TestAResponseThatWasSetAsideIsClosedWhenTheClientHangsUp(t *testing.T) {
	inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		ctx, hangUp := context.WithCancel(t.Context())
		defer hangUp()
		failFirstTry(backends, func() {
			for _, b := range backends {
				b.Handler = func(http.ResponseWriter, *http.Request) { hangUp() }
			}
		})
		call := p.Load(backends...).Do(fakeproxy.NewRequest(ctx, http.MethodGet, "/", "", ""))
		if !errors.Is(call.Err, context.Canceled) {
			t.Errorf("the error is %v, want that of a cancelled context", call.Err)
		}
	})
}

func TestARejectedResponseNeverReachesTheClient(t *testing.T) {
	inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		p.Configure = func(c *fakeproxy.Config) {
			c.RejectedStatus = http.StatusConflict
			c.Settings.Limits.Retries = 1
		}
		backends[0].Status.Store(http.StatusConflict)
		backends[1].Status.Store(http.StatusConflict)
		backends[2].Sick.Store(true)
		call := p.Load(backends...).Do(fakeproxy.Get("k"))
		if len(call.Went) != 2 {
			t.Errorf("the request went to %v, want two tries", call.Went)
		}
		wantResponse(t, call, http.StatusConflict, "")
	})
}

func TestWithNoBackendTheClientGetsA503(t *testing.T) {
	inProxy(t, func(t *testing.T, p *fakeproxy.Process, _ []*fakeproxy.Backend) {
		wantResponse(t, p.Load().Do(fakeproxy.Get("k")), http.StatusServiceUnavailable, "")
	})
}

func TestABodyIsSentAgainOnlyIfItIsWhole(t *testing.T) {
	for name, c := range map[string]struct {
		result backend.Result
		keeps  bool
		status int
		body   string
	}{
		"nothing of it was sent": {backend.Refused, false, http.StatusOK, "content"},
		"it was sent and kept":   {backend.ConnectionLost, true, http.StatusOK, "content"},
		"it was sent":            {backend.ConnectionLost, false, http.StatusBadGateway, ""},
	} {
		t.Run(name, func(t *testing.T) {
			inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
				p.Configure = func(config *fakeproxy.Config) {
					config.Settings.Limits.Retries = 1
					hook(config, func(e *proxy.Exchange, _ *proxy.Hooks) {
						if c.keeps {
							e.KeepBody()
						}
					})
				}
				ring := p.Load(backends...)
				ring.Backend(ring.Send("k")).EndWith(c.result)
				for _, b := range backends {
					b.Handler = func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }
				}
				wantResponse(t, ring.Do(fakeproxy.NewRequest(t.Context(), http.MethodGet, "/", "k", "content")), c.status, c.body)
			})
		})
	}
}

type responder struct{}

func (responder) Respond(*route.Try) *proxy.Reply {
	return &proxy.Reply{Make: func() *http.Response { return proxy.TextResponse(http.StatusBadGateway, "the ring's own") }}
}

func TestAResponderTakesThePlaceOfAllBackends(t *testing.T) {
	inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		p.Configure = func(c *fakeproxy.Config) {
			hook(c, func(_ *proxy.Exchange, h *proxy.Hooks) { h.Responders = append(h.Responders, responder{}) })
		}
		call := p.Load(backends...).Do(fakeproxy.Get(""))
		wantResponse(t, call, http.StatusBadGateway, "the ring's own")
		if call.Went != nil {
			t.Errorf("the request went to %v", call.Went)
		}
	})
}

func byPath(c *fakeproxy.Config) { c.SetSources(source.Source{Source: "path"}) }

func TestAFallbackRingPlacesARequestWithNoKeyAndFailsOver(t *testing.T) {
	inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		p.Configure = func(c *fakeproxy.Config) { c.Fallback = byPath }
		ring := p.Load(backends...)
		owner := ring.Backend(ring.Fallback.Send(""))
		for range 20 {
			if got := ring.Send(""); got != owner.Address {
				t.Fatalf("the request went to %q, and its path belongs to %s", got, owner)
			}
		}

		owner.Refuses.Store(true)
		call := ring.Do(fakeproxy.Get(""))
		if len(call.Went) != 2 {
			t.Fatalf("the request went to %v, want two tries", call.Went)
		}
		wantResponse(t, call, http.StatusOK, call.Went[1])
		for e := range call.Exchange.Rings {
			member, _ := e.Pool.Table.MemberAt(owner.Address)
			if !e.Pool.Backends[member].Has(backend.Refusing) {
				t.Errorf("the ring %q has not heard of the refusal", e.Ring.Revision.Name)
			}
		}
	})
}

func TestNestedRingsBothTakePartAndCountAStreamOnce(t *testing.T) {
	inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		var events []string
		trace := func(c *fakeproxy.Config, name string) {
			hook(c, func(e *proxy.Exchange, h *proxy.Hooks) {
				h.Senders = append(h.Senders, sender(func() { events = append(events, name+" sends") }))
				h.Observers = append(h.Observers, observer(func(*http.Response) { events = append(events, name+" observes") }))
				e.OnEnd(func() { events = append(events, name+" ends") })
			})
		}
		p.Configure = func(outer *fakeproxy.Config) {
			trace(outer, "outer")
			outer.Fallback = func(inner *fakeproxy.Config) {
				byPath(inner)
				trace(inner, "inner")
			}
		}
		stream := fakeproxy.Get("")
		stream.Header.Set("Accept", "text/event-stream")
		call := p.Load(backends...).Open(stream)
		streams := call.Exchange.Backend.Streams
		if got := streams.Load(); got != 1 {
			t.Errorf("one open stream counts as %d", got)
		}
		call.Finish()
		if got := streams.Load(); got != 0 {
			t.Errorf("%d streams are counted after the end", got)
		}
		want := []string{"outer sends", "inner sends", "outer observes", "inner observes", "outer ends", "inner ends"}
		if !slices.Equal(events, want) {
			t.Errorf("got %q, want %q", events, want)
		}
	})
}

func TestNestedRingsShareOneBudget(t *testing.T) {
	inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		p.Configure = func(c *fakeproxy.Config) {
			c.Fallback = byPath
			c.Settings.Limits.Retries = 1
		}
		for _, b := range backends {
			b.Refuses.Store(true)
		}
		call := p.Load(backends...).Do(fakeproxy.Get(""))
		if len(call.Went) != 2 {
			t.Errorf("with one retry, the request went to %v", call.Went)
		}
		if !errors.Is(call.Err, fakeproxy.ErrRefused) {
			t.Errorf("the error is %v, want the last try's", call.Err)
		}
	})
}
