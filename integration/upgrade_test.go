package integration

import (
	"net/http"
	"slices"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// earlierCaddy has the release that first stored pins. .ci/run builds it from git.
const earlierCaddy = "caddy-earlier"

// restartAs stops a Caddy and starts another program in its folder. "" is this release.
func (p *proxy) restartAs(program, site string) {
	p.t.Helper()
	p.Stop()
	p.client.CloseIdleConnections()
	p.Program = program
	p.start(site)
}

func TestTheEarlierReleasesPinFileOpensWholeAndBack(t *testing.T) {
	t.Parallel()
	p, a := newProxy(t), startSessionApps(t, 3).addresses
	earlier, site := need(t, earlierCaddy), sessionRing("cookie connect.sid", a, "", "")
	p.Program = earlier
	visitors := p.start(site).logIn(60)
	p.ring("drain", a[0])
	for _, program := range []string{"", earlier, ""} {
		p.restartAs(program, site)
		p.wantLoggedIn(visitors)
		newcomers := p.logIn(20)
		if its, _ := usersOf(a[0], newcomers); its != nil || p.logged("pin file was damaged", "pin store is away") != nil {
			t.Fatalf("with %q the drained backend has %d new users, or the file is in doubt", program, len(its))
		}
		visitors = append(visitors, newcomers...)
	}
}

func TestAFleetIsUpgradedOneCaddyAtATime(t *testing.T) {
	earlier, apps, s := need(t, earlierCaddy), startSessionApps(t, 4), newStore(t).start()
	a, site := apps.addresses, shared(sessionRing("cookie connect.sid", apps.addresses, "", ""))
	f := startFleet(s, site)
	for _, p := range f {
		p.restartAs(earlier, site)
	}
	var visitors []visitor
	// Without hold a store that is slow costs sessions, so users come one at a time.
	wantAllLoggedIn := func() {
		t.Helper()
		for _, p := range f {
			for user := range slices.Chunk(visitors, 1) {
				p.wantLoggedIn(user)
			}
		}
	}
	for step := range len(f) + 1 {
		f.await("the Caddys know each other", func(status report.Status) bool {
			return len(status.Pins.Store.Peers) == 2 && !status.Pins.Store.Refilling
		})
		for i := range 45 {
			visitors = append(visitors, f[i%len(f)].logIn(1)...)
		}
		wantAllLoggedIn()

		// The first Caddy is of the later release from the first step on, and the last of the earlier one until the last step.
		for _, pair := range [][2]*proxy{{f[0], f[2]}, {f[2], f[0]}} {
			its, _ := usersOf(a[0], visitors)
			pair[0].ring("drain", a[0])
			f.await("the drain is known", func(status report.Status) bool { return len(status.Drains) == 1 })
			eventually(t, "the drain counts the fleet's users", func() bool {
				state := decode[report.Drain](t, pair[1].steer("drain", a[0]).Body)
				return state.Pins >= len(its) && state.Unconfirmed == ""
			})
			pair[1].ring("undrain", a[0])
			f.await("the drain has ended", func(status report.Status) bool { return status.Drains == nil })
		}

		cleared, mover := a[1+step%3], f[2*(step%2)]
		its, others := usersOf(cleared, visitors)
		mover.ring("drain", cleared, "--now", "--wait")
		f.await("the pins have ended", func(status report.Status) bool { return memberOf(status, cleared).Pins == 0 })
		f[1].entrance().want(http.StatusUnauthorized, its, "/me")
		mover.ring("undrain", cleared)
		f.await("the drain has ended", func(status report.Status) bool { return status.Drains == nil })
		if visitors = others; step < len(f) {
			f[step].restartAs("", site)
		}
	}
	wantAllLoggedIn()
}
