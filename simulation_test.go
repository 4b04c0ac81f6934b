package consistentring_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// The simulations draw schedules of faults, reloads, changes of membership, drains and versions. Their checks
// know only what the operator and the apps did and what the users saw, and nothing of the ring's state.

var schedules = flag.Int("schedules", 24, "how many schedules the simulation of sessions draws; the others draw half as many")

const (
	// step is how finely the checks read the apps' histories.
	step = 100 * time.Millisecond
	// noticeTime is how long a change may pass unnoticed: a port has to stay open for two seconds, and is probed once in a second.
	noticeTime = 3500 * time.Millisecond
	// recoveryTime is how long after a fault an app may still be avoided: fail_duration, and then a trial.
	recoveryTime = 5*time.Second + noticeTime

	// silenceGrace is how long users stay on a frozen app, and silenceTime how soon after its first hung request others avoid it.
	silenceGrace, silenceTime = time.Minute, 6 * time.Second

	showVersion = "header_down Version {http.reverse_proxy.ring.version}"
)

// simulation is one schedule.
type simulation struct {
	*operator
	// random is for the test's own goroutine.
	random *rand.Rand
	end    time.Time
	// calmUntil is when the next fault may come. A long freeze moves nobody unless another app works all the while.
	calmUntil time.Time
	// changes is set if the operator does more than reload an unchanged config.
	changes bool
	// opensWithFreeze is set if the first fault is a freeze that outlasts silenceGrace.
	opensWithFreeze bool
	clients         sync.WaitGroup
	events          *events
	// purged has the paths whose purge is over, and for each whether no read may find it any more.
	purged sync.Map
}

// events counts what the checks have seen in all schedules of a test.
type events struct {
	mu     sync.Mutex
	counts map[string]int
}

func (e *events) count(event string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.counts[event]++
}

// scenario is one kind of traffic.
type scenario struct {
	schedules int
	length    time.Duration
	// policies has the proxy's blocks to draw from, where OPTIONS stands for more of the ring's options.
	policies []string
	// extras has lines that each block may get.
	extras []string
	// play starts the clients, and calls run.
	play func(*simulation)
	// events has those that some schedule must bring about, or else a check has seen nothing.
	events []string
}

func simulate(t *testing.T, c scenario) {
	seen, played := &events{counts: map[string]int{}}, 0
	for seed := range uint64(c.schedules) {
		random := rand.New(rand.NewPCG(seed, 23))
		lines := c.policies[random.IntN(len(c.policies))] + "\n" + showVersion
		for _, extra := range c.extras {
			if random.IntN(3) == 0 {
				lines += "\n" + extra
			}
		}
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			played++
			inWorld(t, strings.Replace(lines, "OPTIONS", "", 1), func(t *testing.T, w *world) {
				s := &simulation{operator: newOperator(w, lines), random: random, events: seen}
				s.end = time.Now().Add(c.length)
				s.changes = seed%4 > 0
				// With versions the ring samples keys at each change of health, which makes a schedule several times as slow.
				s.hasVersions = seed%8 == 1
				s.opensWithFreeze = seed%8 == 4
				t.Cleanup(s.logIfFailed)
				c.play(s)
			})
		})
	}
	t.Log(seen.counts)
	for _, event := range c.events {
		if played == c.schedules && seen.counts[event] == 0 {
			t.Errorf("no schedule had the event %q, so its check has seen nothing", event)
		}
	}
}

func (s *simulation) logIfFailed() {
	if !s.t.Failed() {
		return
	}
	s.t.Log(s.lines, s.setups[1:])
	for _, a := range s.apps {
		s.t.Log(a.address, a.history)
	}
}

func clock(t time.Time) string { return t.Format("04:05.000") }

func (c change) String() string { return clock(c.at) + "=" + string(c.fault) }

func (s *simulation) errorf(format string, args ...any) {
	s.t.Helper()
	s.t.Errorf("%s: %s", clock(time.Now()), fmt.Sprintf(format, args...))
}

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least)))
}

// repeat starts a client that acts until the schedule ends, with pauses of up to some length.
func (s *simulation) repeat(maxPause time.Duration, act func(*rand.Rand)) {
	random := rand.New(rand.NewPCG(s.random.Uint64(), 0))
	s.clients.Go(func() {
		defer s.reportPanic()
		for time.Now().Before(s.end) {
			act(random)
			time.Sleep(between(random, maxPause/6, maxPause))
		}
	})
}

// reportPanic is deferred. It lets the other schedules run, and this one show its seed and history.
func (w *world) reportPanic() {
	if cause := recover(); cause != nil {
		w.t.Errorf("%s: panic: %v\n%s", clock(time.Now()), cause, debug.Stack())
	}
}

// run plays the faults and the operator, and returns when all clients have finished.
func (s *simulation) run() {
	if s.hasVersions {
		roles := s.setups[0].roles
		roles[s.random.IntN(3)] = role{listed: true, version: "first", percent: 50}
		s.load(roles)
	}
	if s.opensWithFreeze {
		s.apps[0].suffer(frozen, silenceGrace+4*hold)
		s.calmUntil = time.Now().Add(silenceGrace + 4*hold)
	}
	for time.Now().Before(s.end) {
		if time.Now().After(s.calmUntil) {
			s.strike()
		}
		for range s.random.IntN(8) {
			time.Sleep(between(s.random, time.Second, 10*time.Second))
			switch draw := s.random.IntN(4); {
			case draw == 0:
				s.reload()
			case draw == 1 && s.changes:
				s.act(s.random)
			}
		}
	}
	s.clients.Wait()
	// The report of what is left behind covers only the apps that are listed.
	s.restore()
}

// strike gives a fault to one app or to all.
func (s *simulation) strike() {
	faults := []fault{refusing, refusing, closing, crashing, gateway, buggy, sick, frozen, frozen}
	f := faults[s.random.IntN(len(faults))]
	longest := []time.Duration{hold, 2 * hold, patience + 2*hold}[s.random.IntN(3)]
	length := between(s.random, time.Second, longest)
	if f == frozen && s.random.IntN(3) == 0 {
		length += silenceGrace + 2*hold
		s.calmUntil = time.Now().Add(length)
	}
	struck := []*app{s.apps[s.random.IntN(3)]}
	if s.random.IntN(4) == 0 {
		struck = s.apps
	}
	for _, a := range struck {
		if a.faultAt(time.Now()) == none {
			a.suffer(f, length+between(s.random, 0, 2*time.Second))
		}
	}
}

// always reports whether something held for an app's fault all through a time.
func (a *app) always(from, to time.Time, holds func(fault) bool) bool {
	if !holds(a.faultAt(from)) {
		return false
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return !slices.ContainsFunc(a.history, func(c change) bool {
		return c.at.After(from) && !c.at.After(to) && !holds(c.fault)
	})
}

// hasThawedSince reports whether a freeze of the app's has ended since some time.
func (a *app) hasThawedSince(from time.Time) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	for i := 1; i < len(a.history); i++ {
		if a.history[i-1].fault == frozen && a.history[i].at.After(from) {
			return true
		}
	}
	return false
}

func isNone(f fault) bool { return f == none }

// isWell reports whether an app has had no fault for long enough that a request which began at some time could know.
func (a *app) isWell(began time.Time) bool {
	return a.always(began.Add(-recoveryTime), time.Now(), isNone)
}

// isTrusted is like isWell, but heeds that fail_duration takes an app out for one request that it has dropped,
// and that a cache is out until it has had the purges that it has missed.
func (s *simulation) isTrusted(a *app, began time.Time) bool {
	dropped := a.lastDrop.Load()
	isBlamed := strings.Contains(s.lines, "fail_duration") && dropped != nil && began.Sub(*dropped) < recoveryTime
	late := a.lastLatePurge.Load()
	isCatchingUp := late != nil && began.Sub(*late) < noticeTime
	return a.isWell(began) && !isBlamed && !isCatchingUp
}

// ready counts the apps that were well, listed and not drained all through a request.
func (s *simulation) ready(began time.Time) (count int) {
	for _, a := range s.apps {
		if s.isTrusted(a, began) && s.stayed(a, began, isOpen) {
			count++
		}
	}
	return count
}

// troubled returns the apps that a request may have met while they were not well.
func (s *simulation) troubled(began time.Time) []*app {
	return slices.DeleteFunc(slices.Clone(s.apps), func(a *app) bool {
		return s.isTrusted(a, began) || s.stayed(a, began, isRemoved)
	})
}

// checkAnswer applies to every response that has come from an app.
func (s *simulation) checkAnswer(got reply, began time.Time) {
	if got.app != nil && s.stayed(got.app, began, isRemoved) {
		s.errorf("%s has answered, though it was removed before %s", got.app.address, clock(began))
	}
}

// checkVersion applies to the responses that the app which the ring chose has given itself.
func (s *simulation) checkVersion(got reply, began time.Time) {
	if strings.Count(s.lines, "consistent_ring") > 1 {
		// Placeholders describe the outer ring, and the versions are its fallback's.
		return
	}
	version := got.header.Get("Version")
	if !s.was(got.app, began, func(r role) bool { return r.version == version }) {
		s.errorf("the placeholder says that %s is in version %q", got.app.address, version)
	}
	if version != "" {
		s.events.count("a version answers")
	}
}

// checkFreeChoice applies to a request that belongs to no app, and that may be sent again.
func (s *simulation) checkFreeChoice(got reply, began time.Time) {
	s.checkAnswer(got, began)
	troubled := s.troubled(began)
	if got.status == http.StatusOK {
		s.checkVersion(got, began)
	}
	if s.ready(began) == 0 {
		return
	}
	// One closed port is no reason to fail.
	atMostRefused := func(f fault) bool { return f == none || f == refusing }
	if len(troubled) == 0 || len(troubled) == 1 && troubled[0].always(began.Add(-recoveryTime), time.Now(), atMostRefused) {
		s.events.count("a request has to succeed")
		if got.status != http.StatusOK {
			s.errorf("a request from %s got %d, though an app was ready for it", clock(began), got.status)
		}
	}
	if len(troubled) > 0 || got.app == nil {
		return
	}
	if slices.ContainsFunc(s.apps, func(a *app) bool { return s.stayed(a, began, isDrained) }) {
		s.events.count("a drained app is passed over")
	}
	if s.stayed(got.app, began, isDrained) {
		s.errorf("%s is drained, and got a new request from %s", got.app.address, clock(began))
	}
	hasNoShare := func(r role) bool { return r.version != "" && r.percent == 0 }
	if s.ready(began) > 1 && s.stayed(got.app, began, hasNoShare) {
		s.errorf("%s has no share, and got a new request from %s", got.app.address, clock(began))
	}
}
