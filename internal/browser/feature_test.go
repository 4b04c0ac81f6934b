package browser_test

import (
	"crypto/rand"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

const cookieName = "ring"

// signedWith configures a ring with the browser source, whose pins do not outlast the process.
// Each address in retired gets no new users.
func signedWith(secret string, retired ...string) func(*fakeproxy.Config) {
	return func(c *fakeproxy.Config) {
		c.SetSources(source.Source{Source: "browser", Name: cookieName})
		c.Placement.Weight = map[string]float64{}
		for _, address := range retired {
			c.Placement.Weight[address] = 0
		}
		options := keeper.Options{Idle: time.Hour, Max: 1000, Hold: 10 * time.Second, Cookie: cookieName, Secret: secret}
		options.Store = "memory"
		newUpstream := func(dial string) backend.Upstream { return &fakeproxy.Backend{Address: dial} }
		sessions := session.New(session.Config{Options: options, CountsOnly: true}, c.Sources, newUpstream, &c.Definition)
		c.Read = browser.New(sessions, cookie.Options{Name: cookieName}, 0, &c.Definition).Reader(c.Read)
	}
}

// user is a client that keeps the ring's cookie.
type user struct{ cookie string }

func (u *user) visit(ring *fakeproxy.Ring) *fakeproxy.Call {
	r := fakeproxy.Get("")
	if u.cookie != "" {
		r.AddCookie(&http.Cookie{Name: cookieName, Value: u.cookie})
	}
	call := ring.Do(r)
	if value := cookieIn(call); value != "" {
		u.cookie = value
	}
	return call
}

// cookieIn returns the value that a response gives the ring's cookie, or "".
func cookieIn(call *fakeproxy.Call) string {
	for _, line := range call.Header["Set-Cookie"] {
		if c, err := http.ParseSetCookie(line); err == nil && c.Name == cookieName {
			return c.Value
		}
	}
	return ""
}

func inBrowserRing(t *testing.T, test func(*testing.T, *fakeproxy.Process, []*fakeproxy.Backend)) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = signedWith("secret")
		test(t, p, fakeproxy.Backends("a:1", "b:1", "c:1"))
	})
}

func TestTheCookieAloneLeadsBackAfterARestartIfItsSignatureHolds(t *testing.T) {
	for secret, wantsHome := range map[string]bool{"secret": true, "another": false} {
		inBrowserRing(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
			var u user
			home := u.visit(p.Load(backends...)).From
			p.Stop()
			p.Configure = signedWith(secret, home)
			if got := u.visit(p.Load(backends...)).From; (got == home) != wantsHome {
				t.Errorf("with the secret %q, a user of %s went to %q", secret, home, got)
			}
		})
	}
}

func TestAReturningUserOutlastsANewSecret(t *testing.T) {
	inBrowserRing(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		var u user
		ring := p.Load(backends...)
		home := u.visit(ring).From
		u.visit(ring)
		p.Configure = signedWith("another", home)
		call := u.visit(p.Load(backends...))
		if call.From != home {
			t.Errorf("a user of %s went to %q", home, call.From)
		}
		if cookieIn(call) == "" {
			t.Error("the user got no cookie with the new signature")
		}
	})
}

func TestAUserWhoHasMovedGetsANewCookieAndStays(t *testing.T) {
	inBrowserRing(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		var u user
		u.visit(p.Load(backends[0]))
		u.visit(p.Load(backends[1]))
		p.Stop()
		if got := u.visit(p.Load(backends...)).From; got != backends[1].Address {
			t.Errorf("a user who had moved to %s went to %q", backends[1], got)
		}
	})
}

func TestOnlyBrowsersWhoseCookieComesBackAreCounted(t *testing.T) {
	inBrowserRing(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		ring := p.Load(backends...)
		for range 10 {
			new(user).visit(ring)
		}
		var u user
		for range 3 {
			u.visit(ring)
		}
		if got := p.Status().Pins.Made; got != 1 {
			t.Errorf("%d users are counted, want 1", got)
		}
	})
}

func TestTheBackendGetsOnlyTheAppsCookies(t *testing.T) {
	inBrowserRing(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		var u user
		ring := p.Load(backends[0])
		u.visit(ring)
		var got string
		backends[0].Handler = func(_ http.ResponseWriter, r *http.Request) { got = r.Header.Get("Cookie") }
		r := fakeproxy.Get("")
		r.Header.Set("Cookie", "first=1; "+cookieName+"="+u.cookie+"; last=2")
		ring.Do(r)
		if want := "first=1; last=2"; got != want {
			t.Errorf("the backend got %q, want %q", got, want)
		}
	})
}

func TestWhichResponsesGiveANewcomerTheCookie(t *testing.T) {
	for name, c := range map[string]struct {
		status int
		header http.Header
		want   bool
	}{
		"a page":                          {http.StatusOK, nil, true},
		"a file that caches may share":    {http.StatusOK, http.Header{"Cache-Control": {"public, max-age=60"}}, false},
		"a shared page with a session":    {http.StatusOK, http.Header{"Cache-Control": {"public, max-age=60"}, "Set-Cookie": {"sid=1"}}, true},
		"a gateway error":                 {http.StatusBadGateway, nil, false},
		"a server error":                  {http.StatusInternalServerError, nil, false},
		"a server error with its session": {http.StatusInternalServerError, http.Header{"Set-Cookie": {"sid=1"}}, true},
	} {
		t.Run(name, func(t *testing.T) {
			inBrowserRing(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
				backends[0].Handler = func(w http.ResponseWriter, _ *http.Request) {
					for field := range c.header {
						w.Header().Set(field, c.header.Get(field))
					}
					w.WriteHeader(c.status)
				}
				call := new(user).visit(p.Load(backends[0]))
				if got := cookieIn(call) != ""; got != c.want {
					t.Errorf("the response has the cookie: %v", got)
				}
				control := strings.Join(call.Header["Cache-Control"], ", ")
				if isPrivate := strings.Contains(control, "private"); isPrivate != c.want {
					t.Errorf("Cache-Control is %q", control)
				}
			})
		})
	}
}

func TestTheFirstRequestsOfOneBrowserReachOneBackend(t *testing.T) {
	inBrowserRing(t, func(t *testing.T, p *fakeproxy.Process, backends []*fakeproxy.Backend) {
		ring := p.Load(backends...)
		// Groups of requests outlast a test, so this browser must be like no earlier one.
		agent := "Mozilla/5.0 " + rand.Text()
		reached := map[string]int{}
		for range 10 {
			r := fakeproxy.Get("")
			r.Header.Set("User-Agent", agent)
			call := ring.Open(r)
			defer call.Finish()
			reached[call.From]++
		}
		if len(reached) != 1 {
			t.Errorf("the requests went to %v", reached)
		}
	})
}
