package consistentring_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
)

// inBlueGreen starts two containers of blue, with users. Green has none.
func inBlueGreen(t *testing.T, test func(t *testing.T, d *docker, blue, green []*app, users []*user)) {
	for _, source := range sessionSources {
		t.Run(source, func(t *testing.T) {
			inDocker(t, func(t *testing.T, d *docker) {
				blue, green := d.apps[:2], d.apps[2:4]
				d.up("blue", 0, blue...)
				d.serveVersions(source, "pin")
				test(t, d, blue, green, d.wantNewUsersOn(20, blue...))
			})
		})
	}
}

func version(name string) cluster.Order { return cluster.Order{Names: []string{name}} }

func within(name string, d time.Duration) cluster.Order {
	return cluster.Order{Names: []string{name}, Within: d}
}

func atOnce(name string) cluster.Order { return cluster.Order{Names: []string{name}, Now: true} }

func TestAVersionByNameAtZeroGetsNoNewUsers(t *testing.T) {
	inBlueGreen(t, func(t *testing.T, d *docker, blue, green []*app, _ []*user) {
		d.up("green", 0, green...)
		time.Sleep(time.Minute)
		d.wantNewUsersOn(100, blue...)
		if members := d.status().Members; len(members) != 4 {
			t.Errorf("the pool has %d members, want 4", len(members))
		}
	})
}

func TestAStoppedVersionCostsOneLookUpASecondAtMost(t *testing.T) {
	inBlueGreen(t, func(t *testing.T, d *docker, _, _ []*app, users []*user) {
		before := d.queriesFor("green")
		d.browse(users, get, 10*time.Second).want(t, 0, 0)
		if queries := d.queriesFor("green") - before; queries > 11 {
			t.Errorf("%d look-ups in ten seconds", queries)
		}
	})
}

func TestADrainIsRefusedWhileTheOtherVersionIsBroken(t *testing.T) {
	for broken, reason := range map[fault]string{frozen: "does not answer the probe", buggy: "answers the probe with 500", refusing: "is not listening"} {
		t.Run(string(broken), func(t *testing.T) {
			inBlueGreen(t, func(t *testing.T, d *docker, blue, green []*app, users []*user) {
				d.list("green", green...)
				green[0].set(broken)
				green[1].set(broken)
				_, err := cluster.Process.Drain(within("blue", 20*time.Second))
				wantError(t, err, green[0].address+" of version green "+reason)
				green[1].set(none)
				_, err = cluster.Process.Switch(within("green", 20*time.Second))
				wantError(t, err, "not ready", green[0].address+" "+reason)
				d.browse(users, get, 30*time.Second).want(t, 0, 0)
				d.wantNewUsersOn(10, blue...)

				green[0].set(none)
				d.switchTo(version("green"))
				d.wantNewUsersOn(10, green...)
			})
		})
	}
}

func TestAProbeThatAllVersionsFailHoldsUpNoSwitch(t *testing.T) {
	inBlueGreen(t, func(t *testing.T, d *docker, _, green []*app, _ []*user) {
		d.up("green", 0, green...)
		for _, a := range d.apps[:4] {
			a.set(buggy)
		}
		d.switchTo(version("green"))
		d.undrain("blue")
		d.drain(version("blue"))
	})
}

func TestNewUsersReturnToBlueIfGreenBreaksBeforeTheDeadline(t *testing.T) {
	inBlueGreen(t, func(t *testing.T, d *docker, blue, green []*app, users []*user) {
		d.up("green", 0, green...)
		d.switchTo(within("green", time.Minute))
		d.wantNewUsersOn(10, green...)
		green[0].set(buggy)
		green[1].set(buggy)
		for range 5 {
			d.arrive(2)
			time.Sleep(time.Second)
		}
		d.wantNewUsersOn(20, blue...)
		d.browse(users, get, 2*time.Minute).want(t, 0, 0)

		green[0].set(none)
		green[1].set(none)
		d.browse(users, get, 2*time.Minute).want(t, 0, len(users))
	})
}

func TestNewUsersWaitForTheVersionThatServes(t *testing.T) {
	inBlueGreen(t, func(t *testing.T, d *docker, blue, green []*app, _ []*user) {
		d.up("green", 0, green...)
		time.Sleep(time.Minute)
		d.down(blue...)
		time.AfterFunc(2*time.Second, func() { d.up("blue", time.Second, blue...) })
		d.wantNewUsersOn(10, blue...)

		// Blue is now drained, and green is the one that is waited for.
		d.switchTo(version("green"))
		d.down(green...)
		time.AfterFunc(2*time.Second, func() { d.up("green", 0, green...) })
		d.wantNewUsersOn(10, green...)

		time.Sleep(5 * time.Second)
		d.down(green...)
		d.wantNewUsersOn(10, blue...)
	})
}

func TestNewUsersWaitForAListedVersionToo(t *testing.T) {
	inWorld(t, blueGreen("browser", ""), func(t *testing.T, w *world) {
		w.apps[0].suffer(refusing, 2*time.Second)
		w.apps[1].suffer(refusing, 2*time.Second)
		if _, onGreen := w.newcomers(10); onGreen > 0 {
			t.Errorf("%d new users went to green", onGreen)
		}
	})
}

func TestAVersionAtZeroServesAtOnceIfNoOtherHasHadAnAddress(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("green", 0, d.apps[0])
		d.serveVersions("browser", "")
		served, longest := d.arrive(5)
		if len(served) != 5 {
			t.Errorf("%d of 5 were served", len(served))
		}
		wantWaitUnder(t, longest, 100*time.Millisecond)
	})
}

func TestIdleUsersOfAnEndedCanaryDoNotLandOnTheNext(t *testing.T) {
	inWorld(t, canaryOf("browser", 50, ""), func(t *testing.T, w *world) {
		all, _ := w.newcomers(40)
		w.browse(all, get, 0).want(t, 0, 0)
		idle := usersOn(all, w.apps[2])
		w.drain(atOnce("canary"))
		w.reloadWith(canaryOf("browser", 0, ""))
		w.undrain("canary")
		time.Sleep(time.Minute)
		w.restart()
		w.browse(idle[1:], get, 0).want(t, 0, len(idle)-1)

		// With a share, it may be the same canary, which still has their sessions.
		w.reloadWith(canaryOf("browser", 1, ""))
		w.browse(idle[:1], get, 0).want(t, 0, 0)
	})
}

func TestARollbackCostsIdleUsersNothing(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("blue", 0, d.apps[:2]...)
		d.up("green", 0, d.apps[2:4]...)
		d.serveVersions("browser", "")
		onBlue := d.wantNewUsersOn(20, d.apps[:2]...)
		d.switchTo(atOnce("green"))
		onGreen := d.wantNewUsersOn(20, d.apps[2:4]...)
		d.switchTo(atOnce("blue"))
		d.browse(onBlue, get, 0).want(t, 0, 0)
		d.switchTo(atOnce("green"))
		d.browse(onGreen, get, 0).want(t, 0, 0)
	})
}

func TestTheDrainOfAVersionCoversItsLaterContainers(t *testing.T) {
	inBlueGreen(t, func(t *testing.T, d *docker, blue, green []*app, _ []*user) {
		d.up("green", 0, green...)
		d.switchTo(atOnce("green"))
		d.down(blue...)
		time.Sleep(time.Hour)
		d.restart()
		next := []*app{blue[0], d.apps[4]}
		d.up("blue", 0, next...)
		// Green grows onto one of blue's old addresses.
		d.up("green", 0, blue[1])
		time.Sleep(time.Minute)
		users := d.wantNewUsersOn(60, green[0], green[1], blue[1])
		if len(usersOn(users, blue[1])) == 0 {
			t.Error("green's container at blue's old address has got nobody")
		}
		d.restart()
		d.browse(users, get, 0).want(t, 0, 0)
		_, err := cluster.Process.Undrain(version(next[0].address))
		wantError(t, err, "undrain blue.test:8080")
		d.switchTo(version("blue"))
		d.wantNewUsersOn(20, next...)
	})
}

func TestTheDrainOfAVersionCoversWhatAReloadAddsToIt(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring browser {\nversion old APP0\n}", func(t *testing.T, w *world) {
		w.drain(version("old"))
		w.reloadWith("lb_policy consistent_ring browser {\nversion old APP0 APP1\n}")
		if _, onLast := w.newcomers(30); onLast != 30 {
			t.Errorf("%d of 30 new users went to the drained version", 30-onLast)
		}
	})
}

func TestStaffReachANewBuildOnADrainedVersion(t *testing.T) {
	inBlueGreen(t, func(t *testing.T, d *docker, blue, green []*app, _ []*user) {
		d.up("green", 0, green...)
		d.switchTo(atOnce("green"))
		staff := d.wantNewUsersOn(4, green...)
		staff = append(staff, newUser())
		for _, u := range staff {
			u.version = "blue"
		}
		d.browse(staff[:4], get, 0).want(t, 0, 0)

		d.down(blue...)
		time.Sleep(3 * time.Second)
		d.up("blue", time.Second, blue[0], d.apps[4])
		time.Sleep(10 * time.Second)
		d.browse(staff, get, 0).want(t, 0, len(staff))
		if got := len(usersOn(staff, blue[0], d.apps[4])); got != len(staff) {
			t.Fatalf("%d of %d reach the new build", got, len(staff))
		}
		s := d.openSocket(staff[0])
		defer s.close()
		time.Sleep(3 * time.Second)
		if state := d.drainState("blue"); !state.Done() {
			t.Errorf("the staff hold the drain up: %+v", state)
		}
		if !s.echoes() {
			t.Error("their socket was closed")
		}
		d.wantNewUsersOn(10, green...)
	})
}

func TestASwitchIsRefusedWhereItWouldLeaveABackendServing(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring browser {\nversion blue APP0\nversion green 0% APP1\n}", func(t *testing.T, w *world) {
		_, err := cluster.Process.Switch(version("green"))
		wantError(t, err, w.apps[2].address+" is in no version")
		if errors.Is(err, cluster.ErrNotReady) {
			t.Error("the command would wait for that")
		}
		w.reloadWith("lb_policy consistent_ring header X-Key {\nversion blue APP0\nversion green 0% APP1\nbackup APP2\n}")
		if drain := w.switchTo(version("Green")); !drain.InMemory {
			t.Error("the switch does not say that a restart ends it")
		}
	})
}

// Each deploy gets addresses at random, so some were used before, by either version.
func TestSimulatedDeploysFailNobodyAndMoveNobodyEarly(t *testing.T) {
	const deadline = 20 * time.Second
	inBlueGreen(t, func(t *testing.T, d *docker, running, _ []*app, users []*user) {
		random := rand.New(rand.NewPCG(1, 2))
		for deploy := range 20 {
			next := []string{"green", "blue"}[deploy%2]
			free := slices.DeleteFunc(slices.Clone(d.apps[:6]), func(a *app) bool { return slices.Contains(running, a) })
			random.Shuffle(len(free), func(i, j int) { free[i], free[j] = free[j], free[i] })
			started := free[:2]
			done := make(chan tally, 1)
			go func() { done <- d.browse(users, []string{get, post}[deploy/2%2], 15*time.Second) }()
			for _, a := range started {
				d.up(next, time.Duration(1+random.IntN(5000))*time.Millisecond, a)
			}
			drain := d.switchTo(within(next, deadline))
			newcomers := d.wantNewUsersOn(5, started...)
			(<-done).want(t, 0, 0)
			if deploy%3 == 0 {
				d.restart()
			}
			d.browse(slices.Concat(users, newcomers), get, deadline).want(t, 0, len(users))
			if state := d.drainState(drain.Upstream); !state.Done() {
				t.Fatalf("deploy %d is not over: %+v", deploy, state)
			}
			d.down(running...)
			running = started
			time.Sleep(time.Duration(random.IntN(3000)) * time.Millisecond)
		}
	})
}

func TestUsersWaitForANameThatFailsJustAsCaddyStarts(t *testing.T) {
	inBlueGreen(t, func(t *testing.T, d *docker, blue, green []*app, users []*user) {
		d.up("green", 0, green...)
		d.unlist(blue...)
		d.restart()
		time.AfterFunc(3*time.Second, func() { d.list("blue", blue...) })
		d.browse(users, post, 0).want(t, 0, 0)
	})
}

func TestNoFileIsAskedOfAStoppedVersionsAddress(t *testing.T) {
	inBlueGreen(t, func(t *testing.T, d *docker, blue, green []*app, users []*user) {
		d.up("green", 0, green...)
		d.switchTo(atOnce("green"))
		// Another service takes blue's addresses with no gap.
		d.unlist(blue...)
		time.Sleep(time.Minute)
		before := blue[0].requests.Load() + blue[1].requests.Load()
		d.send(users[0], get, "/missing.js")
		if more := blue[0].requests.Load() + blue[1].requests.Load() - before; more > 0 {
			t.Errorf("it has got %d requests", more)
		}
	})
}

func TestContainersAtTheOtherVersionsOldAddressesShareTheUsers(t *testing.T) {
	inBlueGreen(t, func(t *testing.T, d *docker, blue, green []*app, _ []*user) {
		d.up("green", 0, green...)
		d.switchTo(atOnce("green"))
		d.down(blue...)
		time.Sleep(7 * time.Second)
		d.down(green...)
		d.up("green", 0, blue[0], blue[1], d.apps[4])
		users := d.wantNewUsersOn(90, blue[0], blue[1], d.apps[4])
		if got := len(usersOn(users, d.apps[4])); got > 60 {
			t.Errorf("one of three containers has %d of 90 users", got)
		}
	})
}
