package route_test

import (
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

func TestABudgetHasAsManyRetriesAsItsLimitsSay(t *testing.T) {
	for limits, want := range map[route.Limits]int{
		{}:                                  32,
		{Retries: 3}:                        3,
		{Retries: 50}:                       50,
		{Duration: time.Minute}:             60,
		{Retries: 3, Duration: time.Hour}:   3,
		{Retries: 9, Duration: time.Second}: 1,
	} {
		bubble.Test(t, func(t *testing.T) {
			var budget route.Budget
			budget.SetLimits(limits)
			retries := 0
			for ; budget.HasRetry() && retries < 100; retries++ {
				budget.Spend()
				time.Sleep(time.Second)
			}
			if retries != want {
				t.Errorf("%+v allows %d retries of a second each, want %d", limits, retries, want)
			}
		})
	}
}

func TestAWaitExtendsADeadlineAndMakesNone(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var timed, untimed route.Budget
		timed.SetLimits(route.Limits{Duration: time.Second})
		timed.Extend(time.Minute)
		untimed.Extend(time.Minute)
		if got := time.Until(timed.Deadline()); got != time.Minute+time.Second {
			t.Errorf("the deadline is in %v, want 1m1s", got)
		}
		if got := untimed.Deadline(); !got.IsZero() {
			t.Errorf("a budget without lb_try_duration ends at %v", got)
		}
	})
}

func TestWhatABudgetAllowsAfterFailures(t *testing.T) {
	a, b, c := new(backend.Backend), new(backend.Backend), new(backend.Backend)
	type failure struct {
		route.Failure
		on *backend.Backend
	}
	refused := route.Failure{Result: backend.Refused}
	timedOut := route.Failure{Result: backend.Refused, TimedOut: true}
	shortage := route.Failure{Result: backend.ProxysFault}
	lost := route.Failure{Result: backend.ConnectionLost}
	gateway := route.Failure{Result: backend.GatewayError}
	for name, test := range map[string]struct {
		failures []failure
		// others is how many more backends may get the request after the first that has responded with an error.
		others                    int
		mayGoElsewhere, mayResend bool
	}{
		"refusals cost nothing":                 {[]failure{{refused, a}, {refused, b}, {refused, c}}, 1, true, true},
		"nor do the proxy's own shortages":      {[]failure{{shortage, a}, {shortage, b}, {shortage, c}}, 1, true, true},
		"one dial may time out":                 {[]failure{{timedOut, a}}, 1, true, true},
		"a second is the last":                  {[]failure{{timedOut, a}, {timedOut, b}}, 1, false, true},
		"a request is lost once":                {[]failure{{lost, a}}, 1, true, true},
		"it is lost twice by one backend":       {[]failure{{lost, a}, {lost, a}}, 1, true, false},
		"it is lost by two, whatever it allows": {[]failure{{lost, a}, {lost, b}}, 5, false, false},
		"two of two backends have erred":        {[]failure{{gateway, a}, {gateway, b}}, 1, false, true},
		"two of three backends have erred":      {[]failure{{gateway, a}, {gateway, b}}, 2, true, true},
		"three of three backends have erred":    {[]failure{{gateway, a}, {gateway, b}, {gateway, c}}, 2, false, true},
	} {
		var budget route.Budget
		for _, f := range test.failures {
			budget.Record(f.Failure, f.on, test.others)
		}
		if got := budget.MayGoElsewhere(); got != test.mayGoElsewhere {
			t.Errorf("%s: MayGoElsewhere is %v", name, got)
		}
		if got := budget.MayResend(); got != test.mayResend {
			t.Errorf("%s: MayResend is %v", name, got)
		}
	}
}

func TestAConnectionThatWasClosedBeforeTheRequestCostsNoBackend(t *testing.T) {
	var b route.Budget
	for range 3 {
		b.Record(route.Failure{Result: backend.ConnectionLost, MetClosedConnection: true}, new(backend.Backend), 1)
	}
	if !b.MayGoElsewhere() {
		t.Error("the request may go to no other backend")
	}
	if b.HasArrived() {
		t.Error("the request counts as arrived")
	}
}
