package consistentring_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// These tests are about lists of models that differ between clients, or change.

func TestAnyHeaderMayBeTheKeyThatAListDependsOn(t *testing.T) {
	inHeader := func(_ *testing.T, team string) *user { return &user{header: http.Header{"X-Tenant": {team}}} }
	// The variable stands for any placeholder that no header shows, such as the user who has logged in.
	inVariable := func(t *testing.T, team string) *user {
		t.Setenv("RING_TEST_TEAM", team)
		return &user{}
	}
	for name, c := range map[string]struct {
		lines, field string
		as           func(t *testing.T, team string) *user
	}{
		"the client's header":      {"", "X-Tenant", inHeader},
		"header_up from that":      {"header_up Authorization {http.request.header.X-Tenant}", "Authorization", inHeader},
		"header_up from elsewhere": {"header_up X-Team {env.RING_TEST_TEAM}", "X-Team", inVariable},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, byPrompt+"\n"+c.lines, func(t *testing.T, w *world) {
				for i, a := range w.apps {
					a.handle(func(out http.ResponseWriter, r *http.Request) {
						l := rig.NewLLM(a.address, 1, time.Millisecond)
						l.Models = []string{[]string{"base", "base", r.Header.Get(c.field) + "-own"}[i]}
						l.ServeHTTP(out, r)
					})
				}
				ask := func(team, model string) reply { return w.askAs(c.as(t, team), chat(model, "", "hi")) }
				ask("ann", "bob-own")
				if got := ask("bob", "bob-own"); got.app != w.apps[2] {
					t.Errorf("a client's own model gets %d: %s", got.status, got.body)
				}
				ask("ann", "typo")
				if got := ask("bob", "typo"); !strings.Contains(got.body, "bob-own") || strings.Contains(got.body, "ann-own") {
					t.Errorf("the refusal is %s", got.body)
				}
			})
		})
	}
}

func TestAHeaderThatDiffersInEachRequestCausesFewQuestions(t *testing.T) {
	for _, c := range []struct{ field, model string }{{"X-Request-Id", "any"}, {"Traceparent", "any"}, {"X-Odd", "m"}} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			servers := w.serveModels("m", "m", "m")
			for i := range 300 {
				w.askAs(&user{header: http.Header{c.field: {fmt.Sprint(i)}}}, chat(c.model, "", "hi"))
				time.Sleep(20 * time.Millisecond)
			}
			if questions := servers[0].Questions.Load(); questions > 30 {
				t.Errorf("%+v: 300 requests have caused %d questions", c, questions)
			}
		})
	}
}

func TestANameThatThePoolHadBesideAnotherGetsNoOtherModel(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveModels("a", "a", "b")
		w.wantModel("b", http.StatusOK, 2)
		w.apps[2].set(refusing)
		w.wantModel("b", http.StatusServiceUnavailable)
		w.serveModels("a", "a", "a")
		w.apps[2].set(none)
		w.wantModel("b", http.StatusNotFound)
		w.awaitWarningWith("no longer lists", w.apps[2].address)
		w.wantModel("any", http.StatusOK, 0, 1, 2)
		time.Sleep(23 * time.Hour)
		w.restartSaved()
		w.wantModel("b", http.StatusNotFound)
		time.Sleep(2 * time.Hour)
		w.wantModel("b", http.StatusOK, 0, 1, 2)
	})
}

func TestTheOldNameOfEqualServersGoesOnWorking(t *testing.T) {
	for _, removesOne := range []bool{false, true} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			u := newUser()
			w.serveModels("v1", "v1", "v1")
			w.wantModelAs(u, "v1", http.StatusOK, 0, 1, 2)
			if removesOne {
				w.removeLastApp()
				w.reload()
			}
			for _, lists := range [][]string{{"v2", "v1", "v1"}, {"v2", "v2", "v2"}} {
				w.serveModels(lists...)
				time.Sleep(11 * time.Second)
				w.wantModelAs(u, "v1", http.StatusOK, 0, 1, 2)
			}
		})
	}
}

// joinLast has the last app join a pool that has answered, once it has been prepared.
func (w *world) joinLast(prepare func()) {
	whole := w.config
	w.removeLastApp()
	w.reload()
	w.wantModel("a", http.StatusOK, 0, 1)
	prepare()
	w.config = whole
	w.reload()
}

func TestAServerThatJoinsGetsItsModelAsSoonAsItIsUp(t *testing.T) {
	for _, f := range []fault{refusing, gateway} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			w.serveModels("a", "a", "b")
			w.joinLast(func() { w.apps[2].set(f) })
			u := newUser()
			w.wantModelAs(u, "b", http.StatusOK, 0, 1)
			w.awaitWarningWith("yet to give its list", w.apps[2].address)
			w.wantModelAs(u, "b", http.StatusOK, 0, 1)
			w.apps[2].set(none)
			for range 20 {
				if got := w.askAs(u, chat("b", "", "hi")); got.status == http.StatusOK && got.app != w.apps[2] {
					t.Fatalf("after %s, another model answers", f)
				}
			}
			time.Sleep(10 * time.Second)
			w.wantModelAs(u, "b", http.StatusOK, 2)
		})
	}
}

func TestAServerThatHasLoadedAnotherModelGetsNoRequestForItsOldOne(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		u := newUser()
		w.serveModels("a", "a", "b")
		w.wantModelAs(u, "b", http.StatusOK, 2)
		w.apps[2].set(refusing)
		w.wantModelAs(u, "b", http.StatusServiceUnavailable)
		loading := w.serveModels("a", "a", "c")[2]
		loading.Fault.Store(http.StatusServiceUnavailable)
		w.apps[2].set(none)
		for range 10 {
			time.Sleep(time.Second)
			w.askAs(u, chat("b", "", "hi"))
		}
		loading.Fault.Store(0)
		w.wantModelAs(u, "b", http.StatusNotFound)
	})
}

func TestAServerWhoseListFailsGetsNoModelOfOthers(t *testing.T) {
	for _, status := range []int{http.StatusTooManyRequests, http.StatusInternalServerError} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			w.serveModels("a", "a", "b")
			w.joinLast(func() {
				w.apps[2].handle(onPath("/v1/models", func(out http.ResponseWriter, _ *http.Request) { out.WriteHeader(status) }))
			})
			for range 3 {
				w.wantModel("a", http.StatusOK, 0, 1)
				w.awaitWarningWith("yet to give its list", w.apps[2].address)
			}
		})
	}
}

func TestPromptsThatWaitUseTheSlotsOfARestartedServer(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		u := newUser()
		w.serveLLMs(1, func(_ int, l *rig.LLM) { l.TellsSlots, l.Work = true, time.Millisecond })
		w.askAs(u, chat("m", "", "hi"))
		w.serveLLMs(16, func(_ int, l *rig.LLM) { l.TellsSlots, l.Work = true, 2*time.Second })
		start := time.Now()
		inParallel(24, 1, func(client, _ int) { w.askAs(&user{name: u.name}, chat("m", "", fmt.Sprint(client))) })
		if took := time.Since(start); took > 4500*time.Millisecond {
			t.Errorf("24 prompts of 2s took %v in 48 slots", took)
		}
	})
}

func TestWrittenSlotsCountForEachModel(t *testing.T) {
	inWorld(t, byPrompt+" {\nslots APP0 1\n}", func(t *testing.T, w *world) {
		w.config = strings.Replace(w.config, " APP1 APP2", "", 1)
		w.reload()
		w.serveLLMs(4, func(_ int, l *rig.LLM) { l.Models, l.Work = []string{"big", "small"}, time.Second })
		start := time.Now()
		inParallel(6, 1, func(client, _ int) { w.ask(chat([]string{"big", "small"}[client%2], "", fmt.Sprint(client))) })
		if took := time.Since(start).Round(time.Second); took != 3*time.Second {
			t.Errorf("three prompts of 1s for each model took %v", took)
		}
	})
}

func TestOnlyLlamaServersGetAdviceOnAliases(t *testing.T) {
	for owner, want := range map[string]bool{"llamacpp": true, "vllm": false, "library": false} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			for i := range w.apps {
				w.serveList(i, fmt.Sprintf(`{"data": [{"id": "m%d", "owned_by": %q}]}`, i, owner))
			}
			if got := w.wantModel("typo", http.StatusNotFound); strings.Contains(got.body, "--alias") != want {
				t.Errorf("with %s, the refusal is %s", owner, got.body)
			}
		})
	}
}

func TestAServerThatIsFrozenBeforeItsFirstListGetsNoModelOfOthers(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveModels("a", "a", "b")
		w.joinLast(func() { w.apps[2].set(frozen) })
		for range 15 {
			w.wantModel("a", http.StatusOK, 0, 1)
			time.Sleep(time.Second)
		}
		w.awaitWarningWith("yet to give its list", w.apps[2].address)
		w.apps[2].set(none)
	})
}

func TestAServerThatJoinsGetsItsModelAtOnceAfterItsQuestionsHaveTimedOut(t *testing.T) {
	for _, f := range []fault{frozen, dropping} {
		inWorld(t, byPrompt, func(_ *testing.T, w *world) {
			joiner := w.serveModels("a", "a", "b")[2]
			w.apps[2].handle(withSlowGets(joiner, 10*time.Millisecond))
			w.joinLast(func() { w.apps[2].set(f) })
			w.wantModel("a", http.StatusOK, 0, 1)
			time.Sleep(time.Minute)
			w.apps[2].set(none)
			w.wantModel("b", http.StatusOK, 2)
		})
	}
}

func TestAMachineThatReturnsWithAnotherModelDoesNotAnswerForItsOldOne(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		u := newUser()
		w.serveModels("a", "a", "b")
		w.wantModelAs(u, "b", http.StatusOK, 2)
		// A machine that is off leaves the question for its list waiting, as a slow server does.
		w.apps[2].set(dropping)
		time.Sleep(time.Minute)
		w.askAs(u, chat("b", "", "hi"))
		time.Sleep(time.Minute)
		w.apps[2].handle(withSlowGets(w.serveModels("a", "a", "c")[2], 10*time.Millisecond))
		w.apps[2].set(none)
		w.wantModelAs(u, "b", http.StatusNotFound)
	})
}
