package affinity

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

func TestAPinStaysUntilAnotherMemberAnswers(t *testing.T) {
	withSite(t, Options{}, func(t *testing.T, s *site) {
		home, keys := s.users(1)
		for _, server := range s.servers {
			server.cuts.Store(true)
		}
		if s.send(keys[0]) != "" || s.pinOf(keys[0]) != home.address {
			t.Errorf("the pin is on %s", s.pinOf(keys[0]))
		}
		s.servers["b:1"].cuts.Store(false)
		s.servers["c:1"].cuts.Store(false)
		if served := s.send(keys[0]); served == "" || s.pinOf(keys[0]) != served || s.pins.Moved.Load() != 1 || home.probes.Load() > 0 {
			t.Errorf("served by %q, with the pin on %s", served, s.pinOf(keys[0]))
		}
		home.cuts.Store(false)
		if s.users(3); s.pins.Hasty.Load() != 1 {
			t.Error("the member's quick return went unnoticed")
		}
	})
}

func TestHoldRidesOutAShortOutage(t *testing.T) {
	for name, fault := range map[string]func(*server) *atomic.Bool{
		"refuses": func(s *server) *atomic.Bool { return &s.refuses }, "closes": func(s *server) *atomic.Bool { return &s.closes },
		"fails active checks": func(s *server) *atomic.Bool { return &s.sick },
	} {
		t.Run(name, func(t *testing.T) {
			withSite(t, Options{Hold: hold}, func(t *testing.T, s *site) {
				home, keys := s.users(3)
				go s.pass(50 * time.Second)
				// The second outage has a clock of its own.
				for range 2 {
					fault(home).Store(true)
					time.AfterFunc(hold-2*time.Second, func() { fault(home).Store(false) })
					s.want(keys[0], home, true, hold-2*time.Second)
				}

				fault(home).Store(true)
				s.want(keys[0], home, false, hold)
				s.want(keys[1], home, false, 0)
				for i := range 20 {
					s.want(fmt.Sprint("new-", i), home, false, 0)
				}
				fault(home).Store(false)
				time.Sleep(2 * time.Second)
				s.want(keys[0], home, false, 0)
				s.want(keys[2], home, true, 0)
			})
		})
	}
}

func TestHoldCountsFromTheStartOfTheOutage(t *testing.T) {
	withSite(t, Options{Hold: hold}, func(t *testing.T, s *site) {
		home, keys := s.users(3)
		_, slowToFail := s.open(keys[0], nil)
		defer slowToFail.End()
		home.refuses.Store(true)
		var first sync.WaitGroup
		first.Go(func() { s.want(keys[1], home, false, hold) })
		time.Sleep(6 * time.Second)
		slowToFail.Failed(true, func() Dialer { return home.dial })
		s.want(keys[2], home, false, hold-6*time.Second)
		first.Wait()
	})
}

func TestKeysWithoutASessionNeverWait(t *testing.T) {
	withSite(t, Options{Hold: hold, Strict: true}, func(t *testing.T, s *site) {
		s.servers["a:1"].refuses.Store(true)
		for i := range 20 {
			s.want(fmt.Sprint("new-", i), s.servers["a:1"], false, 0)
		}
	})
}

func TestWaitingRequestsShareOneProbe(t *testing.T) {
	withSite(t, Options{Hold: hold}, func(t *testing.T, s *site) {
		home, keys := s.users(100)
		home.refuses.Store(true)
		var requests sync.WaitGroup
		for i := range 5000 {
			requests.Go(func() { s.want(keys[i%100], home, true, time.Second) })
		}
		time.Sleep(time.Second)
		waiting := home.backend.Waiting()
		home.refuses.Store(false)
		if requests.Wait(); waiting != 5000 || home.backend.Waiting() != 0 || home.probes.Load() > 15 {
			t.Errorf("%d waited, with %d probes", waiting, home.probes.Load())
		}
	})
}

func TestAMemberThatFailsEveryAttemptIsLeftAfterHold(t *testing.T) {
	withSite(t, Options{Hold: hold}, func(t *testing.T, s *site) {
		home, keys := s.users(2)
		home.cuts.Store(true)
		// One bad request now and then is no outage.
		for range 3 {
			if s.send(keys[0]) != "" {
				t.Fatal("the user was moved at once")
			}
			time.Sleep(time.Hour)
		}
		start := time.Now()
		for s.send(keys[0]) == "" && time.Since(start) < 2*hold {
			time.Sleep(time.Second)
		}
		if took, cause := time.Since(start), s.pins.Earlier(pin.DigestOf("", keys[0])).Cause; took < hold || took > hold+2*time.Second || cause != Failing {
			t.Errorf("the user was moved after %v, for %q", took, cause)
		}
		home.cuts.Store(false)
		time.Sleep(verdictLife)
		s.want(keys[1], home, true, 0)
	})
}

func TestPassiveChecksAreOverruledForFailDurationAndHold(t *testing.T) {
	withSite(t, Options{Hold: hold}, func(t *testing.T, s *site) {
		home, keys := s.users(1)
		home.fails.Store(1)
		s.pass(s.pool.FailDuration + hold - time.Second)
		s.want(keys[0], home, true, 0)
		s.pass(time.Second)
		s.want(keys[0], home, false, 0)
	})
}

func TestStrictPinsMoveOnlyWhenTheMemberLeaves(t *testing.T) {
	for _, o := range []Options{{Strict: true}, {Strict: true, Hold: hold}} {
		withSite(t, o, func(t *testing.T, s *site) {
			home, keys := s.users(1)
			home.refuses.Store(true)
			for range 6 {
				if served := s.send(keys[0]); served != "" {
					t.Fatalf("served by %s", served)
				}
				s.pass(hold)
			}
			home.refuses.Store(false)
			s.pass(2 * time.Second)
			s.want(keys[0], home, true, 0)
			s.list("b:1", "c:1")
			s.want(keys[0], home, false, 0)
		})
	}
}

func TestAMemberOnItsWayOutLingers(t *testing.T) {
	for name, leave := range map[string]func(*site){
		"leaves the pool":     func(s *site) { s.list("b:1", "c:1"); s.list("b:1", "d:1") },
		"fails active checks": func(s *site) { s.servers["a:1"].sick.Store(true) },
	} {
		t.Run(name, func(t *testing.T) {
			withSite(t, Options{Linger: time.Minute}, func(t *testing.T, s *site) {
				home, keys := s.users(1)
				leave(s)
				s.pass(59 * time.Second)
				s.want(keys[0], home, true, 0)
				for i := range 20 {
					s.want(fmt.Sprint("new-", i), home, false, 0)
				}
				s.pass(time.Second)
				s.want(keys[0], home, false, 0)
			})
		})
	}
}

func TestLingeringEndsForGoodOnceTheAddressHasRefusedForHold(t *testing.T) {
	withSite(t, Options{Hold: hold, Linger: time.Hour}, func(t *testing.T, s *site) {
		home, keys := s.users(2)
		s.list("b:1", "c:1")
		home.refuses.Store(true)
		s.want(keys[0], home, false, hold)
		home.refuses.Store(false)
		s.pass(5 * time.Second)
		s.want(keys[1], home, false, 0)
	})
}

func TestAnOutageIsRememberedByARequestThatWakesLate(t *testing.T) {
	withSite(t, Options{Hold: hold}, func(t *testing.T, s *site) {
		home, _ := s.users(1)
		home.refuses.Store(true)
		home.backend.failed(Failure{Refused: true, Dial: home.dial}, hold)
		home.backend.judge(s.pool, Healthy, time.Time{}).wait.Block(t.Context(), nil)
		time.Sleep(2 * slowProbeInterval)
		if v := home.backend.judge(s.pool, Healthy, time.Time{}); v.lost != Refused {
			t.Errorf("the verdict is %+v", v)
		}
	})
}

func TestRequestsThatMoveAtOnceGoToOneMemberAndTheOldStreamsClose(t *testing.T) {
	withSite(t, Options{}, func(t *testing.T, s *site) {
		home, keys := s.users(1)
		_, socket := s.open(keys[0], nil)
		var closed atomic.Bool
		socket.Stream(func() { closed.Store(true) })
		home.sick.Store(true)
		decide := func(stay *Stay) int {
			return stay.Decide(s.pool, &balance.Request{Key: ring.NewKey(keys[0]), Stream: true, Attempt: balance.Attempt{Upstreams: s.upstreams}}).Member
		}
		var first, second Stay
		heir := decide(&first)
		s.pool.Balancer.Members[heir].Set(balance.Draining, true)
		if synctest.Wait(); decide(&second) != heir || closed.Load() {
			t.Error("the room is split, or was closed before any answer")
		}
		first.Answered()
		second.Answered()
		if synctest.Wait(); !closed.Load() || s.pins.Moved.Load() != 1 {
			t.Errorf("closed: %v, with %d moves", closed.Load(), s.pins.Moved.Load())
		}
		socket.End()
		first.End()
		second.End()
		time.Sleep(25 * time.Hour)
		if s.pins.Sweep(); s.pins.Size() != 0 {
			t.Error("a pin is still in use")
		}
	})
}

func TestLearningRenewingAndRetiring(t *testing.T) {
	withSite(t, Options{}, func(t *testing.T, s *site) {
		_, keys := s.users(1)
		home, stay := s.open(keys[0], nil)
		if !stay.Learn("second", true, nil) || stay.Learn("second", true, nil) || !stay.Learn("retired", true, nil) {
			t.Error("an id is not new once")
		}
		stay.Retire("retired")
		stay.End()
		s.list("b:1")
		_, other := s.open("other", nil)
		if other.Learn("second", false, nil); s.pinOf("second") != home || s.pinOf("retired") != home {
			t.Errorf("the ids are on %q and %q", s.pinOf("second"), s.pinOf("retired"))
		}
		s.list("a:1", "b:1")
		time.Sleep(20 * time.Hour)
		other.Renew("retired")
		other.End()
		_, stay = s.open(keys[0], nil)
		stay.Renew("second")
		stay.End()
		time.Sleep(20 * time.Hour)
		if s.pins.Sweep(); s.pinOf("second") != home || s.pinOf("retired") != "" {
			t.Errorf("a day later they are on %q and %q", s.pinOf("second"), s.pinOf("retired"))
		}
	})
}

func TestFewestFillsAnEmptyMember(t *testing.T) {
	withSite(t, Options{Fewest: true}, func(t *testing.T, s *site) {
		s.list("a:1", "b:1")
		for i := range 210 {
			if i == 120 {
				s.list("a:1", "b:1", "c:1")
				s.pins.countForPlacement()
			}
			if served := s.send(fmt.Sprint("user-", i)); i >= 120 && i < 180 && served != "c:1" {
				t.Fatalf("user %d went to %s", i, served)
			}
		}
		if counts := s.pins.ByMember(); counts["a:1"] != 70 || counts["b:1"] != 70 {
			t.Error(counts)
		}
	})
}
