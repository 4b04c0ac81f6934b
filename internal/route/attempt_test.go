package route

import (
	"context"
	"net/http"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

type upstream struct{ backend.Absent }

func (upstream) Healthy() bool { return true }

// caller has no fallback, and never stops waiting.
type caller struct{ Caller }

func (caller) Client() (host, address string)                  { return "", "" }
func (caller) IsForAsset() bool                                { return false }
func (caller) AskServers([]backend.Upstream) []<-chan struct{} { return nil }
func (caller) Waiting() <-chan struct{}                        { return nil }

func newPool(pins *keeper.Options) *Pool {
	r := &Ring{
		Rule: balance.DefaultRule(), Pin: pins, Counters: new(Counters), Exiting: func() bool { return false },
		Dialer: func(string) backend.Dialer { return nil }, VariesByRequest: func(string) bool { return false },
	}
	if pins != nil {
		r.Pins = &keeper.Handle{Keeper: keeper.New(nil, keeper.Config{Options: *pins}), Counts: new(keeper.Counts)}
	}
	table := placement.Spec{Layout: "native", VNodes: 16, Replicas: 1}.Listed([]string{"a:1", "b:1", "c:1"})
	return NewPool(r, "", table, []backend.Upstream{upstream{"a:1"}, upstream{"b:1"}, upstream{"c:1"}}, false)
}

// send plays the transport, whose tries end as fate says, and returns the backends that it went to.
func send(p *Pool, basis Basis, isGet bool, fate func(to string) backend.Result) (went []string) {
	a := new(Attempt)
	a.Context, a.Caller, a.Key, a.Basis, a.IsGet = context.Background(), caller{}, ring.NewKey("k"), basis, isGet
	for more := true; more; {
		a.Retry()
		a.Route(p, p.Upstreams())
		a.Begin(true)
		result := fate(a.Upstream.String())
		went = append(went, a.Upstream.String())
		a.Report(result, time.Now())
		more = result != backend.Answered && a.Next(Failure{Result: result, Repeatable: isGet || result == backend.Refused}).To != Done
	}
	a.Accept(http.StatusOK)
	a.End()
	return went
}

func answering(string) backend.Result { return backend.Answered }

func TestWhatFollowsEachResult(t *testing.T) {
	const hashed, free, pinned = "hashed", "free", "pinned"
	for _, c := range []struct {
		kind            string
		isGet           bool
		result          backend.Result
		sends, backends int
	}{
		{hashed, false, backend.Refused, 3, 3}, {hashed, true, backend.ConnectionLost, 1, 1}, {hashed, true, backend.GatewayError, 1, 1},
		{free, true, backend.ConnectionLost, 2, 2}, {free, true, backend.GatewayError, 2, 2}, {free, true, backend.ServerError, 1, 1}, {free, false, backend.ConnectionLost, 1, 1},
		{pinned, true, backend.ConnectionLost, 2, 1}, {pinned, false, backend.ConnectionLost, 1, 1}, {pinned, true, backend.GatewayError, 1, 1}, {pinned, true, backend.ClientsFault, 1, 1},
	} {
		p, basis := newPool(nil), ByKey
		switch c.kind {
		case free:
			basis = ByChance
		case pinned:
			p = newPool(&keeper.Options{Idle: time.Hour, Max: 10, Hold: 10 * time.Second})
			send(p, basis, true, answering)
		}
		went := send(p, basis, c.isGet, func(string) backend.Result { return c.result })
		if len(went) != c.sends || len(slices.Compact(slices.Clone(went))) != c.backends {
			t.Errorf("%+v went to %v", c, went)
		}
	}
}

func TestAUsersOwnClockTakesThreeFailuresAndHold(t *testing.T) {
	for pause, movesAt := range map[time.Duration]int{time.Minute: 3, 2 * time.Second: 6} {
		synctest.Test(t, func(t *testing.T) {
			p := newPool(&keeper.Options{Idle: time.Hour, Max: 10, Hold: 10 * time.Second})
			home := send(p, ByKey, true, answering)[0]
			for request := 1; request <= movesAt; request++ {
				time.Sleep(pause)
				went := send(p, ByKey, true, func(to string) backend.Result {
					return map[bool]backend.Result{true: backend.GatewayError, false: backend.Answered}[to == home]
				})
				if left := went[len(went)-1] != home; left != (request == movesAt) {
					t.Errorf("every %v: request %d went to %v", pause, request, went)
				}
			}
			if send(p, ByKey, true, answering)[0] == home {
				t.Error("the pin has not followed")
			}
		})
	}
}
