package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const deploys = "../docs/deploys.md"

// blueGreen takes two backends for blue and two for green.
func blueGreen(t *testing.T, a []string) string {
	return strings.NewReplacer("blue1:8080", a[0], "blue2:8080", a[1], "green1:8080", a[2], "green2:8080", a[3]).Replace(recipe(t, deploys, "Blue/green", "caddyfile", nil))
}

func (p *proxy) mustScript(commands string) string {
	p.t.Helper()
	output, err := p.script(commands)
	if err != nil {
		p.t.Fatalf("%v: %s", err, output)
	}
	return output
}

// tab is a user with a socket open, who sends GETs and POSTs until the socket is cut, and then starts afresh.
func (p *proxy) tab(stopped *atomic.Bool, cutAt chan<- time.Time) {
	for !stopped.Load() {
		v := &rig.Visitor{Cookies: map[string]string{}}
		home := v.Get(p.client, p.Site, "/").Body
		socket, err := rig.OpenStream(p.Site, "Cookie: "+v.Header(), "Connection: Upgrade", "Upgrade: websocket")
		if err != nil || socket.Status != http.StatusSwitchingProtocols {
			p.t.Errorf("a socket got %+v, %v", socket, err)
			return
		}
		cut := make(chan time.Time, 1)
		go func() {
			socket.AwaitClose()
			cut <- time.Now()
		}()
		for i := 0; len(cut) == 0 && !stopped.Load(); i++ {
			request, _ := http.NewRequest([]string{http.MethodGet, http.MethodPost}[i%2], "http://"+p.Site, strings.NewReader(when(i%2 == 1, "an order")))
			request.Header.Set("Cookie", v.Header())
			reply, err := rig.Fetch(p.client, request)
			if err != nil || reply.Status != http.StatusOK {
				p.t.Errorf("a request got status %d, %v", reply.Status, err)
			}
			if reply.Body != home {
				cutAt <- time.Now()
				break
			}
			time.Sleep(20 * time.Millisecond)
		}
		if len(cut) > 0 {
			cutAt <- <-cut
		}
		socket.Close()
	}
}

func TestBlueGreenRecipeUnderLoad(t *testing.T) {
	t.Parallel()
	const within = time.Second
	switches, bootTime := 2, 100*time.Millisecond
	if *withApps {
		switches, bootTime = 20, 2*time.Second
	}
	backends := startPool(t, 4)
	versions := map[string][]*backend{"blue": backends.backends[:2], "green": backends.backends[2:]}
	versions["green"][0].Kill()
	versions["green"][1].Kill()
	p := startProxy(t, blueGreen(t, backends.addresses))
	wantIn(t, p.refusal("drain", "blue"), backends.addresses[2]+" of version green is not listening")
	must(t, os.WriteFile(filepath.Join(p.Dir, "deploy"), []byte("#!/bin/sh\n"), 0o700))

	var stopped atomic.Bool
	var tabs sync.WaitGroup
	cutAt := make(chan time.Time, 10_000)
	for range 8 {
		tabs.Go(func() { p.tab(&stopped, cutAt) })
	}
	defer tabs.Wait()
	defer stopped.Store(true)
	commands, old, next := replaced(t, recipe(t, deploys, "Blue/green", "sh", nil), "1h", within.String()), "blue", "green"
	var lastEnd time.Time
	for range switches {
		time.Sleep(bootTime)
		for _, b := range versions[next] {
			must(t, b.Start())
		}
		began := time.Now()
		wantIn(t, p.mustScript(strings.NewReplacer("blue", old, "green", next).Replace(commands)), " pinned", " left")
		for _, b := range versions[old] {
			b.Kill()
		}
		eventually(t, "the tabs have noticed", func() bool { return len(cutAt) >= 8 })
		for len(cutAt) > 0 {
			// A tab may tell of the last deadline twice.
			if at := <-cutAt; at.After(lastEnd.Add(bootTime)) && at.Before(began.Add(within)) {
				t.Errorf("a user was cut off %v after the switch began", at.Sub(began))
			}
		}
		old, next, lastEnd = next, old, time.Now()
	}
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
	p.ring("drain", "blue", "--within", "1d")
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
	f.await("the deadline is known", func(status report.Status) bool { return !status.Members[0].Deadline.IsZero() })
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
