package integration

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func anyWebApp(t *testing.T, upstreams []string) string {
	return recipe(t, webAppsPage, webAppWithLogins, "caddyfile", upstreams)
}

func TestCaddysThatShareNothingKeepBrowsersThroughEveryChange(t *testing.T) {
	t.Parallel()
	a := startSessionApps(t, 4).addresses
	site := func(upstreams []string) string { return withOptions(anyWebApp(t, upstreams), "pin {\nhold 1m\n}") }
	f := fleet{startProxy(t, site(a[:3])), startProxy(t, site(a[:3])), startProxy(t, site(a[:3]))}
	front := startFront(t, f)
	door := front.entrance(t)
	visitors := door.logIn(60)

	// The first Caddy to have the new backend gives it users, whose requests reach the others too.
	f[0].reload(site(a))
	early, statuses := f[0].logIn(40), make(chan map[int]int)
	go func() { statuses <- f[1].entrance().visit(early, "/me") }()
	f[2].reload(site(a))
	f[1].reload(site(a))
	if its, _ := usersOf(a[3], early); (<-statuses)[http.StatusOK] != len(early) || its == nil {
		t.Fatalf("some have lost their way, of the %d users of the new backend", len(its))
	}

	for _, p := range f {
		p.ring("drain", a[0])
	}
	visitors = slices.Concat(visitors, early, door.logIn(30))
	front.use(f[1:])
	f[0].Kill()
	f[0] = startProxy(t, site(a))
	front.use(f)
	door.wantLoggedIn(visitors)

	its, others := usersOf(a[0], visitors)
	f[1].ring("drain", a[0], "--now")
	for _, v := range its {
		heir := v.Get(f[1].client, f[1].Site, "/me").Body
		for _, p := range f {
			if served := v.Get(p.client, p.Site, "/me").Body; served != heir || heir == a[0] {
				t.Fatalf("a user has gone to %s, and then to %s", heir, served)
			}
		}
	}
	door.wantLoggedIn(others)
	for _, p := range f {
		if text := p.ring("status", "--json"); strings.Contains(text, ringSecret) || p.status().Warnings != nil {
			t.Error(text)
		}
	}
}

func TestANewMemberInDNSWaitsForTheOtherCaddysAnswers(t *testing.T) {
	t.Parallel()
	a, names, cached := startSessionApps(t, 3).addresses, startResolver(t), startResolver(t)
	names.set("app.test", a[:2]...)
	cached.set("app.test", a[:2]...)
	f := fleet{startProxy(t, names.dynamic(anyWebApp(t, a), a)), startProxy(t, cached.dynamic(anyWebApp(t, a), a))}
	f[0].wantLoggedIn(f[1].logIn(5))
	names.set("app.test", a...)
	f[0].awaitMembers(a...)
	// That is many times the refresh.
	time.Sleep(time.Second)
	f[1].wantLoggedIn(f[0].logIn(30))
	if awaits := memberOf(f[0].status(), target(a[2])).Awaits; len(awaits) != 1 {
		t.Errorf("the new member awaits %q", awaits)
	}
}

func TestAnAnswerCarriesOneCookieWithItsAttributes(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	backends.backends[0].Kill()
	p := startProxy(t, anyWebApp(t, backends.addresses))
	for i := range 30 {
		header, secure := p.socket("").Header, i%3 == 2
		if i%3 > 0 {
			header = p.get("/", "X-Forwarded-Proto", when(secure, "https"), "Cookie", "ring_sessions="+strings.Repeat("1.", 200*i)).Header
		}
		if len(header["Set-Cookie"]) != 1 {
			t.Fatalf("%q", header["Set-Cookie"])
		}
		c, err := http.ParseSetCookie(header.Get("Set-Cookie"))
		if must(t, err); c.Name != "ring_sessions" || !c.HttpOnly || c.Path != "/" || c.MaxAge != 30*86400 || c.Secure != secure || (c.SameSite == http.SameSiteNoneMode) != secure {
			t.Errorf("%+v", c)
		}
	}
	if status := p.status(); status.Pins.Live != 0 || status.Requests.Outcomes["retry"] == 0 || status.Sources[0] != (report.Source{Source: "browser", Requests: 50}) {
		t.Errorf("%+v, %+v, %+v", status.Pins, status.Requests, status.Sources)
	}
}

func TestBrowsersFollowWeightsAndBackups(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	a := backends.addresses
	p := startProxy(t, withOptions(anyWebApp(t, a), "weight "+a[0]+" 0\nbackup "+a[2]+"\npin {\nhold off\n}"))
	v := &rig.Visitor{Cookies: map[string]string{}}
	if counts := p.place(30).counts(); counts[a[1]] != 30 || v.Get(p.client, p.Site, "/").Body != a[1] {
		t.Errorf("newcomers went to %v", counts)
	}
	backends.backends[1].Kill()
	v.Get(p.client, p.Site, "/")
	if must(t, backends.backends[1].Start()); v.Get(p.client, p.Site, "/").Body != a[2] {
		t.Error("the user has not stayed on the backup")
	}
	if found := p.lookUp("", v.Cookies["ring_sessions"]); found.Pin != a[2] || found.Upstream != a[2] {
		t.Errorf("a lookup of the cookie gave %+v", found)
	}
}

func TestASwitchFromCaddysCookiePolicyLosesNobody(t *testing.T) {
	t.Parallel()
	for _, secret := range []string{ringSecret, ""} {
		a := startSessionApps(t, 3).addresses
		p := startProxy(t, fmt.Sprintf("reverse_proxy %s {\nlb_policy cookie lb %s\n}", strings.Join(a, " "), secret))
		visitors, site := p.logIn(30), recipe(t, "../docs/migrating.md", "From Caddy's `cookie` policy", "caddyfile", a)
		p.reload(strings.Replace(site, "secret ", when(secret == "", "# ")+"secret ", 1))
		p.wantLoggedIn(visitors)
		if p.wantLoggedIn(visitors); p.status().Pins.Live != 30 {
			t.Errorf("%+v", p.status().Pins)
		}
	}
}

func TestOneSessionOnTwoPortsRecipe(t *testing.T) {
	t.Parallel()
	a := startPool(t, 4).addresses
	p := startProxy(t, recipe(t, webAppsPage, "One session on two ports", "caddyfile", a))
	for i := range 40 {
		v, paths := &rig.Visitor{Cookies: map[string]string{}}, []string{"/", "/live/x"}
		if i == 20 {
			p.ring("drain", a[0], a[2])
		}
		first, second := v.Get(p.client, p.Site, paths[i%2]).Body, v.Get(p.client, p.Site, paths[1-i%2]).Body
		if first == second || slices.Index(a, first)%2 != slices.Index(a, second)%2 || len(v.Cookies) != 1 {
			t.Fatalf("a user is on %s and on %s, with %v", first, second, v.Cookies)
		}
	}
}

func TestTwoCaddysOnOneHostKeepTheirCookiesApart(t *testing.T) {
	t.Parallel()
	first, second := startSessionApps(t, 3).addresses, startSessionApps(t, 3).addresses
	one, other := startProxy(t, anyWebApp(t, first)), startProxy(t, anyWebApp(t, second))
	inFront := startProxy(t, anyWebApp(t, []string{startProxy(t, anyWebApp(t, first)).Site, startProxy(t, anyWebApp(t, second)).Site}))
	for _, caddys := range []fleet{{one, other}, {inFront}} {
		for range 20 {
			v, homes := &rig.Visitor{Cookies: map[string]string{}}, map[*proxy]string{}
			for range 4 {
				for _, p := range caddys {
					served := v.Get(p.client, p.Site, "/").Body
					if homes[p] = cmp.Or(homes[p], served); served != homes[p] {
						t.Fatalf("a user went from %s to %s, with %v", homes[p], served, v.Cookies)
					}
				}
			}
		}
	}
	if moved := one.status().Pins.Moved + other.status().Pins.Moved + inFront.status().Pins.Moved; moved > 0 {
		t.Errorf("%d moves were counted", moved)
	}
}

func TestAnyNumberOfSitesNeedNoName(t *testing.T) {
	t.Parallel()
	p, pools := newProxy(t), map[string][]string{}
	config := func(hosts ...string) string {
		text := p.Caddyfile("", "")
		for _, host := range hosts {
			if pools[host] == nil {
				pools[host] = startPool(t, 3).addresses
			}
			text += fmt.Sprintf("http://%s:%s {\n%s}\n", host, portOf(p.Site), anyWebApp(t, pools[host]))
		}
		return text
	}
	must(t, p.Start(config("b.test", "c.test")))
	homes := map[[2]string]string{}
	for i := range 20 {
		host := []string{"b.test", "c.test"}[i%2]
		reply := p.get("/", "Host", host)
		cookie, _, _ := strings.Cut(reply.Header.Get("Set-Cookie"), ";")
		homes[[2]string{host, cookie}] = reply.Body
	}
	p.ring("drain", pools["b.test"][0], pools["c.test"][0])
	wantKept := func(names string) {
		t.Helper()
		for user, home := range homes {
			if served := p.where("/", "Host", user[0], "Cookie", user[1]); served != home {
				t.Fatalf("a user of %s went from %s to %s", user[0], home, served)
			}
		}
		eventually(t, "the rings and their drains are "+names, func() bool {
			var rings []string
			for _, status := range p.statuses() {
				rings = append(rings, fmt.Sprint(status.Name, ":", len(status.Drains)))
			}
			return strings.Join(rings, " ") == names
		})
	}
	wantKept("sessions:1 c.test:1")
	grown := config("another.test", "b.test", "c.test")
	wantIn(t, p.ring("plan", "--config", p.file("grown.caddyfile", grown)), "b.test", "0 of 10 would break")
	p.load("text/caddyfile", grown)
	wantKept("sessions:0 b.test:1 c.test:1")
	restart := func(hosts ...string) {
		p.Stop()
		must(t, p.Start(config(hosts...)))
	}
	restart("another.test", "b.test", "c.test")
	wantKept("sessions:0 b.test:1 c.test:1")

	// In a container, a config is changed by a restart.
	restart("b.test", "c.test")
	wantKept("sessions:1 c.test:1")
	restart("a.test", "b.test", "c.test")
	wantKept("sessions:0 b.test:1 c.test:1")
	maps.DeleteFunc(homes, func(user [2]string, _ string) bool { return user[0] == "b.test" })
	pools["renamed.test"] = pools["b.test"]
	restart("renamed.test", "c.test")
	wantKept("sessions:1 c.test:1")
	restart("c.test")
	wantKept("sessions:1")
}

func TestSitesBeforeTheSameBackendsShareACookie(t *testing.T) {
	t.Parallel()
	site := anyWebApp(t, startPool(t, 3).addresses)
	p := startProxy(t, route("/api", withOptions(site, "headroom 9"))+route("/www", site))
	for _, path := range []string{"/api", "/www"} {
		wantIn(t, p.get(path).Header.Get("Set-Cookie"), "ring_sessions=")
	}
}

func TestCaddysOwnCacheHeadersKeepTheCookieOffAResponse(t *testing.T) {
	t.Parallel()
	site := anyWebApp(t, startPool(t, 1).addresses)
	p := startProxy(t, `header /early Cache-Control max-age=60
		header /late >Cache-Control max-age=60
		header /default ?Cache-Control max-age=60
		header /other >X-Other 1
		encode gzip
		`+site)
	for path, shared := range map[string]bool{"/early": true, "/late": true, "/default": true, "/other": false} {
		header := p.get(path, "Accept-Encoding", "gzip").Header
		if (header["Set-Cookie"] == nil) != shared || (header.Get("Cache-Control") == "max-age=60") != shared {
			t.Errorf("%s: %v", path, header)
		}
	}
}
