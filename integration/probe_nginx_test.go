package integration

import (
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// frontedApp is a session app behind its own nginx. It answers with the address of that nginx.
type frontedApp struct {
	nginx *rig.Process
	app   *rig.Server
}

// startFrontedApps starts three of them behind a Caddy, and returns the first.
func startFrontedApps(t *testing.T, source string) (*proxy, frontedApp) {
	needApps(t)
	t.Parallel()
	need(t, string(rig.Nginx))
	var apps []frontedApp
	var addresses []string
	for range 3 {
		sessions := rig.NewSessionApp()
		app := &rig.Server{Address: rig.FreeAddress(), Handler: sessions}
		nginx, err := rig.StartNginxSite(t.TempDir(), fmt.Sprintf("location / { proxy_pass http://%s; }", app.Address))
		must(t, err)
		t.Cleanup(nginx.Stop)
		sessions.Address = nginx.Address
		must(t, app.Start())
		t.Cleanup(app.Kill)
		apps = append(apps, frontedApp{nginx, app})
		addresses = append(addresses, nginx.Address)
	}
	return startProxy(t, oneLine(source, addresses, "")), apps[0]
}

// awaitPlacement waits until all keys are where they were.
func (p *proxy) awaitPlacement(before placement) {
	p.t.Helper()
	eventually(p.t, "all keys have returned", func() bool { return slices.Equal(before, p.place(len(before))) })
}

// wantNewcomersToAvoid has new users log in, none of whom may get a backend.
func (p *proxy) wantNewcomersToAvoid(upstream string) {
	p.t.Helper()
	if its, _ := usersOf(upstream, p.logIn(20)); len(its) > 0 {
		p.t.Errorf("%d newcomers went to %s", len(its), upstream)
	}
}

func TestRealFrozenProcessLosesOnlyItsKeysUntilItThaws(t *testing.T) {
	p, first := startFrontedApps(t, "header X-Key")
	address := first.nginx.Address
	before := p.place(100)

	thaw := freeze(t, first.nginx.PID())
	start := time.Now()
	hung := inBackground(func() string { return p.served("X-Key", before.keyOf(address)) })
	// Traffic goes on, so requests pile up on the frozen backend.
	var meanwhile []func() string
	eventually(t, "the backend is silent", func() bool {
		key := keyName(len(meanwhile) % len(before))
		meanwhile = append(meanwhile, inBackground(func() string { return p.served("X-Key", key) }))
		return p.verdictOn(address) == silent
	})
	logTime(t, start, "ejected")
	if state := memberOf(p.status(), address).State; state != "unhealthy" {
		t.Errorf("its state is %q", state)
	}
	// The verdict is checked again every few seconds, and must not flap.
	for end := time.Now().Add(pastAnyVerdict); time.Now().Before(end); time.Sleep(250 * time.Millisecond) {
		wantOnlyMoved(t, before, p.place(len(before)), address)
	}

	thaw()
	start = time.Now()
	p.awaitPlacement(before)
	logTime(t, start, "all keys returned")
	if served := hung(); served != address {
		t.Errorf("the request that was already sent got %s", served)
	}
	for i, result := range meanwhile {
		home := before[i%len(before)]
		if !slices.Contains(before, result()) {
			t.Errorf("a request for %s got %s", home, result())
		} else if home != address && result() != home {
			t.Errorf("a request for %s went to %s", home, result())
		}
	}
	p.wantEjected(address)
}

func TestRealFrozenProcessLosesItsUsersAfterAMinute(t *testing.T) {
	p, first := startFrontedApps(t, "browser")
	address := first.nginx.Address
	its, others := usersOf(address, p.logIn(60))

	freeze(t, first.nginx.PID())
	start := time.Now()
	// The user gives up and reloads, again and again.
	impatient := &http.Client{Timeout: time.Second}
	isServed := func() bool { return its[0].Get(impatient, p.Site, "/").Status == http.StatusOK }
	isServed()
	p.awaitEjection(address, silent)
	logTime(t, start, "ejected")
	p.wantNewcomersToAvoid(address)

	// The minute begins again if the machine is too busy for a control to pass.
	for !isServed() {
		if time.Since(start) > 5*time.Minute {
			t.Fatal("the user is never served")
		}
		time.Sleep(100 * time.Millisecond)
	}
	if time.Since(start) < time.Minute {
		t.Errorf("the user has moved after only %s", time.Since(start))
	}
	logTime(t, start, "the first user moved")
	p.entrance().want(http.StatusOK, its[1:], "/")
	p.wantLoggedIn(others)
	p.wantEjected(address)
}

func TestRealNginxWithADeadAppLosesOnlyItsKeys(t *testing.T) {
	p, first := startFrontedApps(t, "header X-Key")
	address := first.nginx.Address
	before := p.place(100)

	first.app.Kill()
	start := time.Now()
	p.served("X-Key", before.keyOf(address))
	p.awaitEjection(address, failing)
	logTime(t, start, "ejected")
	if probe := memberOf(p.status(), address).Probe; probe.Status != http.StatusBadGateway {
		t.Errorf("status says that the probe got %d", probe.Status)
	}
	wantOnlyMoved(t, before, p.place(len(before)), address)

	must(t, first.app.Start())
	start = time.Now()
	p.awaitPlacement(before)
	logTime(t, start, "all keys returned")
	p.wantEjected(address)
}

func TestRealNginxWithARestartingAppFailsNoPageLoad(t *testing.T) {
	p, first := startFrontedApps(t, "browser")
	visitors := p.logIn(120)
	its, others := usersOf(first.nginx.Address, visitors)

	first.app.Kill()
	start := time.Now()
	// Half of the users come before the ring knows anything, and half after.
	early := inBackground(func() map[int]int { return p.entrance().visit(its[:len(its)/2], "/me") })
	time.Sleep(2 * time.Second)
	late := inBackground(func() map[int]int { return p.entrance().visit(its[len(its)/2:], "/me") })
	p.wantLoggedIn(others)
	time.Sleep(time.Until(start.Add(4 * time.Second)))
	must(t, first.app.Start())

	if served := early()[http.StatusOK] + late()[http.StatusOK]; served != len(its) {
		t.Errorf("the early users got the statuses %v, and the late ones %v", early(), late())
	}
	logTime(t, start, fmt.Sprint(len(its), " page loads ended"))
	p.wantNoPinMoved(visitors)
}

// wantNoPinMoved checks that users are still logged in, and that the ring has counted no move.
func (p *proxy) wantNoPinMoved(visitors []visitor) {
	p.t.Helper()
	p.wantLoggedIn(visitors)
	if moved := p.status().Pins.Moved; moved > 0 {
		p.t.Errorf("%d pins have moved", moved)
	}
}

func TestRealNginxWithADeadAppLosesItsUsersAfterHold(t *testing.T) {
	p, first := startFrontedApps(t, "browser")
	its, others := usersOf(first.nginx.Address, p.logIn(60))

	first.app.Kill()
	start := time.Now()
	p.entrance().want(http.StatusOK, its, "/")
	logTime(t, start, "its users were served elsewhere")
	p.wantNewcomersToAvoid(first.nginx.Address)
	p.wantLoggedIn(others)
}
