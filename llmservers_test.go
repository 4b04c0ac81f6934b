package consistentring_test

import (
	"encoding/json"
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

// These tests have mocks of particular servers, which follow those servers' source or docs.

// serveList makes an app a server that gives a text as its list, and takes a tenth of a second over each POST.
func (w *world) serveList(i int, text string) *rig.LLM {
	l := rig.NewLLM(w.apps[i].address, 100, 100*time.Millisecond)
	w.apps[i].handle(func(out http.ResponseWriter, r *http.Request) {
		if r.Method == get && r.URL.Path == "/v1/models" {
			_, _ = io.WriteString(out, text)
		} else {
			l.ServeHTTP(out, r)
		}
	})
	return l
}

// inParallel has some clients each call a function so many times.
func inParallel(clients, times int, do func(client, turn int)) {
	var all sync.WaitGroup
	for client := range clients {
		all.Go(func() {
			for turn := range times {
				do(client, turn)
			}
		})
		time.Sleep(time.Millisecond)
	}
	all.Wait()
}

func TestAServerThatAnswers429AtOnceFailsNoPrompt(t *testing.T) {
	for _, tellsSlots := range []bool{false, true} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			servers := w.serveLLMs(2, func(_ int, l *rig.LLM) { l.Models, l.TellsSlots = []string{"tgi"}, tellsSlots })
			servers[0].Fault.Store(http.StatusTooManyRequests)
			inParallel(12, 10, func(client, _ int) {
				if got := w.ask(chat([]string{"tgi", "any"}[client%2], "", newUser().name)); got.status != http.StatusOK {
					t.Errorf("a prompt got %d", got.status)
				}
			})
		})
	}
}

func TestOneClientsQuotaSteersNoOtherClient(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		for i, l := range w.serveModels("m", "m", "m") {
			w.apps[i].handle(func(out http.ResponseWriter, r *http.Request) {
				if key := r.Header.Get("Authorization"); key == "Bearer spent" || key == "Bearer spent on one" && i == 0 {
					out.Header().Set("Retry-After", "7")
					out.WriteHeader(http.StatusTooManyRequests)
					return
				}
				l.ServeHTTP(out, r)
			})
		}
		used := map[*app]int{}
		for i := range 90 {
			opening := fmt.Sprint(i, strings.Repeat("Hello. ", 100))
			home := w.askAs(withKey("good"), chat("m", "", opening)).app
			used[home]++
			if got := w.askAs(withKey("spent"), chat("m", "", newUser().name)); got.status != http.StatusTooManyRequests || got.header.Get("Retry-After") != "7" {
				t.Fatalf("a client past its quota got %+v", got)
			}
			if got := w.askAs(withKey("spent on one"), chat("m", "", newUser().name)); got.status != http.StatusOK {
				t.Fatalf("a client past its quota on one server got %d", got.status)
			}
			if w.askAs(withKey("good"), chat("m", "", opening, "And?")).app != home {
				t.Fatalf("conversation %d has moved", i)
			}
		}
		if used[w.apps[0]] < 10 {
			t.Errorf("the first server got %d of the other client's 90 chats", used[w.apps[0]])
		}
	})
}

// servePages makes an app list models in Anthropic's form, ten on a page. Like Anthropic, it refuses a cursor that it does not know.
func (w *world) servePages(i int, models []string) {
	w.apps[i].handle(func(out http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/v1/models" {
			return
		}
		cursor := r.URL.Query().Get("after_id")
		start := slices.Index(models, cursor) + 1
		if cursor != "" && start == 0 {
			out.WriteHeader(http.StatusBadRequest)
			return
		}
		page := models[start:min(start+10, len(models))]
		_, _ = fmt.Fprintf(out, `{"data": [{"id": "%s"}], "has_more": %t, "first_id": %q, "last_id": %q}`,
			strings.Join(page, `"}, {"id": "`), start+10 < len(models), page[0], page[len(page)-1])
	})
}

func TestListsThatComeInPagesAreReadWhole(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		var models []string
		for i := range 25 {
			models = append(models, fmt.Sprint("m", i))
		}
		w.servePages(0, models[:12])
		w.servePages(1, models[:3])
		w.servePages(2, models[2:])
		for _, query := range []string{"", "limit=7"} {
			var listed []string
			for cursor, more := "", true; more && len(listed) < 100; {
				var page struct {
					Data    []struct{ ID string }
					HasMore bool   `json:"has_more"`
					LastID  string `json:"last_id"`
				}
				if err := json.Unmarshal([]byte(w.send(newUser(), get, "/v1/models?"+query+cursor).body), &page); err != nil {
					t.Fatal(err)
				}
				for _, model := range page.Data {
					listed = append(listed, model.ID)
				}
				cursor, more = "&after_id="+page.LastID, page.HasMore
			}
			if !slices.Equal(listed, models) {
				t.Errorf("with %q, the pages have %v", query, listed)
			}
		}
		w.wantModel("m24", http.StatusOK, 2)
	})
}

func TestLMStudiosOwnAPI(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		for i, keys := range [][]string{{"a", "b"}, {"c", "d"}, {"e"}} {
			l := rig.NewLLM(w.apps[i].address, 4, time.Millisecond)
			l.Models = keys
			list := fmt.Sprintf(`{"models": [{"type": "llm", "loaded_instances": [{"id": "instance%d"}], "key": "%s"}]}`, i, strings.Join(keys, `"}, {"key": "`))
			w.apps[i].handle(func(out http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/api/v1/models" {
					_, _ = io.WriteString(out, list)
				} else {
					l.ServeHTTP(out, r)
				}
			})
		}
		if list := w.send(newUser(), get, "/api/v1/models").body; strings.Count(list, `"key"`) != 5 {
			t.Errorf("the list is %s", list)
		}
		for range 10 {
			for model, home := range map[string]int{"b": 0, "instance1": 1, "e": 2} {
				body := fmt.Sprintf(`{"model": %q, "input": %q}`, model, newUser().name)
				if got := w.sendBody(newUser(), post, "/api/v1/chat", strings.NewReader(body)); got.app != w.apps[home] {
					t.Fatalf("%s got %+v", model, got)
				}
			}
			w.wantModel("d", http.StatusOK, 1)
			time.Sleep(2 * time.Second)
		}
		if got := w.sendBody(newUser(), post, "/api/v1/models/download", strings.NewReader(`{"model": "new"}`)); got.status != http.StatusOK {
			t.Errorf("the download of a new model got %d", got.status)
		}
	})
}

func TestAdaptersAndAliasesOfOneModelSpreadEvenly(t *testing.T) {
	for name, list := range map[string]string{
		"adapters": `{"id": "base", "root": "/m", "parent": null}, {"id": "x", "root": "/x", "parent": "base"}, {"id": "y", "root": "/y", "parent": "base"}`,
		"names":    `{"id": "base", "root": "/m"}, {"id": "x", "root": "/m"}, {"id": "y", "root": "/m"}`,
		"aliases":  `{"id": "base", "aliases": ["x", "y"]}`,
	} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			var servers []*rig.LLM
			for i := range w.apps {
				servers = append(servers, w.serveList(i, `{"data": [`+list+`]}`))
			}
			inParallel(12, 24, func(client, _ int) {
				w.ask(chat([]string{"x", "y", "base", "base", "base", "base"}[client%6], "", newUser().name))
			})
			for _, l := range servers {
				if got := l.Prompts.Load(); got < 80 || got > 112 {
					t.Errorf("%s: a server got %d of 288 prompts", name, got)
				}
			}
		})
	}
}

func TestSGLangsNameForAnAdapter(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		const base = `{"id": "org/base", "owned_by": "sglang"}`
		w.serveList(0, `{"data": [{"id": "other"}]}`)
		w.serveList(1, `{"data": [`+base+`]}`)
		w.serveList(2, `{"data": [`+base+`, {"id": "sql", "parent": "org/base", "owned_by": "sglang"}]}`)
		w.wantModel("org/base:sql", http.StatusOK, 2)
		w.wantModel("org/base:unlisted", http.StatusOK, 1, 2)
		w.wantModel("other:q8", http.StatusNotFound)
	})
}

func TestOllamasCommands(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		var bodies [3]atomic.Value
		var failing atomic.Bool
		for i, l := range w.serveModels("red:latest", "blue:latest", "red:latest") {
			w.apps[i].handle(func(out http.ResponseWriter, r *http.Request) {
				switch {
				case r.URL.Path == "/api/ps":
					_, _ = fmt.Fprintf(out, `{"models": [{"name": %q}]}`, l.Models[0])
				case r.Method == get:
					l.ServeHTTP(out, r)
				case failing.Load() && i == 2:
					out.WriteHeader(http.StatusInternalServerError)
				default:
					body, _ := io.ReadAll(r.Body)
					bodies[i].Store(string(body))
				}
			})
		}
		// send returns the status, and how many servers the request has reached.
		send := func(method, path, body string) (got reply, reached int) {
			got = w.sendBody(newUser(), method, path, strings.NewReader(body))
			for i := range bodies {
				if text, _ := bodies[i].Swap("").(string); text != "" {
					reached++
				}
			}
			return got, reached
		}
		wantParts(t, w.send(newUser(), get, "/api/ps").body, "red:latest", "blue:latest")
		for _, request := range []string{"POST /api/pull", "POST /api/push", "POST /api/create", "POST /api/copy", "DELETE /api/delete", "POST /api/blobs/sha256:0"} {
			method, path, _ := strings.Cut(request, " ")
			got, reached := send(method, path, `{"model": "red"}`)
			if got.status != http.StatusForbidden || reached > 0 {
				t.Errorf("%s got %d, and has reached %d servers", request, got.status, reached)
			}
			wantParts(t, got.body, `{"error":"`, "on the server itself")
		}
		for fields, want := range map[string]int{
			`"prompt": "", "keep_alive": "0s"`: 2, `"keep_alive": 0.0`: 2, `"messages": [], "keep_alive": 0`: 2,
			`"prompt": "hi", "keep_alive": 0`: 1, `"prompt": "", "keep_alive": "5m"`: 1, `"keep_alive": null`: 1,
		} {
			if got, reached := send(post, "/api/generate", `{"model": "red", `+fields+`}`); got.status != http.StatusOK || reached != want {
				t.Errorf("%s got %d, and has reached %d servers, want %d", fields, got.status, reached, want)
			}
		}
		failing.Store(true)
		if got, _ := send(post, "/api/generate", `{"model": "red", "keep_alive": 0}`); got.status != http.StatusInternalServerError {
			t.Errorf("a stop that one server has failed got %d", got.status)
		}

		w.config = strings.Replace(w.config, " APP1 APP2", "", 1)
		w.reload()
		if got, reached := send(post, "/api/pull", `{"model": "blue"}`); reached != 1 {
			t.Errorf("with one server, a pull got %d", got.status)
		}
	})
}
