package consistentring_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

func blueGreen(source, pinOptions string) string {
	return "lb_policy consistent_ring " + source + " {\nversion blue APP0 APP1\nversion green 0% APP2\npin {\n" + pinOptions + "\n}\n}"
}

func (w *world) usersOnBlue(n int) []*user {
	users, _ := w.newcomers(n)
	w.browse(users, get, 0).want(w.t, 0, 0)
	return users
}

func (w *world) drainState(names ...string) report.Drain {
	state, err := cluster.Process.DrainState(cluster.Order{Names: names})
	if err != nil {
		w.t.Fatal(err)
	}
	return state
}

var sessionSources = []string{"browser", "cookie sid"}

func TestADeadlineEndsADrainBesidePollingTabsAndAfterARestart(t *testing.T) {
	for _, source := range sessionSources {
		inWorld(t, blueGreen(source, ""), func(t *testing.T, w *world) {
			users := w.usersOnBlue(10)
			began := w.drain(cluster.Order{Names: []string{"Blue"}, Within: time.Minute})
			if began.Pins != 10 {
				t.Errorf("%s: the drain counts %d users, want 10", source, began.Pins)
			}
			if len(began.Parts) != 2 {
				t.Errorf("%s: the drain has %d parts, want 2", source, len(began.Parts))
			}
			if left := time.Until(began.Deadline); left != time.Minute {
				t.Errorf("%s: the deadline is in %v, want 1m", source, left)
			}
			w.browse(users, get, 20*time.Second).want(t, 0, 0)
			w.restartWith(blueGreen(source, ""))
			if _, onGreen := w.newcomers(10); onGreen != 10 {
				t.Errorf("%s: %d newcomers are on green", source, onGreen)
			}
			w.browse(users, get, 35*time.Second).want(t, 0, 0)
			w.browse(users, get, 6*time.Second).want(t, 0, 10)
			ended := w.drainState("blue")
			if !ended.Done() {
				t.Errorf("%s: the drain is not done: %+v", source, ended)
			}
			if !ended.Deadline.IsZero() {
				t.Errorf("%s: the drain still has the deadline %v", source, ended.Deadline)
			}
		})
	}
}

func TestADeadlineIsMetOnTheDot(t *testing.T) {
	inWorld(t, blueGreen("cookie sid", ""), func(t *testing.T, w *world) {
		w.usersOnBlue(3)
		deadline := w.drain(cluster.Order{Names: []string{"blue"}, Within: 5037 * time.Millisecond}).Deadline
		for after, pins := range []int{3, 0} {
			time.Sleep(time.Until(deadline.Add(time.Duration(2*after-1) * time.Millisecond)))
			if state := w.drainState("blue"); state.Pins != pins {
				t.Errorf("%v before the deadline there are %d pins", time.Until(deadline), state.Pins)
			}
		}
	})
}

func TestADeadlineWaitsWhileNoOtherBackendAnswers(t *testing.T) {
	for _, f := range []fault{refusing, buggy} {
		inWorld(t, blueGreen("browser", ""), func(t *testing.T, w *world) {
			users := w.usersOnBlue(10)
			w.drain(cluster.Order{Names: []string{"blue"}, Within: 5 * time.Second})
			w.apps[2].set(f)
			w.newcomers(10)
			w.browse(users, get, 20*time.Second).want(t, 0, 0)
			if warnings := fmt.Sprint(w.status().Warnings); !strings.Contains(warnings, "deadline") {
				t.Errorf("%s: %s", f, warnings)
			}
			w.apps[2].set(none)
			time.Sleep(time.Minute)
			w.browse(users, get, 0).want(t, 0, 10)
		})
	}
}

func TestADrainActsOnAllItsArgumentsOrOnNone(t *testing.T) {
	inWorld(t, blueGreen("browser", ""), func(t *testing.T, w *world) {
		w.apps[2].set(closing)
		for names, want := range map[string]string{
			"blue": "of version green is not listening", w.apps[0].address + " purple": `no backend or version "purple"`, "blue green": "the pool has no other",
		} {
			_, err := cluster.Process.Drain(cluster.Order{Names: strings.Fields(names)})
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%s gave %v, want %q", names, err, want)
			}
			if drains := w.status().Drains; drains != nil {
				t.Errorf("%s: %v are drained", names, drains)
			}
		}
		w.apps[2].set(none)
		w.drain(cluster.Order{Names: []string{"blue"}})
		if _, err := cluster.Process.Drain(cluster.Order{Names: []string{"green"}, Now: true}); err == nil || !strings.Contains(err.Error(), "is drained") {
			t.Errorf("a rollback without undrain: %v", err)
		}
	})
}

func TestUsersMoveAtAPageLoadAndThenHoldUpNoDrain(t *testing.T) {
	for _, source := range sessionSources {
		inWorld(t, blueGreen(source, "move PAGE_LOAD"), func(t *testing.T, w *world) {
			users := w.usersOnBlue(10)
			browseAs := func(destination string, moved int) {
				t.Helper()
				for _, u := range users {
					u.header = http.Header{"Sec-Fetch-Dest": {destination}}
				}
				w.browse(users, get, 0).want(t, 0, moved)
			}
			browseAs("document", 0)
			w.drain(cluster.Order{Names: []string{"blue"}})
			browseAs("empty", 0)
			browseAs("iframe", 0)
			browseAs("document", 10)
			browseAs("empty", 0)
			if state := w.drainState("blue"); !state.Done() {
				t.Errorf("%s: the drain is not done: %+v", source, state)
			}
			versions := w.status().Versions
			blue, green := versions[0], versions[1]
			if blue.Users != 0 {
				t.Errorf("%s: blue still has %d users", source, blue.Users)
			}
			if green.Users != 10 {
				t.Errorf("%s: green has %d users, want 10", source, green.Users)
			}
			if green.Requests != 20 {
				t.Errorf("%s: green has had %d requests, want 20", source, green.Requests)
			}
			if green.Share < 0.999 {
				t.Errorf("%s: green has a share of %v, want all", source, green.Share)
			}
		})
	}
}

func TestLingeringOutlastsARestartAndStillEnds(t *testing.T) {
	for _, source := range sessionSources {
		for _, reloaded := range []bool{true, false} {
			lines := "lb_policy consistent_ring " + source + " {\npin 24h {\nlinger 6m\n}\n}"
			inWorld(t, lines, func(t *testing.T, w *world) {
				users := w.logIn(5)
				time.Sleep(12 * time.Minute)
				w.config = "reverse_proxy APP2 {\n" + lines + "\n}"
				if reloaded {
					w.reload()
				}
				for range 2 {
					time.Sleep(time.Minute)
					w.restart()
					w.browse(slices.Concat(users[:]...), get, 0).want(t, 0, 0)
				}
				if lingering := w.status().Lingering; len(lingering) != 2 {
					t.Errorf("%s: %+v linger, want two backends", source, lingering)
				}
				if drains := w.status().Drains; drains != nil {
					t.Errorf("%s: %v are drained", source, drains)
				}
				time.Sleep(5 * time.Minute)
				w.restart()
				w.browse(users[0], get, 0).want(t, 0, 5)
			})
		}
	}
}
