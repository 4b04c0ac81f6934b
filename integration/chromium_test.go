package integration

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// webApp keeps its logins in memory. The query of /login has the attributes of its cookie.
func webApp() http.Handler {
	var sessions sync.Map
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		switch r.URL.Path {
		case "/login":
			id := rand.Text()
			sessions.Store(id, true)
			w.Header().Set("Set-Cookie", "sid="+id+"; "+strings.ReplaceAll(r.URL.RawQuery, "&", "; "))
		case "/slow":
			time.Sleep(100 * time.Millisecond)
		case "/frame":
			_, _ = fmt.Fprintf(w, `<iframe src=%q></iframe>`, r.URL.RawQuery)
		case "/form":
			_, _ = fmt.Fprintf(w, `<form method="post" action=%q><button>Go</button></form>`, r.URL.RawQuery)
		case "/me":
			_, known := sessions.Load(source.Cookie(r.Header, "sid"))
			_, _ = io.WriteString(w, map[bool]string{true: "ok", false: "logged out"}[known])
		}
	})
}

func serve(t *testing.T, handler http.Handler) string {
	server := &rig.Server{Address: rig.FreeAddress(), Handler: handler}
	must(t, server.Start())
	t.Cleanup(server.Kill)
	return server.Address
}

// chromium plays a scene through a front that ends HTTPS, and does not say so. With disguise, no two of
// its requests seem to be one browser's, so that nothing but the cookie can keep them together.
func (p *proxy) chromium(scene string, disguise bool) *exec.Cmd {
	front := httptest.NewUnstartedServer(&httputil.ReverseProxy{ErrorLog: log.New(io.Discard, "", 0), Rewrite: func(r *httputil.ProxyRequest) {
		r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = "http", p.Site, r.In.URL.RawQuery
		if disguise {
			r.Out.Header.Set("Accept-Language", rand.Text())
		}
	}})
	front.Config.ErrorLog = log.New(io.Discard, "", 0)
	front.StartTLS()
	p.t.Cleanup(front.Close)
	cmd := node(p.t, "apps/chromium.js", need(p.t, "chromium"), scene, portOf(front.Listener.Addr().String()), p.t.TempDir())
	cmd.Stderr = os.Stderr
	return cmd
}

func TestRealChromiumStaysLoggedIn(t *testing.T) {
	needApps(t)
	for _, scene := range []string{"subdomains", "frame", "signOn", "restart", "tabs"} {
		t.Run(scene, func(t *testing.T) {
			a := []string{serve(t, webApp()), serve(t, webApp()), serve(t, webApp())}
			output, err := startProxy(t, recipe(t, webAppsPage, webAppWithLogins, "caddyfile", a)).chromium(scene, scene != "tabs").Output()
			if err != nil || string(output) != strings.Repeat("ok\n", 8) {
				t.Errorf("%v: %q", err, output)
			}
		})
	}
}

func TestRealViteTabsOutliveADeploy(t *testing.T) {
	needApps(t)
	builds := map[string]string{"old": t.TempDir(), "new": t.TempDir()}
	for version, folder := range builds {
		cmd := node(t, "apps/node_modules/vite/bin/vite.js", "build", "apps/vite", "--outDir", folder)
		cmd.Env = append(os.Environ(), "VITE_VERSION="+version)
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
	}
	for _, withIndex := range []bool{false, true} {
		docker := startDocker(t, 0)
		serveBuild := func(version string) http.HandlerFunc {
			return func(w http.ResponseWriter, r *http.Request) {
				if _, err := os.Stat(builds[version] + r.URL.Path); err != nil && withIndex {
					r.URL.Path = "/"
				}
				w.Header().Set("Cache-Control", map[bool]string{true: "no-store", false: "max-age=31536000, immutable"}[r.URL.Path == "/"])
				http.FileServer(http.Dir(builds[version])).ServeHTTP(w, r)
			}
		}
		docker.up("blue", serveBuild("old"))
		p := startProxy(t, withOptions(docker.site(), recipe(t, deploys, "Apps with logins in a database", "text", nil)))
		cmd := p.chromium("vite", true)
		goOn, err := cmd.StdinPipe()
		must(t, err)
		output, err := cmd.StdoutPipe()
		must(t, err)
		must(t, cmd.Start())
		lines := bufio.NewReader(output)
		before, _ := lines.ReadString('\n')
		docker.up("green", serveBuild("new"))
		p.mustScript("caddy ring switch green --within 1h")
		_, _ = io.WriteString(goOn, "\n")
		after, _ := lines.ReadString('\n')
		if err := cmd.Wait(); err != nil || before+after != "old\nnew lazy-old new\n" {
			t.Errorf("with the index page %v: %q, %v", withIndex, before+after, err)
		}
	}
}
