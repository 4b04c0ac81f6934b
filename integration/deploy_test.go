package integration

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

const deploys = "../docs/deploys.md"

// blueGreen takes two backends for blue and two for green.
func blueGreen(t *testing.T, a []string) string {
	return strings.NewReplacer("blue1:8080", a[0], "blue2:8080", a[1], "green1:8080", a[2], "green2:8080", a[3]).Replace(recipe(t, deploys, "Blue/green on fixed addresses", "caddyfile", nil))
}

func (p *proxy) mustScript(commands string) string {
	p.t.Helper()
	output, err := p.script(commands)
	if err != nil {
		p.t.Fatalf("%v: %s", err, output)
	}
	return output
}

func TestBlueGreenRecipeForFixedAddresses(t *testing.T) {
	t.Parallel()
	apps := startSessionApps(t, 4)
	p := startProxy(t, blueGreen(t, apps.addresses))
	onBlue := p.logIn(10)
	commands, done := recipe(t, deploys, "Blue/green on fixed addresses", "sh", nil), make(chan string, 1)
	go func() {
		output, err := p.script(commands)
		done <- fmt.Sprint(output, err)
	}()
	eventually(t, "the command waits", func() bool { return strings.Contains(p.Output(), "/consistent_ring/drain?") })
	// A deadline that was short from the start could pass before the command had told of it.
	p.ask(http.MethodPost, "/consistent_ring/drain", "application/json", `{"upstream": "blue", "within": "1ms"}`)
	eventually(t, "the command has ended", func() bool { return len(done) > 0 })
	wantIn(t, <-done, "new users now go to green", " pinned", " left", "<nil>")
	p.entrance().want(http.StatusUnauthorized, onBlue, "/me")
	for _, v := range p.logIn(10) {
		if !slices.Contains(apps.addresses[2:], v.Backend) {
			t.Errorf("a new user went to %s", v.Backend)
		}
	}
}

func TestASwitchToAVersionThatNeverStartsChangesNothing(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 4)
	a := backends.addresses
	backends.backends[3].Kill()
	p := startProxy(t, blueGreen(t, a))
	wantIn(t, p.refusal("switch", "green", "--timeout", "1ms"), "nothing has changed", a[3]+" is not listening")
	wantIn(t, p.refusal("switch", "purple"), `no version "purple"`, "blue, green")
	if drains := p.status().Drains; drains != nil {
		t.Errorf("these are drained: %q", drains)
	}
	wantIn(t, p.mustScript("caddy ring switch ' Green' --now"), a[0], a[1], "drained")
}

func TestCanaryRecipe(t *testing.T) {
	t.Parallel()
	a := startSessionApps(t, 3).addresses
	site := recipe(t, deploys, "A canary", "caddyfile", a)
	p := newProxy(t)
	must(t, p.Start(replaced(t, p.Caddyfile("", site), "servers {", "servers {\ntrusted_proxies static private_ranges")))
	its, others := usersOf(a[2], p.logIn(300))
	if len(its) < 8 || len(its) > 60 || p.where("/", "X-Forwarded-For", "10.1.2.3") != a[2] {
		t.Errorf("the canary has %d of 300 users, or is not the staff's", len(its))
	}
	wantIn(t, p.ring("status"), "VERSION", "canary   1 of 1 up  10%")
	wantIn(t, p.metrics(), fmt.Sprintf(`version_users{ring="sessions",version="canary"} %d`, len(its)))
	wantIn(t, p.ring("plan", "--config", p.configFile("wider", replaced(t, site, "10%", "50%"))), "canary from 10% to 50%", "0 of 300 would break")

	p.mustScript(recipe(t, deploys, "A canary", "sh", nil))
	p.entrance().want(http.StatusUnauthorized, its, "/me")
	p.wantLoggedIn(others)
	if p.where("/", "X-Forwarded-For", "10.1.2.3") == a[2] {
		t.Error("the canary still serves")
	}
}

func TestRollbackRecipe(t *testing.T) {
	t.Parallel()
	a := startSessionApps(t, 4).addresses
	p := startProxy(t, blueGreen(t, a))
	onBlue := p.logIn(10)
	p.mustScript("caddy ring switch green --within 1d")
	onGreen := p.logIn(10)
	p.mustScript(recipe(t, deploys, "A rollback", "sh", nil))
	p.wantLoggedIn(onBlue)
	for _, v := range onGreen {
		if served := v.Get(p.client, p.Site, "/").Body; !slices.Contains(a[2:], v.Backend) || !slices.Contains(a[:2], served) {
			t.Errorf("a user went from %s to %s", v.Backend, served)
		}
	}
}

func TestADeadlineHoldsAcrossAFleetAndItsRestarts(t *testing.T) {
	t.Parallel()
	a, s := startSessionApps(t, 4).addresses, newStore(t).start()
	f := startFleet(s, blueGreen(t, a))
	visitors, done := f[1].logIn(10), make(chan string, 1)
	go func() {
		output, err := f[0].script("caddy ring drain blue --within 4s --wait")
		done <- fmt.Sprint(output, err)
	}()
	// On a busy machine the deadline may have passed by now, and status shows it no longer.
	f.await("the drain is known", func(status report.Status) bool { return status.Members[0].State == "drained" })
	f[0].Stop()
	f[0].start(shared(blueGreen(t, a)))
	eventually(t, "the drain has ended", func() bool {
		for i, v := range visitors {
			v.Get(f[i%3].client, f[i%3].Site, "/")
		}
		return len(done) > 0
	})
	wantIn(t, <-done, "<nil>")
	for i, v := range visitors {
		if served := v.Get(f[i%3].client, f[i%3].Site, "/").Body; !slices.Contains(a[2:], served) {
			t.Errorf("a user is still on %s", served)
		}
	}
}

func TestADrainIsNotOverWhileAnotherCaddyKeepsItsUsers(t *testing.T) {
	t.Parallel()
	for name, order := range map[string]string{"now": `"now": true`, "deadline": `"within": "1ms"`} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, s := startSessionApps(t, 4).addresses, newStore(t).start()
			p, slow := s.caddy(blueGreen(t, a)), s.caddy(blueGreen(t, a))
			state := func() report.Drain { return decode[report.Drain](t, p.steer("drain", "blue").Body) }
			eventually(t, "the two know of each other", func() bool { return p.status().Pins.Store.Peers != nil })
			eventually(t, "both have heard of the drain", func() bool { return state().Done() })
			slow.Signal(syscall.SIGSTOP)
			p.ask(http.MethodPost, "/consistent_ring/drain", "application/json", `{"upstream": "blue", `+order+`}`)
			time.Sleep(2 * time.Millisecond)
			meanwhile := state()
			slow.Signal(syscall.SIGCONT)
			wantIn(t, meanwhile.Unconfirmed, "no word yet from", fmt.Sprint("/", slow.PID()))
			eventually(t, "the drain has ended", func() bool { return state().Done() })
		})
	}
}

func TestADrainGoesWithASiteThatGetsARingOfItsOwn(t *testing.T) {
	t.Parallel()
	a := startSessionApps(t, 4).addresses
	site := blueGreen(t, a)
	p, done := startProxy(t, route("/blog", site)+route("/shop", site)), make(chan string, 1)
	p.get("/blog")
	p.ring("drain", "blue", "--within", "1h")
	go func() {
		output, err := p.script("caddy ring drain blue --wait")
		done <- fmt.Sprint(output, err)
	}()
	eventually(t, "the command waits", func() bool { return strings.Contains(p.Output(), "/consistent_ring/drain?") })
	p.reload(route("/blog", site) + route("/shop", withOptions(site, "headroom 9")) + route("/test", withOptions(anyWebApp(t, a[:2]), "name test")))
	rings := p.statuses()
	if served := p.get("/shop").Body; len(rings) != 3 || rings[1].Members[0].Deadline.IsZero() || rings[2].Drains != nil || !slices.Contains(a[2:], served) {
		t.Fatalf("a newcomer went to %s, in %+v", served, rings)
	}
	for _, ring := range rings[:2] {
		p.ring("drain", "blue", "--now", "--ring", ring.Name)
	}
	wantIn(t, <-done, "<nil>", rings[0].Name, rings[1].Name)
}

func TestMergedSitesForgetNoUserAndReviveNoDrain(t *testing.T) {
	t.Parallel()
	a := startSessionApps(t, 2).addresses
	site := anyWebApp(t, a)
	merged, split := route("/a", site)+site, route("/a", site)+withOptions(site, "headroom 9")
	p := startProxy(t, split)
	p.logIn(30)
	p.ring("drain", a[0])
	p.reload(merged)
	if state := decode[report.Drain](t, p.steer("drain", a[0]).Body); state.Done() {
		t.Errorf("the users of the ring that has gone are forgotten: %+v", state)
	}
	p.Stop()
	p.start(merged).ring("undrain", a[0])
	p.Stop()
	for _, ring := range p.start(split).statuses() {
		if ring.Drains != nil {
			t.Errorf("%s has %v drained again", ring.Name, ring.Drains)
		}
	}
}

func TestADrainActsOnEveryRingThatHasTheBackend(t *testing.T) {
	t.Parallel()
	a := startPool(t, 3).addresses
	p := startProxy(t, route("/one", ringOf(a, "name one\nversion old "+a[0], ""))+route("/two", ringOf(a, "name two\nversion old "+a[1], "")))
	wantIn(t, p.refusal("drain", "old"), "means different backends", "--ring")
	p.ring("drain", a[0], a[1], "--wait")
	p.ring("undrain", "old", "--ring", "two")
	if rings := p.statuses(); len(rings[0].Drains)+len(rings[1].Drains) != 3 {
		t.Errorf("drained are %v and %v", rings[0].Drains, rings[1].Drains)
	}
}
