package consistentring_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

var schedules = flag.Int("schedules", 40, "how many schedules of faults the simulation draws")

const (
	scheduleLength = 4 * time.Minute
	// step is how finely the checks read the apps' histories.
	step = 100 * time.Millisecond
	// noticeTime is how long a change may pass unnoticed: a port has to stay open for two seconds, and is probed once in a second.
	noticeTime = 3500 * time.Millisecond
	// patience is how long a user may stay on a dead backend while another serves.
	patience = 2*hold + 15*time.Second
)

// TestSimulatedFaults draws schedules of faults, reloads and rude clients. The checks
// know only what the apps did and what the users saw, and nothing of the ring's state.
func TestSimulatedFaults(t *testing.T) {
	moves := 0
	for seed := range uint64(*schedules) {
		random := rand.New(rand.NewPCG(seed, 23))
		policies := slices.Sorted(maps.Keys(sessionPolicies))
		lines := sessionPolicies[policies[random.IntN(len(policies))]]
		for _, extra := range []string{quickChecks, "fail_duration 5s", retryOn502} {
			if random.IntN(3) == 0 {
				lines += "\n" + extra
			}
		}
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			inWorld(t, lines, func(t *testing.T, w *world) {
				moves += w.playSchedule(random)
				if t.Failed() {
					t.Log(lines)
					for _, a := range w.apps {
						t.Log(a.address, a.history)
					}
				}
			})
		})
	}
	if moves == 0 {
		t.Error("no schedule has moved a user, so the checks have seen nothing")
	}
}

func (c change) String() string { return c.at.Format("04:05.0=") + string(c.fault) }

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least)))
}

func (w *world) playSchedule(random *rand.Rand) (moves int) {
	users := w.logIn(5)
	end := time.Now().Add(scheduleLength)
	var all sync.WaitGroup
	var moved atomic.Int32
	for i, u := range slices.Concat(users[:]...) {
		own := rand.New(rand.NewPCG(random.Uint64(), 0))
		if i%5 == 0 && random.IntN(2) == 0 {
			all.Go(func() { w.beRude(u, own, end) })
		} else {
			all.Go(func() { moved.Add(w.live(u, own, end)) })
		}
	}
	faults := []fault{refusing, refusing, closing, crashing, gateway, buggy, sick}
	for time.Now().Before(end) {
		f := faults[random.IntN(len(faults))]
		length := between(random, time.Second, []time.Duration{hold, 2 * hold, patience + 2*hold}[random.IntN(3)])
		struck := []*app{w.apps[random.IntN(3)]}
		if random.IntN(4) == 0 {
			struck = w.apps
		}
		for _, a := range struck {
			if a.faultAt(time.Now()) == none {
				a.suffer(f, length+between(random, 0, 2*time.Second))
			}
		}
		for range random.IntN(8) {
			time.Sleep(between(random, time.Second, 10*time.Second))
			if random.IntN(4) == 0 {
				w.reload()
			}
		}
	}
	all.Wait()
	return int(moved.Load())
}

func (w *world) beRude(u *user, random *rand.Rand, end time.Time) {
	for time.Now().Before(end) {
		w.send(u, []string{get, post}[random.IntN(2)], "/rude")
		time.Sleep(between(random, step, 12*time.Second))
	}
}

func (w *world) live(u *user, random *rand.Rand, end time.Time) (moves int32) {
	// Some users only ever POST, and so can be moved only at their next request.
	postShare := []float64{0, 0.3, 1}[random.IntN(3)]
	lastAnswered := time.Now()
	for time.Now().Before(end) {
		method := get
		if random.Float64() < postShare {
			method = post
		}
		began := time.Now()
		got := w.send(u, method, "/")
		switch {
		case got.status != http.StatusOK:
			w.checkStay(u, began, lastAnswered)
		case got.app != u.home:
			w.checkMove(u, lastAnswered)
			u.home, lastAnswered = got.app, time.Now()
			moves++
		default:
			lastAnswered = time.Now()
		}
		time.Sleep(between(random, 500*time.Millisecond, 3*time.Second))
	}
	return moves
}

// always reports whether something held for an app's fault all through a time.
func (a *app) always(from, to time.Time, holds func(fault) bool) bool {
	for t := from; !t.After(to); t = t.Add(step) {
		if !holds(a.faultAt(t)) {
			return false
		}
	}
	return true
}

// checkMove is called when another backend has answered a user with no error, which is the fourth condition.
func (w *world) checkMove(u *user, lastAnswered time.Time) {
	now := time.Now()
	harmless := func(f fault) bool { return f == none || f == buggy }
	// 1. The user has met the trouble since their last answer.
	if u.home.always(lastAnswered.Add(-noticeTime), now, harmless) {
		w.t.Errorf("%s: %s left %s, with which nothing was wrong", now.Format("04:05.0"), u.name, u.home.address)
		return
	}
	// 2. It has lasted hold, with no break that could be noticed. A 500 neither runs a clock nor resets it.
	start := now
	for t := now; t.After(start.Add(-noticeTime)) || t.After(lastAnswered); t = t.Add(-step) {
		if u.home.faultAt(t) != none {
			start = t
		}
	}
	if now.Sub(start) < hold-step {
		w.t.Errorf("%s: %s left %s after %v", now.Format("04:05.0"), u.name, u.home.address, now.Sub(start))
		return
	}
	// 3. Another backend was up for the length of hold. Probes cannot tell that to the second.
	witnessed := slices.ContainsFunc(w.apps, func(other *app) bool {
		return other != u.home && other.always(now.Add(-hold+1500*time.Millisecond), now.Add(-noticeTime), func(f fault) bool { return !f.closesPort() })
	})
	if !witnessed {
		w.t.Errorf("%s: %s left %s though no other backend was up", now.Format("04:05.0"), u.name, u.home.address)
	}
}

// checkStay is called when a request has failed.
func (w *world) checkStay(u *user, began, lastAnswered time.Time) {
	from := began.Add(-patience)
	dead := u.home.always(from, began, func(f fault) bool { return f.closesPort() || f == gateway })
	served := slices.ContainsFunc(w.apps, func(other *app) bool {
		return other.always(from, time.Now(), func(f fault) bool { return f == none })
	})
	if dead && served && lastAnswered.Before(from) {
		w.t.Errorf("%s: %s is still on %s", began.Format("04:05.0"), u.name, u.home.address)
	}
}
