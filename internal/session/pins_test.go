package session

import (
	"context"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

func TestAPinOutranksAllButFailure(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = withPins
		before := p.Load(fakeproxy.Backends("a:1", "b:1", "c:1")...).Place()

		p.Configure = func(c *fakeproxy.Config) {
			addPins(c)
			c.Placement.Layout = "haproxy"
			c.Placement.VNodes = 0
			c.Placement.Weight = map[string]float64{"a:1": 0}
			c.Placement.Backup = []string{"b:1"}
			c.Rule.SlowStart = time.Hour
		}
		ring := p.Load(fakeproxy.Backends("d:1", "c:1", "b:1", "a:1")...)
		drained := ring.Backend("c:1")
		p.Drain(drained.Address)
		drained.Load.Store(1000)
		if after := ring.Place(); !slices.Equal(before, after) {
			t.Fatalf("%v became %v", before, after)
		}
		if got := ring.Send("new"); got != "d:1" {
			t.Fatalf("a new key went to %q, want d:1", got)
		}

		drained.Sick.Store(true)
		during := ring.Place()
		drained.Sick.Store(false)
		pins := p.Status().Pins
		if slices.Contains(during, drained.Address) {
			t.Error("an unhealthy backend has kept a pin")
		}
		if after := ring.Place(); !slices.Equal(during, after) {
			t.Errorf("after the recovery, %v became %v", during, after)
		}
		if pins.Moved == 0 {
			t.Error("no move was counted")
		}
		if pins.Made != 61 {
			t.Errorf("%d pins were made, want 61", pins.Made)
		}
	})
}

func TestAFullMemberKeepsItsPins(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = withPins
		ring := p.Load(fakeproxy.Backends("a:1", "b:1")...)
		home := ring.Backend(ring.Send("k"))

		home.IsFull.Store(true)
		call := ring.Do(fakeproxy.Get("k"))
		if call.Went != nil {
			t.Errorf("the request went to %v", call.Went)
		}
		if got := call.Exchange.Outcome; got != balance.Unavailable {
			t.Errorf("the outcome is %v, want unavailable", got)
		}

		home.IsFull.Store(false)
		if got := ring.Send("k"); got != home.Address {
			t.Errorf("the pin has moved from %s to %q", home, got)
		}
	})
}

func TestAFailedTryMovesAPinUnlessOtherRequestsAreOpen(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = func(c *fakeproxy.Config) {
			addPins(c)
			c.Settings.Limits.Retries = 1
		}
		ring := p.Load(fakeproxy.Backends("a:1", "b:1", "c:1")...)
		socket := ring.Open(fakeproxy.Get("room"))
		home := ring.Backend(socket.From)
		failOnce := func() (retriedOn string) {
			home.Drops.Store(true)
			defer home.Drops.Store(false)
			retriedOn = ring.Send("room")
			if retriedOn == "" {
				t.Fatal("no other backend has answered the retry")
			}
			return retriedOn
		}

		failOnce()
		if got := ring.Send("room"); got != home.Address {
			t.Errorf("with a socket open on %s, the key went to %q", home, got)
		}

		socket.Finish()
		next := failOnce()
		if got := ring.Send("room"); got != next {
			t.Errorf("the retry went to %s, and then the key to %q", next, got)
		}
	})
}

func TestAPinFollowsAnIdentity(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = withPins
		before := p.Load(fakeproxy.Backends("a:1", "b:1")...).Place()
		p.Configure = func(c *fakeproxy.Config) {
			addPins(c)
			c.Placement.VNodes = 7
			c.Placement.Identity = map[string]string{"z:1": "a:1", "b:1": "second"}
		}
		heirs := map[string]string{"a:1": "z:1", "b:1": "b:1"}
		for i, address := range p.Load(fakeproxy.Backends("z:1", "b:1")...).Place() {
			if address != heirs[before[i]] {
				t.Fatalf("key %d went from %s to %s", i, before[i], address)
			}
		}
	})
}

func TestAClientThatHangsUpOnAPartialPoolMovesNoPin(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = withPins
		ring := p.Load()
		all := fakeproxy.Backends("a:1", "b:1")
		ring.SetAnswer(all...)
		home := ring.Send("k")

		gone, hangUp := context.WithCancel(t.Context())
		hangUp()
		ring.SetAnswer(slices.DeleteFunc(slices.Clone(all), func(b *fakeproxy.Backend) bool { return b.Address == home })...)
		ring.Do(fakeproxy.NewRequest(gone, http.MethodGet, "/", "k", ""))

		ring.SetAnswer(all...)
		if got := ring.Send("k"); got != home {
			t.Errorf("the pin has moved from %s to %q", home, got)
		}
	})
}

func TestAWaitingRequestFollowsAReloadAndEndsWithTheProcess(t *testing.T) {
	for name, c := range map[string]struct {
		// next has the backends of the next config. Without one, the process stops.
		next []string
		want string
	}{
		"healthy in the next config": {next: []string{"a:1", "b:1"}, want: "a:1"},
		"removed":                    {next: []string{"c:1"}, want: "c:1"},
		"stopping":                   {want: ""},
	} {
		t.Run(name, func(t *testing.T) {
			fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
				var exiting atomic.Bool
				p.Configure = func(c *fakeproxy.Config) {
					addPins(c).Hold = time.Hour
					c.Exiting = exiting.Load
				}
				ring := p.Load(fakeproxy.Backends("a:1")...)
				ring.Backend(ring.Send("k")).Sick.Store(true)
				p.Sleep(time.Second)
				served := make(chan string, 1)
				go func() { served <- ring.Send("k") }()
				p.Sleep(time.Second)
				if got := p.Status().Members[0].Waiting; got != 1 {
					t.Errorf("%d requests wait, want 1", got)
				}

				if c.next == nil {
					exiting.Store(true)
				} else {
					p.Load(fakeproxy.Backends(c.next...)...)
				}
				p.Sleep(fakeproxy.CheckWindow + time.Second)
				if len(served) == 0 {
					t.Error("the request still waits")
				}
				if got := <-served; got != c.want {
					t.Errorf("the request went to %q, want %q", got, c.want)
				}
			})
		})
	}
}

func TestARequestCountsAsWaitingBetweenTwoWaits(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		var awaited atomic.Pointer[backend.Backend]
		var counted, uncounted atomic.Int32
		p.Configure = func(c *fakeproxy.Config) {
			addPins(c).Hold = time.Minute
			// A request asks this before each wait.
			c.Exiting = func() bool {
				switch b := awaited.Load(); {
				case b == nil:
				case b.Waiting() == 1:
					counted.Add(1)
				default:
					uncounted.Add(1)
				}
				return false
			}
		}
		app := fakeproxy.Backends("a:1")[0]
		ring := p.Load(app)
		home := ring.Do(fakeproxy.Get("k")).Exchange.Backend
		app.Sick.Store(true)
		p.Sleep(time.Second)
		served := make(chan string, 1)
		go func() { served <- ring.Send("k") }()
		p.Sleep(time.Second)

		awaited.Store(home)
		p.Load(app)
		p.Sleep(time.Second)
		awaited.Store(nil)
		if counted.Load() == 0 || uncounted.Load() > 0 {
			t.Errorf("after the reload, the request was seen counted %d times and uncounted %d times", counted.Load(), uncounted.Load())
		}

		app.Sick.Store(false)
		<-served
		if got := home.Waiting(); got != 0 {
			t.Errorf("%d requests still count as waiting", got)
		}
	})
}

func TestADrainKeepsPinsUnlessToldToDropThem(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = withPins
		ring := p.Load(fakeproxy.Backends("a:1", "b:1")...)
		home := ring.Send("k")
		for _, now := range []bool{false, true} {
			state, err := p.Registry.Drain(cluster.Order{Names: []string{home}, Now: now})
			if err != nil {
				t.Fatal(err)
			}
			if state.Done() != now {
				t.Errorf("with now %v, the drain is done: %v", now, state.Done())
			}
			if moved := ring.Send("k") != home; moved != now {
				t.Errorf("with now %v, the key has moved: %v", now, moved)
			}
		}
		// Of three requests, one went to the owner and one to its pin.
		if share := p.Status().Requests.OwnerShare; share != 2.0/3 {
			t.Errorf("a share of %v stayed put", share)
		}
	})
}

func TestWhatFollowsEachResultAtHome(t *testing.T) {
	for name, c := range map[string]struct {
		method string
		result backend.Result
		sends  int
	}{
		"a lost GET is sent once more": {http.MethodGet, backend.ConnectionLost, 2},
		"a lost POST is not":           {http.MethodPost, backend.ConnectionLost, 1},
		"a gateway error is final":     {http.MethodGet, backend.GatewayError, 1},
		"so is a client that hangs up": {http.MethodGet, backend.ClientsFault, 1},
	} {
		t.Run(name, func(t *testing.T) {
			fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
				p.Configure = withHold
				ring := p.Load(fakeproxy.Backends("a:1", "b:1", "c:1")...)
				home := ring.Backend(ring.Send("k"))
				ctx, hangUp := context.WithCancel(t.Context())
				defer hangUp()
				if c.result == backend.ClientsFault {
					home.Handler = func(http.ResponseWriter, *http.Request) { hangUp() }
				} else {
					home.EndWith(c.result)
				}
				went := ring.Do(fakeproxy.NewRequest(ctx, c.method, "/", "k", "")).Went
				if want := slices.Repeat([]string{home.Address}, c.sends); !slices.Equal(went, want) {
					t.Errorf("the request went to %v, want %v", went, want)
				}
			})
		})
	}
}

func TestAUsersOwnClockTakesThreeFailuresAndHold(t *testing.T) {
	for pause, movesAt := range map[time.Duration]int{time.Minute: 3, 2 * time.Second: 6} {
		fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
			p.Configure = withHold
			ring := p.Load(fakeproxy.Backends("a:1", "b:1", "c:1")...)
			home := ring.Backend(ring.Send("k"))
			home.EndWith(backend.GatewayError)
			for request := 1; request <= movesAt; request++ {
				p.Sleep(pause)
				call := ring.Do(fakeproxy.Get("k"))
				if left := call.From != home.Address; left != (request == movesAt) {
					t.Errorf("every %v: request %d went to %v", pause, request, call.Went)
				}
			}
			home.EndWith(backend.Answered)
			if ring.Send("k") == home.Address {
				t.Errorf("every %v: the pin has not followed", pause)
			}
		})
	}
}
