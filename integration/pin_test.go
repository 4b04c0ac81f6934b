package integration

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

func TestLoginsLastThroughEveryChange(t *testing.T) {
	t.Parallel()
	for _, layout := range []string{"native", "caddy", "nginx", "haproxy", "varnish", "dynamic"} {
		t.Run(layout, func(t *testing.T) {
			t.Parallel()
			apps, names, dial := startSessionApps(t, 5), startResolver(t), asListed
			a := apps.addresses
			site := func(upstreams []string, options string) string {
				text := recipe(t, webAppsPage, ownCookie, "caddyfile", upstreams)
				if layout != "dynamic" {
					return withOptions(text, options+"\nlayout "+layout)
				}
				names.set("app.test", upstreams...)
				dial = target
				return "ring_learn\n" + strings.Replace(names.ringOf(names.srv("app.test"), options+"\npin", "lb_retries 1"), "header X-Key", "cookie connect.sid", 1)
			}
			p := startProxy(t, site(a[1:], ""))
			if layout == "caddy" {
				p.client.Transport.(*http.Transport).Protocols = onlyHTTP2()
			}
			visitors := p.logIn(50)
			step := func() []visitor {
				t.Helper()
				fresh := p.logIn(20)
				visitors = append(visitors, fresh...)
				p.wantLoggedIn(visitors)
				return fresh
			}
			p.reload(site(a, ""))
			step()
			last := site(a, "weight "+dial(a[1])+" 0")
			p.reload(last)
			step()
			p.ring("drain", dial(a[2]))
			step()
			apps.all[3].Kill()
			visitors = slices.DeleteFunc(visitors, func(v visitor) bool { return v.Backend == a[3] })
			step()
			p.Stop()
			if p.start(last); slices.ContainsFunc(step(), func(v visitor) bool { return v.Backend == a[1] || v.Backend == a[2] }) {
				t.Error("a new user went to a member that is drained or has weight 0")
			}
			if status := p.status(); status.Name != "sessions" || status.Requests.OwnerShare != 1 || status.Pins.Learned != 40 {
				t.Errorf("%s has %+v and %+v", status.Name, status.Requests, status.Pins)
			}
		})
	}
}

func onlyHTTP2() *http.Protocols {
	protocols := new(http.Protocols)
	protocols.SetUnencryptedHTTP2(true)
	return protocols
}

func TestAPinMovesOnceAndIsSeenEverywhere(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 4)
	a := backends.addresses
	p := startProxy(t, ringOf(a, "pin 1h {\nhold 200ms\n}", ""))
	before := p.place(100)
	backends.backends[0].Kill()
	moved := p.place(100)
	wantOnlyMoved(t, before, moved, a[0])
	must(t, backends.backends[0].Start())
	wantSame(t, moved, p.place(100))
	if e := p.awaitLog(reassigned, "unhealthy"); !e.PinMoved || e.From != a[0] {
		t.Errorf("logged %+v", e)
	}

	key, heir, lost := before.keyOf(a[0]), moved[slices.Index(before, a[0])], before.counts()[a[0]]
	found := decode[report.Lookup](t, p.ring("lookup", "--json", key))
	if found.Owner != a[0] || found.Pin != heir || found.Upstream != heir || found.Reason != "pinned" || found.PinLeft < 3000 || found.PinLeft > 3600 {
		t.Errorf("%+v", found)
	}
	p.ring("lookup", "unknown")
	counts := fmt.Sprintf("100 of at most 1000000, idle 1h0m0s; 100 made, 0 learned, %d moved", lost)
	wantIn(t, p.ring("status", "--html", "status.html"), counts, "USERS")
	wantIn(t, p.read("status.html"), counts)
	wantIn(t, p.metrics(), fmt.Sprintf(`member_pins{ring="sessions",upstream=%q} %d`, heir, moved.counts()[heir]),
		fmt.Sprintf(`pins_total{event="moved",ring="sessions"} %d`, lost), `store_up{ring="sessions",store="file"} 1`)
	wantIn(t, p.ring("plan", "--remove", heir), fmt.Sprintf("%d of 100 would break", moved.counts()[heir]))
	wantIn(t, p.ring("plan", "--add", "127.0.0.1:1"), " 0 of 100 would break")
	wantIn(t, p.ring("plan", "--config", p.configFile("unpinned", ringOf(a, "", ""))), "100 of 100 would break")

	_, stderr, _ := p.try("", "ring", "drain", heir, "--wait", "--timeout", "300ms")
	wantIn(t, stderr, fmt.Sprintf("and %d pinned", moved.counts()[heir]), "stays drained")
	wantSame(t, moved, p.place(100))
	p.ring("drain", heir, "--now", "--wait")
	wantOnlyMoved(t, moved, p.place(100), heir)
}

func TestARoomLivesWhileASocketIsOpen(t *testing.T) {
	t.Parallel()
	p := startProxy(t, ringOf(startPool(t, 3).addresses, "pin 1s {\nstore memory\n}", ""))
	sockets := make([]*rig.Stream, 60)
	atOnce(len(sockets), func(i int) { sockets[i] = p.socket("room") })
	home := sockets[0].Header.Get("Backend")
	p.ring("drain", home)
	p.where("/", "X-Key", "passer-by")
	eventually(t, "the idle pin has expired", func() bool { return p.status().Pins.Expired == 1 })
	if memberOf(p.status(), home).Streams != 60 || p.where("/", "X-Key", "room") != home {
		t.Errorf("the room is split: %+v", p.status().Members)
	}
	for _, socket := range sockets {
		socket.Close()
	}
	if p.ring("drain", home, "--wait"); p.where("/", "X-Key", "room") == home {
		t.Error("the pin outlived its idle time")
	}
}

func TestAPinnedRequestWaitsForAFullMember(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 2)
	limit := "unhealthy_request_count 1\n"
	p := startProxy(t, route("/patient", ringOf(backends.addresses, "pin", limit+"lb_try_duration 30s"))+ringOf(backends.addresses, "pin", limit))
	p.hold(backends, "k")
	if status := p.get("/", "X-Key", "k").Status; status != http.StatusServiceUnavailable {
		t.Errorf("status %d", status)
	}
	home := decode[report.Lookup](t, p.ring("lookup", "--json", "k")).Pin
	time.AfterFunc(300*time.Millisecond, backends.release)
	if served := p.where("/patient", "X-Key", "k"); served != home {
		t.Errorf("went to %s, not to %s", served, home)
	}
}

func TestDroppingLivePinsIsWarnedOf(t *testing.T) {
	t.Parallel()
	p := startProxy(t, ringOf(startPool(t, 2).addresses, "pin {\nmax 10\n}", ""))
	p.place(30)
	if p.awaitWarning("live pins are being dropped", "raise max"); p.status().Pins.Live != 10 {
		t.Errorf("%+v", p.status().Pins)
	}
}

func (p *proxy) pinFile() string {
	return filepath.Join(p.Dir, "caddy", "consistent_ring", "sessions.pins")
}

func TestPinsOutlastAKillUnderTraffic(t *testing.T) {
	t.Parallel()
	a := startPool(t, 4).addresses
	p := startProxy(t, ringOf(a[:2], "pin", ""))
	before := p.place(200)
	// The drain is saved after the pins, or with them.
	p.ring("drain", a[0])
	eventually(t, "the drain is saved", func() bool {
		content, _ := os.ReadFile(p.pinFile())
		return strings.Contains(string(content), `"names"`)
	})
	go func(site string) {
		for i := range 20_000 {
			if _, err := rig.Get(p.client, "http://"+site, "X-Key", fmt.Sprint("passer-by ", i)); err != nil {
				return
			}
		}
	}(p.Site)
	eventually(t, "traffic flows", func() bool { return p.status().Pins.Made > 400 })
	p.Kill()
	wantSame(t, before, p.start(ringOf(a, "pin", "")).place(200))
	content, err := os.ReadFile(p.pinFile())
	must(t, err)
	if hash := ring.NewKey(keyName(0)).Hash(); strings.Contains(string(content), "user-") || bytes.Contains(content, binary.LittleEndian.AppendUint64(nil, hash)) {
		t.Error("a key is in the file")
	}
}

func TestCaddyServesWhateverBecomesOfThePinFile(t *testing.T) {
	t.Parallel()
	a := startPool(t, 2).addresses
	in := func(folder string) string { return ringOf(a, "pin {\nstore file "+folder+"\n}", "") }
	first := newProxy(t)
	taken := filepath.Join(first.Dir, "pins")
	first.start(in(taken)).place(1)
	with := func(content string) string {
		folder := t.TempDir()
		must(t, os.WriteFile(filepath.Join(folder, "sessions.pins"), []byte(content), 0o600))
		return folder
	}
	for folder, want := range map[string][2]string{
		taken: {"pin store is away", "another process holds"},
		filepath.Join(first.Dir, "first.caddyfile", "pins"): {"pin store is away", "not a directory"},
		with("consistent_ring pins 2\n"):                    {"pin store is away", "a later release"},
		with("consistent_ring pins 1\ncut"):                 {"pin file was damaged", "set aside"},
	} {
		p := startProxy(t, in(folder))
		wantSame(t, p.place(20), p.place(20))
		if e := p.awaitLog(want[0], ""); !strings.Contains(e.Error, want[1]) || (p.status().Pins.Store.Error == e.Error) != (want[0] == "pin store is away") {
			t.Errorf("logged %+v, with %+v", e, p.status().Pins.Store)
		}
	}
}

func TestValidationAndARefusedReloadLeaveThePinFolderAlone(t *testing.T) {
	t.Parallel()
	a := startPool(t, 2).addresses
	p := startProxy(t, ringOf(a, "", ""))
	if _, stderr, err := p.try("", "validate", "--config", p.configFile("pinned", ringOf(a, "pin", ""))); err != nil {
		t.Fatal(stderr)
	}
	wantIn(t, p.load("text/caddyfile", p.Caddyfile("", "route {\n"+ringOf(a, "pin", "")+"reverse_proxy 127.0.0.1:1 {\ntrusted_proxies nonsense\n}\n}")).Body, `"error"`)
	if _, err := os.Stat(filepath.Dir(p.pinFile())); err == nil {
		t.Error("the folder was made")
	}
}

func TestPinsGoWithTheRingToAnotherStoreAndName(t *testing.T) {
	t.Parallel()
	a := startPool(t, 4).addresses
	p := startProxy(t, ringOf(a[:2], "pin {\nstore memory\n}", ""))
	before := p.place(100)
	p.ring("drain", a[0])
	p.reload(ringOf(a, "name shop\npin", ""))
	p.Stop()
	if wantSame(t, before, p.start(ringOf(a, "name shop\npin", "")).place(100)); p.status().Drains == nil {
		t.Error("the drain is lost")
	}
}

func TestAnUpgradeStartsOnTheSameFolderBeforeTheOldCaddyStops(t *testing.T) {
	t.Parallel()
	site := sessionRing("cookie connect.sid", startSessionApps(t, 3).addresses, "store file "+t.TempDir(), "")
	old := startProxy(t, site)
	visitors := old.logIn(50)
	next := startProxy(t, site)
	visitors = append(visitors, old.logIn(20)...)
	// A count of pins would not tell, since a login replaces the user's first id with another.
	for _, v := range visitors {
		eventually(t, "the new Caddy has followed the file", func() bool { return next.pinOf(v.Cookies["connect.sid"]) == v.Backend })
	}
	next.wantLoggedIn(visitors)
	visitors = slices.Concat(visitors, old.logIn(20), next.logIn(20))
	old.Stop()
	next.awaitLog("pin store is back", "")
	next.wantLoggedIn(visitors)
	next.Stop()
	next.start(site).wantLoggedIn(visitors)
}

func TestAStaleFileUndoesNoMoveAndRevivesNoDrain(t *testing.T) {
	t.Parallel()
	t.Run("another name", func(t *testing.T) { leaveTheFileAndReturn(t, "name shop\npin {\nhold 200ms\n}") })
	t.Run("another store", func(t *testing.T) {
		leaveTheFileAndReturn(t, "pin {\nhold 200ms\nstore redis "+newStore(t).start().url()+"\n}")
	})
}

func leaveTheFileAndReturn(t *testing.T, meanwhile string) {
	backends := startPool(t, 3)
	a, site := backends.addresses, ringOf(backends.addresses, "pin", "")
	p := startProxy(t, site)
	before := p.place(50)
	p.ring("drain", a[1])
	p.reload(ringOf(a, meanwhile, ""))
	p.ring("undrain", a[1])
	backends.backends[0].Kill()
	moved := p.place(50)
	wantOnlyMoved(t, before, moved, a[0])
	must(t, backends.backends[0].Start())
	p.reload(site)
	p.Stop()
	if wantSame(t, moved, p.start(site).place(50)); p.status().Drains != nil {
		t.Errorf("the drains are %q", p.status().Drains)
	}
}
