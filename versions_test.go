package consistentring_test

import (
	"fmt"
	"maps"
	"math"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

func canaryOf(source string, percent int, more string) string {
	return fmt.Sprintf("lb_policy consistent_ring %s {\nversion Canary %d%% APP2\n%s\n}\nheader_down Version {http.reverse_proxy.ring.version}", source, percent, more)
}

func (w *world) reloadWith(lines string) {
	w.config = "reverse_proxy APP0 APP1 APP2 {\n" + lines + "\n}"
	w.reload()
}

func (w *world) newcomers(n int) (users []*user, onCanary int) {
	for range n {
		u := newUser()
		got := w.send(u, get, "/")
		u.home, users = got.app, append(users, u)
		if got.app == w.apps[2] {
			onCanary++
		}
	}
	return users, onCanary
}

func TestThePlaceholderHasTheVersionOfAFallbackRing(t *testing.T) {
	inner := "consistent_ring browser {\nversion canary 100% APP2\n}"
	inWorld(t, "lb_policy consistent_ring header X-None {\nfallback "+inner+"\n}\n"+showVersion, func(t *testing.T, w *world) {
		if got := w.send(newUser(), get, "/").header.Get("Version"); got != "canary" {
			t.Errorf("the version is %q, want canary", got)
		}
	})
}

func TestACanaryGetsItsShareAndNobodyFlipsBack(t *testing.T) {
	for _, source := range []string{"header X-Key", "browser"} {
		inWorld(t, canaryOf(source, 0, ""), func(t *testing.T, w *world) {
			var earlier []*user
			for _, percent := range []int{0, 10, 50} {
				w.reloadWith(canaryOf(source, percent, ""))
				for _, u := range earlier {
					now := w.send(u, get, "/").app
					if now != u.home && source == "browser" {
						t.Fatalf("at %d%% a browser went from %s to %s", percent, u.home.address, now.address)
					}
					if now != u.home && now != w.apps[2] {
						t.Fatalf("%s: at %d%% a user went from %s to %s, which is not the canary", source, percent, u.home.address, now.address)
					}
					u.home = now
				}
				// Browsers' ids are random, so the sample is large enough to make two points over four standard deviations.
				sample := map[int]int{0: 1000, 10: 4500, 50: 12_000}[percent]
				users, onCanary := w.newcomers(sample)
				if share := 100 * float64(onCanary) / float64(sample); math.Abs(share-float64(percent)) > 2 {
					t.Errorf("%s: at %d%% the canary got %.1f%%", source, percent, share)
				}
				if percent == 0 && onCanary > 0 {
					t.Errorf("%s: at 0%% the canary got %d users", source, onCanary)
				}
				earlier = append(earlier, users[:300]...)
			}
		})
	}
}

func TestStaffReachAVersionWithoutMoving(t *testing.T) {
	for _, source := range []string{"header X-Key", "browser", "pin"} {
		lines := canaryOf(source, 0, "")
		if source == "pin" {
			lines = canaryOf("header X-Key", 0, "pin")
		}
		inWorld(t, lines, func(t *testing.T, w *world) {
			users, _ := w.newcomers(10)
			for _, u := range users {
				u.version = " CANARY "
				got := w.send(u, get, "/")
				if got.app != w.apps[2] {
					t.Fatalf("%s: the canary has not answered: %+v", source, got)
				}
				if version := got.header.Get("Version"); version != "canary" {
					t.Fatalf("%s: the placeholder is %q, want canary", source, version)
				}
				u.version = "no such"
			}
			w.browse(users, get, 0).want(t, 0, 0)
		})
	}
}

func TestAVersionIsLeftForFailureAndNeverForLoad(t *testing.T) {
	inWorld(t, canaryOf("header X-Key", 100, "")+"\nunhealthy_request_count 60", func(t *testing.T, w *world) {
		w.apps[2].handle(func(http.ResponseWriter, *http.Request) { time.Sleep(time.Minute) })
		var crowd []*user
		for range 100 {
			crowd = append(crowd, &user{name: newUser().name, home: w.apps[2]})
		}
		w.browse(crowd, get, 0).want(t, 40, 0)
		w.apps[2].set(refusing)
		if _, onCanary := w.newcomers(20); onCanary > 0 {
			t.Errorf("%d newcomers went to the version that is down", onCanary)
		}
		if taken := w.apps[0].requests.Load() + w.apps[1].requests.Load(); taken != 20 {
			t.Errorf("the version with no share has taken over %d of 20 newcomers", taken)
		}
	})
}

func TestFewVisitorsSeeACanaryThatErrs(t *testing.T) {
	inWorld(t, canaryOf("browser", 50, ""), func(t *testing.T, w *world) {
		w.apps[2].set(buggy)
		failed := 0
		for range 200 {
			u := newUser()
			if w.send(u, get, "/").status != http.StatusOK {
				failed++
				if len(u.cookies) > 0 {
					t.Fatal("a visitor is tied to it")
				}
			}
			time.Sleep(50 * time.Millisecond)
		}
		if failed > 5 {
			t.Errorf("%d visitors saw it", failed)
		}
		w.wantState(2, "unhealthy")
	})
}

func TestAFileThatOneVersionLacksComesFromAnother(t *testing.T) {
	inWorld(t, canaryOf("browser", 50, ""), func(t *testing.T, w *world) {
		u := w.logIn(1)[2][0]
		w.apps[2].handle(func(out http.ResponseWriter, r *http.Request) {
			out.Header().Set("Content-Type", "text/html")
			if r.URL.Query().Has("strict") {
				out.WriteHeader(http.StatusNotFound)
			}
		})
		for _, old := range w.apps[:2] {
			old.handle(func(out http.ResponseWriter, r *http.Request) {
				out.Header().Set("Set-Cookie", "sid=another")
				out.Header().Set("Content-Type", map[bool]string{true: "text/javascript", false: "text/html"}[strings.HasPrefix(r.URL.Path, "/old")])
			})
		}
		cookies := maps.Clone(u.cookies)
		for _, c := range []struct {
			path, destination string
			borrowed          bool
		}{
			{"/old.js", "", true}, {"/old.js?strict", "", true}, {"/old", "script", true},
			{"/old?strict", "empty", false}, {"/old.js", "document", false}, {"/nowhere.js?strict", "script", false},
		} {
			u.header = http.Header{"Sec-Fetch-Dest": {c.destination}}
			if got := w.send(u, get, c.path); (got.app != w.apps[2]) != c.borrowed {
				t.Errorf("%+v got %+v", c, got)
			}
			if !maps.Equal(cookies, u.cookies) {
				t.Errorf("%+v has changed the cookies from %v to %v", c, cookies, u.cookies)
			}
		}
	})
}

func TestAnOldVersionThatHangsHoldsUpNeitherA404NorItsDrain(t *testing.T) {
	inWorld(t, blueGreen("browser", ""), func(t *testing.T, w *world) {
		w.drain(cluster.Order{Names: []string{"blue"}, Now: true})
		w.apps[2].handle(func(out http.ResponseWriter, _ *http.Request) { out.WriteHeader(http.StatusNotFound) })
		asked := make(chan report.Drain, 1)
		for _, old := range w.apps[:2] {
			old.handle(func(_ http.ResponseWriter, r *http.Request) {
				asked <- w.drainState("blue")
				<-r.Context().Done()
			})
		}
		began := time.Now()
		got := w.send(newUser(), get, "/old.js")
		state := <-asked
		if got.status != http.StatusNotFound {
			t.Errorf("the client got %+v, want a 404", got)
		}
		if took := time.Since(began); took > 5*time.Second {
			t.Errorf("the request took %v", took)
		}
		if !state.Done() {
			t.Errorf("the request has held the drain up: %+v", state)
		}
	})
}
