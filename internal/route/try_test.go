package route_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

// leaser is a router that gives each try a lease, and that lease. It notes what is done with it.
type leaser struct {
	route.ByHash
	panics bool

	mu     sync.Mutex
	events []string
}

func (l *leaser) configure(c *fakeproxy.Config) {
	c.Read = func(e *proxy.Exchange, given source.Given) {
		proxy.ReadKey(e, given)
		e.EditPlan().Router = l
	}
}

func (l *leaser) Route(t *route.Try) {
	t.Hold(l)
	t.OnEnd(func() { l.note("release") })
	t.EndWithRequest()
	if l.panics {
		panic("in the router")
	}
	l.ByHash.Route(t)
}

func (l *leaser) Begin()                { l.note("begin") }
func (l *leaser) Report(backend.Result) { l.note("report") }
func (l *leaser) Accept(status int)     { l.note(fmt.Sprint("accept ", status)) }

func (l *leaser) End(failed bool) {
	if failed {
		l.note("fail")
	} else {
		l.note("end")
	}
}

func (l *leaser) note(event string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.events = append(l.events, event)
}

// want checks the events since the last call.
func (l *leaser) want(t *testing.T, events ...string) {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	if !slices.Equal(l.events, events) {
		t.Errorf("the lease has seen %q, want %q", l.events, events)
	}
	l.events = nil
}

func withLeaser(t *testing.T, test func(*testing.T, *fakeproxy.Process, *fakeproxy.Ring, *leaser)) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		l := new(leaser)
		p.Configure = l.configure
		test(t, p, p.Load(fakeproxy.Backends("a:1", "b:1")...), l)
		// No try ends a second time with its request.
		p.Sleep(0)
		l.want(t)
	})
}

func wantPanic(t *testing.T, run func()) {
	t.Helper()
	defer func() {
		if recover() == nil {
			t.Error("the panic was swallowed")
		}
	}()
	run()
}

func TestATryLastsUntilItsResponseEnds(t *testing.T) {
	withLeaser(t, func(t *testing.T, _ *fakeproxy.Process, ring *fakeproxy.Ring, l *leaser) {
		call := ring.Open(fakeproxy.Get("k"))
		l.want(t, "begin", "report", "accept 200")
		call.Finish()
		l.want(t, "end", "release")
	})
}

func TestAFailedTryEndsBeforeTheNextBegins(t *testing.T) {
	withLeaser(t, func(t *testing.T, _ *fakeproxy.Process, ring *fakeproxy.Ring, l *leaser) {
		owner := ring.Backend(ring.Send("k"))
		l.want(t, "begin", "report", "accept 200", "end", "release")
		owner.Refuses.Store(true)
		ring.Send("k")
		l.want(t, "begin", "report", "fail", "release", "begin", "report", "accept 200", "end", "release")
	})
}

func TestATryWithNoTargetHasEndedWhenItIsRouted(t *testing.T) {
	withLeaser(t, func(t *testing.T, _ *fakeproxy.Process, ring *fakeproxy.Ring, l *leaser) {
		ring.Backend("a:1").IsFull.Store(true)
		ring.Backend("b:1").IsFull.Store(true)
		if upstream, _ := ring.NewExchange(fakeproxy.Get("k")).Route(nil); upstream != nil {
			t.Errorf("the try has the target %v", upstream)
		}
		l.want(t, "fail", "release")
	})
}

func TestATryEndsWhenItsRouterPanics(t *testing.T) {
	withLeaser(t, func(t *testing.T, _ *fakeproxy.Process, ring *fakeproxy.Ring, l *leaser) {
		l.panics = true
		wantPanic(t, func() { ring.Send("k") })
		l.want(t, "fail", "release")
	})
}

func TestATryEndsWhenItsTransportPanics(t *testing.T) {
	withLeaser(t, func(t *testing.T, _ *fakeproxy.Process, ring *fakeproxy.Ring, l *leaser) {
		for _, address := range []string{"a:1", "b:1"} {
			ring.Backend(address).Handler = func(http.ResponseWriter, *http.Request) { panic("in the transport") }
		}
		stream := fakeproxy.Get("k")
		stream.Header.Set("Accept", "text/event-stream")
		wantPanic(t, func() { ring.Do(stream) })
		l.want(t, "begin", "fail", "release")
		for _, b := range ring.Revision.Listed().Backends {
			if streams := b.Streams.Load(); streams != 0 {
				t.Errorf("a backend still counts %d streams", streams)
			}
		}
	})
}

func TestATryThatIsNeverSentEndsWithItsRequest(t *testing.T) {
	withLeaser(t, func(t *testing.T, p *fakeproxy.Process, ring *fakeproxy.Ring, l *leaser) {
		ctx, hangUp := context.WithCancel(t.Context())
		e := ring.NewExchange(fakeproxy.NewRequest(ctx, http.MethodGet, "/", "k", ""))
		e.Route(nil)
		l.want(t)

		hangUp()
		p.Sleep(0)
		l.want(t, "fail", "release")
		if e.Begin(true) {
			t.Error("a try that has ended can begin")
		}
		e.OnEnd(func() { l.note("late release") })
		l.want(t, "late release")
	})
}
