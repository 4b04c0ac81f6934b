//go:build unix

package integration

import (
	"fmt"
	"net/http"
	"os"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/redisstore"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

const (
	noHold    = "pin 1h {\nhold off\n}"
	shortHold = "pin 1h {\nhold 1s\n}"
)

// unlike gives each Caddy another placement, so that only the store can make them agree.
func (f fleet) unlike(upstreams []string, options, extra string) {
	for i, p := range f {
		p.reload(shared(ringOf(upstreams, fmt.Sprintf("vnodes %d\n%s", 1+200*i, options), extra)))
	}
}

func TestAFleetGivesEachNewKeyOneMember(t *testing.T) {
	t.Parallel()
	const keys = 300
	a := startPool(t, 4).addresses
	f := startFleet(newStore(t).start(), ringOf(a, "pin 1h", ""))
	f.unlike(a, "pin 1h", "")
	// A Caddy that gives up on the store's answer does not learn that it has made the pin.
	var late uint64
	for key := range keys {
		served, start := make(placement, len(f)), time.Now()
		atOnce(len(f), func(i int) { served[i] = f[i].served("X-Key", keyName(key)) })
		if len(served.counts()) != 1 || !slices.Contains(a, served[0]) {
			t.Fatalf("%s went to %v", keyName(key), served)
		}
		if time.Since(start) >= redisstore.CallLimit {
			late++
		}
	}
	made := f[0].status().Pins.Made + f[1].status().Pins.Made + f[2].status().Pins.Made
	if made > keys || made+late < keys {
		t.Errorf("%d pins were made for %d keys, of which %d were late", made, keys, late)
	}
}

func TestAReloadThatAddsANameAndAStoreTakesThePinsAlong(t *testing.T) {
	t.Parallel()
	s := newStore(t).start()
	apps := startSessionApps(t, 3).addresses
	first := newProxy(t)
	first.Env = append(first.Env, "REDIS_URL="+s.url())
	users := first.start(recipe(t, webAppsPage, ownCookie, "caddyfile", apps)).logIn(30)

	site := recipe(t, fleetPage, "Sharing pins and drains", "caddyfile", apps)
	first.reload(site)
	first.wantLoggedIn(users)
	eventually(t, "the store has the pins", func() bool { return len(s.keys("*shop*")) >= len(users) })
	second := s.caddy(site)
	fleet{first, second}.await("the Caddys know each other", func(status report.Status) bool { return len(status.Pins.Store.Peers) == 1 })
	second.wantLoggedIn(users)
}

func TestNoRequestHasToConnectToTheStore(t *testing.T) {
	t.Parallel()
	s := newStore(t).start()
	p := s.caddy(ringOf(startPool(t, 3).addresses, "pin 1h", ""))
	// Caddy has one connection, and the test's own comes and goes.
	clients := func() int {
		list := s.do("CLIENT", "LIST")
		return strings.Count(list, "\n") - strings.Count(list, "cmd=client")
	}
	eventually(t, "Caddy has connected before any request", func() bool { return clients() == 1 })
	s.do("CLIENT", "KILL", "TYPE", "normal")
	eventually(t, "it has connected again by itself", func() bool { return clients() == 1 })
	atOnce(200, func(i int) { p.served("X-Key", keyName(i)) })
	eventually(t, "the pins are stored", func() bool { return len(s.keys("*:pin:*")) == 200 })
	// After a call that has run out of time, the old connection and the new one overlap for a moment.
	eventually(t, "the burst has left one connection", func() bool { return clients() == 1 })
}

func TestAStoreThatAnswersTooLateIsWarnedOf(t *testing.T) {
	t.Parallel()
	s := newStore(t).start()
	p, key := s.caddy(ringOf(startPool(t, 3).addresses, noHold, "")), 0
	eventually(t, "a late answer shows", func() bool {
		key++
		s.Signal(syscall.SIGSTOP)
		p.where("/", "X-Key", keyName(key))
		s.Signal(syscall.SIGCONT)
		return p.status().Warnings != nil
	})
	p.awaitWarning(lateStore, "bring the store closer")
}

func TestAFleetFollowsMovesAndDrains(t *testing.T) {
	t.Parallel()
	backends, s := startPool(t, 4), newStore(t).start()
	a, site := backends.addresses, ringOf(backends.addresses, shortHold, "lb_retries 1")
	f := startFleet(s, site)
	before := f.agreed(100)
	backends.backends[0].Kill()
	moved := f[0].place(100)
	wantOnlyMoved(t, before, moved, a[0])
	must(t, backends.backends[0].Start())
	f.await("the moves are known", func(status report.Status) bool { return memberOf(status, a[0]).Pins == 0 })
	wantSame(t, moved, f.agreed(100))

	f[1].hold(backends, moved.keyOf(a[1]))
	f[0].ring("drain", a[1])
	f[2].Kill()
	f[2] = s.caddy(site)
	eventually(t, "a Caddy that starts later has the drain and the pins", func() bool {
		return memberOf(f[2].status(), a[1]).State == "drained" && f[2].pinOf(moved.keyOf(a[1])) == a[1]
	})
	want := report.Drain{
		Ring: "sessions", Sites: []string{"port-" + portOf(f[2].Site)},
		Upstream: a[1], Drained: true, InFlight: 1, Pins: moved.counts()[a[1]],
	}
	eventually(t, "a drain counts the whole fleet", func() bool {
		state := decode[report.Drain](t, f[2].steer("drain", a[1]).Body)
		return reflect.DeepEqual(state, want)
	})
	backends.release()
	f[2].ring("drain", a[1], "--now", "--wait")
	wantOnlyMoved(t, moved, f.agreed(100), a[1])
	f[1].ring("undrain", a[1])
	f.await("the drain has ended", func(status report.Status) bool { return status.Drains == nil })

	other := s.caddy(ringOf(a[:1], "name other\npin 1h", ""))
	other.place(100)
	eventually(t, "a ring of another name has pins of its own", func() bool { return len(s.keys("*{other}:pin:*")) == 100 })
	if other.status().Pins.Store.Peers != nil {
		t.Errorf("a ring of another name has %+v", other.status().Pins)
	}
	for _, key := range s.keys("*") {
		if life, _ := s.Do("PTTL", key).AsInt64(); life == -1 || strings.Contains(key, "user-") {
			t.Errorf("%s lasts %d ms", key, life)
		}
	}
}

func TestAnOpenSocketKeepsItsRoomForTheWholeFleet(t *testing.T) {
	t.Parallel()
	a, s := startPool(t, 3).addresses, newStore(t).start()
	f := startFleet(s, ringOf(a, "pin 3s", ""))
	home := f[0].socket("room").Header.Get("Backend")
	f[0].ring("drain", home)
	f[0].where("/", "X-Key", "passer-by")
	eventually(t, "an idle pin has left the store", func() bool { return f[0].status().Pins.Expired == 1 && len(s.keys("*:pin:*")) == 1 })
	if joined := f[1].socket("room").Header.Get("Backend"); joined != home {
		t.Errorf("the room is on %s and on %s", home, joined)
	}
}

func TestAFleetRidesOutItsStore(t *testing.T) {
	t.Parallel()
	for name, outage := range map[string]func(*store) (end func()){
		"killed and restarted empty": func(s *store) func() {
			s.Kill()
			return func() { s.start() }
		},
		"frozen": func(s *store) func() {
			s.Signal(syscall.SIGSTOP)
			return func() { s.Signal(syscall.SIGCONT) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, s := startPool(t, 4).addresses, newStore(t).start()
			// The third Caddy gets no request during the outage, so it can afford to wait for a store that is late.
			f := startFleet(s, ringOf(a, "pin 1h {\nhold 1m\n}", ""))
			f[:2].unlike(a, shortHold, "")
			known := f[0].place(100)
			f[0].ring("drain", a[0])
			f.await("the drain is known", func(status report.Status) bool { return status.Drains != nil })

			end := outage(s)
			wantSame(t, known, f[0].place(200)[:100])
			f[1].place(200)
			f.await("the outage shows", func(status report.Status) bool { return status.Pins.Store.Error != "" })
			wantIn(t, f[0].metrics(), `store_up{ring="sessions",store="redis"} 0`, "store_latency_seconds")
			wantIn(t, f[1].ring("drain", a[1]), "the store is away")
			if text := f[0].ring("status", "--json"); strings.Contains(text, "s3cret") {
				t.Error("the password is in status")
			}
			for _, p := range f {
				p.awaitLastOfStore("away")
			}

			end()
			f.await("it has caught up", func(status report.Status) bool {
				return status.Pins.Store.Error == "" && !status.Pins.Store.Refilling && len(status.Drains) == 2
			})
			eventually(t, "the Caddys agree again", func() bool { return slices.Equal(f[0].place(200), f[1].place(200)) })
			wantSame(t, known, f.agreed(200)[:100])
			for _, p := range f {
				p.awaitLastOfStore("back")
			}
		})
	}
}

// awaitLastOfStore waits until the log's last word on the store is "away" or "back", and checks that each outage has one entry each way.
// A call that runs out of time on a busy machine is an outage too, so only one may have another cause.
func (p *proxy) awaitLastOfStore(word string) {
	p.t.Helper()
	var told []entry
	eventually(p.t, "the store is logged as "+word, func() bool {
		told = p.logged("pin store is")
		return told != nil && strings.HasPrefix(told[len(told)-1].Msg, "pin store is "+word)
	})
	faults := 0
	for i, e := range told {
		wantIn(p.t, e.Msg, []string{"is away", "is back"}[i%2])
		if e.Error != "" && !strings.Contains(e.Error, silentStore) {
			faults++
		}
	}
	if faults > 1 {
		p.t.Errorf("logged %+v, want one entry each way", told)
	}
}

func TestAStoreThatIsMissingAtTheStartOrRefusesThePassword(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	site := ringOf(startPool(t, 3).addresses, noHold, "")
	p := s.caddy(site)
	p.place(50)
	p.awaitLog("pin store is away", "")
	s.start()
	eventually(t, "the pins are written", func() bool { return len(s.keys("*:pin:*")) == 50 })

	s.do("CONFIG", "SET", "requirepass", "changed")
	refused := s.caddy(site)
	refused.place(5)
	refused.awaitStoreFault("WRONGPASS")
}

func TestKeysDoNotBounceWhenCaddysDisagree(t *testing.T) {
	t.Parallel()
	a := startPool(t, 4).addresses
	// A backend fails the health checks that name it.
	checks := func(sick string) string { return activeChecks + "health_headers {\nX-Sick " + sick + "\n}" }
	for name, sites := range map[string][2]string{
		"health": {ringOf(a, shortHold, checks(a[0])), ringOf(a, shortHold, checks(a[1]))},
		"pool":   {ringOf(a[1:], shortHold, ""), ringOf([]string{a[0], a[2], a[3]}, shortHold, "")},
	} {
		t.Run(name, func(t *testing.T) {
			f := startFleet(newStore(t).start(), ringOf(a, "pin 1h", ""))
			f.agreed(100)
			f[0].reload(shared(sites[0]))
			f[1].reload(shared(sites[1]))
			for i, p := range f[:2] {
				eventually(t, "status says who is behind", func() bool { return len(memberOf(p.status(), a[1-i]).Awaits) == 1 })
			}
			f[2:].await("the third knows too", func(s report.Status) bool { return memberOf(s, a[0]).Awaits != nil && memberOf(s, a[1]).Awaits != nil })
			// A key stays until the checks have failed for hold, and more than once.
			for i, p := range f[:2] {
				eventually(t, "the keys have left", func() bool { return p.place(200).counts()[a[i]] == 0 })
			}
			f.await("the moves are known", func(s report.Status) bool { return memberOf(s, a[0]).Pins+memberOf(s, a[1]).Pins == 0 })
			if wantSame(t, f.agreed(200), f.agreed(200)); f[0].status().Pins.Moved+f[1].status().Pins.Moved > 100 {
				t.Errorf("%+v and %+v", f[0].status().Pins, f[1].status().Pins)
			}
		})
	}
}

func TestACaddyWithALapsedDNSAnswerHoldsNobodyBack(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 3).addresses, startResolver(t)
	names.set("app.test", a[:2]...)
	f := startFleet(newStore(t).start(), names.ringOf(names.srv("app.test"), "pin 1h", ""))
	f.agreed(10)
	names.set("app.test", a...)
	key := 10
	eventually(t, "the newcomer takes a key", func() bool {
		key++
		return f[0].where("/", "X-Key", keyName(key)) == a[2]
	})
	if served := f[1].where("/", "X-Key", keyName(key)); served != a[2] {
		t.Errorf("the idle Caddy sent it to %s", served)
	}
}

// The fixture holds the commands that recreate what a release with format 1 stored. It must never be written again.
func TestStoreFormat1StillOpens(t *testing.T) {
	t.Parallel()
	a, s := startPool(t, 3).addresses, newStore(t).start()
	commands, err := os.ReadFile("testdata/store-format1.txt")
	must(t, err)
	for line := range strings.Lines(string(commands)) {
		s.do(strings.Fields(line)...)
	}
	p := s.caddy(ringOf(a, fmt.Sprintf("name my/shop\nidentity %s blue\nidentity %s green\npin 1h", a[0], a[1]), ""))
	eventually(t, "status has the stored drain, peer and pins", func() bool {
		status := p.status()
		return slices.Equal(status.Drains, []string{"10.0.0.9:8080"}) && len(status.Pins.Store.Peers) == 1 && memberOf(status, a[0]).AllPins() == 2
	})
	if wantSame(t, placement{a[0], a[1], a[0]}, p.place(3)); p.status().Requests.Outcomes["pinned"] != 3 || p.get("/").Status != http.StatusOK {
		t.Errorf("%+v", p.status().Requests)
	}
}
