package integration

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"
)

func keyedOn(upstreams []string, options string) string {
	return keyedRing(strings.Join(upstreams, " "), options)
}

func (p *proxy) keysAt(host string) placement {
	p.t.Helper()
	return p.placeAt("/", 30, "Host", host)
}

// wantDrains checks the drains of each ring, which goes by its first site.
func (p *proxy) wantDrains(want map[string][]string) {
	p.t.Helper()
	got := map[string][]string{}
	for _, status := range p.statuses() {
		if len(status.Drains) > 0 {
			got[status.Sites[0]] = status.Drains
		}
	}
	if !maps.EqualFunc(got, want, slices.Equal) {
		p.t.Fatalf("the sites have the drains %v, want %v", got, want)
	}
}

func byReloadAndByRestart(t *testing.T, test func(t *testing.T, change func(*proxy, ...site))) {
	t.Parallel()
	for name, change := range map[string]func(*proxy, ...site){"reload": (*proxy).loadSites, "restart": (*proxy).restartSites} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, change)
		})
	}
}

func TestAKeyThatMovesOnOneSiteStaysOnAnother(t *testing.T) {
	t.Parallel()
	backends, p := startPool(t, 4), newProxy(t)
	a := backends.addresses
	const options = "pin {\nhold 100ms\n}"
	must(t, p.Start(p.sites(site{"m.test", keyedOn(a[:3], options)}, site{"n.test", keyedOn(a, options)})))
	onM, onN := p.keysAt("m.test"), p.keysAt("n.test")
	backends.backends[0].Kill()
	wantOnlyMoved(t, onM, p.keysAt("m.test"), a[0])
	must(t, backends.backends[0].Start())
	wantSame(t, onN, p.keysAt("n.test"))
}

func TestAKeysFirstSiteDoesNotPlaceItOnAnother(t *testing.T) {
	byReloadAndByRestart(t, func(t *testing.T, change func(*proxy, ...site)) {
		a, p := startPool(t, 3).addresses, newProxy(t)
		m := site{"m.test", keyedOn(a, "backup "+a[2])}
		must(t, p.Start(p.sites(m, site{"n.test", keyedOn(a[2:], "")})))
		p.keysAt("n.test")
		if onBackup := p.placeAt("/", 10, "Host", "m.test").counts()[a[2]]; onBackup > 0 {
			t.Errorf("%d keys went to the backup", onBackup)
		}
		change(p, m)
		if onBackup := p.keysAt("m.test").counts()[a[2]]; onBackup > 0 {
			t.Errorf("%d keys went to the backup once the other site had gone", onBackup)
		}
	})
}

func TestEditsThatChangeNoBackendMoveNoKeyOfASite(t *testing.T) {
	byReloadAndByRestart(t, func(t *testing.T, change func(*proxy, ...site)) {
		a, p := startPool(t, 4).addresses, newProxy(t)
		// The pins are made on fewer backends, so that the hash would not find them again.
		must(t, p.Start(p.sites(site{"m.test", keyedOn(a[:2], "")}, site{"n.test", keyedOn([]string{a[1], a[3]}, "pin 8h")})))
		onM, onN := p.keysAt("m.test"), p.keysAt("n.test")
		m := func(options string) site { return site{"m.test", keyedOn(a[:3], options)} }
		n := keyedOn(a, "")
		api := route("/api/*", keyedOn(a[:2], "")+"\n")
		for i, sites := range [][]site{
			{m(""), {"n.test", keyedOn(a, "pin 8h")}},
			{m("pin 8h"), {"n.test", n}},
			{m(""), {"n.test", n}},
			{m(""), {"n.test", api + n}},
			{m(""), {"a.test n.test", api + n}},
			{m(""), {"n.test", n}},
		} {
			t.Log("edit", i)
			change(p, sites...)
			wantSame(t, onM, p.keysAt("m.test"))
			wantSame(t, onN, p.keysAt("n.test"))
		}
		change(p, m(""), site{"renamed.test", n})
		p.restartSites(m(""), site{"renamed.test", n})
		wantSame(t, onN, p.keysAt("renamed.test"))
	})
}

func TestANewSiteThatComesFirstTakesNoKeysFromAnother(t *testing.T) {
	byReloadAndByRestart(t, func(t *testing.T, change func(*proxy, ...site)) {
		a, p := startPool(t, 4).addresses, newProxy(t)
		must(t, p.Start(p.sites(site{"m.test", keyedOn(a[:2], "")})))
		keys := p.keysAt("m.test")
		change(p, site{"the-first.test", keyedOn(a[:3], "")}, site{"m.test", keyedOn(a, "")})
		wantSame(t, keys, p.keysAt("m.test"))
	})
}

func TestADrainStaysWithItsSite(t *testing.T) {
	for kind, ring := range map[string]func([]string, string) string{"plain": browserRing, "keyed": keyedOn} {
		t.Run(kind, func(t *testing.T) {
			byReloadAndByRestart(t, func(t *testing.T, change func(*proxy, ...site)) {
				a, p := startPool(t, 3).addresses, newProxy(t)
				m := func(options string) site { return site{"m.test", ring(a, options)} }
				n := func(options string) site { return site{"n.test", ring(a, options)} }
				must(t, p.Start(p.sites(m(""), n("pin 8h"))))
				p.ring("drain", a[0], "--ring", "n.test")
				for _, options := range [][2]string{{"pin 8h", ""}, {"", "pin 8h"}, {"", "pin 9h"}} {
					t.Log("options", options)
					change(p, m(options[0]), n(options[1]))
					p.wantDrains(map[string][]string{"n.test": a[:1]})
				}
				change(p, m(""))
				p.wantDrains(nil)
				p.restartSites(m(""))
				p.wantDrains(nil)
			})
		})
	}
}

func TestASiteThatGetsANameOrLosesBrowserKeepsItsPinsAndDrains(t *testing.T) {
	byReloadAndByRestart(t, func(t *testing.T, change func(*proxy, ...site)) {
		a, p := startPool(t, 3).addresses, newProxy(t)
		must(t, p.Start(p.sites(site{"m.test", keyedOn(a[:2], "")})))
		keys := p.keysAt("m.test")
		p.ring("drain", a[0])
		unnamed := keyedOn(a, "")
		withoutBrowser := fmt.Sprintf("reverse_proxy %s {\nlb_policy consistent_ring header X-Key {\npin 24h\n}\n}", strings.Join(a, " "))
		for i, body := range []string{keyedOn(a, "name sessions"), unnamed, withoutBrowser, unnamed, keyedOn(a, "name shop")} {
			t.Log("edit", i)
			change(p, site{"m.test", body})
			wantSame(t, keys, p.keysAt("m.test"))
			p.wantDrains(map[string][]string{"m.test": a[:1]})
		}
	})
}

func TestAMoveOnOneSiteClosesNoSocketOfAnother(t *testing.T) {
	t.Parallel()
	a := startPool(t, 2).addresses
	const options = "pin {\nhold 100ms\n}"
	other := browserRing(a, options)
	p := startProxy(t, other)
	user := p.guests("any.test", 1)[0]
	// The user's backend fails the checks of only this ring.
	checks := "health_uri /health\nhealth_interval 50ms\nhealth_headers {\nX-Sick " + user.home + "\n}\n"
	checking := strings.TrimSuffix(other, "}\n") + checks + "}\n"
	p.reload(route("/checked", checking) + other)
	p.socket("", "Cookie: "+user.cookie)
	streams := func() (open int) {
		for _, status := range p.statuses() {
			open = max(open, memberOf(status, user.home).Streams)
		}
		return open
	}
	var movedCookie string
	eventually(t, "the user has moved", func() bool {
		reply := p.get("/checked", "Cookie", user.cookie)
		movedCookie, _, _ = strings.Cut(reply.Header.Get("Set-Cookie"), ";")
		return reply.Body != user.home && movedCookie != ""
	})
	// A socket that is closed is gone from the count a moment later.
	time.Sleep(300 * time.Millisecond)
	if open := streams(); open != 1 {
		t.Fatalf("%d sockets are open", open)
	}
	p.get("/", "Cookie", movedCookie)
	eventually(t, "the socket is closed now that its own ring has followed the move", func() bool { return streams() == 0 })
}
