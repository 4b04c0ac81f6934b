package integration

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

func (p *proxy) lookup(key string) report.Lookup {
	p.t.Helper()
	return decode[report.Lookup](p.t, p.ask(http.MethodPost, "/consistent_ring/lookup", "application/json", fmt.Sprintf(`{"key": %q}`, key)).Body)
}

func TestEveryLogoutIsInTheLogAndInLookupWithItsCause(t *testing.T) {
	t.Parallel()
	for cause, c := range map[string]struct {
		pinOptions, extra string
		happen            func(s shop, without string)
	}{
		"failed_attempt": {"hold off", "lb_retries 1", func(shop, string) {}},
		"refused":        {"hold 300ms", "", func(s shop, _ string) { s.app.Kill() }},
		"left_pool":      {"", "", func(s shop, without string) { s.reload(without) }},
		"drain_now":      {"", "", func(s shop, _ string) { s.ring("drain", s.app.Address, "--now", "--wait") }},
		"active_checks": {"hold off", activeChecks, func(s shop, _ string) {
			s.app.Sick.Store(true)
			s.awaitLog(left, "unhealthy")
		}},
		"passive_checks": {"hold off", "fail_duration 1m\nlb_retries 1", func(s shop, _ string) {
			s.visit(s.logInAt(s.app.Address), "/cut")
			s.awaitLog(left, "unhealthy")
		}},
	} {
		t.Run(cause, func(t *testing.T) {
			withShops(t, c.pinOptions, c.extra, func(t *testing.T, s shop) {
				source, keys, start := s.status().Placement.Key[0], []string{}, time.Now()
				for _, v := range s.its {
					keys = append(keys, cmp.Or(v.Cookies["ring_sessions"], v.Cookies["connect.sid"]))
				}
				c.happen(s, sessionRing(source, s.apps.addresses[1:], c.pinOptions, c.extra))
				s.want(http.StatusUnauthorized, s.its, cmp.Or(when(cause == "failed_attempt", "/cut"), "/me"))
				for _, key := range keys {
					found := s.lookup(key)
					if e := found.Earlier; e == nil || e.Cause != cause || e.Time.Before(start.Truncate(time.Second)) {
						t.Fatalf("lookup gives %+v", e)
					}
					eventually(t, "the move is logged", func() bool {
						return slices.ContainsFunc(s.logged(reassigned), func(e entry) bool {
							return e.KeyHash == found.KeyHash && e.PinMoved && e.Cause == cause && e.From == s.app.Address && e.To != e.From
						})
					})
				}
				wantIn(t, s.ring("lookup", keys[0]), "earlier", s.app.Address+", until ", "cause "+cause)
			})
		})
	}
}

// logInAt returns one new user of a backend.
func (s shop) logInAt(backend string) []visitor {
	its, _ := usersOf(backend, s.entrance.logIn(60))
	return its[:1]
}

func TestLookupKnowsOfAPinThatHasLapsed(t *testing.T) {
	t.Parallel()
	p := startProxy(t, ringOf(startPool(t, 3).addresses, "pin 1s", ""))
	socket := p.socket("ann")
	home := p.where("/", "X-Key", "ann")
	socket.Close()
	eventually(t, "the pin has lapsed", func() bool { return p.lookup("ann").Pin == "" })
	if e := p.lookup("ann").Earlier; e == nil || e.Upstream != home || e.Cause != "lapsed" {
		t.Errorf("%+v", e)
	}
	if p.socket("ann"); p.lookup("ann").Earlier != nil {
		t.Error("a key that is back on its member is said to have left it")
	}
}

const showPin = "header_down X-Pin [{rp.ring.pin}]"

func (p *proxy) wantPin(want string, headers ...string) {
	p.t.Helper()
	if got := p.get("/", headers...).Header.Get("X-Pin"); got != "["+want+"]" {
		p.t.Errorf("with %q the pin is %s, want [%s]", headers, got, want)
	}
}

func TestAPlaceholderSaysWhatBecameOfThePin(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	a := backends.addresses
	p := startProxy(t, ringOf(a, "", showPin))
	placed := p.place(60)
	p.wantPin("", "X-Key", "ann")

	p.reload(ringOf(a, "pin {\nhold 200ms\n}", showPin))
	p.wantPin("")
	p.wantPin("made", "X-Key", placed.keyOf(a[0]))
	p.wantPin("kept", "X-Key", placed.keyOf(a[0]))
	backends.backends[0].Kill()
	p.wantPin("moved", "X-Key", placed.keyOf(a[0]))
	p.wantPin("kept", "X-Key", placed.keyOf(a[0]))
	for i, owner := range placed {
		if keyName(i) != placed.keyOf(a[0]) && owner == a[0] {
			p.wantPin("made", "X-Key", keyName(i))
		}
	}

	p.reload(sessionRing("browser", a[1:2], "", showPin))
	p.wantPin("made")
	cookie, _, _ := strings.Cut(p.get("/").Header.Get("Set-Cookie"), ";")
	p.wantPin("kept", "Cookie", cookie)
	p.reload(sessionRing("browser", a[2:], "", showPin))
	p.wantPin("moved", "Cookie", cookie)
}

func TestAPinIsUnconfirmedUntilTheStoreHasAnswered(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	p := s.caddy(ringOf(startPool(t, 3).addresses, "pin 1h {\nhold off\n}", showPin))
	p.wantPin("unconfirmed", "X-Key", "ann")
	p.wantPin("unconfirmed", "X-Key", "ann")
	s.start()
	eventually(t, "the pin is confirmed", func() bool { return p.get("/", "X-Key", "ann").Header.Get("X-Pin") == "[kept]" })
	p.reload(shared(ringOf(startPool(t, 3).addresses, "pin 1h {\nhold 10s\n}", showPin)))
	p.wantPin("made", "X-Key", "bob")
}

func TestPinsOnABackupAreWarnedOf(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 4)
	a := backends.addresses
	p := startProxy(t, ringOf(a[:2], "pin\nbackup "+a[1], "lb_retries 1"))
	backends.backends[0].Kill()
	p.place(60)
	must(t, backends.backends[0].Start())
	p.awaitWarning("pins sit on the backup "+a[1], "caddy ring drain ADDR --now")
	p.ring("drain", a[1], "--now", "--wait")
	p.ring("undrain", a[1])
	p.place(60)
	fleet{p}.await("the remedy has worked", func(status report.Status) bool {
		return !strings.Contains(fmt.Sprint(status.Warnings), "backup")
	})
}
