package integration

import (
	"fmt"
	"strings"
	"testing"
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
