package consistentring_test

import (
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"
)

// patience is how long a user may stay on a dead backend while another serves.
const patience = 2*hold + 15*time.Second

// hasSockets is false under the race detector, which would report a race of Caddy's own. With stream_close_delay and
// an open socket, a reload sets a timer in the proxy, while each running request copies the whole proxy and ignores that timer.
const hasSockets = !underRaceDetector

func TestSimulatedFaults(t *testing.T) {
	withOptions := strings.NewReplacer("browser", "browser {\nOPTIONS\n}", "\npin\n", "\npin\nOPTIONS\n")
	var policies []string
	for _, name := range slices.Sorted(maps.Keys(sessionPolicies)) {
		policies = append(policies, withOptions.Replace(sessionPolicies[name]))
	}
	events := []string{
		"a user leaves a fault", "a user leaves a frozen app", "a user leaves by the operator's will",
		"a user stays on a drained app", "an app is removed while its user waits", "a version answers",
		"a drained app is passed over", "a request has to succeed", "a newcomer has to avoid a frozen app",
	}
	if hasSockets {
		events = append(events, "a socket stays open")
	}
	simulate(t, scenario{
		schedules: *schedules,
		length:    4 * time.Minute,
		policies:  policies,
		extras:    []string{quickChecks, "fail_duration 5s", retryOn502},
		play:      (*simulation).playSessions,
		events:    events,
	})
}

func (s *simulation) playSessions() {
	for _, users := range s.logIn(6) {
		if s.random.IntN(2) == 0 {
			s.beRude(users[0])
		} else {
			s.live(users[0])
		}
		for _, u := range users[1:4] {
			s.live(u)
		}
		s.missAssets(users[4])
		if hasSockets {
			s.keepSockets(users[5])
		}
	}
	s.repeat(4*time.Second, func(*rand.Rand) {
		began, u := time.Now(), newUser()
		u.patience = 3 * hold
		isKnown := s.hasOneKnownFreeze()
		got := s.send(u, get, "/")
		if isKnown && time.Since(began) > time.Second && len(s.troubled(began)) == 1 && s.ready(began) > 0 {
			s.errorf("a newcomer from %s has waited for an app that was known to be frozen", clock(began))
		}
		s.checkFreeChoice(got, began)
	})
	s.run()
}

// hasOneKnownFreeze reports whether a request has hung on an app for long enough, while another has been ready.
func (s *simulation) hasOneKnownFreeze() bool {
	from := time.Now().Add(-silenceTime)
	isKnown := func(a *app) bool {
		hung := a.firstHung.Load()
		return hung != nil && hung.Before(from) && s.stayed(a, *hung, isListed)
	}
	if !slices.ContainsFunc(s.apps, isKnown) || len(s.troubled(from)) > 1 || s.ready(from) == 0 {
		return false
	}
	// After a late answer, an app may get no probe for a minute.
	if slices.ContainsFunc(s.apps, func(a *app) bool { return a.hasThawedSince(from.Add(-time.Minute - silenceTime)) }) {
		return false
	}
	s.events.count("a newcomer has to avoid a frozen app")
	return true
}

// beRude has a user send requests that apps drop, and hang up on some.
func (s *simulation) beRude(u *user) {
	s.repeat(12*time.Second, func(random *rand.Rand) {
		u.patience = []time.Duration{0, between(random, time.Millisecond, hold)}[random.IntN(2)]
		s.send(u, []string{get, post}[random.IntN(2)], "/rude")
	})
}

// missAssets has a user ask for a script that no version has.
func (s *simulation) missAssets(u *user) {
	s.repeat(8*time.Second, func(*rand.Rand) {
		began := time.Now()
		got := s.send(u, get, "/missing.js")
		s.checkAnswer(got, began)
		if got.status != http.StatusNotFound && len(s.troubled(began)) == 0 {
			s.errorf("a missing script got %d, with all apps well", got.status)
		}
	})
}

// keepSockets has a user open one socket after another. One may be closed only if its app is taken away.
func (s *simulation) keepSockets(u *user) {
	s.repeat(3*time.Second, func(random *rand.Rand) {
		began := time.Now()
		socket := s.openSocket(u)
		if socket == nil {
			return
		}
		defer socket.close()
		time.Sleep(between(random, time.Second, 3*hold))
		if socket.echoes() {
			s.events.count("a socket stays open")
		} else if !s.wasTakenAway(socket.app, began) {
			s.errorf("a socket to %s from %s was closed", socket.app.address, clock(began))
		}
	})
}

// answer is the last request of a user that has succeeded.
type answer struct{ began, ended time.Time }

// live has a user browse, and checks each of their requests.
func (s *simulation) live(u *user) {
	// Some users only ever POST, and so can be moved only at their next request.
	postShare := []float64{0, 0.3, 1}[s.random.IntN(3)]
	last := answer{time.Now(), time.Now()}
	s.repeat(3*time.Second, func(random *rand.Rand) {
		method := get
		if random.Float64() < postShare {
			method = post
		}
		// A request that has been sent is never cut, so only a user who gives up can leave a frozen app.
		u.patience = 4 * hold
		began := time.Now()
		got := s.send(u, method, "/")
		s.checkAnswer(got, began)
		if s.was(u.home, began, isListed) && s.was(u.home, began, isRemoved) && time.Since(began) > time.Second {
			s.events.count("an app is removed while its user waits")
		}
		if got.status != http.StatusOK {
			s.checkFailure(u, began, last)
			return
		}
		s.checkVersion(got, began)
		if got.app == u.home {
			s.checkStay(u, began)
		} else {
			s.checkMove(u, last)
		}
		u.home = got.app
		last = answer{began, time.Now()}
	})
}

// wasTakenAway reports whether the operator has told an app's users to leave since some time.
func (s *simulation) wasTakenAway(a *app, from time.Time) bool {
	return s.was(a, from, func(r role) bool {
		return !r.listed || !r.evicted.IsZero() && !r.evicted.After(time.Now())
	})
}

// checkMove is called when another backend has answered a user with no error, which is the fourth condition.
func (s *simulation) checkMove(u *user, last answer) {
	if s.wasTakenAway(u.home, last.began) {
		s.events.count("a user leaves by the operator's will")
		return
	}
	s.events.count("a user leaves a fault")
	now := time.Now()
	harmless := func(f fault) bool { return f == none || f == buggy }
	// 1. The user has met the trouble since their last answer.
	if u.home.always(last.ended.Add(-noticeTime), now, harmless) {
		s.errorf("%s left %s, with which nothing was wrong", u.name, u.home.address)
		return
	}
	// 2. It has lasted hold, with no break that could be noticed. A 500 neither runs a clock nor resets it.
	start := now
	for t := now; t.After(start.Add(-noticeTime)) || t.After(last.ended); t = t.Add(-step) {
		if u.home.faultAt(t) != none {
			start = t
		}
	}
	if now.Sub(start) < hold-step {
		s.errorf("%s left %s after %v", u.name, u.home.address, now.Sub(start))
		return
	}
	if onlyFrozen := u.home.always(start, now, func(f fault) bool { return f == none || f == frozen }); onlyFrozen && !strings.Contains(s.lines, quickChecks) {
		s.events.count("a user leaves a frozen app")
		if now.Sub(start) < silenceGrace {
			s.errorf("%s left the frozen %s after %v", u.name, u.home.address, now.Sub(start))
		}
	}
	// 3. Another backend was up for the length of hold. Probes cannot tell that to the second.
	listens := func(f fault) bool { return !f.closesPort() }
	witnessed := slices.ContainsFunc(s.apps, func(other *app) bool {
		from := now.Add(-hold + 1500*time.Millisecond)
		return other != u.home && s.was(other, from, isListed) && other.always(from, now.Add(-noticeTime), listens)
	})
	if !witnessed {
		s.errorf("%s left %s though no other backend was up", u.name, u.home.address)
	}
}

// checkStay is called when a user's own backend has answered them.
func (s *simulation) checkStay(u *user, began time.Time) {
	if !s.stayed(u.home, began, isDrained) {
		return
	}
	s.events.count("a user stays on a drained app")
	// A deadline waits until another backend answers, which may take a moment to find out.
	from := began.Add(-noticeTime)
	isOverdue := func(r role) bool { return !r.evicted.IsZero() && r.evicted.Before(from) }
	// One that has erred is trusted again only after several good answers, or when that verdict lapses.
	calmFrom := from.Add(-30 * time.Second)
	if s.stayed(u.home, from, isOverdue) && s.ready(from) > 0 && len(s.troubled(calmFrom)) == 0 {
		s.errorf("%s is still on %s after its drain's deadline", u.name, u.home.address)
	}
}

// checkFailure is called when a request has failed.
func (s *simulation) checkFailure(u *user, began time.Time, last answer) {
	if u.home.isWell(last.began) && !s.wasTakenAway(u.home, last.began) {
		s.errorf("a request of %s has failed, though nothing was wrong with %s", u.name, u.home.address)
	}
	if len(s.troubled(began)) == 0 {
		s.errorf("a request of %s has failed, with all apps well", u.name)
	}
	from := began.Add(-patience)
	dead := u.home.always(from, began, func(f fault) bool { return f.closesPort() || f == gateway })
	served := slices.ContainsFunc(s.apps, func(other *app) bool {
		return s.stayed(other, from, isOpen) && other.always(from, time.Now(), isNone)
	})
	if dead && served && last.ended.Before(from) && !s.wasTakenAway(u.home, last.began) {
		s.errorf("%s is still on %s", u.name, u.home.address)
	}
}
