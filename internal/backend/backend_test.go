package backend

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

// port is one that a test can open and close.
type port struct{ open atomic.Bool }

func (p *port) dial(context.Context) (net.Conn, error) {
	if !p.open.Load() {
		return nil, errors.New("refused")
	}
	near, _ := net.Pipe()
	return near, nil
}

// watch does what the watcher does, for a time.
func watch(b *Backend, f Finding, checks Checks, d time.Duration) {
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		b.Observe(f, &checks, time.Now())
	}
}

func TestOnlyALaterRequestEndsAnOutage(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		b, before := new(Backend), time.Now()
		time.Sleep(time.Second)
		b.Refused(time.Now(), nil)
		b.Answered(1, before)
		if !b.Has(Refusing) {
			t.Error("a request from before the outage has ended it")
		}
		b.Answered(1, time.Now())
		b.Refused(before, nil)
		if b.Troubled() {
			t.Error("a connection from before the end has begun another")
		}
	})
}

func TestAPortHasToStayOpen(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		b, p := new(Backend), new(port)
		b.Refused(time.Now(), p.dial)
		since := b.Trouble(0).RefusingSince
		for i := range 10 {
			p.open.Store(i%2 == 0)
			watch(b, Healthy, Checks{}, 500*time.Millisecond)
		}
		if b.Trouble(0).RefusingSince != since {
			t.Error("a crash loop has ended the outage")
		}
		p.open.Store(true)
		watch(b, Healthy, Checks{}, settleTime+time.Second)
		if b.Has(Refusing) {
			t.Error("it is still out")
		}
	})
}

func TestOneClientCannotMakeABackendErr(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		b := new(Backend)
		for range 100 {
			b.Failed(1)
			b.RunClock(1)
		}
		if b.Has(Erring) || b.Trouble(1).User.Failures != 100 || b.Trouble(2).User.Failures != 0 {
			t.Error("its failures count against others, or not against itself")
		}
		b.Failed(2)
		b.Failed(3)
		if !b.Has(Erring) || !b.TakeTrial(false) || b.TakeTrial(false) {
			t.Error("want it erring, with one trial")
		}
		watch(b, Healthy, Checks{}, errorLife+time.Second)
		b.Answered(4, time.Now())
		if b.Troubled() {
			t.Error("the verdict has not lapsed, or a good answer has reset no clock")
		}
	})
}

func TestAFailedCheckIsConfirmedOnlyByTheNext(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		b, checks := new(Backend), Checks{Window: time.Second, OneCheck: 5 * time.Second}
		for _, confirmed := range []bool{false, true} {
			watch(b, FailsActiveChecks, checks, 3*time.Second)
			if trouble := b.Trouble(0); trouble.FailsChecksSince.IsZero() || trouble.ChecksConfirmed != confirmed {
				t.Errorf("%+v", trouble)
			}
		}
	})
}

func TestTheClientsTimeIsNoDelay(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		timer := new(Backend).Time(1, 1, false, time.Now)
		time.Sleep(time.Second)
		timer.Pause()
		time.Sleep(time.Minute)
		timer.Resume()
		timer.Stop(time.Now, false)
		if took, _ := timer.elapsed(time.Now()); took != time.Second {
			t.Error(took)
		}
	})
}
