package proxy_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

func TestTheFirstBetterResponseTakesThePlaceOfTheBackends(t *testing.T) {
	inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		observed := 0
		p.Configure = func(c *fakeproxy.Config) {
			hook(c, func(_ *proxy.Exchange, h *proxy.Hooks) {
				h.Rescuers = []proxy.Rescuer{
					rescuer(func(*http.Response) *http.Response { return nil }),
					rescuer(func(*http.Response) *http.Response { return proxy.TextResponse(http.StatusAccepted, "second") }),
					rescuer(func(*http.Response) *http.Response { return proxy.TextResponse(http.StatusCreated, "third") }),
				}
				h.Observers = append(h.Observers, observer(func(response *http.Response) { observed = response.StatusCode }))
			})
		}
		call := p.Load(backends...).Do(fakeproxy.Get("k"))
		wantResponse(t, call, http.StatusAccepted, "second")
		if observed != http.StatusAccepted {
			t.Errorf("the observer has seen a %d, which the client has not got", observed)
		}
		if call.Exchange.HasOwnResponse() {
			t.Error("the response passes for the backend's own")
		}
	})
}

func TestARescuerAsksOtherBackendsInTurnAndInTime(t *testing.T) {
	hang := func(b *fakeproxy.Backend) {
		b.Handler = func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
	}
	for name, c := range map[string]struct {
		// trouble is that of the first backend that is asked. The second has the page.
		trouble      func(*fakeproxy.Backend)
		latencyLimit time.Duration
		status       int
		from         string
		takes        time.Duration
	}{
		"one lacks the page":                     {func(b *fakeproxy.Backend) { b.Status.Store(http.StatusNotFound) }, 0, http.StatusOK, "c:1", 0},
		"one refuses":                            {func(b *fakeproxy.Backend) { b.Refuses.Store(true) }, 0, http.StatusOK, "c:1", 0},
		"one hangs":                              {hang, 0, http.StatusOK, "c:1", proxy.SpareTimeout},
		"one hangs for all of unhealthy_latency": {hang, time.Second, http.StatusNotFound, "a:1", 900 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
				isFound := func(response *http.Response) bool { return response.StatusCode == http.StatusOK }
				p.Configure = func(config *fakeproxy.Config) {
					config.Placement.Backup = []string{"b:1", "c:1"}
					config.Settings.LatencyLimit = c.latencyLimit
					hook(config, func(e *proxy.Exchange, h *proxy.Hooks) {
						h.Rescuers = append(h.Rescuers, rescuer(func(*http.Response) *http.Response {
							return e.AskOthers([]backend.Upstream{backends[1], backends[2]}, true, isFound)
						}))
					})
				}
				backends[0].Status.Store(http.StatusNotFound)
				c.trouble(backends[1])
				if c.latencyLimit > 0 {
					hang(backends[2])
				}
				began := time.Now()
				wantResponse(t, p.Load(backends...).Do(fakeproxy.Get("k")), c.status, c.from)
				if took := time.Since(began); took != c.takes {
					t.Errorf("the request took %v, want %v", took, c.takes)
				}
			})
		})
	}
}

func TestASubrequestIsACopyWithNoBody(t *testing.T) {
	inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		e := p.Load(backends...).NewExchange(fakeproxy.NewRequest(t.Context(), http.MethodPost, "/page", "k", "content"))
		// The reverse proxy applies header_up to a header of the try's own.
		e.HTTP.Header = http.Header{fakeproxy.KeyHeader: {"edited"}}
		subrequest := e.NewSubrequest(t.Context(), backends[0], false)
		defer subrequest.Cancel()
		copied := subrequest.Request
		if got := copied.Header.Get(fakeproxy.KeyHeader); got != "k" {
			t.Errorf("the header has %q, want the client's", got)
		}
		if copied.Body != nil {
			t.Error("the copy has a body")
		}
		if copied.ContentLength != 0 {
			t.Errorf("the copy has the length %d", copied.ContentLength)
		}

		copied.Header.Del(fakeproxy.KeyHeader)
		copied.URL.Path = "/other"
		if e.Header.Get(fakeproxy.KeyHeader) != "k" {
			t.Error("an edit of the copy has changed the client's header")
		}
		if e.HTTP.URL.Path != "/page" {
			t.Error("an edit of the copy has changed the client's URL")
		}
	})
}

func TestASubrequestLastsUntilItsResponseIsClosed(t *testing.T) {
	inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		subrequest := p.Load(backends...).NewExchange(fakeproxy.Get("k")).NewSubrequest(t.Context(), backends[0], true)
		o := subrequest.Run()
		if err := subrequest.Request.Context().Err(); err != nil {
			t.Errorf("with its response open, the subrequest has ended: %v", err)
		}
		o.Discard()
		if subrequest.Request.Context().Err() == nil {
			t.Error("with its response closed, the subrequest goes on")
		}
	})
}

func TestASubrequestIsBlamedOnItsBackendUnlessItWasCancelled(t *testing.T) {
	for _, want := range []backend.Result{backend.Answered, backend.GatewayError, backend.ConnectionLost, backend.Refused, backend.ClientsFault} {
		inProxy(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
			subrequest := p.Load(backends...).NewExchange(fakeproxy.Get("k")).NewSubrequest(t.Context(), backends[0], true)
			if want == backend.ClientsFault {
				subrequest.Cancel()
			} else {
				backends[0].EndWith(want)
			}
			o := subrequest.Run()
			o.Discard()
			if o.Blame() != want {
				t.Errorf("the result is %v, want %v", o.Blame(), want)
			}
		})
	}
}
