package integration

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gofrs/flock"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// site is a block of a Caddyfile. Spaces separate its hosts.
type site struct{ hosts, body string }

// sites returns a Caddyfile whose sites all use the proxy's port.
func (p *proxy) sites(sites ...site) string {
	config := p.Caddyfile("", "")
	for _, s := range sites {
		for host := range strings.FieldsSeq(s.hosts) {
			config += fmt.Sprintf("http://%s:%s ", host, portOf(p.Site))
		}
		config += "{\n" + s.body + "\n}\n"
	}
	return config
}

func browserRing(upstreams []string, options string) string {
	return fmt.Sprintf("reverse_proxy %s {\nlb_policy consistent_ring browser {\n%s\n}\n}\n", strings.Join(upstreams, " "), options)
}

// guest is a browser that keeps the first cookie that a host has given it.
type guest struct{ host, cookie, home string }

// arrive sends a browser's first request.
func (p *proxy) arrive(host string) guest {
	p.t.Helper()
	reply := p.get("/", "Host", host)
	cookie, _, _ := strings.Cut(reply.Header.Get("Set-Cookie"), ";")
	return guest{host, cookie, reply.Body}
}

// guests returns browsers that have sent two requests, and so are counted.
func (p *proxy) guests(host string, count int) (guests []guest) {
	p.t.Helper()
	for range count {
		guests = append(guests, p.arrive(host))
	}
	p.wantAtHome(guests)
	return guests
}

func (p *proxy) wantAtHome(guests []guest) {
	p.t.Helper()
	for _, g := range guests {
		if served := p.where("/", "Host", g.host, "Cookie", g.cookie); served != g.home {
			p.t.Fatalf("a user of %s went from %s to %s", g.host, g.home, served)
		}
	}
}

func TestNoCookieIsNamedAfterAnotherSitesHost(t *testing.T) {
	t.Parallel()
	a := startPool(t, 5).addresses
	// Caddy puts the site with the longest host first, and its ring is called "sessions".
	first, app := site{"the-very-first-site.test", browserRing(a[:1], "")}, browserRing(a[1:4], "")
	own := site{"shop.test www.shop.test", browserRing(a[4:], "")}
	for name, sites := range map[string][]site{
		"one ring":  {{"internal.test", app}, {"www.test", app}},
		"two rings": {{"internal.test", app}, {"www.test", browserRing(a[1:4], "headroom 9")}},
		"one site":  {{"internal.test www.test", app}},
	} {
		t.Run(name, func(t *testing.T) {
			p := newProxy(t)
			must(t, p.Start(p.sites(append(sites, first, own)...)))
			public, _, _ := strings.Cut(p.arrive("www.test").cookie, "=")
			if strings.Contains(public, "internal") {
				t.Errorf("the visitors of www get the cookie %s", public)
			}
			wantIn(t, p.arrive("internal.test").cookie, public+"=")
			wantIn(t, p.arrive("www.shop.test").cookie, "ring_shop.test=")

			guests := p.guests("www.test", 20)
			for i := range guests {
				guests[i].cookie = replaced(t, guests[i].cookie, public, "ring_internal.test")
			}
			// With no pins, only the cookie under its former name can tell.
			other := newProxy(t)
			must(t, other.Start(other.sites(append(sites, first, own)...)))
			other.wantAtHome(guests)
		})
	}
}

func TestABackendReturnsThroughWhicheverTransportReachesIt(t *testing.T) {
	t.Parallel()
	for _, options := range []string{"", "name both"} {
		backends := startPool(t, 3)
		a := backends.addresses
		// A connection from IPv6's loopback address reaches no IPv4 backend.
		p := startProxy(t, route("/other", ringOf(a, options, "transport http {\nlocal_address [::1]\n}"))+ringOf(a, options, ""))
		key := p.place(30).keyOf(a[0])
		backends.backends[0].Kill()
		p.where("/", "X-Key", key)
		p.awaitLog(left, "unhealthy")
		must(t, backends.backends[0].Start())
		eventually(t, "the key is back", func() bool { return p.where("/", "X-Key", key) == a[0] })
		if rings := len(p.statuses()); rings != 1 {
			t.Errorf("the proxies have %d rings", rings)
		}
	}
}

func TestCaddysWithDifferentSiteAddressesShareWhatLingers(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"", "name shop"} {
		a, redis := startPool(t, 2).addresses, newStore(t).start()
		options := name + "\npin {\nlinger 1h\nstore redis " + redis.url() + "\n}"
		start := func(host string, upstreams []string) *proxy {
			p := newProxy(t)
			must(t, p.Start(p.sites(site{host, browserRing(upstreams, options)})))
			return p
		}
		one := start("one.test", a)
		eventually(t, "the store knows the backends", func() bool {
			keys := redis.keys("*:drains")
			return len(keys) == 1 && strings.Contains(redis.do("HKEYS", keys[0]), a[0])
		})
		guests := one.guests("one.test", 20)
		one.Stop()

		for _, host := range []string{"two.test", "one.test"} {
			p := start(host, a[1:])
			eventually(t, "the backend lingers on "+host, func() bool { return len(p.status().Lingering) == 1 })
			for i := range guests {
				guests[i].host = host
			}
			p.wantAtHome(guests)
		}
	}
}

func TestAnAppThatTakesOverANameLetsNoBackendOfTheOtherLinger(t *testing.T) {
	t.Parallel()
	a, p := startPool(t, 2).addresses, newProxy(t)
	must(t, p.Start(p.sites(site{"one.test", browserRing(a[:1], "pin {\nlinger 1h\n}")})))
	g := p.guests("one.test", 1)[0]
	p.Stop()
	must(t, p.Start(p.sites(site{"two.test", browserRing(a[1:], "pin {\nlinger 1h\n}")})))
	if served := p.where("/", "Host", "two.test", "Cookie", g.cookie); served != a[1] {
		t.Errorf("the request went to %s", served)
	}
}

// pinsAndDrains describes each ring by its first site.
func (p *proxy) pinsAndDrains() map[string]string {
	rings := map[string]string{}
	for _, status := range p.statuses() {
		rings[status.Sites[0]] = fmt.Sprint(status.Pins.Live, " ", status.Drains)
	}
	return rings
}

func (p *proxy) wantRings(want map[string]string) {
	p.t.Helper()
	if got := p.pinsAndDrains(); !maps.Equal(got, want) {
		p.t.Fatalf("the rings have the pins and drains %v, want %v", got, want)
	}
}

func (p *proxy) loadSites(sites ...site) {
	p.t.Helper()
	if reply := p.load("text/caddyfile", p.sites(sites...)); reply.Status != http.StatusOK {
		p.t.Fatalf("reload: %s", reply.Body)
	}
}

func (p *proxy) restartSites(sites ...site) {
	p.t.Helper()
	p.Stop()
	must(p.t, p.Start(p.sites(sites...)))
}

func TestChangesOfSitesLoseNoPinAndNoDrain(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(*proxy, ...site){"reload": (*proxy).loadSites, "restart": (*proxy).restartSites} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, p := startPool(t, 4).addresses, newProxy(t)
			blog, shop := browserRing(a[:2], ""), browserRing(a[2:], "")
			must(t, p.Start(p.sites(site{"blog.test", blog}, site{"shop.test", shop})))
			p.guests("blog.test", 5)
			p.guests("shop.test", 7)
			p.ring("drain", a[0], a[2])
			ofBlog, ofShop := fmt.Sprint("5 ", a[:1]), fmt.Sprint("7 ", a[2:3])

			t.Log("renamed")
			change(p, site{"news.test", blog}, site{"the-store.test", shop})
			p.wantRings(map[string]string{"news.test": ofBlog, "the-store.test": ofShop})
			t.Log("split")
			change(p, site{"news.test", blog}, site{"the-store.test", shop}, site{"api.test", browserRing(a[2:], "headroom 9")})
			p.wantRings(map[string]string{"news.test": ofBlog, "the-store.test": ofShop, "api.test": ofShop})
			t.Log("one site has other pin options")
			change(p, site{"news.test", browserRing(a[:2], "pin 2h")}, site{"the-store.test", shop})
			p.wantRings(map[string]string{"news.test": ofBlog, "the-store.test": ofShop})
			t.Log("undrained, and the options are as before")
			p.ring("undrain", a[0])
			change(p, site{"news.test", blog}, site{"the-store.test", shop})
			p.wantRings(map[string]string{"news.test": "5 []", "the-store.test": ofShop})
			t.Log("all sites have other pin options")
			change(p, site{"news.test", browserRing(a[:2], "pin 3h")}, site{"the-store.test", browserRing(a[2:], "pin 3h")})
			p.wantRings(map[string]string{"news.test": "5 []", "the-store.test": ofShop})
			t.Log("undrained, and restarted with the first config")
			p.ring("undrain", a[2])
			p.restartSites(site{"blog.test", blog}, site{"shop.test", shop})
			p.wantRings(map[string]string{"blog.test": "5 []", "shop.test": "7 []"})
		})
	}
}

func TestADrainReachesEverySiteThatSharesItsBackend(t *testing.T) {
	t.Parallel()
	a, p := startPool(t, 3).addresses, newProxy(t)
	must(t, p.Start(p.sites(
		site{"one.test www.one.test", browserRing(a[:2], "weight "+a[1]+" 0.0001")},
		site{"two.test", browserRing(a, "")},
		site{"other.test", browserRing(a[1:], "")},
		site{"named.test", browserRing(a, "name apart")},
	)))
	users := slices.DeleteFunc(p.guests("one.test", 5), func(g guest) bool { return g.home != a[0] })
	listing := p.ring("drain", a[0], "--ring", "WWW.one.test")
	wantIn(t, listing, "one.test, www.one.test", "two.test")
	for _, host := range []string{"other.test", "named.test"} {
		if strings.Contains(listing, host) {
			t.Errorf("the drain has reached %s:\n%s", host, listing)
		}
	}
	for range 20 {
		if p.arrive("two.test").home == a[0] {
			t.Fatal("a newcomer of the second site went to the drained backend")
		}
	}
	if state := decode[report.Drain](t, p.ring("drain", a[0], "--ring", "two.test", "--json")); state.Pins != len(users) {
		t.Errorf("the drain waits for %d users, want %d", state.Pins, len(users))
	}
	wantIn(t, p.ring("status", "--ring", "www.one.test"), "Sites", "one.test, www.one.test")
	wantIn(t, p.ring("plan", "--ring", "named.test", "--remove", a[2]), "apart")
	wantIn(t, p.refusal("status", "--ring", "unknown.test"), "there is no ring", "apart", "named.test")
}

func TestMaxCountsTheSitesTogether(t *testing.T) {
	t.Parallel()
	a, p := startPool(t, 2).addresses, newProxy(t)
	const options = "pin {\nmax 10\n}"
	must(t, p.Start(p.sites(site{"one.test", browserRing(a[:1], options)}, site{"two.test", browserRing(a[1:], options)})))
	p.guests("one.test", 8)
	p.guests("two.test", 8)
	if rings := p.statuses(); rings[0].Pins.Live+rings[1].Pins.Live > 10 {
		t.Errorf("the rings have %v", p.pinsAndDrains())
	}
}

func TestAUserOfOneSiteIsNoUserOfAnotherAppOnItsHost(t *testing.T) {
	t.Parallel()
	a := startPool(t, 4).addresses
	p := startProxy(t, route("/api", browserRing(a[:2], ""))+browserRing(a[2:], ""))
	v, homes := &rig.Visitor{Cookies: map[string]string{}}, map[string]string{}
	for _, path := range []string{"/", "/", "/api", "/api", "/", "/api"} {
		served := v.Get(p.client, p.Site, path).Body
		if homes[path] = cmp.Or(homes[path], served); served != homes[path] {
			t.Fatalf("%s went from %s to %s", path, homes[path], served)
		}
	}
	for _, status := range p.statuses() {
		if status.Pins.Moved > 0 {
			t.Errorf("%s has counted a move", status.Name)
		}
	}
}

func keyedRing(upstreams, pin string) string {
	return "reverse_proxy " + upstreams + " {\nlb_policy consistent_ring {\nkey header X-Key\nkey browser\n" + pin + "\n}\n}"
}

func TestTwoAppsPinTheSameKeyToTheirOwnBackends(t *testing.T) {
	t.Parallel()
	a, p := startPool(t, 4).addresses, newProxy(t)
	sites := []site{{"one.test", keyedRing(a[0]+" "+a[1], "")}, {"two.test", keyedRing(a[2]+" "+a[3], "")}}
	must(t, p.Start(p.sites(sites...)))
	one, two := p.placeAt("/", 20, "Host", "one.test"), p.placeAt("/", 20, "Host", "two.test")
	// Only pins keep keys on these.
	p.ring("drain", a[0], a[2])
	p.restartSites(sites...)
	wantSame(t, one, p.placeAt("/", 20, "Host", "one.test"))
	wantSame(t, two, p.placeAt("/", 20, "Host", "two.test"))
}

func TestTwoAppsMayUseTheSameIdentities(t *testing.T) {
	t.Parallel()
	a, p := startPool(t, 4).addresses, newProxy(t)
	app := func(upstreams []string) string {
		return browserRing(upstreams, "identity "+upstreams[0]+" first\nidentity "+upstreams[1]+" second")
	}
	must(t, p.Start(p.sites(site{"one.test", app(a[:2])}, site{"two.test", app(a[2:])})))
	p.guests("two.test", 20)
	p.ring("drain", a[0], "--now")
	p.wantRings(map[string]string{"one.test": fmt.Sprint("0 ", a[:1]), "two.test": "20 []"})
}

func TestARingThatMergesIntoAnotherKeepsItsSockets(t *testing.T) {
	t.Parallel()
	a := startPool(t, 2).addresses
	app := browserRing(a, "")
	p := startProxy(t, route("/a", app)+browserRing(a, "headroom 9"))
	user := p.arrive("any.test")
	p.socket("", "Cookie: "+user.cookie)
	p.reload(route("/a", app) + app)
	// A socket that is closed is gone from the count a moment later.
	time.Sleep(300 * time.Millisecond)
	if streams := memberOf(p.status(), user.home).Streams; streams != 1 {
		t.Fatalf("%d sockets are open", streams)
	}
	p.ring("drain", user.home, "--now", "--wait")
}

// The release before shared files wrote testdata/released-sites for these sites, after ten users had visited each.
// It had pinned the keys alice and bob in both the blog and the shop, and old.test had lost the backend unix/h.sock.
var releasedSites = []site{
	{"the-first.test", browserRing([]string{"unix/a.sock", "unix/b.sock"}, "pin 876000h")},
	{"blog.test", keyedRing("unix/c.sock unix/d.sock", "pin 876000h")},
	{"shop.test", keyedRing("unix/e.sock unix/f.sock", "pin 876000h")},
	{"old.test", browserRing([]string{"unix/g.sock"}, "pin 876000h {\nlinger 876000h\n}")},
}

func (p *proxy) installReleasedSites() (folder string) {
	folder = filepath.Join(p.Dir, "caddy", "consistent_ring")
	must(p.t, os.CopyFS(folder, os.DirFS("testdata/released-sites")))
	return folder
}

func (p *proxy) wantReleasedSites() {
	p.t.Helper()
	eventually(p.t, "the backend lingers", func() bool { return len(p.statuses()[3].Lingering) == 1 })
	p.wantRings(map[string]string{
		"the-first.test": "10 [unix/a.sock]", "blog.test": "12 [unix/d.sock]", "shop.test": "12 [unix/f.sock]", "old.test": "10 []",
	})
	for host, backend := range map[string]string{"blog.test": "unix/d.sock", "shop.test": "unix/f.sock"} {
		if found := decode[report.Lookup](p.t, p.ring("lookup", "alice", "--ring", host, "--json")); found.Pin != backend {
			p.t.Errorf("%s has alice pinned to %q, want %s", host, found.Pin, backend)
		}
	}
}

func (p *proxy) awaitNoFilesBySite(folder string) {
	p.t.Helper()
	eventually(p.t, "only the shared files are left", func() bool {
		entries, _ := os.ReadDir(folder)
		return len(entries) == 1 && entries[0].Name() == "shared"
	})
}

func TestTheReleasedFilesBySiteOpenWhole(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	folder := p.installReleasedSites()
	must(t, p.Start(p.sites(releasedSites...)))
	p.wantReleasedSites()
	p.awaitNoFilesBySite(folder)
	p.Kill()
	must(t, p.Start(p.sites(releasedSites...)))
	p.wantReleasedSites()
}

func TestADamagedFileBySiteIsSetAsideAndWhatPrecedesTheDamageKept(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	file := filepath.Join(p.installReleasedSites(), "sessions.pins")
	content, err := os.ReadFile(file)
	must(t, err)
	must(t, os.WriteFile(file, append(content, "garbage"...), 0o600))
	must(t, p.Start(p.sites(releasedSites...)))
	p.wantReleasedSites()
	p.awaitLog("pin file was damaged", "")
	eventually(t, "the file is set aside", func() bool {
		_, err := os.Stat(file + ".damaged")
		return err == nil
	})
}

func TestAFileThatTheCaddyBeforeStillHoldsIsFollowedUntilItStops(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	folder := p.installReleasedSites()
	file := filepath.Join(folder, "sessions.pins")
	lock := flock.New(file + ".lock")
	must(t, lock.Lock())
	content, err := os.ReadFile(file)
	must(t, err)
	// The other Caddy has written only the first line so far.
	must(t, os.Truncate(file, int64(bytes.IndexByte(content, '\n')+1)))
	must(t, p.Start(p.sites(releasedSites...)))
	wantIn(t, p.pinsAndDrains()["the-first.test"], "0 []")

	must(t, os.WriteFile(file, content, 0o600))
	eventually(t, "the rest is read", func() bool { return p.pinsAndDrains()["the-first.test"] == "10 [unix/a.sock]" })
	p.wantReleasedSites()
	p.ring("undrain", "unix/a.sock")
	_, err = os.Stat(file)
	must(t, err)
	must(t, lock.Close())
	p.awaitNoFilesBySite(folder)
	p.restartSites(releasedSites...)
	wantIn(t, p.pinsAndDrains()["the-first.test"], "10 []")
}
