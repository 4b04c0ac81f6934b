package consistentring_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func TestAServerThatErredAtFirstIsAskedForItsSlotsAgain(t *testing.T) {
	for _, status := range []int32{http.StatusInternalServerError, http.StatusBadGateway} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			server := w.serveLLMs(2, tellingSlots)[0]
			server.Fault.Store(status)
			w.askMany(1)
			server.Fault.Store(0)
			time.Sleep(5 * time.Second)
			w.askMany(1)
			if slots := w.status().Members[0].Prompts.Slots; slots != 2 {
				t.Errorf("after a %d it is known to have %d slots", status, slots)
			}
		})
	}
}

// burst sends new chats all at once, and returns how long they take together.
func (w *world) burst(prompts int) time.Duration {
	start := time.Now()
	var clients sync.WaitGroup
	for range prompts {
		clients.Go(func() {
			if w.askMany(1) > 0 {
				w.t.Error("a prompt of the burst has failed")
			}
		})
		time.Sleep(time.Microsecond)
	}
	clients.Wait()
	return time.Since(start).Round(10 * time.Millisecond)
}

// servePair leaves two servers in the pool, whose prompts take half a second. Only the first tells its slots.
func (w *world) servePair(told, untold int) (servers []*rig.LLM) {
	w.config = strings.Replace(w.config, " APP2", "", 1)
	w.reload()
	for i, slots := range []int{told, untold} {
		l := rig.NewLLM(w.apps[i].address, slots, 500*time.Millisecond)
		l.Models = []string{"m"}
		l.TellsSlots = i == 0
		w.apps[i].handle(l.ServeHTTP)
		servers = append(servers, l)
	}
	return servers
}

func TestTheOptionGivesOneServersSlots(t *testing.T) {
	inWorld(t, byPrompt+" {\nslots APP1 1\n}", func(t *testing.T, w *world) {
		servers := w.servePair(8, 1)
		if took := w.burst(24); took != 1500*time.Millisecond {
			t.Errorf("24 prompts of 0.5s took %v in nine slots", took)
		}
		if queued := servers[0].Queued.Load() + servers[1].Queued.Load(); queued > 0 {
			t.Errorf("%d prompts have waited on a server", queued)
		}
		if slots := w.status().Members[1].Prompts.Slots; slots != 1 {
			t.Errorf("status shows %d slots", slots)
		}
	})
}

func TestAServerThatTellsNoSlotsIsNoSlowerThanWithLeastConn(t *testing.T) {
	for _, c := range []struct{ told, untold, prompts int }{{8, 1, 24}, {2, 1, 24}, {2, 64, 24}, {8, 8, 64}} {
		var took [2]time.Duration
		for i, policy := range []string{byPrompt, "lb_policy least_conn"} {
			inWorld(t, byPrompt, func(t *testing.T, w *world) {
				ring := w.config
				w.config = strings.Replace(ring, byPrompt, policy, 1)
				w.servePair(c.told, c.untold)
				took[i] = w.burst(c.prompts)
				w.config = ring
				w.reload()
			})
		}
		t.Logf("%+v: %v with prompt, and %v with least_conn", c, took[0], took[1])
		if took[0] > took[1] {
			t.Errorf("%+v: that is slower", c)
		}
	}
}

func TestAWrongKeyLeavesNoSlotsUnknown(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		for i, l := range w.serveLLMs(2, tellingSlots) {
			l.Key = "right"
			// llama-server shows its list to anyone.
			w.apps[i].handle(func(out http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/v1/models" {
					_, _ = io.WriteString(out, `{"data": [{"id": "m"}]}`)
				} else {
					l.ServeHTTP(out, r)
				}
			})
		}
		w.askAs(withKey("wrong"), chat("m", "", "hi"))
		w.askAs(withKey("right"), chat("m", "", "hi"))
		for _, m := range w.status().Members {
			if m.Prompts.Slots != 2 {
				t.Errorf("%s is known to have %d slots", m.Upstream, m.Prompts.Slots)
			}
		}
	})
}

func TestEachModelOfARouterHasItsOwnSlots(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.config = strings.Replace(w.config, " APP1 APP2", "", 1)
		w.reload()
		processes := map[string]*rig.LLM{"a": rig.NewLLM("a", 2, time.Second), "b": rig.NewLLM("b", 3, time.Second)}
		w.apps[0].handle(func(out http.ResponseWriter, r *http.Request) {
			switch query := r.URL.Query(); {
			case r.Method == post:
				processes[r.Header.Get("X-Model")].ServeHTTP(out, r)
			case r.URL.Path == "/v1/models":
				_, _ = io.WriteString(out, `{"data": [{"id": "a", "status": {"value": "unloaded", "args": ["--parallel", "2"]}},
					{"id": "b", "status": {"value": "loaded"}}, {"id": "c", "status": {"value": "unloaded"}}]}`)
			case !query.Has("model"):
				_, _ = io.WriteString(out, `{"role": "router"}`)
			case query.Get("autoload") != "false" || query.Get("model") != "b":
				t.Errorf("the router is asked for %s", r.URL)
			default:
				_, _ = io.WriteString(out, `{"total_slots": 3}`)
			}
		})
		start := time.Now()
		inParallel(12, 1, func(client, _ int) {
			model := []string{"a", "b"}[client%2]
			w.askAs(&user{header: http.Header{"X-Model": {model}}}, chat(model, "", fmt.Sprint(client)))
		})
		if took := time.Since(start).Round(time.Second); took != 3*time.Second {
			t.Errorf("six prompts for each model took %v", took)
		}
		if queued := processes["a"].Queued.Load() + processes["b"].Queued.Load(); queued > 0 {
			t.Errorf("%d prompts have waited on the router", queued)
		}
	})
}

func TestAPromptDoesNotWaitBehindOneForAnotherVersion(t *testing.T) {
	inWorld(t, byPrompt+" {\nversion main APP0 APP1\nversion canary 10% APP2\n}", func(t *testing.T, w *world) {
		w.serveLLMs(1, tellingSlots)
		var clients sync.WaitGroup
		send := func(version, work string, limit time.Duration) {
			clients.Go(func() {
				start := time.Now()
				w.askAs(&user{version: version, header: http.Header{"X-Work": {work}}}, chat("m", "", newUser().name))
				if took := time.Since(start); took > limit {
					t.Errorf("a prompt of %s for %s took %v", work, version, took)
				}
			})
			time.Sleep(time.Millisecond)
		}
		send("canary", "60s", time.Minute)
		send("main", "1s", time.Second)
		send("main", "1s", time.Second)
		send("canary", "1s", 61*time.Second)
		send("main", "1s", 2*time.Second)
		clients.Wait()
	})
}

func TestCountingTokensTakesNoSlot(t *testing.T) {
	for _, extra := range []string{"", "unhealthy_request_count 1\nlb_try_duration 5m"} {
		inWorld(t, byPrompt+"\n"+extra, func(t *testing.T, w *world) {
			for i, l := range w.serveLLMs(1, tellingSlots) {
				w.apps[i].handle(func(out http.ResponseWriter, r *http.Request) {
					if r.Method == get || r.URL.Path == chatPath {
						l.ServeHTTP(out, r)
					}
				})
			}
			var busy sync.WaitGroup
			busy.Go(func() { w.burst(9) })
			time.Sleep(100 * time.Millisecond)
			for _, path := range []string{"/v1/messages/count_tokens", "/v1/responses/input_tokens", "/v1beta/models/m:countTokens", "/tokenize"} {
				start := time.Now()
				got := w.sendBody(newUser(), post, path, strings.NewReader(chat("m", "", "hi")))
				if took := time.Since(start); got.status != http.StatusOK || took > 0 {
					t.Errorf("%q: %s got %d after %v", extra, path, got.status, took)
				}
			}
			busy.Wait()
		})
	}
}

func TestPromptsThatComeBetweenTheListAndTheSlotsWaitForThose(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		servers := w.serveLLMs(1, func(_ int, l *rig.LLM) { l.Models, l.TellsSlots = []string{"m"}, true })
		for i, l := range servers {
			w.apps[i].handle(withSlowGets(l, 20*time.Millisecond))
		}
		inParallel(50, 1, func(int, int) { w.askMany(1) })
		for _, l := range servers {
			if queued := l.Queued.Load(); queued > 0 {
				t.Errorf("%d prompts have waited on a server", queued)
			}
		}
	})
}

func TestATrialOfAServerThatErrsNeedsAFreeSlot(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		erring := w.serveLLMs(1, tellingSlots)[0]
		// The drain leads the long prompt and the errors to the first server.
		others := cluster.Order{Names: []string{w.apps[1].address, w.apps[2].address}}
		w.drain(others)
		var long sync.WaitGroup
		long.Go(func() { w.askAs(&user{header: http.Header{"X-Work": {"1m"}}}, chat("m", "", "hi")) })
		time.Sleep(time.Second)
		erring.Fault.Store(http.StatusInternalServerError)
		for range 5 {
			w.send(newUser(), get, "/metrics")
		}
		erring.Fault.Store(0)
		if _, err := cluster.Process.Undrain(others); err != nil {
			t.Fatal(err)
		}
		time.Sleep(5 * time.Second)
		for i := range 20 {
			w.ask(chat("m", "", fmt.Sprint(i, strings.Repeat("Long enough to prefer its owner. ", 1000))))
		}
		long.Wait()
		if queued := erring.Queued.Load(); queued > 0 {
			t.Errorf("%d prompts have waited on the server", queued)
		}
	})
}

func TestAServerThatFailsTheQuestionForItsSlotsIsAskedAgain(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		u, server := newUser(), w.serveLLMs(2, tellingSlots)[0]
		w.apps[0].handle(func(out http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/props" {
				out.WriteHeader(http.StatusInternalServerError)
			} else {
				server.ServeHTTP(out, r)
			}
		})
		w.askAs(u, chat("m", "", "hi"))
		w.apps[0].handle(server.ServeHTTP)
		time.Sleep(5 * time.Second)
		w.askAs(u, chat("m", "", "hi"))
		if slots := w.status().Members[0].Prompts.Slots; slots != 2 {
			t.Errorf("it is known to have %d slots", slots)
		}
	})
}
