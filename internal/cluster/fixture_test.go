package cluster

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

type fakeUpstream struct {
	dial       string
	sick, full atomic.Bool
	load       atomic.Int32
}

func (u *fakeUpstream) String() string   { return u.dial }
func (u *fakeUpstream) Healthy() bool    { return !u.sick.Load() }
func (u *fakeUpstream) Full() bool       { return u.full.Load() }
func (u *fakeUpstream) NumRequests() int { return int(u.load.Load()) }
func (*fakeUpstream) Fails() int         { return 0 }

func fakes(dials ...string) (upstreams []*fakeUpstream) {
	for _, dial := range dials {
		upstreams = append(upstreams, &fakeUpstream{dial: dial})
	}
	return upstreams
}

const verdict = 10 * time.Second

// process is a Caddy whose configs have one ring each.
type process struct {
	t        *testing.T
	registry Registry
	logger   *zap.Logger
	logs     *observer.ObservedLogs
	// edit changes each definition before it is added.
	edit    func(*Definition)
	running *Revision
}

func newProcess(t *testing.T) *process {
	core, logs := observer.New(zap.InfoLevel)
	p := &process{t: t, logger: zap.New(core), logs: logs, edit: func(*Definition) {}}
	t.Cleanup(func() { p.running.Stage.Close() })
	return p
}

func inBubble(t *testing.T, test func(*testing.T, *process)) {
	bubble.Test(t, func(t *testing.T) { test(t, newProcess(t)) })
}

// provision adds a ring, which is dynamic if it has no upstreams.
func (p *process) provision(upstreams ...*fakeUpstream) *Revision {
	d := Definition{
		Placement: placement.Spec{Layout: "native", VNodes: 64, Replicas: 1},
		Config: route.Config{
			Rule: balance.DefaultRule(), Checks: backend.Checks{Window: verdict},
			Exiting: func() bool { return false }, Dialer: func(string) backend.Dialer { return nil },
			VariesByRequest: func(string) bool { return false },
		},
		NoKeyCause: "check the key", OneKeyCause: "check the key", Retired: func() bool { return false }, Logger: p.logger, Emit: func(string, report.Transition) {},
	}
	p.edit(&d)
	var dials []string
	for _, u := range upstreams {
		dials, d.Upstreams = append(dials, u.dial), append(d.Upstreams, u)
	}
	if dials != nil {
		d.Static = d.Placement.Listed(dials)
	}
	r, err := p.registry.NewStage().Add(d)
	if err != nil {
		p.t.Fatal(err)
	}
	return r
}

// finish starts a config and cleans up the one before.
func (p *process) finish(r *Revision) *Revision {
	r.Stage.Start()
	if p.running != nil {
		p.running.Stage.Close()
	}
	p.running = r
	return r
}

func (p *process) load(upstreams ...*fakeUpstream) *Revision {
	return p.finish(p.provision(upstreams...))
}

// after lets time pass and returns what was logged since the last call, apart from fingerprints.
func (p *process) after(d time.Duration) (lines []string) {
	time.Sleep(d)
	synctest.Wait()
	for _, entry := range p.logs.TakeAll() {
		if fields := entry.ContextMap(); strings.HasSuffix(entry.Message, " ring") && fields["upstream"] != nil {
			lines = append(lines, fmt.Sprint(fields["upstream"], " ", fields["reason"]))
		} else if !strings.HasPrefix(entry.Message, "ring ") {
			lines = append(lines, entry.Message)
		}
	}
	return lines
}

func (p *process) want(d time.Duration, starts ...string) {
	p.t.Helper()
	if got := p.after(d); !slices.EqualFunc(got, starts, strings.HasPrefix) {
		p.t.Fatalf("logged %q, want %q", got, starts)
	}
}

func (p *process) drain(upstream string) {
	p.t.Helper()
	if _, err := p.registry.Drain(orderFor(upstream)); err != nil {
		p.t.Fatal(err)
	}
}

func (p *process) status() report.Status {
	status, _ := p.registry.Live()[0].Status("")
	return status
}

type quietCaller struct{ route.Caller }

func (quietCaller) IsForAsset() bool               { return false }
func (quietCaller) PrepareToWait() <-chan struct{} { return nil }

func (quietCaller) Client() (host, address string) { return "", "" }

func attemptOf(ctx context.Context, key string, tried ...string) *route.Try {
	a := &route.Try{Request: new(route.Request)}
	a.Caller, a.Context, a.Key, a.Tried = quietCaller{}, ctx, ring.NewKey(key), tried
	return a
}

// open routes a request, has it answered and leaves it open. It returns the backend's address, or "".
func open(v *View, key string, tried ...string) (string, *route.Try) {
	a := attemptOf(context.Background(), key, tried...)
	a.Route(v.Pool, v.Upstreams)
	v.Counters.Count(a)
	if a.Upstream == nil {
		return "", a
	}
	a.Begin(true)
	a.Report(backend.Answered, time.Now())
	a.Accept(http.StatusOK)
	return a.Upstream.String(), a
}

func send(v *View, key string, tried ...string) string {
	address, a := open(v, key, tried...)
	a.End()
	return address
}

func place(v *View) (placed []string) {
	for i := range 60 {
		placed = append(placed, send(v, fmt.Sprint("user-", i)))
	}
	return placed
}

func orderFor(names ...string) Order { return Order{Names: names} }
