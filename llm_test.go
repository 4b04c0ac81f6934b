package consistentring_test

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const byPrompt, chatPath = "lb_policy consistent_ring prompt", "/v1/chat/completions"

// serveLLMs turns the apps into servers whose prompts take a second.
func (w *world) serveLLMs(slots int, prepare func(i int, l *rig.LLM)) (servers []*rig.LLM) {
	for i, a := range w.apps {
		l := rig.NewLLM(a.address, slots, time.Second)
		if prepare != nil {
			prepare(i, l)
		}
		a.handle(l.ServeHTTP)
		servers = append(servers, l)
	}
	return servers
}

// chat puts the model last, as OpenAI's client does.
func chat(model, system string, turns ...string) string {
	messages := fmt.Sprintf(`{"role": "system", "content": %q}`, system)
	for _, turn := range turns {
		messages += fmt.Sprintf(`, {"role": "user", "content": %q}`, turn)
	}
	return fmt.Sprintf(`{"messages": [%s], "model": %q}`, messages, model)
}

func (w *world) ask(body string) reply { return w.askAs(newUser(), body) }

func (w *world) askAs(u *user, body string) reply {
	return w.sendBody(u, post, chatPath, strings.NewReader(body))
}

func withKey(key string) *user { return &user{header: http.Header{"Authorization": {"Bearer " + key}}} }

// askMany sends new chats one after another, and counts those that fail.
func (w *world) askMany(n int) (failed int) {
	for range n {
		if w.ask(chat("m", "", newUser().name)).status != http.StatusOK {
			failed++
		}
	}
	return failed
}

func TestNoPromptFailsBesideAServerThatCannotServe(t *testing.T) {
	for name, trouble := range map[string]func(*app, *rig.LLM) (mend func()){
		"loading": func(_ *app, l *rig.LLM) func() {
			l.Fault.Store(http.StatusServiceUnavailable)
			return func() { l.Fault.Store(0) }
		},
		"cutting": func(a *app, _ *rig.LLM) func() {
			a.set(closing)
			return func() { a.set(none) }
		},
		"dying after its headers": func(a *app, l *rig.LLM) func() {
			a.handle(func(out http.ResponseWriter, _ *http.Request) { out.Header().Set(breakOff, "yes") })
			return func() { a.handle(l.ServeHTTP) }
		},
	} {
		for _, extra := range []string{"", "lb_retries 2"} {
			inWorld(t, byPrompt+"\n"+extra, func(t *testing.T, w *world) {
				servers := w.serveLLMs(4, nil)
				mend := trouble(w.apps[0], servers[0])
				failed := w.askMany(150)
				mend()
				before := servers[0].Prompts.Load()
				failed += w.askMany(150)
				if failed > 0 {
					t.Errorf("%s, %q: %d prompts failed", name, extra, failed)
				}
				if share := servers[0].Prompts.Load() - before; share < 25 {
					t.Errorf("%s, %q: once it was mended, it got %d of 150", name, extra, share)
				}
			})
		}
	}
}

func TestAServerThatHasClosedAKeptConnectionStandsInForADeadOne(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		var cut atomic.Bool
		w.apps[0].handle(func(out http.ResponseWriter, r *http.Request) {
			if r.Method == post && !cut.Swap(true) {
				out.Header().Set(breakOff, "yes")
			} else {
				_, _ = io.WriteString(out, "a token")
			}
		})
		w.apps[1].set(refusing)
		w.apps[2].set(refusing)
		for i := range 20 {
			cut.Store(false)
			if got := w.ask(chat("m", "", fmt.Sprint(i))); got.body != "a token" {
				t.Fatalf("%+v", got)
			}
		}
	})
}

func TestAServerThatErrsAtOnceDrawsFewPrompts(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveLLMs(4, func(_ int, l *rig.LLM) { l.Work = 100 * time.Millisecond })[0].Fault.Store(http.StatusInternalServerError)
		if failed := w.askMany(150); failed > 15 {
			t.Errorf("%d of 150 failed", failed)
		}
	})
}

func TestOnlyCallsThatChangeNothingAreSentAgain(t *testing.T) {
	for request, sends := range map[string]int32{
		`/v1/chat/completions "tools": [{"type": "function"}], "background": false`: 3, `/v1/messages "tools": [{"name": "f"}]`: 3, `/api/embed "n": 1`: 3,
		`/v1/responses "background": true`: 1, `/v1/responses "tools": [{"type": "mcp"}, {"type": "function"}]`: 1, `/v1/responses "conversation": "c"`: 1,
		`/v1/responses "previous_response_id": "r"`: 1, `/v1/batches "n": 1`: 1, `/v1beta/models/m:generateContent "tools": [{"codeExecution": {}}]`: 1,
	} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			servers := w.serveLLMs(4, func(_ int, l *rig.LLM) { l.Fault.Store(http.StatusGatewayTimeout) })
			path, fields, _ := strings.Cut(request, " ")
			got := w.sendBody(newUser(), post, path, strings.NewReader(`{"model": "m", "input": "hi", `+fields+`}`))
			if sent := servers[0].Prompts.Load() + servers[1].Prompts.Load() + servers[2].Prompts.Load(); sent != sends {
				t.Errorf("%s was sent %d times, want %d", request, sent, sends)
			}
			if got.status != http.StatusGatewayTimeout {
				t.Errorf("%s got %d, want the servers' 504", request, got.status)
			}
		})
	}
}

func twoModels(i int, l *rig.LLM) {
	l.Models, l.Key = [][]string{{"small:latest"}, {"small:latest"}, {"large", "embed"}}[i], "right"
	l.Work = time.Millisecond
}

func TestARequestReachesAServerWithItsModel(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		servers := w.serveLLMs(4, twoModels)
		if got := w.askAs(withKey("wrong"), chat("large", "", "hi")); got.status != http.StatusUnauthorized {
			t.Errorf("a wrong key got %d", got.status)
		}
		for i := range 60 {
			for body, onLast := range map[string]bool{chat("small", "", fmt.Sprint(i)): false, chat("LARGE", "", fmt.Sprint(i)): true, `{"model": "embed", "query": "q"}`: true} {
				got := w.askAs(withKey("right"), body)
				if got.status != http.StatusOK {
					t.Fatalf("%s got the status %d", body, got.status)
				}
				if (got.app == w.apps[2]) != onLast {
					t.Fatalf("%s went to %s", body, got.app.address)
				}
			}
		}
		if questions := servers[0].Questions.Load(); questions > 3 {
			t.Errorf("a server was asked %d times", questions)
		}
		if share := w.status().Requests.OwnerShare; share != 1 {
			t.Errorf("a share of %v stayed put, want all", share)
		}
		if models := w.status().Members[2].Prompts.Models; !slices.Equal(models, []string{"embed", "large"}) {
			t.Errorf("status shows the models %q", models)
		}
		list := w.send(withKey("right"), get, "/v1/models")
		if list.body != `{"data":[{"id":"small:latest"},{"id":"large"},{"id":"embed"}],"object":"list"}` {
			t.Errorf("the list is %+v", list)
		}
		if got := w.send(newUser(), get, "/v1/models").status; got != http.StatusUnauthorized {
			t.Errorf("without a key, the list has the status %d", got)
		}
		w.apps[2].set(refusing)
		for range 2 {
			if got := w.askAs(withKey("right"), chat("large", "", "hi")).status; got != http.StatusServiceUnavailable {
				t.Errorf("a model whose server is away got %d", got)
			}
			if got := w.askAs(withKey("right"), chat("other", "", "hi")).status; got != http.StatusNotFound {
				t.Errorf("a model that no server lists got %d", got)
			}
		}
	})
}

func TestASlowOrHugeListHoldsUpNoRequest(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		servers := w.serveLLMs(4, func(i int, l *rig.LLM) {
			l.Models, l.Work = []string{"m", strings.Repeat("x", i*catalog.MaxList)}, time.Millisecond
		})
		w.apps[2].handle(func(out http.ResponseWriter, r *http.Request) {
			if r.Method == get {
				<-r.Context().Done()
			} else {
				servers[2].ServeHTTP(out, r)
			}
		})
		for i := range 30 {
			start := time.Now()
			if failed := w.askMany(3); failed > 0 {
				t.Errorf("round %d: %d prompts failed", i, failed)
			}
			limit := 10 * time.Millisecond
			if i == 0 {
				limit = time.Second
			}
			if took := time.Since(start); took > limit {
				t.Errorf("round %d took %v, want at most %v", i, took, limit)
			}
			time.Sleep(time.Second)
		}
		if servers[1].Prompts.Load() == 0 {
			t.Error("the server with the huge list is left out")
		}
		if servers[2].Prompts.Load() > 0 {
			t.Error("a server that may yet list another model has got prompts")
		}
	})
}

func TestServersThatHoldOneModelAtATimeSeldomChangeIt(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		models, loaded, loads := []string{"a", "b", "c"}, map[*app]string{}, 0
		w.serveLLMs(1, func(_ int, l *rig.LLM) { l.Models = models })
		random := rand.New(rand.NewPCG(1, 1))
		for i := range 90 {
			model := models[random.IntN(min(1+i/10, 3))]
			if server := w.ask(chat(model, "", fmt.Sprint(i))).app; loaded[server] != model {
				loaded[server] = model
				loads++
			}
		}
		if loads > 5 {
			t.Errorf("%d loads", loads)
		}
	})
}

func TestSubAgentsSpreadAndStay(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveLLMs(4, nil)
		system := strings.Repeat("You are an agent. ", 3400)
		var homes [12]*app
		for turn := range 3 {
			start := time.Now()
			var agents sync.WaitGroup
			for i := range homes {
				agents.Go(func() {
					time.Sleep(time.Duration(i*(turn*4+1)%12) * time.Millisecond)
					got := w.ask(chat("m", system, []string{fmt.Sprint("Task ", i), "Go on.", "And?"}[:turn+1]...)).app
					if turn > 0 && got != homes[i] {
						t.Errorf("agent %d has moved in turn %d", i, turn)
					}
					homes[i] = got
				})
			}
			agents.Wait()
			if took := time.Since(start); took > 1300*time.Millisecond {
				t.Errorf("turn %d took %v", turn, took)
			}
		}
	})
}

func compressed(encoding, text string) string {
	var packed bytes.Buffer
	var writer io.WriteCloser = gzip.NewWriter(&packed)
	switch encoding {
	case "zstd":
		writer, _ = zstd.NewWriter(&packed, zstd.WithEncoderConcurrency(1))
	case "deflate":
		writer = zlib.NewWriter(&packed)
	}
	_, _ = io.WriteString(writer, text)
	_ = writer.Close()
	return packed.String()
}

func TestConversationsOfAnyShapeSpreadAndStay(t *testing.T) {
	preamble := strings.Repeat("Be brief. ", 205)
	words := func(conversation, turns int) (said []string) {
		for turn := range turns {
			said = append(said, fmt.Sprint("Turn ", turn, " of chat ", conversation, ". ", strings.Repeat("More. ", 90*turn)))
		}
		return said
	}
	for name, c := range map[string]struct {
		encoding string
		body     func(said []string) string
	}{
		"a preamble": {"", func(said []string) string { return chat("m", preamble, said...) }},
		"plain":      {"", func(said []string) string { return fmt.Sprintf(`{"prompt": %q}`, preamble+strings.Join(said, "")) }},
		"deflate":    {"deflate", func(said []string) string { return chat("m", "", said...) }},
		"gzip":       {"gzip", func(said []string) string { return chat("m", "", said...) }},
		"zstd":       {"zstd", func(said []string) string { return chat("m", "", said...) }},
		"a billing line": {"", func(said []string) string {
			return fmt.Sprintf(`{"system": [{"type": "text", "text": "x-anthropic-billing-header: cch=%s;"}, {"text": "Code."}], `, newUser().name) + chat("m", "", said...)[1:]
		}},
		"photos past max_body": {"", func(said []string) string {
			photo := `{"role": "user", "content": [{"image_url": {"url": "data:image/png;base64,` + strings.Repeat("A", 30_000) + `"}}]}`
			return strings.Replace(chat("m", "", said...), "}]", "}"+strings.Repeat(", "+photo, len(said))+"]", 1)
		}},
	} {
		inWorld(t, byPrompt+" {\nmax_body 64KiB\n}", func(t *testing.T, w *world) {
			servers := w.serveLLMs(4, func(_ int, l *rig.LLM) { l.Work = time.Millisecond })
			var homes [60]*app
			for turn := range 5 {
				for i := range homes {
					u, text := newUser(), c.body(words(i, turn+1))
					if c.encoding != "" {
						u.header, text = http.Header{"Content-Encoding": {c.encoding}}, compressed(c.encoding, text)
					}
					got := w.askAs(u, text).app
					if got == nil {
						t.Fatalf("%s: conversation %d got no response in turn %d", name, i, turn)
					}
					if turn > 0 && got != homes[i] {
						t.Fatalf("%s: conversation %d has moved in turn %d", name, i, turn)
					}
					homes[i] = got
				}
			}
			if slices.ContainsFunc(servers, func(l *rig.LLM) bool { return l.Prompts.Load() < 25 }) {
				t.Errorf("%s: the conversations have not spread", name)
			}
			if warnings := w.status().Warnings; len(warnings) > 0 {
				t.Errorf("%s: status warns: %q", name, warnings)
			}
		})
	}
}

func TestUnpackingStaysWithinTheMemoryForBodies(t *testing.T) {
	for _, encoding := range []string{"gzip", "zstd"} {
		inWorld(t, byPrompt+" {\nmax_body 1MiB\n}", func(t *testing.T, w *world) {
			var held int64
			for _, a := range w.apps {
				a.handle(func(_ http.ResponseWriter, r *http.Request) {
					if r.Method == post {
						held = body.MemoryUsed()
					}
				})
			}
			u := &user{header: http.Header{"Content-Encoding": {encoding}}}
			for _, text := range []string{compressed(encoding, chat("m", "", strings.Repeat("a", 20<<20))), "not compressed"} {
				if got := w.askAs(u, text); got.status != http.StatusOK {
					t.Errorf("%s: the status is %d", encoding, got.status)
				}
				if held > 1<<20 {
					t.Errorf("%s: %d bytes were held", encoding, held)
				}
			}
		})
	}
}

func tellingSlots(_ int, l *rig.LLM) { l.TellsSlots = true }

func TestAChatWaitsOnlyForTheNextSlotBesideABatch(t *testing.T) {
	for _, extra := range []string{"", "unhealthy_request_count 2\nlb_try_duration 5m"} {
		inWorld(t, byPrompt+"\n"+extra, func(t *testing.T, w *world) {
			servers := w.serveLLMs(2, func(_ int, l *rig.LLM) { l.TellsSlots = extra == "" })
			var batch sync.WaitGroup
			var ended [100]time.Time
			for i := range ended {
				batch.Go(func() {
					u := withKey("batch")
					if i%10 == 9 {
						u.patience = 500 * time.Millisecond
					}
					if got := w.askAs(u, chat("m", "", fmt.Sprint(i))); got.status == http.StatusOK {
						ended[i] = time.Now()
					}
				})
				time.Sleep(time.Millisecond)
			}
			w.reload()
			for range 3 {
				start := time.Now()
				if got := w.askAs(withKey("chat"), chat("m", "", "hi")); got.status != http.StatusOK {
					t.Errorf("%q: the chat got %d", extra, got.status)
				}
				if took := time.Since(start); took > 2*time.Second {
					t.Errorf("%q: the chat took %v", extra, took)
				}
			}
			batch.Wait()
			served, status := slices.DeleteFunc(ended[:], time.Time.IsZero), w.status()
			if len(served) != 90 {
				t.Errorf("%q: %d prompts were served, want 90", extra, len(served))
			}
			if !slices.IsSortedFunc(served, time.Time.Compare) {
				t.Errorf("%q: the batch was served out of order", extra)
			}
			if status.Requests.Total != 103 {
				t.Errorf("%q: %d requests are counted, want 103", extra, status.Requests.Total)
			}
			if status.Queue.Waiting != 0 {
				t.Errorf("%q: %d prompts still wait", extra, status.Queue.Waiting)
			}
			if status.Queue.Waits != 97 {
				t.Errorf("%q: %d waits are counted, want 97", extra, status.Queue.Waits)
			}
			if slices.ContainsFunc(servers, func(l *rig.LLM) bool { return l.Queued.Load() > 0 }) {
				t.Errorf("%q: a prompt has waited on a server", extra)
			}
		})
	}
}

func TestTheQueueHasItsLimits(t *testing.T) {
	for extra, want := range map[string]struct{ prompts, refused, onServers int32 }{
		"":                          {6 + prompt.MaxWaiting + 5, 0, 5},
		"unhealthy_request_count 2": {10, 4, 0},
		"unhealthy_request_count 2\nlb_try_duration 1500ms": {14, 2, 0},
	} {
		inWorld(t, byPrompt+"\n"+extra, func(t *testing.T, w *world) {
			servers := w.serveLLMs(2, tellingSlots)
			var all sync.WaitGroup
			var refused atomic.Int32
			for i := range want.prompts {
				all.Go(func() {
					if w.ask(chat("m", "", fmt.Sprint(i))).status == http.StatusServiceUnavailable {
						refused.Add(1)
					}
				})
				time.Sleep(time.Microsecond)
			}
			all.Wait()
			if got := refused.Load(); got != want.refused {
				t.Errorf("%q: %d prompts were refused, want %d", extra, got, want.refused)
			}
			if got := servers[0].Queued.Load() + servers[1].Queued.Load() + servers[2].Queued.Load(); got != want.onServers {
				t.Errorf("%q: %d prompts waited on a server, want %d", extra, got, want.onServers)
			}
		})
	}
}

func TestPromptsThatWaitHeedAServerThatAReloadAdds(t *testing.T) {
	for model, isUsed := range map[string]bool{"m": true, "other": false} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			servers := w.serveLLMs(1, func(i int, l *rig.LLM) { l.TellsSlots, l.Models = true, []string{[]string{"m", "m", model}[i]} })
			whole := w.config
			w.config = strings.Replace(whole, "APP2 ", "", 1)
			w.reload()
			var asking sync.WaitGroup
			for range 20 {
				asking.Go(func() { w.askMany(1) })
			}
			time.Sleep(1500 * time.Millisecond)
			w.config = whole
			w.reload()
			asking.Wait()
			added := servers[2]
			if prompts := added.Prompts.Load(); (prompts > 0) != isUsed {
				t.Errorf("a server with model %q got %d prompts", model, prompts)
			}
			if queued := added.Queued.Load(); queued > 0 {
				t.Errorf("a server with model %q got %d prompts with no slot free", model, queued)
			}
		})
	}
}

func TestAServerGetsNoModelOfOthersBeforeItsFirstList(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		slow := w.serveLLMs(4, twoModels)[2]
		w.apps[2].handle(func(out http.ResponseWriter, r *http.Request) {
			time.Sleep(2 * time.Second)
			slow.ServeHTTP(out, r)
		})
		for i := range 30 {
			if got := w.askAs(withKey("right"), chat("small", "", fmt.Sprint(i))); got.app == w.apps[2] {
				t.Fatalf("%+v", got)
			}
		}
	})
}

func TestAModelIsFoundBesideEmptyServersAndUnderANameWithAColon(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveLLMs(4, func(i int, l *rig.LLM) { l.Models = []string{[]string{"gemma3", "gemma3:4b", ""}[i]} })
		w.apps[2].handle(func(out http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(out, `{"object": "list", "data": null}`)
		})
		for i := range 20 {
			gemini := fmt.Sprintf(`{"contents": [{"role": "user", "parts": [{"text": "%d"}]}]}`, i)
			if got := w.sendBody(newUser(), post, "/v1beta/models/gemma3:4b:generateContent", strings.NewReader(gemini)); got.app != w.apps[1] {
				t.Fatalf("%+v", got)
			}
		}
	})
}

func TestAModelIsNotSaidToBeMissingWhileItsServerMayBeStarting(t *testing.T) {
	for _, loading := range []bool{true, false} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			servers := w.serveLLMs(4, func(i int, l *rig.LLM) { l.Models = []string{fmt.Sprint("m", i)} })
			for i, a := range w.apps[1:] {
				a.handle(func(out http.ResponseWriter, r *http.Request) {
					if r.Method == post {
						out.WriteHeader(http.StatusNotFound)
						return
					}
					servers[1+i].ServeHTTP(out, r)
				})
			}
			if loading {
				servers[0].Fault.Store(http.StatusServiceUnavailable)
			} else {
				w.apps[0].set(refusing)
			}
			want := func(model string, status int) {
				t.Helper()
				for i := range 10 {
					if got := w.ask(chat(model, "", fmt.Sprint(i))); got.status != status {
						t.Fatalf("loading is %v, and %s gets %+v", loading, model, got)
					}
				}
			}
			want("m0", http.StatusServiceUnavailable)
			want("m1", http.StatusNotFound)
			servers[0].Fault.Store(0)
			w.apps[0].set(none)
			time.Sleep(10 * time.Second)
			want("m0", http.StatusOK)
		})
	}
}

func TestAServerThatLosesTheQuestionForItsSlotsIsAskedAgain(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		var asked atomic.Int32
		w.apps[0].handle(onPath("/props", func(out http.ResponseWriter, r *http.Request) {
			if asked.Add(1) == 1 {
				hangingUp(out, r)
			}
			_, _ = io.WriteString(out, `{"total_slots": 2}`)
		}))
		for range 10 {
			w.ask(chat("m", "", "Hello"))
			time.Sleep(time.Second)
		}
		if slots := w.status().Members[0].Prompts.Slots; slots != 2 {
			t.Errorf("it has %d slots", slots)
		}
	})
}
