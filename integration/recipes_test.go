package integration

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const recipes = "../docs/recipes.md"

// recipe returns the first block in a language after a heading, or after the start of a line, with real upstreams.
func recipe(t *testing.T, page, heading, language string, upstreams []string) string {
	t.Helper()
	text, err := os.ReadFile(page)
	must(t, err)
	if start := regexp.MustCompile(`(?m)^(#+ )?` + regexp.QuoteMeta(heading)).FindIndex(text); start != nil {
		for _, block := range codeBlock.FindAllStringSubmatch(string(text[start[0]:]), -1) {
			if block[1] == language {
				return strings.ReplaceAll(block[2], "app1:8080 app2:8080 app3:8080", strings.Join(upstreams, " "))
			}
		}
	}
	t.Fatalf("%s has no %s block after %q", page, language, heading)
	return ""
}

func TestCookiePolicyRecipe(t *testing.T) {
	t.Parallel()
	a, p := startPool(t, 3).addresses, newProxy(t)
	p.Env = []string{"COOKIE_SECRET=test"}
	p.start(recipe(t, recipes, "A cookie from the proxy", "caddyfile", a))
	first := p.get("/")
	cookie, _, _ := strings.Cut(first.Header.Get("Set-Cookie"), ";")
	p.ring("drain", first.Body)
	if old, fresh := p.where("/", "Cookie", cookie), p.where("/"); old != first.Body || fresh == first.Body {
		t.Errorf("after the drain of %s, its user went to %s and a newcomer to %s", first.Body, old, fresh)
	}
}

func TestRollingDeployRecipe(t *testing.T) {
	t.Parallel()
	apps := startSessionApps(t, 3)
	p := startProxy(t, strings.Replace(recipe(t, recipes, "Logins", "caddyfile", apps.addresses), "pin 24h", "pin 3s", 1))
	caddy, bin := p.Command(), t.TempDir()
	must(t, os.Symlink(caddy.Path, filepath.Join(bin, "caddy")))
	// A deploy loses all sessions, as a restart does.
	must(t, os.WriteFile(filepath.Join(p.Dir, "deploy"), []byte("#!/bin/sh\ntouch \"deployed-$1\"\n"), 0o700))
	for _, app := range apps.all {
		app.deployed.Store(new(filepath.Join(p.Dir, "deployed-"+app.Address)))
	}
	script := exec.CommandContext(t.Context(), "sh", "-ec", recipe(t, recipes, "A rolling deploy", "sh", apps.addresses))
	script.Dir, script.Env = p.Dir, slices.Concat(caddy.Env, []string{"PATH=" + bin + ":" + os.Getenv("PATH")})
	visitors, output := p.logIn(30), make(chan string, 1)
	go func() {
		text, err := script.CombinedOutput()
		output <- fmt.Sprint(string(text), err)
	}()
	// Each user stays for about half a second.
	for deadline := time.Now().Add(2 * time.Minute); len(output) == 0 && time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		visitors = append(visitors[3:], p.logIn(3)...)
		p.wantLoggedIn(visitors)
	}
	if wantIn(t, <-output, " pinned", "<nil>"); len(p.logged(joined)) != 3 {
		t.Errorf("logged %+v", p.logged(left, joined))
	}
}

func TestCacheRecipePurgesUnderLoad(t *testing.T) {
	t.Parallel()
	var version, waiting atomic.Int32
	gate := make(chan struct{})
	origin := &rig.Server{Address: rig.FreeAddress(), Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		waiting.Add(1)
		<-gate
		w.Header().Set("Cache-Control", "max-age=3600")
		_, _ = fmt.Fprint(w, version.Load())
	})}
	must(t, origin.Start())
	t.Cleanup(origin.Kill)
	var caches []string
	for range 3 {
		caches = append(caches, startPeer(t, rig.Varnish, fmt.Sprintf("vcl 4.1;\nbackend origin { .host = %q; }\n", origin.Address)+recipe(t, recipes, "A cache tier", "vcl", nil)))
	}
	p := startProxy(t, recipe(t, recipes, "A cache tier", "caddyfile", caches))
	// With one owner for all five URLs, their readers are sure to pass its cap.
	var paths []string
	for n := 0; len(paths) < 5; n++ {
		if path := fmt.Sprint("/page/", n); p.lookUp("cache", path).Owner == caches[0] {
			paths = append(paths, path)
		}
	}
	send := func(method, address string, url int, headers ...string) rig.Reply {
		request, _ := http.NewRequest(method, "http://"+address+paths[url%5], nil)
		if request.Host = p.Site; headers != nil {
			request.Header.Set(headers[0], headers[1])
		}
		reply, err := rig.Fetch(p.client, request)
		if err != nil || reply.Status != http.StatusOK {
			t.Errorf("%s of %d: status %d, %v", method, url, reply.Status, err)
		}
		return reply
	}
	go func() {
		// Readers pile up behind a cold URL until all have been routed.
		for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline) && p.statuses()[0].Requests.Total+p.statuses()[1].Requests.Total < 200; {
			time.Sleep(20 * time.Millisecond)
		}
		close(gate)
	}()
	atOnce(200, func(i int) { send(http.MethodGet, p.Site, i) })
	if waiting.Load() <= 5 {
		t.Fatal("no reader overflowed")
	}
	version.Add(1)
	atOnce(200, func(i int) {
		if i >= 100 && i < 105 {
			send("PURGE", p.Site, i)
		} else {
			send(http.MethodGet, p.Site, i)
		}
	})
	for url := range 5 {
		if again := send(http.MethodGet, p.Site, url); again.Body != "1" || !strings.Contains(send(http.MethodGet, p.Site, url).Header.Get("X-Varnish"), " ") {
			t.Errorf("page %d is stale or not cached: %+v", url, again)
		}
		for _, cache := range caches {
			if send(http.MethodGet, cache, url, "X-Ring-Reason", "owner").Body != "1" {
				t.Errorf("%s has a stale copy of page %d", cache, url)
			}
		}
	}
}

func TestLLMRecipeKeepsChatsAndSpreadsThoseThatOpenAlike(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	p := startProxy(t, recipe(t, recipes, "LLM servers", "caddyfile", backends.addresses))
	chat := func(opening string, turns int) string {
		return fmt.Sprintf(`{"messages": [{"role": "system", "content": "Turn %d"}, {"role": "user", "content": %q}%s], "model": "m"}`,
			turns, opening, strings.Repeat(`, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}`, turns))
	}
	var turns [3]placement
	for turn := range turns {
		for i := range 40 {
			turns[turn] = append(turns[turn], p.post("/v1/chat/completions", chat(keyName(i), turn)).Body)
		}
		wantSame(t, turns[0], turns[turn])
	}
	for held := range 12 {
		go func() {
			if response, err := p.client.Post("http://"+p.Site+"/hold", "application/json", strings.NewReader(chat("Hello", 0))); err == nil {
				_ = response.Body.Close()
			}
		}()
		eventually(t, "the request is held", func() bool { return backends.held() > held })
	}
	if len(turns[0].counts()) != 3 || slices.ContainsFunc(backends.backends, func(b *backend) bool { return b.held.Load() > 7 }) {
		t.Errorf("chats went to %v, and members are %+v", turns[0].counts(), p.status().Members)
	}
	backends.release()
}

func TestResponsesRecipe(t *testing.T) {
	t.Parallel()
	var a []string
	var issued atomic.Int32
	for range 3 {
		address := rig.FreeAddress()
		server := &rig.Server{Address: address, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			var request struct {
				Previous string `json:"previous_response_id"`
				Stream   bool
			}
			if json.NewDecoder(r.Body).Decode(&request) != nil || request.Previous != "" && !strings.HasSuffix(request.Previous, address) {
				w.WriteHeader(http.StatusNotFound)
			}
			answer := fmt.Sprintf(`{"previous_response_id": %q, "id": "resp_%d_%s"}`, request.Previous, issued.Add(1), address)
			if request.Stream {
				w.Header().Set("Content-Type", "text/event-stream")
				answer = "event: response.created\ndata: " + answer + "\n\n"
			}
			_, _ = io.WriteString(w, answer)
		})}
		must(t, server.Start())
		t.Cleanup(server.Kill)
		a = append(a, address)
	}
	p := startProxy(t, recipe(t, recipes, "The Responses API", "caddyfile", a))
	for chat := range 30 {
		previous := "null"
		for range 4 {
			answer := p.post("/v1/responses", fmt.Sprintf(`{"input": "Go on.", "stream": %v, "previous_response_id": %s}`, chat%2 == 0, previous)).Body
			_, previous, _ = strings.Cut(answer[:strings.LastIndex(answer, "}")], ` "id": `)
		}
	}
	if pinned := p.status().Requests.Outcomes["pinned"]; pinned != 90 {
		t.Errorf("%d of 90 follow-ups went by a pin", pinned)
	}
}
