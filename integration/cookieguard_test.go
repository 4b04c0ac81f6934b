package integration

import (
	"io"
	"maps"
	"net/http"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// startMirror starts an app that answers with the cookies that it got. The query names its response's header fields.
func startMirror(t *testing.T) string {
	app := &rig.Server{Address: rig.FreeAddress()}
	app.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("App", app.Address)
		maps.Copy(w.Header(), r.URL.Query())
		_, _ = io.WriteString(w, r.Header.Get("Cookie"))
	})
	must(t, app.Start())
	t.Cleanup(app.Kill)
	return app.Address
}

// ringCookieIn returns the pair of the cookie named lb that a reply sets, or "".
func ringCookieIn(reply rig.Reply) string {
	for _, line := range reply.Header["Set-Cookie"] {
		if pair, _, _ := strings.Cut(line, ";"); strings.HasPrefix(pair, "lb=") {
			return pair
		}
	}
	return ""
}

func TestLaterHandlersKeepTheCookieFromCachesAndBackends(t *testing.T) {
	t.Parallel()
	const policy = " {\nlb_policy consistent_ring browser lb\n"
	first, later := startPool(t, 1).addresses[0], "reverse_proxy "+startMirror(t)+"\n"
	ring := "reverse_proxy " + first + policy
	for name, c := range map[string]struct {
		site string
		// fails is set if the request ends in an error, whose response gets no cookie.
		fails bool
	}{
		"forward_auth":    {site: "forward_auth " + first + policy + "uri /\n}\n" + later},
		"handle_response": {site: ring + "handle_response {\n" + later + "}\n}"},
		"handle_errors":   {site: ring + "handle_response {\nerror 500\n}\n}\nhandle_errors {\n" + later + "}", fails: true},
	} {
		t.Run(name, func(t *testing.T) {
			p := startProxy(t, c.site)
			shared := p.get("/?Cache-Control=public,max-age=600")
			if got := ringCookieIn(shared); got != "" {
				t.Errorf("a response for shared caches sets %s", got)
			}
			if c.fails {
				return
			}
			login := p.get("/?Cache-Control=public,max-age=600&Set-Cookie=sid=1")
			wantIn(t, ringCookieIn(login), "lb=")
			wantIn(t, login.Header.Get("Cache-Control"), "private, max-age=600")
			wantIn(t, p.get("/").Header.Get("Cache-Control"), "private")
			if got := p.get("/", "Cookie", "sid=1; "+ringCookieIn(login)).Body; got != "sid=1" {
				t.Errorf("the later backend got the cookies %q", got)
			}
		})
	}
}

func TestASpareProxyDoesNotGetTheCookie(t *testing.T) {
	t.Parallel()
	app := startPool(t, 1).addresses[0]
	ring := func(upstream string) string {
		return "reverse_proxy " + upstream + " {\nlb_policy consistent_ring browser lb\n}\n"
	}
	spare := "handle_errors {\nreverse_proxy " + startMirror(t) + "\n}\n"
	p := startProxy(t, ring(app))
	cookies := "sid=1; " + ringCookieIn(p.get("/")) + "; attrs_lb=secure"
	for name, config := range map[string]string{
		"listed": p.Caddyfile("", ring(rig.FreeAddress())+spare),
		"named":  p.Caddyfile("", "invoke app\n"+spare) + "\n&(app) {\n" + ring(rig.FreeAddress()) + "}\n",
	} {
		if reply := p.load("text/caddyfile", config); reply.Status != http.StatusOK {
			t.Fatalf("%s: %s", name, reply.Body)
		}
		if got := p.get("/", "Cookie", cookies).Body; got != "sid=1" {
			t.Errorf("%s: the spare got the cookies %q", name, got)
		}
	}
}

func TestALaterRingStillFollowsTheCookie(t *testing.T) {
	t.Parallel()
	ring := startMirror(t) + " " + startMirror(t) + " " + startMirror(t) + " {\nlb_policy consistent_ring browser lb\n"
	p := startProxy(t, "forward_auth /guarded "+ring+"uri /\n}\nreverse_proxy "+ring+"}")
	for range 20 {
		login := p.get("/")
		reply := p.get("/guarded", "Cookie", "sid=1; "+ringCookieIn(login))
		if reply.Header.Get("App") != login.Header.Get("App") {
			t.Fatal("the user has moved")
		}
		if reply.Body != "sid=1" {
			t.Fatalf("the backend got the cookies %q", reply.Body)
		}
	}
}

func TestAnInterceptedResponseForSharedCachesGetsNoCookie(t *testing.T) {
	t.Parallel()
	p := startProxy(t, `intercept {
			handle_response {
				header /shared Cache-Control "public, max-age=600"
				respond ""
			}
		}
		reverse_proxy `+startMirror(t)+` {
			lb_policy consistent_ring browser lb
		}`)
	wantIn(t, ringCookieIn(p.get("/")), "lb=")
	if got := ringCookieIn(p.get("/shared")); got != "" {
		t.Errorf("a response for shared caches sets %s", got)
	}
}
