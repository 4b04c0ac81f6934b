package integration

import (
	"fmt"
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

const recipes, ownCookie = "../docs/recipes.md", "The app's own cookie"

// recipe returns the first block in a language after a heading, or after the start of a line, with real upstreams.
func recipe(t *testing.T, page, heading, language string, upstreams []string) string {
	t.Helper()
	text, err := os.ReadFile(page)
	must(t, err)
	if start := regexp.MustCompile(`(?m)^(#+ )?` + regexp.QuoteMeta(heading)).FindIndex(text); start != nil {
		for _, block := range codeBlock.FindAllStringSubmatch(string(text[start[0]:]), -1) {
			if block[1] == language {
				text := strings.ReplaceAll(block[2], "app1:8080 app2:8080 app3:8080", strings.Join(upstreams, " "))
				// A recipe with two pools has two upstreams in each.
				for i, name := range []string{"app1:8080", "app2:8080", "app1:9090", "app2:9090"}[:min(len(upstreams), 4)] {
					text = strings.ReplaceAll(text, name, upstreams[i])
				}
				return text
			}
		}
	}
	t.Fatalf("%s has no %s block after %q", page, language, heading)
	return ""
}

func TestRollingDeployRecipe(t *testing.T) {
	t.Parallel()
	for _, heading := range []string{"Any web app", ownCookie} {
		t.Run(heading, func(t *testing.T) {
			t.Parallel()
			rollingDeploy(t, heading)
		})
	}
}

func rollingDeploy(t *testing.T, heading string) {
	apps := startSessionApps(t, 3)
	p := startProxy(t, strings.NewReplacer("pin 24h", "pin 3s", "secret ", "pin 3s\nsecret ").Replace(recipe(t, recipes, heading, "caddyfile", apps.addresses)))
	caddy, bin := p.Command(), t.TempDir()
	must(t, os.Symlink(caddy.Path, filepath.Join(bin, "caddy")))
	// A deploy loses all sessions, as a restart does.
	must(t, os.WriteFile(filepath.Join(p.Dir, "deploy"), []byte("#!/bin/sh\ntouch \"deployed-$1\"\n"), 0o700))
	for _, app := range apps.all {
		app.Deployed.Store(new(filepath.Join(p.Dir, "deployed-"+app.Address)))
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
