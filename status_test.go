package consistentring_test

import (
	"fmt"
	"maps"
	"math"
	"net/http"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
)

func (w *world) wantMoved(want map[string]uint64) {
	w.t.Helper()
	requests := w.status().Requests
	if !maps.Equal(requests.Moved, want) {
		w.t.Errorf("status has the moves %v, want %v", requests.Moved, want)
	}
	if allStayed := requests.StayedPut == 1; allStayed != (len(want) == 0) {
		w.t.Errorf("%v stayed put, with the moves %v", requests.StayedPut, want)
	}
}

func TestNewcomersWhoArePlacedOffADrainedOwnerHaveNotMoved(t *testing.T) {
	for _, source := range []string{"browser", "cookie sid", "header X-Key"} {
		inWorld(t, blueGreen(source, ""), func(t *testing.T, w *world) {
			users := w.usersOnBlue(5)
			w.drain(cluster.Order{Names: []string{"blue"}})
			w.newcomers(20)
			w.browse(users, get, 0).want(t, 0, 0)
			w.wantMoved(nil)

			w.drain(cluster.Order{Names: []string{"blue"}, Now: true})
			w.browse(users, get, 0).want(t, 0, 5)
			w.browse(users, get, 0).want(t, 0, 0)
			w.wantMoved(map[string]uint64{"drained": 5})
		})
	}
}

func TestAUserHasMovedOnlyOnceAnotherBackendHasAnswered(t *testing.T) {
	inWorld(t, blueGreen("browser", ""), func(t *testing.T, w *world) {
		users := w.usersOnBlue(1)
		w.drain(cluster.Order{Names: []string{"blue"}, Now: true})
		failPages(w.apps[2])
		w.send(users[0], get, "/page")
		w.wantMoved(nil)
	})
}

func TestWithoutPinsEveryRequestOffItsOwnerHasMoved(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring header X-Key", func(t *testing.T, w *world) {
		its := w.logIn(4)[0]
		w.drain(cluster.Order{Names: []string{w.apps[0].address}})
		w.browse(its, get, 0).want(t, 0, 4)
		w.wantMoved(map[string]uint64{"drained": 4})
	})
}

func TestOnlyAChatThatLeavesItsServerHasMoved(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveLLMs(4, nil)
		home := w.askAs(newUser(), chat("m", "", "hello")).app
		w.drain(cluster.Order{Names: []string{home.address}})
		for i := range 20 {
			w.askAs(newUser(), chat("m", "", fmt.Sprint("question ", i)))
		}
		w.wantMoved(nil)

		w.askAs(newUser(), chat("m", "", "hello", "hi", "and now?"))
		w.wantMoved(map[string]uint64{"drained": 1})
	})
}

// failPages has an app fail all pages but its front page, so that it passes the probe.
func failPages(a *app) {
	a.handle(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/" {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
}

func TestAnErringBackendShowsTheShareThatItGets(t *testing.T) {
	for _, c := range []struct {
		source string
		erring int
		share  float64
	}{
		{"browser", 1, 0},
		{"browser", 3, 1.0 / 3},
		{"header X-Key", 1, 1.0 / 3},
	} {
		inWorld(t, "lb_policy consistent_ring "+c.source, func(t *testing.T, w *world) {
			for _, a := range w.apps[:c.erring] {
				failPages(a)
			}
			for range 90 {
				w.send(newUser(), get, "/page")
			}
			m := w.status().Members[0]
			if m.State != "erring" {
				t.Fatalf("%+v: the backend is %s", c, m.State)
			}
			if math.Abs(m.Share-c.share) > 0.05 {
				t.Errorf("%+v: its share is %v", c, m.Share)
			}
		})
	}
}
