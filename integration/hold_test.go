package integration

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// sessionSources keep the users of a session app: by its own cookie, and by Caddy's.
var sessionSources = []string{"cookie connect.sid", "browser"}

func sessionRing(source string, upstreams []string, pinOptions, extra string) string {
	return fmt.Sprintf("reverse_proxy %s {\nlb_policy consistent_ring %s {\npin 1h {\n%s\n}\n}\n%s\n}", strings.Join(upstreams, " "), source, pinOptions, extra)
}

// shop is a site whose first backend is about to stumble.
type shop struct {
	*proxy
	entrance
	t           *testing.T
	apps        sessionApps
	app         *rig.SessionApp
	its, others []visitor
}

// openShop starts three backends and a Caddy, and has users log in.
func openShop(t *testing.T, source, pinOptions, extra string) shop {
	apps := startSessionApps(t, 3)
	p := startProxy(t, sessionRing(source, apps.addresses, pinOptions, extra))
	its, others := usersOf(apps.addresses[0], p.logIn(60))
	return shop{p, p.entrance(), t, apps, apps.all[0], its, others}
}

func withShops(t *testing.T, pinOptions, extra string, test func(*testing.T, shop)) {
	t.Parallel()
	for _, source := range sessionSources {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			test(t, openShop(t, source, pinOptions, extra))
		})
	}
}

// whileWaiting has the backend's users wait for it, calls a function, and returns their statuses.
func (s shop) whileWaiting(then func()) map[int]int {
	s.t.Helper()
	statuses := make(chan map[int]int, 1)
	go func() { statuses <- s.visit(s.its, "/me") }()
	eventually(s.t, "the users wait", func() bool { return memberOf(s.status(), s.app.Address).Waiting == len(s.its) })
	s.entrance.wantLoggedIn(s.others)
	then()
	return <-statuses
}

func (s shop) wantAllServed(statuses map[int]int) {
	s.t.Helper()
	if statuses[http.StatusOK] != len(s.its) {
		s.t.Fatalf("the statuses are %v, want 200 for all %d users", statuses, len(s.its))
	}
}

func (s shop) wantNobodyMoved() {
	s.t.Helper()
	if s.entrance.wantLoggedIn(slices.Concat(s.its, s.others)); s.status().Pins.Moved > 0 {
		s.t.Errorf("%+v", s.status().Pins)
	}
}

func TestHoldRidesOutARestartACutAndAFailedCheck(t *testing.T) {
	withShops(t, "hold 1m", activeChecks, func(t *testing.T, s shop) {
		s.want(http.StatusOK, s.its, "/cut")

		s.app.Kill()
		s.wantAllServed(s.whileWaiting(func() {
			s.entrance.logIn(20)
			wantIn(t, s.ring("status"), "hold 1m0s", fmt.Sprint(len(s.its), " requests wait for it"))
			labels := fmt.Sprintf(`{ring="sessions",upstream=%q} `, s.app.Address)
			wantIn(t, s.metrics(), "member_waited_for"+labels+"1", fmt.Sprint("member_waiting", labels, len(s.its)))
			must(t, s.app.Start())
		}))

		s.app.Sick.Store(true)
		eventually(t, "the check fails", func() bool { return memberOf(s.status(), s.app.Address).WaitedFor })
		s.wantAllServed(s.whileWaiting(func() { s.app.Sick.Store(false) }))
		s.wantNobodyMoved()
	})
}

func TestHoldOverrulesPassiveChecks(t *testing.T) {
	withShops(t, "hold 1m", "fail_duration 1m", func(t *testing.T, s shop) {
		s.want(http.StatusBadGateway, s.its[:1], "/abort")
		if s.wantNobodyMoved(); memberOf(s.status(), s.app.Address).State != "unhealthy" {
			t.Errorf("%+v", s.status().Members)
		}
	})
}

func TestWithoutHoldPinsStayIfNoMemberAnswers(t *testing.T) {
	withShops(t, "hold off", "lb_retries 1", func(t *testing.T, s shop) {
		s.want(http.StatusBadGateway, s.its, "/abort")
		for _, app := range s.apps.all {
			app.Kill()
		}
		s.want(http.StatusBadGateway, s.its, "/me")
		for _, app := range s.apps.all {
			must(t, app.Start())
		}
		s.wantNobodyMoved()

		s.want(http.StatusUnauthorized, s.its[:1], "/cut")
		s.entrance.wantLoggedIn(s.its[1:])
	})
}

// closeEveryConnection is what Docker's port proxy does for a container that is down.
func closeEveryConnection(t *testing.T, address string) {
	var listener net.Listener
	eventually(t, "the port is free", func() (free bool) {
		var err error
		listener, err = net.Listen("tcp", address)
		return err == nil
	})
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
}

func TestUsersOfABackendThatIsGoneMoveAfterHoldAndNoRequestFails(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		extra string
		fault func(shop)
	}{
		"dead":   {"", func(s shop) { s.app.Kill() }},
		"closes": {"", func(s shop) { s.app.Kill(); closeEveryConnection(s.t, s.app.Address) }},
		"hangs": {activeChecks + "health_timeout 500ms", func(s shop) {
			s.app.Hung.Store(true)
			// Users wait only once the watcher has seen the failure. On a busy machine, other checks may run out of time before.
			eventually(s.t, "the backend has left the ring", func() bool {
				own := slices.DeleteFunc(s.logged(left, joined), func(e entry) bool { return e.Upstream != s.app.Address })
				return len(own) > 0 && own[len(own)-1].Reason == "unhealthy"
			})
		}},
	} {
		t.Run(name, func(t *testing.T) {
			withShops(t, "hold 2s", c.extra, func(t *testing.T, s shop) {
				c.fault(s)
				// 401 comes from another backend.
				s.want(http.StatusUnauthorized, s.its, "/me")
				// A check that was late during the logins has left entries about new users.
				s.awaitEntry(reassigned, "for a pin that has left the backend", func(e entry) bool {
					return e.Reason == "unhealthy" && e.PinMoved && e.From == s.app.Address
				})
				if pins := s.status().Pins; int(pins.Moved) != len(s.its) {
					t.Errorf("%+v, for %d users", pins, len(s.its))
				}
			})
		})
	}
}

func TestStrictGivesErrorsAndLosesNothing(t *testing.T) {
	withShops(t, "strict\nhold 300ms", "", func(t *testing.T, s shop) {
		s.app.Kill()
		for range 3 {
			if statuses := s.visit(s.its, "/me"); statuses[http.StatusBadGateway]+statuses[http.StatusServiceUnavailable] != len(s.its) {
				t.Fatalf("the statuses are %v", statuses)
			}
			s.entrance.logIn(10)
		}
		must(t, s.app.Start())
		eventually(t, "it is back", func() bool { return memberOf(s.status(), s.app.Address).State == "up" })
		s.wantNobodyMoved()
		s.ring("drain", s.app.Address, "--now")
		s.want(http.StatusUnauthorized, s.its, "/me")
	})
}

func TestAWaitOutlastsAReloadAndEndsWithItsClientOrCaddy(t *testing.T) {
	apps := startSessionApps(t, 2)
	site := sessionRing("browser", apps.addresses, "hold 1h", "")
	p := newProxy(t)
	// With no grace period, Caddy stops only when its requests have ended.
	eternal := strings.Replace(p.Caddyfile("", site), "grace_period 5s", "", 1)
	must(t, p.Start(eternal))
	its, others := usersOf(apps.addresses[0], p.logIn(40))
	s := shop{p, p.entrance(), t, apps, apps.all[0], its, others}
	s.app.Kill()
	p.client.CloseIdleConnections()
	idle := p.goroutines()

	const crowd = 2000
	impatient, hangUp := context.WithCancel(t.Context())
	go atOnce(crowd, func(int) {
		request, _ := http.NewRequestWithContext(impatient, http.MethodGet, "http://"+p.Site+"/me", nil)
		request.Header.Set("Cookie", its[0].Header())
		_, _ = rig.Fetch(p.client, request)
	})
	eventually(t, "the crowd waits", func() bool { return memberOf(p.status(), s.app.Address).Waiting == crowd })
	if checks := strings.Count(p.ask(http.MethodGet, "/debug/pprof/goroutine?debug=2", "", "").Body, ".keepChecking("); checks < 1 || checks > len(apps.all) {
		t.Errorf("%d goroutines check ports", checks)
	}
	hangUp()
	eventually(t, "nothing is left of it", func() bool { return p.goroutines() < idle+20 })

	s.wantAllServed(s.whileWaiting(func() {
		p.load("text/caddyfile", eternal)
		must(t, s.app.Start())
	}))
	s.app.Kill()
	if statuses := s.whileWaiting(p.Stop); statuses[http.StatusBadGateway]+statuses[http.StatusServiceUnavailable] != len(its) {
		t.Errorf("at the stop, the statuses are %v", statuses)
	}
}

func TestAMemberOnItsWayOutKeepsItsUsers(t *testing.T) {
	t.Parallel()
	for _, source := range sessionSources {
		for _, way := range []string{"DNS", "reload", "readiness"} {
			t.Run(source+"/"+way, func(t *testing.T) {
				t.Parallel()
				apps, names := startSessionApps(t, 3), startResolver(t)
				a, leaver := apps.addresses, apps.addresses[0]
				site := sessionRing(source, a, "linger 1h", activeChecks)
				if names.set("app.test", a...); way == "DNS" {
					site, leaver = names.dynamic(sessionRing(source, a, "linger 1h", ""), a), target(a[0])
				}
				p := startProxy(t, site)
				visitors := p.logIn(40)
				p.wantLoggedIn(visitors)
				switch way {
				case "DNS":
					names.set("app.test", a[1:]...)
				case "reload":
					p.reload(sessionRing(source, a[1:], "linger 1h", activeChecks))
				case "readiness":
					apps.all[0].Sick.Store(true)
				}
				eventually(t, "it lingers", func() bool {
					p.wantLoggedIn(visitors)
					return slices.ContainsFunc(p.status().Lingering, func(l report.Lingering) bool { return l.Upstream == leaver && l.Pins > 0 })
				})
				its, _ := usersOf(a[0], visitors)
				newcomers, _ := usersOf(a[0], p.logIn(30))
				if state := decode[report.Drain](t, p.steer("drain", leaver).Body); newcomers != nil || state.Pins != len(its) {
					t.Errorf("it has %d newcomers, and %+v for its %d users", len(newcomers), state, len(its))
				}
				p.wantLoggedIn(visitors)
				wantIn(t, p.ring("status"), "Lingering", leaver+" until")
				wantIn(t, p.metrics(), fmt.Sprintf(`member_lingering{ring="sessions",upstream=%q} 1`, leaver))
				p.ring("drain", leaver, "--now")
				p.entrance().want(http.StatusUnauthorized, its, "/me")
			})
		}
	}
}

func TestARoomIsNeverInTwoPlaces(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	a := backends.addresses
	p := startProxy(t, ringOf(a, "pin {\nlinger 1h\n}", ""))
	rooms := p.place(30)
	for i := range rooms {
		p.socket(keyName(i))
		events, err := rig.OpenStream(p.Site, "X-Key: "+keyName(i), "Accept: text/event-stream")
		must(t, err)
		t.Cleanup(events.Close)
	}
	p.reload(ringOf(a[1:], "pin {\nlinger 1h\n}", ""))
	if wantSame(t, rooms, p.place(30)); p.status().Lingering[0].InFlight != 2*rooms.counts()[a[0]] {
		t.Errorf("a lingering member has %+v", p.status().Lingering)
	}

	p.reload(ringOf(a, "pin {\nhold off\n}", activeChecks))
	backends.backends[1].sick.Store(true)
	p.awaitLog(left, "unhealthy")
	p.place(30)
	backends.backends[1].sick.Store(false)
	p.ring("drain", a[2], "--now")
	eventually(t, "the streams of rooms that have moved are closed", func() bool {
		return memberOf(p.status(), a[1]).Streams+memberOf(p.status(), a[2]).Streams == 0
	})
	if streams := memberOf(p.status(), a[0]).Streams; streams != 2*rooms.counts()[a[0]] {
		t.Errorf("%d streams are left of %d rooms that stayed", streams, rooms.counts()[a[0]])
	}
}

func TestPlaceFewestFillsANewBackendFirst(t *testing.T) {
	t.Parallel()
	for _, source := range sessionSources {
		a := startSessionApps(t, 3).addresses
		p := startProxy(t, sessionRing(source, a[:2], "place fewest", ""))
		join := func(n int) (visitors []visitor) {
			for range n {
				visitors = append(visitors, p.logIn(1)...)
			}
			return visitors
		}
		before := join(120)
		p.reload(sessionRing(source, a, "place fewest", ""))
		its, _ := usersOf(a[2], join(60))
		if t.Logf("%s: the empty member got %d of 60", source, len(its)); len(its) < 55 {
			t.Error("want 55 or more")
		}
		p.wantLoggedIn(before)
	}
}
