package consistentring_test

import (
	"bytes"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// serveModels gives each app a list, whose names have spaces between them. Like llama-server, the apps answer to any name.
func (w *world) serveModels(lists ...string) []*rig.LLM {
	return w.serveLLMs(4, func(i int, l *rig.LLM) {
		l.Work = time.Millisecond
		if lists[i] != "" {
			l.Models = strings.Fields(lists[i])
		}
	})
}

// wantModel sends 20 new chats, and returns the last reply. All must get a status, and with 200 come from one of some apps.
func (w *world) wantModel(model string, status int, apps ...int) (got reply) {
	w.t.Helper()
	return w.wantModelAs(newUser(), model, status, apps...)
}

func (w *world) wantModelAs(u *user, model string, status int, apps ...int) (got reply) {
	w.t.Helper()
	for range 20 {
		got = w.askAs(u, chat(model, "", newUser().name))
		isRightApp := status != http.StatusOK
		for _, i := range apps {
			isRightApp = isRightApp || got.app == w.apps[i]
		}
		if got.status != status || !isRightApp {
			w.t.Fatalf("%s got %d from %q, want %d from one of the apps %v: %s", model, got.status, got.header.Get("App"), status, apps, got.body)
		}
	}
	return got
}

func (w *world) awaitWarningWith(parts ...string) {
	w.t.Helper()
	time.Sleep(6 * time.Second)
	wantParts(w.t, strings.Join(w.status().Warnings, "\n"), parts...)
}

func wantParts(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in %q", part, text)
		}
	}
}

// restartSaved lets the lists reach the disk, and then restarts.
func (w *world) restartSaved() {
	synctest.Wait()
	w.restart()
}

func (w *world) removeLastApp() { w.config = strings.Replace(w.config, " APP2", "", 1) }

func TestAModelWhoseServerIsOffGets503AfterARestart(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveModels("a", "a", "b")
		w.wantModel("b", http.StatusOK, 2)
		w.apps[2].set(refusing)
		w.wantModel("b", http.StatusServiceUnavailable)
		w.restartSaved()
		refusal := w.wantModel("b", http.StatusServiceUnavailable)
		if strings.Contains(refusal.body, ".invalid") {
			t.Errorf("the refusal has an address: %s", refusal.body)
		}
		w.awaitWarningWith(`"b" get 503`, w.apps[2].address)
		w.wantModel("a", http.StatusOK, 0, 1)
		w.wantModel("typo", http.StatusNotFound)

		// A server that stays in the pool is remembered for longer than one that has left.
		time.Sleep(25 * time.Hour)
		w.restartSaved()
		w.wantModel("b", http.StatusServiceUnavailable)

		w.serveModels("a", "a", "c")
		w.apps[2].set(none)
		time.Sleep(time.Second)
		w.wantModel("b", http.StatusNotFound)
		w.wantModel("c", http.StatusOK, 2)
	})
}

func TestAModelWhoseServerHasLeftGets503ForADay(t *testing.T) {
	for name, leave := range map[string]func(*world){"reload": (*world).reload, "restart": (*world).restartSaved} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, byPrompt, func(t *testing.T, w *world) {
				w.serveModels("a", "a", "b")
				w.wantModel("b", http.StatusOK, 2)
				w.removeLastApp()
				leave(w)
				w.wantModel("b", http.StatusServiceUnavailable)
				w.wantModel("any", http.StatusOK, 0, 1)
				time.Sleep(23 * time.Hour)
				w.restartSaved()
				w.wantModel("b", http.StatusServiceUnavailable)
				time.Sleep(2 * time.Hour)
				w.wantModel("b", http.StatusOK, 0, 1)
				if warnings := w.status().Warnings; len(warnings) > 0 {
					t.Errorf("status still warns: %q", warnings)
				}
			})
		})
	}
}

func TestAServerThatReturnsWithAnotherModelDoesNotAnswerForItsOldOne(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveModels("a", "a", "b")
		w.wantModel("b", http.StatusOK, 2)
		w.apps[2].set(refusing)
		w.wantModel("b", http.StatusServiceUnavailable)
		w.serveModels("a", "a", "c")
		w.apps[2].set(none)
		w.wantModel("b", http.StatusNotFound)
	})
}

func TestAnUnlistedNameWaitsForEveryServersFirstList(t *testing.T) {
	for _, f := range []fault{refusing, gateway, frozen, dropping} {
		t.Run(string(f), func(t *testing.T) {
			inWorld(t, byPrompt, func(t *testing.T, w *world) {
				w.serveModels("a", "a", "b")
				w.apps[2].set(f)
				w.wantModel("b", http.StatusServiceUnavailable)
				w.awaitWarningWith("yet to give its list", w.apps[2].address)
				time.Sleep(time.Minute)
				w.wantModel("b", http.StatusServiceUnavailable)
				w.drain(cluster.Order{Names: []string{w.apps[2].address}})
				w.wantModel("any", http.StatusOK, 0, 1)
			})
		})
	}
}

func TestAModelIsFoundOnAServerWithASlowList(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		slow := w.serveModels("a", "a", "b")[2]
		w.apps[2].handle(withSlowGets(slow, 2*time.Second))
		w.wantModel("b", http.StatusOK, 2)
	})
}

func withSlowGets(l *rig.LLM, delay time.Duration) http.HandlerFunc {
	return func(out http.ResponseWriter, r *http.Request) {
		if r.Method == get {
			time.Sleep(delay)
		}
		l.ServeHTTP(out, r)
	}
}

func TestAnyNameWorksOnEqualServers(t *testing.T) {
	for name, change := range map[string]func(*world){
		"one is down": func(w *world) { w.apps[2].set(refusing) },
		"one is down at a restart": func(w *world) {
			w.apps[2].set(refusing)
			w.restartSaved()
		},
		"one has left": func(w *world) {
			w.removeLastApp()
			w.reload()
		},
		"a drained one has another file": func(w *world) {
			w.drain(cluster.Order{Names: []string{w.apps[2].address}})
			w.serveModels("v1", "v1", "v2")
		},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, byPrompt, func(t *testing.T, w *world) {
				w.serveModels("v1", "v1", "v1")
				w.wantModel("gpt-4", http.StatusOK, 0, 1, 2)
				change(w)
				for range 3 {
					w.wantModel("gpt-4", http.StatusOK, 0, 1)
					time.Sleep(20 * time.Second)
				}
			})
		})
	}
}

func TestAnyNameWorksWhileAServerJoins(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		joiner, whole := w.serveModels("v1", "v1", "v1")[2], w.config
		w.removeLastApp()
		w.reload()
		w.wantModel("gpt-4", http.StatusOK, 0, 1)
		joiner.Fault.Store(http.StatusServiceUnavailable)
		w.config = whole
		w.reload()
		w.wantModel("gpt-4", http.StatusOK, 0, 1)
		w.restartSaved()
		w.wantModel("gpt-4", http.StatusOK, 0, 1)
		joiner.Fault.Store(0)
		time.Sleep(time.Second)
		w.wantModel("gpt-4", http.StatusOK, 0, 1, 2)
		w.wantModel("gpt-4", http.StatusOK, 0, 1, 2)
		if joiner.Prompts.Load() == 0 {
			t.Error("the new server gets no prompt")
		}
	})
}

func TestAnyNameWorksBesideACanaryWithAnotherFile(t *testing.T) {
	inWorld(t, byPrompt+" {\nversion canary 50% APP2\n}", func(t *testing.T, w *world) {
		canary := w.serveModels("v1", "v1", "v2")[2]
		w.wantModel("gpt-4", http.StatusOK, 0, 1, 2)
		if canary.Prompts.Load() == 0 {
			t.Error("the canary gets no prompt")
		}
		w.apps[2].set(refusing)
		w.wantModel("gpt-4", http.StatusOK, 0, 1)
		w.restartSaved()
		w.wantModel("gpt-4", http.StatusOK, 0, 1)
	})
}

func TestAnUnlistedNameGoesToAServerWithNoList(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveModels("a", "b", "")
		w.wantModel("other", http.StatusOK, 2)
		w.wantModel("a", http.StatusOK, 0, 2)
	})
}

func TestAMistypedModelGets404InItsAPIsForm(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		servers := w.serveModels("a", "a", "b")
		u := newUser()
		for path, form := range map[string]string{
			chatPath:                              `{"error":{"code":"model_not_found","message":"`,
			"/v1/messages":                        `"type":"not_found_error"},"type":"error"}`,
			"/api/chat":                           `{"error":"The model`,
			"/v1beta/models/typo:generateContent": `"status":"NOT_FOUND"`,
		} {
			got := w.sendBody(u, post, path, strings.NewReader(chat("typo", "", "hi")))
			if got.status != http.StatusNotFound || strings.Contains(got.body, ".invalid") {
				t.Errorf("%s got %d: %s", path, got.status, got.body)
			}
			wantParts(t, got.body, form, "typo", "a, b", "--alias")
		}
		w.wantModelAs(u, "typo", http.StatusNotFound)
		if questions := servers[0].Questions.Load(); questions > 2 {
			t.Errorf("a server was asked %d questions for one name", questions)
		}
		w.awaitWarningWith(`"typo" get 404`, w.apps[2].address)
	})
}

func TestANewModelIsFoundAtOnce(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveModels("a", "a", "a")
		w.wantModel("a", http.StatusOK, 0, 1, 2)
		w.serveModels("a", "a new", "a")
		w.wantModel("new", http.StatusOK, 1)
	})
}

func TestAWrongKeyGetsTheServersAnswerAndNoNames(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveLLMs(4, twoModels)
		w.wantModelAs(withKey("right"), "typo", http.StatusNotFound)
		if got := w.wantModelAs(withKey("wrong"), "typo", http.StatusUnauthorized); got.body != "" {
			t.Errorf("a wrong key is told %q", got.body)
		}
		synctest.Wait()
		saved, err := os.ReadFile(listsFile())
		if err != nil || bytes.Contains(saved, []byte("right")) {
			t.Errorf("the file has %s: %v", saved, err)
		}
	})
}

func listsFile() string {
	return filepath.Join(caddy.AppDataDir(), "consistent_ring", "models", "default.json")
}

func TestListsThatDependOnTheKeyMisleadNoOtherClient(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		lists := map[string][]string{"Bearer ann": {"shared anns", "x", "x"}, "Bearer bob": {"x", "shared", "bobs"}}
		for i, a := range w.apps {
			a.handle(func(out http.ResponseWriter, r *http.Request) {
				l := rig.NewLLM(a.address, 1, time.Millisecond)
				l.Models = strings.Fields(lists[r.Header.Get("Authorization")][i])
				l.ServeHTTP(out, r)
			})
		}
		for range 5 {
			w.wantModelAs(withKey("ann"), "shared", http.StatusOK, 0)
			w.wantModelAs(withKey("bob"), "shared", http.StatusOK, 1)
			w.wantModelAs(withKey("ann"), "anns", http.StatusOK, 0)
			w.wantModelAs(withKey("bob"), "bobs", http.StatusOK, 2)
			time.Sleep(2 * time.Second)
		}
		if got := w.wantModelAs(withKey("ann"), "typo", http.StatusNotFound); strings.Contains(got.body, "bobs") {
			t.Errorf("a refusal names another client's model: %s", got.body)
		}
	})
}

func TestAnOddPathMisleadsNoOtherClient(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveModels("a", "a", "b")
		w.sendBody(newUser(), post, "/odd"+chatPath, strings.NewReader(chat("b", "", "hi")))
		w.wantModel("b", http.StatusOK, 2)
		w.sendBody(newUser(), post, "/other"+chatPath, strings.NewReader(chat("b", "", "hi")))
		w.wantModel("typo", http.StatusNotFound)
	})
}

func formWith(fields ...string) (contentType, body string) {
	var text strings.Builder
	form := multipart.NewWriter(&text)
	for i := 0; i < len(fields); i += 2 {
		_ = form.WriteField(fields[i], fields[i+1])
	}
	_ = form.Close()
	return form.FormDataContentType(), text.String()
}

func TestTheModelIsFoundWhereverARequestNamesIt(t *testing.T) {
	audio := strings.Repeat("RIFF\x00\r\n--", 30_000)
	firstType, first := formWith("model", "b", "file", audio)
	lastType, last := formWith("file", audio, "model", "b")
	const embedding = `{"input": "hi", "model": "b"}`
	for name, c := range map[string]struct{ method, path, contentType, body string }{
		"a form":            {post, "/v1/audio/transcriptions", firstType, first},
		"after a file":      {post, "/v1/audio/transcriptions", lastType, last},
		"an encoded form":   {post, "/v1/audio/speech", "application/x-www-form-urlencoded", "input=" + strings.Repeat("model=a", 9000) + "&model=%62&voice=v"},
		"a GET's query":     {get, "/props?model=b", "", ""},
		"a POST's query":    {post, "/completion?model=b", "application/json", `{"prompt": "hi"}`},
		"a byte-order mark": {post, "/v1/embeddings", "application/json", "\xef\xbb\xbf" + embedding},
		"octet-stream":      {post, "/v1/embeddings", "application/octet-stream", embedding},
		"a rerank":          {post, "/v1/rerank", "application/octet-stream", `{"query": "q", "model": "b"}`},
		"Ollama's name":     {post, "/api/show", "application/json", `{"model": "", "name": "library/B:latest"}`},
	} {
		inWorld(t, byPrompt, func(t *testing.T, w *world) {
			servers := w.serveModels("a", "a", "b")
			w.apps[2].handle(func(out http.ResponseWriter, r *http.Request) {
				if r.Method == post {
					_, _ = io.Copy(out, r.Body)
				} else {
					servers[2].ServeHTTP(out, r)
				}
			})
			for range 20 {
				got := w.sendBody(&user{header: http.Header{"Content-Type": {c.contentType}}}, c.method, c.path, strings.NewReader(c.body))
				if got.app != w.apps[2] || c.method == post && got.body != c.body {
					t.Fatalf("%s: the status is %d, from %q, with %d of %d bytes", name, got.status, got.header.Get("App"), len(got.body), len(c.body))
				}
			}
		})
	}
}

func TestAModelPastMaxBodyIsRefusedOnlyWhereItMatters(t *testing.T) {
	for last, want := range map[string]int{"a": http.StatusOK, "b": http.StatusRequestEntityTooLarge} {
		inWorld(t, byPrompt+" {\nmax_body 64KiB\n}", func(t *testing.T, w *world) {
			w.serveModels("a", "a", last)
			if got := w.ask(chat(last, "", strings.Repeat("More. ", 20_000))); got.status != want {
				t.Errorf("beside a server with %s, the status is %d, want %d", last, got.status, want)
			}
		})
	}
}

func TestAPinnedUserWhoChangesTheModelGetsThatModel(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring {\nkey header X-Key\nkey prompt\npin\n}", func(t *testing.T, w *world) {
		w.serveModels("a", "a", "b")
		u := newUser()
		home := w.wantModelAs(u, "a", http.StatusOK, 0, 1).app
		w.wantModelAs(u, "b", http.StatusOK, 2)
		if w.askAs(u, chat("a", "", "hi")).app != home {
			t.Error("the pin has moved")
		}
	})
}

func TestAKnownModelDoesNotWaitForARefresh(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		var lists atomic.Int32
		for i, l := range w.serveModels("a", "a", "b") {
			w.apps[i].handle(func(out http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/v1/models" {
					lists.Add(1)
					time.Sleep(400 * time.Millisecond)
				}
				l.ServeHTTP(out, r)
			})
		}
		timeOf := func(key string) time.Duration {
			start := time.Now()
			w.askAs(withKey(key), chat("a", "", newUser().name))
			return time.Since(start)
		}
		const clients = 10
		for i := range clients {
			timeOf(fmt.Sprint(i))
		}
		lists.Store(0)
		for i := range 300 {
			if took := timeOf(fmt.Sprint(i % clients)); took > time.Millisecond {
				t.Fatalf("request %d took %v", i, took)
			}
			time.Sleep(100 * time.Millisecond)
		}
		if asked := lists.Load(); asked < 3*7 || asked > 3*11 {
			t.Errorf("three servers were asked %d times in 30s", asked)
		}
		if took := timeOf("new"); took > time.Millisecond {
			t.Errorf("a new key took %v, though all keys get the same list", took)
		}
		time.Sleep(11 * time.Second)
		if took := timeOf("0"); took < 400*time.Millisecond {
			t.Errorf("a request took %v, so it has not waited for a fresh list", took)
		}
	})
}

func TestListsThatCannotBeReadOrSavedFailNoRequest(t *testing.T) {
	inWorld(t, byPrompt, func(t *testing.T, w *world) {
		w.serveModels("a", "a", "b")
		if err := os.MkdirAll(listsFile(), 0o700); err != nil {
			t.Fatal(err)
		}
		w.restartSaved()
		w.wantModel("b", http.StatusOK, 2)
		w.awaitWarningWith("cannot be saved")
		if err := os.Remove(listsFile()); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		if _, err := os.Stat(listsFile()); err != nil || len(w.status().Warnings) > 0 {
			t.Errorf("once it can be written, the file gives %v, and status warns of %q", err, w.status().Warnings)
		}
	})
}

func TestModelsAndSlotsOfServersFromDNS(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.serveLLMs(1, func(i int, l *rig.LLM) { l.Models = []string{fmt.Sprint("m", i/2)} })
		d.up("app", 0, d.apps[:3]...)
		d.serve(byPrompt + " {\nslots app.test:8080 3\n}")
		d.wantModel("m1", http.StatusOK, 2)
		for _, m := range d.status().Members {
			if m.Prompts.Slots != 3 {
				t.Errorf("%s has %d slots", m.Upstream, m.Prompts.Slots)
			}
		}
		d.down(d.apps[2])
		time.Sleep(5 * time.Minute)
		d.wantModel("m1", http.StatusServiceUnavailable)
		d.restartSaved()
		d.wantModel("m1", http.StatusServiceUnavailable)
		d.wantModel("any", http.StatusOK, 0, 1)
		d.up("app", 0, d.apps[3])
		time.Sleep(2 * time.Minute)
		d.wantModel("m1", http.StatusOK, 3)
	})
}
