package consistentring_test

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

const (
	get, post = http.MethodGet, http.MethodPost

	quickChecks = "health_uri /health\nhealth_interval 1s\nhealth_timeout 1s"
	retryOn502  = "lb_retry_match {\nexpression {http.reverse_proxy.status_code} == 502\n}"
)

// sessionPolicies are the ways to keep sessions that must all behave alike.
var sessionPolicies = map[string]string{
	"browser":           "lb_policy consistent_ring browser",
	"pin":               "lb_policy consistent_ring cookie sid {\npin\n}",
	"lb_retries":        "lb_policy consistent_ring browser\nlb_retries 1",
	"lb_try_duration":   "lb_policy consistent_ring browser\nlb_try_duration 5s",
	"a ring's fallback": "lb_policy consistent_ring header X-None {\nfallback consistent_ring browser\n}",
	"Caddy's fallback":  "lb_policy header X-None {\nfallback consistent_ring browser\n}",
}

// withSessions runs a test for each policy, with 10 users on each app. its has those of the first.
func withSessions(t *testing.T, extra string, test func(t *testing.T, w *world, its, all []*user)) {
	for name, policy := range sessionPolicies {
		t.Run(name, func(t *testing.T) {
			inWorld(t, policy+"\n"+extra, func(t *testing.T, w *world) {
				users := w.logIn(10)
				test(t, w, users[0], slices.Concat(users[:]...))
			})
		})
	}
}

func (got tally) want(t *testing.T, failed, moved int) {
	t.Helper()
	if got.failed != failed || got.moved != moved {
		t.Errorf("%d requests failed and %d users moved, want %d and %d", got.failed, got.moved, failed, moved)
	}
}

func TestARudeClientMovesNobodyElse(t *testing.T) {
	for _, c := range []struct {
		extra string
		pause time.Duration
	}{{"", 200 * time.Millisecond}, {"fail_duration 10s", 8 * time.Second}} {
		withSessions(t, c.extra, func(t *testing.T, w *world, its, all []*user) {
			for end := time.Now().Add(hold + 2*c.pause - time.Second); time.Now().Before(end); time.Sleep(c.pause) {
				w.send(its[0], post, "/rude")
			}
			w.browse(all[1:], get, 0).want(t, 0, 0)
		})
	}
}

func TestAShortOutageCostsNothing(t *testing.T) {
	for _, f := range []fault{refusing, closing, crashing} {
		withSessions(t, "fail_duration 30s", func(t *testing.T, w *world, _, all []*user) {
			w.apps[0].suffer(f, 3*time.Second)
			got := w.browse(all, get, 30*time.Second)
			if got.moved > 0 || got.failed > 0 && f != crashing {
				t.Errorf("%s: %+v", f, got)
			}
		})
	}
	withSessions(t, "", func(t *testing.T, w *world, _, all []*user) {
		w.apps[0].suffer(refusing, hold-time.Second)
		w.browse(all, post, 30*time.Second).want(t, 0, 0)
	})
}

func TestABlackoutMovesNobody(t *testing.T) {
	for _, apart := range []time.Duration{0, 700 * time.Millisecond, 4 * time.Second} {
		for _, f := range []fault{refusing, gateway} {
			withSessions(t, "", func(t *testing.T, w *world, its, all []*user) {
				for i, a := range w.apps {
					a.suffer(f, 12*time.Second+time.Duration(2-i)*apart)
				}
				// In an outage, backends that get no request must not pass for ones that are up.
				if f == refusing {
					all = its
				}
				if got := w.browse(all, get, 30*time.Second); got.moved > 0 {
					t.Errorf("%s, back %v apart: %+v", f, apart, got)
				}
			})
		}
	}
}

func TestUsersLeaveADeadBackendAfterHold(t *testing.T) {
	for _, f := range []fault{refusing, closing, crashing, gateway} {
		for _, method := range []string{get, post} {
			withSessions(t, "", func(t *testing.T, w *world, its, all []*user) {
				w.apps[0].set(f)
				early := w.browse(its[:1], post, 0)
				if early.moved > 0 && early.longest < hold {
					t.Errorf("%s: a user has moved after %v", f, early.longest)
				}
				got := w.browse(all, method, hold+6*time.Second)
				// A backend in a crash loop cuts the GET twice, which uses up a single retry.
				outOfRetries := f == crashing && strings.Contains(w.config, "lb_retries 1")
				lossless := f == refusing || method == get && f != gateway && !outOfRetries
				if got.moved+early.moved != len(its) || lossless && got.failed > 0 || got.longest > hold+time.Second {
					t.Errorf("%s, %s: %+v", f, method, got)
				}
				w.apps[0].set(none)
				w.browse(all, method, 5*time.Second).want(t, 0, 0)
			})
		}
	}
}

func TestOnlyTheFirstUsersWait(t *testing.T) {
	withSessions(t, "", func(t *testing.T, w *world, its, _ []*user) {
		w.apps[0].set(refusing)
		w.browse(its[:1], get, 0).want(t, 0, 1)
		time.Sleep(time.Minute)
		late := w.browse(its[1:5], post, 0)
		if late.want(t, 0, 4); late.longest > 200*time.Millisecond {
			t.Errorf("a later user waited %v", late.longest)
		}
		// The probe is slow by now, and has yet to notice.
		w.apps[0].set(none)
		w.browse(its[5:], get, 0).want(t, 0, 0)
	})
}

func TestAnErrorOfTheAppsOwnMovesNobody(t *testing.T) {
	withSessions(t, "", func(t *testing.T, w *world, its, _ []*user) {
		w.apps[0].set(buggy)
		if got := w.browse(its, get, time.Minute); got.moved > 0 {
			t.Errorf("%+v", got)
		}
	})
}

func TestAUserMovesOnlyToABackendThatAnswers(t *testing.T) {
	withSessions(t, "", func(t *testing.T, w *world, its, _ []*user) {
		w.apps[0].suffer(refusing, 30*time.Second)
		w.apps[1].suffer(buggy, 30*time.Second)
		w.apps[2].suffer(gateway, 30*time.Second)
		w.browse(its, get, 28*time.Second)
		time.Sleep(5 * time.Second)
		w.browse(its, get, 0).want(t, 0, 0)
	})
}

func TestOneFailedCheckMovesNobodyAndMoreDo(t *testing.T) {
	withSessions(t, "health_uri /health", func(t *testing.T, w *world, its, all []*user) {
		time.Sleep(20 * time.Second)
		w.apps[0].suffer(sick, 15*time.Second)
		got := w.browse(all, post, 90*time.Second)
		if got.want(t, 0, 0); got.longest > hold+time.Second || got.longest < hold/2 {
			t.Errorf("the longest wait was %v", got.longest)
		}
		w.apps[0].set(sick)
		w.browse(all, post, 80*time.Second).want(t, 0, len(its))
	})
}

func TestChecksThatEachMetAShortOutageMoveNobody(t *testing.T) {
	withSessions(t, "health_uri /health", func(t *testing.T, w *world, _, all []*user) {
		time.Sleep(20 * time.Second)
		done := make(chan tally)
		go func() { done <- w.browse(all, get, 130*time.Second) }()
		time.Sleep(8 * time.Second)
		for range 3 {
			w.apps[0].suffer(refusing, 4*time.Second)
			time.Sleep(30 * time.Second)
		}
		(<-done).want(t, 0, 0)
	})
}

func TestABackendIsWaitedForOnceAnotherIsBackBeforeItsNextCheck(t *testing.T) {
	withSessions(t, "health_uri /health", func(t *testing.T, w *world, its, _ []*user) {
		time.Sleep(28 * time.Second)
		w.apps[0].suffer(refusing, 17*time.Second)
		w.apps[1].suffer(refusing, 14*time.Second)
		w.apps[2].suffer(refusing, 14*time.Second)
		w.browse(its, get, 0)
		time.Sleep(3500 * time.Millisecond)
		w.browse(its, get, 40*time.Second).want(t, 0, 0)
	})
}

func TestReloadsDoNotProlongAFailedCheck(t *testing.T) {
	withSessions(t, "health_uri /health\nhealth_interval 1s", func(t *testing.T, w *world, _, all []*user) {
		done := make(chan tally)
		go func() { done <- w.browse(all, get, 40*time.Second) }()
		for round := range 20 {
			if round%10 == 0 {
				w.apps[0].suffer(sick, 2500*time.Millisecond)
			}
			time.Sleep(2 * time.Second)
			w.reload()
		}
		(<-done).want(t, 0, 0)
	})
}

func TestADeadAppBehindAGatewayDrawsNoNewcomers(t *testing.T) {
	for _, lines := range []string{
		"lb_policy consistent_ring browser",
		"lb_policy consistent_ring browser\nfail_duration 1m",
		"lb_policy consistent_ring browser\n" + retryOn502,
		"lb_policy consistent_ring browser\nlb_retries 1\n" + retryOn502,
		"lb_policy consistent_ring browser {\npin {\nplace fewest\n}\n}",
		"lb_policy consistent_ring header X-Key {\npin\n}",
		"lb_policy consistent_ring cookie sid {\npin\nfallback round_robin\n}",
	} {
		inWorld(t, lines, func(t *testing.T, w *world) {
			its := w.logIn(5)[0]
			w.apps[0].set(gateway)
			before := w.apps[0].requests.Load()
			for range 60 {
				u := newUser()
				first, second := w.send(u, get, "/"), w.send(u, post, "/")
				if first.status != http.StatusOK || second.app != first.app {
					t.Fatalf("%q: a newcomer got %d, and then %d", lines, first.status, second.status)
				}
				time.Sleep(50 * time.Millisecond)
			}
			status := w.status()
			m := status.Members[0]
			if drawn := w.apps[0].requests.Load() - before; drawn > 10 || m.State != "unhealthy" || m.Errors.Erred != uint64(drawn) {
				t.Errorf("%q: it drew %d newcomers, and is %+v, with %q", lines, drawn, m, status.Warnings)
			}
			if got := w.browse(its, get, hold+4*time.Second); got.moved != len(its) {
				t.Errorf("%q: %+v", lines, got)
			}

			w.apps[0].set(none)
			for range 200 {
				w.send(newUser(), get, "/")
				time.Sleep(50 * time.Millisecond)
			}
			if status := w.status(); status.Members[0].State != "up" || len(status.Warnings) > 0 {
				t.Errorf("%q: it is still %s, with %q", lines, status.Members[0].State, status.Warnings)
			}
		})
	}
}

func TestTheClientGetsTheLastRealAnswer(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring browser {\nbackup APP1 APP2\n}", func(t *testing.T, w *world) {
		w.apps[0].set(gateway)
		w.apps[1].set(refusing)
		w.apps[2].set(refusing)
		u := newUser()
		if got := w.send(u, get, "/"); got.status != http.StatusBadGateway || got.body != "the gateway's own page" || len(u.cookies) > 0 {
			t.Errorf("%+v, with the cookies %v", got, u.cookies)
		}
	})
}

func TestARequestThatMayHaveArrivedIsSentAgainOnlyWhereThatIsSafe(t *testing.T) {
	for _, c := range []struct {
		policy, method string
		known          bool
		want           []int32
	}{
		{"browser", get, true, []int32{0, 0, 2}},
		{"browser", post, true, []int32{0, 0, 1}},
		{"browser", get, false, []int32{0, 1, 1}},
		{"browser", post, false, []int32{0, 0, 1}},
		{"header X-Key", get, true, []int32{0, 0, 1}},
		{"header X-Key\nlb_retries 2", get, true, []int32{1, 1, 1}},
		{"header X-Key\nlb_retries 2", post, true, []int32{0, 0, 1}},
		{"header X-None {\nbalance_factor off\n}", get, false, []int32{0, 0, 1}},
	} {
		inWorld(t, "lb_policy consistent_ring "+c.policy, func(t *testing.T, w *world) {
			u := newUser()
			if c.known {
				w.send(u, get, "/")
			}
			for _, a := range w.apps {
				a.requests.Store(0)
			}
			status := w.send(u, c.method, "/rude").status
			got := []int32{w.apps[0].requests.Load(), w.apps[1].requests.Load(), w.apps[2].requests.Load()}
			if slices.Sort(got); status != http.StatusBadGateway || !slices.Equal(got, c.want) {
				t.Errorf("%+v: status %d, and the apps got %v", c, status, got)
			}
		})
	}
}

func TestAPlainRingFailsOverByItself(t *testing.T) {
	for _, extra := range []string{"", "# cannot be probed"} {
		inWorld(t, "lb_policy consistent_ring header X-Key\n"+extra, func(t *testing.T, w *world) {
			users := w.logIn(10)
			all := slices.Concat(users[:]...)
			w.apps[0].set(refusing)
			w.browse(all, post, time.Minute).want(t, 0, 10)
			w.apps[1].set(refusing)
			if got := w.browse(all, get, 5*time.Second); got.failed > 0 {
				t.Errorf("%+v", got)
			}
			w.apps[0].set(none)
			w.apps[1].set(none)
			w.browse(all, get, 5*time.Second)
			for i, its := range users {
				if slices.ContainsFunc(its, func(u *user) bool { return u.home != w.apps[i] }) {
					t.Errorf("keys of app %d have not returned", i)
				}
			}
			if transitions := w.status().Transitions; len(transitions) != 4 {
				t.Errorf("%q: %+v", extra, transitions)
			}
		})
	}
}

func TestARingWithoutABoundOrPinsMovesNothingOfItsOwnAccord(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring header X-Key {\nbalance_factor off\n}", func(t *testing.T, w *world) {
		its := w.logIn(5)[0]
		w.apps[0].set(refusing)
		w.browse(its, "PURGE", 0).want(t, 5, 0)
		w.browse(its, get, 0).want(t, 5, 0)
	})
}

func TestABackendThatCannotBeProbedIsWaitedFor(t *testing.T) {
	withSessions(t, "# cannot be probed", func(t *testing.T, w *world, its, all []*user) {
		w.apps[0].suffer(refusing, 4*time.Second)
		w.browse(all, post, 10*time.Second).want(t, 0, 0)
		w.apps[0].set(refusing)
		// A trial that fails once lb_try_duration is over gets no retry.
		got := w.browse(all, post, 15*time.Second)
		if got.moved != len(its) || got.failed > 0 && !strings.Contains(w.config, "lb_try_duration") {
			t.Errorf("%+v", got)
		}
	})
}

func TestStrictAppliesAlsoUnderAnotherRing(t *testing.T) {
	const strict = "consistent_ring browser {\npin {\nstrict\n}\n}"
	for _, policy := range []string{strict, "consistent_ring header X-None {\nfallback " + strict + "\n}\nlb_retries 1"} {
		inWorld(t, "lb_policy "+policy+"\n"+quickChecks, func(t *testing.T, w *world) {
			its := w.logIn(5)[0]
			w.apps[0].suffer(refusing, time.Minute)
			if got := w.browse(its, get, 70*time.Second); got.moved > 0 || got.failed == 0 {
				t.Errorf("%+v", got)
			}
			w.browse(its, get, 0).want(t, 0, 0)
		})
	}
}

func TestWithoutHoldAUserMovesAtOnce(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring browser {\npin {\nhold off\n}\n}", func(t *testing.T, w *world) {
		its := w.logIn(5)[0]
		w.apps[0].set(refusing)
		got := w.browse(its, post, 0)
		if got.want(t, 0, 5); got.longest > 200*time.Millisecond {
			t.Errorf("a user waited %v", got.longest)
		}
	})
}

func TestAWaitingRequestLeavesABackendThatIsRemoved(t *testing.T) {
	withSessions(t, "", func(t *testing.T, w *world, its, _ []*user) {
		w.apps[0].set(refusing)
		done := make(chan tally)
		go func() { done <- w.browse(its, post, 0) }()
		time.Sleep(2 * time.Second)
		w.config = strings.Replace(w.config, "APP0 ", "", 1)
		w.reload()
		got := <-done
		if got.want(t, 0, len(its)); got.longest > 3*time.Second {
			t.Errorf("a user waited %v", got.longest)
		}
	})
}

func TestALingeringBackendKeepsItsUsersUntilItHasRefusedForHold(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring browser {\npin {\nlinger 1h\n}\n}", func(t *testing.T, w *world) {
		its := w.logIn(6)[0]
		w.config = strings.Replace(w.config, "APP0 ", "", 1)
		w.reload()
		w.apps[0].suffer(refusing, 3*time.Second)
		w.browse(its, post, 10*time.Second).want(t, 0, 0)
		w.apps[0].suffer(refusing, 2*hold)
		w.browse(its[:3], post, 0).want(t, 0, 3)
		// Another program may have the address by now.
		time.Sleep(2 * hold)
		w.browse(its[3:], post, 0).want(t, 0, 3)
	})
}

func TestWaitingRequestsShareOnePortCheck(t *testing.T) {
	inWorld(t, sessionPolicies["browser"], func(t *testing.T, w *world) {
		u := w.logIn(1)[0][0]
		var crowd []*user
		for range 2000 {
			crowd = append(crowd, &user{cookies: maps.Clone(u.cookies), home: u.home})
		}
		w.apps[0].suffer(refusing, 5*time.Second)
		w.browse(crowd, get, 0).want(t, 0, 0)
		time.Sleep(time.Minute)
		if probes := w.apps[0].connections.Load(); probes > 150 {
			t.Errorf("%d probes", probes)
		}
	})
}

func TestARetriedPostHasItsWholeBody(t *testing.T) {
	for _, source := range []string{"json user", "header X-Key"} {
		inWorld(t, "lb_policy consistent_ring "+source+"\nlb_retries 2\n"+retryOn502, func(t *testing.T, w *world) {
			w.apps[0].set(gateway)
			w.apps[1].set(gateway)
			for range 10 {
				u := newUser()
				if got := w.send(u, post, "/"); got.status != http.StatusOK || got.header.Get("Got") != `{"user": "`+u.name+`"}` {
					t.Fatalf("%s: %+v", source, got)
				}
			}
		})
	}
}

// Each follow-up has its id at its end, so that all of it is in memory while it waits.
func TestWaitingFollowUpsSendNobodyAstray(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring responses", func(t *testing.T, w *world) {
		for _, a := range w.apps {
			a.handle(func(out http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				_, _ = fmt.Fprintf(out, `{"id": "resp_%s"}`, a.address)
			})
		}
		for range 60 {
			w.sendBody(newUser(), post, "/v1/responses", strings.NewReader(`{"input": "hi"}`))
		}
		padding := strings.Repeat("x", 9<<20)
		followUp := func(home *app, size int) {
			body := io.MultiReader(strings.NewReader(`{"input": "`), strings.NewReader(padding[:size]), strings.NewReader(`", "previous_response_id": "resp_`+home.address+`"}`))
			got := w.sendBody(newUser(), post, "/v1/responses", body)
			refused := got.status == http.StatusServiceUnavailable && home == w.apps[0]
			if got.app != home && !refused {
				t.Errorf("a follow-up of %d bytes got %d from %v", size, got.status, got.header["App"])
			}
		}
		followUp(w.apps[1], len(padding))
		w.apps[0].suffer(refusing, 5*time.Second)
		var all sync.WaitGroup
		for i := range 420 {
			all.Go(func() { followUp(w.apps[i/400], 400_000) })
			time.Sleep(time.Millisecond)
		}
		all.Wait()
	})
}

func TestFilesThatAGatewayServesKeepNobodyOnItsDeadApp(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring browser", func(t *testing.T, w *world) {
		u := w.logIn(1)[0][0]
		w.apps[0].handle(func(out http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/" {
				out.WriteHeader(http.StatusBadGateway)
			}
		})
		for range hold/time.Second + 1 {
			w.send(u, get, "/style.css")
			w.browse([]*user{u}, get, 0)
		}
		if u.home == w.apps[0] {
			t.Error("the user has stayed")
		}
	})
}
