package consistentring_test

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const byHeader = "lb_policy consistent_ring header X-Key"

// impatient has users hang up after a time, and returns them.
func impatient(users []*user, after time.Duration) []*user {
	for _, u := range users {
		u.patience = after
	}
	return users
}

func (w *world) probes() (total int32) {
	for _, a := range w.apps {
		total += a.probes.Load()
	}
	return total
}

func (w *world) wantState(member int, want string) {
	w.t.Helper()
	if got := w.status().Members[member].State; got != want {
		w.t.Errorf("app %d is %s, want %s", member, got, want)
	}
}

func (w *world) wantWarning(part string) {
	w.t.Helper()
	if warnings := w.status().Warnings; !strings.Contains(fmt.Sprint(warnings), part) {
		w.t.Errorf("no warning has %q: %q", part, warnings)
	}
}

func (w *world) wantNoTransitions() {
	w.t.Helper()
	if transitions := w.status().Transitions; len(transitions) > 0 {
		w.t.Errorf("the ring has changed: %+v", transitions)
	}
}

// hanging is a handler that works for a time, or until its client has gone.
func hanging(d time.Duration) http.HandlerFunc {
	return func(_ http.ResponseWriter, r *http.Request) {
		select {
		case <-time.After(d):
		case <-r.Context().Done():
		}
	}
}

// onPath is an app that has a handler for one path, and answers any other at once.
func onPath(path string, handler http.HandlerFunc) http.HandlerFunc {
	return func(out http.ResponseWriter, r *http.Request) {
		if r.URL.Path == path {
			handler(out, r)
		}
	}
}

// inBackground runs a function beside the test, which waits for it at its end.
func (w *world) inBackground(f func()) (wait func()) {
	var running sync.WaitGroup
	running.Go(f)
	return running.Wait
}

func TestKeysLeaveAFrozenBackendAndReturn(t *testing.T) {
	for _, path := range []string{"/", "/logo.png"} {
		inWorld(t, byHeader, func(t *testing.T, w *world) {
			users := w.logIn(5)
			w.apps[0].set(frozen)
			w.send(impatient(users[0], 500*time.Millisecond)[0], get, path)
			time.Sleep(5 * time.Second)
			w.browse(slices.Concat(users[:]...), get, 3*time.Minute).want(t, 0, 5)
			w.wantState(0, "unhealthy")
			if probe := w.status().Members[0].Probe; probe == nil || probe.Verdict != "silent" {
				t.Errorf("status has the verdict %+v", probe)
			}

			w.apps[0].set(none)
			time.Sleep(time.Second)
			w.browse(slices.Concat(users[:]...), get, 0).want(t, 0, 5)
			if transitions := w.status().Transitions; len(transitions) != 2 {
				t.Errorf("want it to leave and return once: %+v", transitions)
			}
		})
	}
}

func TestASecondFreezeIsFoundAsSoonAsTheFirst(t *testing.T) {
	// A client that waits gets its answer at about the time of the probe, and perhaps before.
	for _, patience := range []time.Duration{500 * time.Millisecond, time.Minute} {
		inWorld(t, byHeader, func(t *testing.T, w *world) {
			u := impatient(w.logIn(1)[0], patience)[0]
			time.Sleep(20 * time.Millisecond)
			for range 2 {
				w.apps[0].suffer(frozen, 20*time.Second)
				wait := w.inBackground(func() { w.send(u, get, "/") })
				time.Sleep(5500 * time.Millisecond)
				w.wantState(0, "unhealthy")
				time.Sleep(20 * time.Second)
				w.wantState(0, "up")
				wait()
			}
		})
	}
}

func TestKeysLeaveABackendThatGivesOnlyErrors(t *testing.T) {
	for f, status := range map[fault]int{gateway: 502, buggy: 500} {
		inWorld(t, byHeader, func(t *testing.T, w *world) {
			users := w.logIn(5)
			all := slices.Concat(users[:]...)
			w.apps[0].set(f)
			w.send(users[0][0], post, "/")
			time.Sleep(2 * time.Second)
			w.reload()
			w.browse(all, post, time.Minute).want(t, 0, 5)
			if probe := w.status().Members[0].Probe; probe == nil || probe.Status != status {
				t.Errorf("%s: status has the verdict %+v", f, probe)
			}
			if probes := w.apps[0].probes.Load(); probes > 65 {
				t.Errorf("%s: %d probes in a minute", f, probes)
			}
			w.apps[0].set(none)
			time.Sleep(1500 * time.Millisecond)
			w.browse(all, post, 0).want(t, 0, 5)
		})
	}
}

func TestAnAppThatDiesBehindAGatewayFailsNoGETWithAKey(t *testing.T) {
	inWorld(t, byHeader, func(t *testing.T, w *world) {
		its := w.logIn(20)[0]
		w.apps[0].set(gateway)
		w.browse(its, get, 5*time.Second).want(t, 0, len(its))
	})
}

func TestAnAppsOwn503IsNeitherDelayedNorSentAgain(t *testing.T) {
	inWorld(t, byHeader, func(t *testing.T, w *world) {
		u := w.logIn(1)[0][0]
		w.apps[0].handle(onPath("/limited", withStatus(http.StatusServiceUnavailable)))
		start := time.Now()
		for range 20 {
			if got := w.send(u, get, "/limited"); got.app != w.apps[0] {
				t.Fatalf("it got %d from %v", got.status, got.header["App"])
			}
		}
		if took := time.Since(start); took > 0 {
			t.Errorf("the requests have waited for %v", took)
		}
	})
}

func TestABackendThatFailsPassiveChecksIsStillAControl(t *testing.T) {
	inWorld(t, byHeader+"\nfail_duration 1m", func(t *testing.T, w *world) {
		users := w.logIn(1)
		w.send(users[1][0], post, "/rude")
		w.send(users[2][0], post, "/rude")
		w.apps[0].set(buggy)
		w.send(users[0][0], get, "/")
		time.Sleep(3 * time.Second)
		if w.status().Members[0].Probe == nil {
			t.Error("the broken backend has no verdict")
		}
	})
}

func TestUsersLeaveAFrozenBackendAfterAMinute(t *testing.T) {
	withSessions(t, "", func(t *testing.T, w *world, its, _ []*user) {
		w.apps[0].set(frozen)
		w.browse(impatient(its, time.Second), get, 6*time.Second)
		for range 30 {
			if got := w.send(impatient([]*user{newUser()}, time.Second)[0], get, "/"); got.status != http.StatusOK {
				t.Fatalf("a newcomer got %d", got.status)
			}
		}
		if early := w.browse(its, post, 52*time.Second); early.moved > 0 {
			t.Errorf("%d users have moved before the minute was over", early.moved)
		}
		time.Sleep(8 * time.Second)
		w.browse(its, post, 0).want(t, 0, len(its))
	})
}

func TestARestartBehindAGatewayFailsNoPageLoad(t *testing.T) {
	withSessions(t, "", func(t *testing.T, w *world, _, all []*user) {
		w.apps[0].suffer(gateway, 4*time.Second)
		w.browse(all, get, 10*time.Second).want(t, 0, 0)
	})
}

func TestACanaryThatAlwaysErrsGetsFewNewcomers(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring browser {\nversion canary 30% APP0\n}", func(t *testing.T, w *world) {
		w.apps[0].set(buggy)
		failed := 0
		for range 70 {
			if w.send(newUser(), get, "/").status != http.StatusOK {
				failed++
			}
			time.Sleep(time.Second)
		}
		if failed == 0 || failed > 2 {
			t.Errorf("%d of 70 newcomers have failed, want 1 or 2", failed)
		}
	})
}

func TestTrialsBackOffBehindAFrontPageThatWorks(t *testing.T) {
	inWorld(t, sessionPolicies["browser"], func(t *testing.T, w *world) {
		w.apps[0].handle(onPath("/app", withStatus(http.StatusInternalServerError)))
		failed := 0
		for range 1200 {
			if w.send(newUser(), get, "/app").status != http.StatusOK {
				failed++
			}
			time.Sleep(100 * time.Millisecond)
		}
		// Three make it err, and the trials come 1, 2, 4, 8, 16 and then 30 seconds apart.
		if failed > 13 {
			t.Errorf("%d newcomers have failed in two minutes", failed)
		}
		w.wantState(0, "erring")
		w.wantWarning("health_uri")
	})
}

func TestChatsLeaveAStuckEngine(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		servers := w.serveLLMs(100, func(_ int, l *rig.LLM) { l.Work = 10 * time.Millisecond })
		var own string
		for i := 0; own == ""; i++ {
			if text := chat("m", "", fmt.Sprint("conversation ", i)); w.ask(text).app == w.apps[0] {
				own = text
			}
		}
		w.apps[0].handle(func(out http.ResponseWriter, r *http.Request) {
			if r.Method == post {
				hanging(time.Hour)(out, r)
			} else {
				servers[0].ServeHTTP(out, r)
			}
		})
		hangs := func(text string) bool { return w.askAs(&user{patience: 3 * time.Second}, text).status != http.StatusOK }
		for range 3 {
			if !hangs(own) {
				t.Fatal("the conversation has left before three clients had given up")
			}
		}
		if hangs(own) {
			t.Error("the conversation is still on its server")
		}
		hung := 0
		for i := range 300 {
			if hangs(chat("m", "", fmt.Sprint("later ", i))) {
				hung++
			}
			time.Sleep(100 * time.Millisecond)
		}
		if hung > 5 {
			t.Errorf("%d of 300 new chats have hung", hung)
		}
	})
}

func TestAHealthyPoolGetsNoProbe(t *testing.T) {
	for _, policy := range []string{byHeader, sessionPolicies["browser"]} {
		inWorld(t, policy, func(t *testing.T, w *world) {
			users := w.logIn(5)
			w.browse(slices.Concat(users[:]...), get, 10*time.Second)
			for _, path := range []string{"/logo.png", "/missing.js"} {
				w.send(users[0][0], get, path)
				time.Sleep(10 * time.Second)
			}
			if probes := w.probes(); probes > 0 {
				t.Errorf("%s: %d probes", policy, probes)
			}
		})
	}
}

func TestSomeRingsSendNoProbe(t *testing.T) {
	for _, option := range []string{"probe off", "probe OFF", "balance_factor off"} {
		inWorld(t, byHeader+" {\n"+option+"\n}", func(t *testing.T, w *world) {
			its := w.logIn(3)[0]
			w.apps[0].set(gateway)
			if got := w.browse(its, get, 10*time.Second); got.moved > 0 {
				t.Errorf("%s: %d keys have moved", option, got.moved)
			}
			if probes := w.probes(); probes > 0 {
				t.Errorf("%s: %d probes", option, probes)
			}
		})
	}
}

// oneWorker serves one request at a time. /busy takes the time in work, and / takes front.
func oneWorker(work, front time.Duration) http.HandlerFunc {
	worker := make(chan struct{}, 1)
	return func(_ http.ResponseWriter, r *http.Request) {
		worker <- struct{}{}
		defer func() { <-worker }()
		time.Sleep(map[string]time.Duration{"/busy": work, "/": front}[r.URL.Path])
	}
}

func TestABusyWorkerKeepsItsUsers(t *testing.T) {
	withSessions(t, "", func(t *testing.T, w *world, its, all []*user) {
		w.apps[0].handle(oneWorker(45*time.Second, 0))
		defer w.inBackground(func() { w.send(its[0], get, "/busy") })()
		w.browse(all[1:], get, 80*time.Second).want(t, 0, 0)
	})
}

func TestALongUploadToTheOnlyWorkerMovesNobody(t *testing.T) {
	inWorld(t, sessionPolicies["browser"], func(t *testing.T, w *world) {
		its := w.logIn(3)[0]
		worker := make(chan struct{}, 1)
		w.apps[0].handle(func(_ http.ResponseWriter, r *http.Request) {
			worker <- struct{}{}
			defer func() { <-worker }()
			if r.Body != nil {
				_, _ = io.Copy(io.Discard, r.Body)
			}
		})
		defer w.inBackground(func() { w.sendBody(its[0], post, "/upload", &trickle{200, time.Second}) })()
		time.Sleep(100 * time.Second)
		w.browse(its[1:], get, 0).want(t, 0, 0)
	})
}

func TestProbesDoNotKeepASlowFrontPageBusy(t *testing.T) {
	inWorld(t, byHeader, func(t *testing.T, w *world) {
		its := w.logIn(1)[0]
		w.apps[0].handle(oneWorker(2500*time.Millisecond, 2*time.Second))
		for range 20 {
			w.send(its[0], get, "/busy")
		}
		if probes := w.apps[0].probes.Load(); probes > 3 {
			t.Errorf("%d probes", probes)
		}
	})
}

func TestASlowFrontPageThatAllShareGetsOneProbeEach(t *testing.T) {
	inWorld(t, byHeader, func(t *testing.T, w *world) {
		users := w.logIn(1)
		for _, a := range w.apps {
			work := oneWorker(0, 6*time.Second)
			a.handle(func(out http.ResponseWriter, r *http.Request) {
				work(out, r)
				onPath("/bug", withStatus(500))(out, r)
			})
		}
		w.send(users[0][0], get, "/bug")
		for range 30 {
			for _, its := range users {
				w.send(its[0], get, "/page")
			}
			time.Sleep(time.Second)
		}
		if probes := w.probes(); probes > 3 {
			t.Errorf("%d probes", probes)
		}
	})
}

func TestSlowRequestsOnAQuietSiteMoveNobody(t *testing.T) {
	inWorld(t, byHeader, func(t *testing.T, w *world) {
		users := w.logIn(1)
		for _, a := range w.apps {
			a.handle(onPath("/report", hanging(3*time.Minute)))
		}
		for range 3 {
			if got := w.send(users[0][0], get, "/report"); got.app != w.apps[0] {
				t.Fatalf("the report got %d from %v", got.status, got.header["App"])
			}
		}
		w.wantNoTransitions()
		if probes := w.probes(); probes != 3 {
			t.Errorf("%d probes, want one for each report", probes)
		}
	})
}

func TestOneClientEjectsNoBackend(t *testing.T) {
	for name, abuse := range map[string]http.HandlerFunc{"hang": hanging(time.Hour), "500": withStatus(500), "503": withStatus(503), "drop": hangingUp} {
		inWorld(t, byHeader, func(t *testing.T, w *world) {
			users := w.logIn(5)
			w.apps[0].handle(func(out http.ResponseWriter, r *http.Request) {
				// A tenant that is broken on this backend alone.
				if r.URL.Path == "/abuse" || r.Host == "broken.test" {
					abuse(out, r)
				}
			})
			for i := range 100 {
				target := []string{"/abuse", "http://broken.test/"}[i%2]
				w.send(impatient([]*user{newUser()}, 2500*time.Millisecond)[0], get, target)
			}
			w.browse(slices.Concat(users[:]...), get, 0).want(t, 0, 0)
			if transitions := w.status().Transitions; len(transitions) > 0 {
				t.Errorf("%s: %+v", name, transitions)
			}
		})
	}
}

func TestAFaultThatAllShareEjectsNobody(t *testing.T) {
	for _, f := range []fault{frozen, gateway, buggy} {
		for _, policy := range []string{byHeader, sessionPolicies["browser"], byHeader + " {\nbackup APP2\n}"} {
			inWorld(t, policy, func(t *testing.T, w *world) {
				struck := w.apps
				if strings.Contains(policy, "backup") {
					struck = w.apps[:2]
				}
				var all []*user
				for range 15 {
					u := newUser()
					u.home = w.send(u, get, "/").app
					all = append(all, u)
				}
				for _, a := range struck {
					a.suffer(f, 100*time.Second)
				}
				w.browse(impatient(all, 3*time.Second), get, 90*time.Second)
				w.wantWarning("no backend answers the ring's probe")
				time.Sleep(12 * time.Second)
				w.browse(all, get, 0).want(t, 0, 0)
				w.wantNoTransitions()
			})
		}
	}
}

func TestAFrontPageThatDiffersMovesNoPinAndFailsNothing(t *testing.T) {
	for name, front := range map[string]http.HandlerFunc{
		"slow": hanging(8 * time.Second), "404": withStatus(404), "405": withStatus(405), "401": withStatus(401), "500": withStatus(500), "drop": hangingUp,
	} {
		for _, struck := range []int{1, 3} {
			inWorld(t, sessionPolicies["browser"], func(t *testing.T, w *world) {
				users := w.logIn(2)
				for _, a := range w.apps[:struck] {
					a.handle(func(out http.ResponseWriter, r *http.Request) {
						onPath("/", front)(out, r)
						onPath("/bug", withStatus(500))(out, r)
					})
				}
				for range 6 {
					w.send(users[0][0], get, "/bug")
					time.Sleep(20 * time.Second)
					if got := w.send(users[0][1], get, "/page"); got.app != w.apps[0] {
						t.Fatalf("%s on %d: a user got %d from %v", name, struck, got.status, got.header["App"])
					}
				}
			})
		}
	}
}

func TestCachesKeepServingWhileTheirOriginHangs(t *testing.T) {
	inWorld(t, byHeader, func(t *testing.T, w *world) {
		users := w.logIn(40)
		cached := impatient(users[0][:10], time.Second)
		for _, a := range w.apps {
			a.handle(func(out http.ResponseWriter, r *http.Request) {
				isHit := a == w.apps[0] && slices.ContainsFunc(cached, func(u *user) bool { return u.name == r.Header.Get("X-Key") })
				if !isHit {
					hanging(time.Minute)(out, r)
				}
			})
		}
		defer w.inBackground(func() { w.browse(users[0][10:], get, 0) })()
		time.Sleep(3 * time.Second)
		w.browse(cached, get, 30*time.Second).want(t, 0, 0)
	})
}

func TestABackendThatFailsItsProbeStillGetsWhatNoOtherCanTake(t *testing.T) {
	inWorld(t, byHeader+" {\nbroadcast PURGE\n}", func(t *testing.T, w *world) {
		its := w.logIn(1)[0]
		var purges atomic.Int32
		w.apps[0].handle(func(out http.ResponseWriter, r *http.Request) {
			onPath("/", withStatus(500))(out, r)
			if r.Method == "PURGE" {
				purges.Add(1)
			}
		})
		w.send(its[0], get, "/")
		time.Sleep(2 * time.Second)
		w.wantState(0, "unhealthy")
		w.send(its[0], "PURGE", "/page")
		if purges.Load() != 1 {
			t.Error("it has missed a broadcast")
		}
		w.apps[1].set(refusing)
		w.apps[2].set(refusing)
		if got := w.send(its[0], get, "/page"); got.app != w.apps[0] {
			t.Errorf("with the others down, a request got %d", got.status)
		}
	})
}

func TestTheProbeIsTheOperatorsHealthCheck(t *testing.T) {
	const check = "health_uri /ready?deep=1\nhealth_interval 1h\nhealth_body ^fine$\nhealth_headers {\nX-Token s3cret\n}"
	inWorld(t, byHeader+"\n"+check, func(t *testing.T, w *world) {
		// Caddy's own first check has to pass, and its next is an hour away.
		for _, a := range w.apps {
			a.handle(func(out http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(out, "fine") })
		}
		w.reload()
		time.Sleep(10 * time.Minute)
		its := w.logIn(3)[0]
		for _, a := range w.apps {
			a.handle(func(out http.ResponseWriter, r *http.Request) {
				isCheck := r.URL.RequestURI() == "/ready?deep=1" && r.Header.Get("X-Token") == "s3cret"
				switch {
				case isCheck && a != w.apps[0]:
					_, _ = io.WriteString(out, "fine")
				case r.URL.Path == "/bug":
					out.WriteHeader(http.StatusInternalServerError)
				}
			})
		}
		w.send(its[0], get, "/bug")
		time.Sleep(2 * time.Second)
		w.browse(its, get, 0).want(t, 0, 3)
	})
}

func TestAProbeHasNoPlaceholdersTextInItsHeaders(t *testing.T) {
	inWorld(t, byHeader+"\nheader_up User {http.auth.user.id}\nheader_up Token fixed", func(t *testing.T, w *world) {
		its := w.logIn(1)[0]
		var sent atomic.Pointer[http.Header]
		w.apps[0].handle(func(out http.ResponseWriter, r *http.Request) {
			if isProbe(r) {
				sent.Store(&r.Header)
			}
			onPath("/bug", withStatus(500))(out, r)
		})
		w.send(its[0], get, "/bug")
		time.Sleep(time.Second)
		if header := sent.Load(); header == nil || header.Get("User") != "" || header.Get("Token") != "fixed" {
			t.Errorf("the probe had the headers %v", header)
		}
	})
}

func TestOneBrokenHostEjectsNoBackendThatServesOthers(t *testing.T) {
	for name, broken := range map[string]http.HandlerFunc{"hang": hanging(time.Hour), "500": withStatus(500)} {
		inWorld(t, byHeader, func(t *testing.T, w *world) {
			its := impatient(w.logIn(2)[0], 3*time.Second)
			w.apps[0].handle(func(out http.ResponseWriter, r *http.Request) {
				if strings.HasPrefix(r.Host, "old") {
					onPath("/", broken)(out, r)
				}
			})
			for i := range 20 {
				host := fmt.Sprint("http://old", i, ".test")
				w.send(its[0], get, host+"/page")
				w.send(its[0], get, host+"/")
				time.Sleep(10 * time.Second)
			}
			if transitions := w.status().Transitions; len(transitions) > 0 {
				t.Errorf("%s: %+v", name, transitions)
			}
		})
	}
}

func TestABackendReturnsThoughItNeverAnswersTheProbeThatMetItsFault(t *testing.T) {
	inWorld(t, byHeader, func(t *testing.T, w *world) {
		its := impatient(w.logIn(1)[0], time.Second)
		w.apps[0].handle(hanging(time.Hour))
		w.send(its[0], get, "/")
		time.Sleep(5 * time.Second)
		w.wantState(0, "unhealthy")
		w.apps[0].handle(withStatus(http.StatusOK))
		time.Sleep(3 * time.Second)
		w.wantState(0, "up")
	})
}

func TestProbesAloneMoveNoUser(t *testing.T) {
	withSessions(t, "", func(t *testing.T, w *world, its, _ []*user) {
		w.apps[0].handle(onPath("/", hanging(time.Hour)))
		w.send(impatient(its, 3*time.Second)[0], get, "/")
		time.Sleep(5 * time.Minute)
		w.wantState(0, "unhealthy")
		if got := w.send(its[1], get, "/page"); got.app != w.apps[0] {
			t.Errorf("a user got %d from %v", got.status, got.header["App"])
		}
	})
}

func TestTheProbeFollowsTheProxysRewrite(t *testing.T) {
	inWorld(t, byHeader+"\nrewrite /api{http.request.uri}", func(t *testing.T, w *world) {
		its := w.logIn(1)[0]
		w.apps[0].handle(func(out http.ResponseWriter, r *http.Request) {
			onPath("/", withStatus(502))(out, r)
			onPath("/api/bug", withStatus(500))(out, r)
		})
		w.send(its[0], get, "/bug")
		time.Sleep(5 * time.Second)
		if w.probes() != 1 {
			t.Errorf("%d probes, want one that passes", w.probes())
		}
		w.wantNoTransitions()
	})
}

func TestOneImpatientClientMovesNoOtherConversation(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		servers := w.serveLLMs(100, func(_ int, l *rig.LLM) { l.Work = 10 * time.Millisecond })
		var its []string
		for i := 0; len(its) < 2; i++ {
			if text := chat("m", "", fmt.Sprint("conversation ", i)); w.ask(text).app == w.apps[0] {
				its = append(its, text)
			}
		}
		w.apps[0].handle(func(out http.ResponseWriter, r *http.Request) {
			if r.Method == post {
				hanging(8*time.Second)(out, r)
			}
			servers[0].ServeHTTP(out, r)
		})
		for range 3 {
			w.askAs(impatient([]*user{withKey("impatient")}, 3*time.Second)[0], its[0])
		}
		w.wantState(0, "erring")
		if got := w.askAs(withKey("patient"), its[1]); got.app != w.apps[0] {
			t.Errorf("another conversation got %d from %v", got.status, got.header["App"])
		}
	})
}
