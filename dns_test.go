package consistentring_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
)

const byKeyOnly = "lb_policy consistent_ring header X-Key"

// forEachSessionRing runs a test with a ring that has pins, on three containers of the service "app".
func forEachSessionRing(t *testing.T, test func(*testing.T, *docker, []*user)) {
	for name, policy := range map[string]string{"browser": "browser", "learned": "cookie sid {\npin\n}", "header": "header X-Key {\npin\n}"} {
		t.Run(name, func(t *testing.T) {
			inDocker(t, func(t *testing.T, d *docker) {
				d.up("app", 0, d.apps[:3]...)
				d.serve("lb_policy consistent_ring " + policy)
				test(t, d, d.wantNewUsersOn(60, d.apps[:3]...))
			})
		})
	}
}

func TestAContainerThatRestartsKeepsItsUsers(t *testing.T) {
	for name, restarting := range map[string]int{"one": 1, "two": 2, "all": 3} {
		t.Run(name, func(t *testing.T) {
			forEachSessionRing(t, func(t *testing.T, d *docker, users []*user) {
				d.down(d.apps[:restarting]...)
				for i, a := range d.apps[:restarting] {
					time.AfterFunc(time.Duration(2+2*i)*time.Second, func() { d.up("app", time.Second, a) })
				}
				d.browse(users, post, 15*time.Second).want(t, 0, 0)
			})
		})
	}
}

func TestAContainerThatARefreshMissesKeepsItsUsers(t *testing.T) {
	forEachSessionRing(t, func(t *testing.T, d *docker, users []*user) {
		time.Sleep(time.Until(d.status().Names[0].AskedAt.Add(time.Minute - time.Second)))
		d.down(d.apps[0])
		time.AfterFunc(5*time.Second, func() { d.up("app", 0, d.apps[0]) })
		time.Sleep(2 * time.Second)
		d.browse(users, get, 10*time.Second).want(t, 0, 0)
	})
}

func TestTheUsersOfAContainerThatStaysAwayMoveAfterHold(t *testing.T) {
	forEachSessionRing(t, func(t *testing.T, d *docker, users []*user) {
		its := usersOn(users, d.apps[0])
		d.down(d.apps[0])
		got := d.browse(users, post, 20*time.Second)
		got.want(t, 0, len(its))
		wantWaitUnder(t, got.longest, hold+2*time.Second)
	})
}

func TestTheUsersOfAReplacedContainerDoNotWait(t *testing.T) {
	forEachSessionRing(t, func(t *testing.T, d *docker, users []*user) {
		its := usersOn(users, d.apps[0])
		time.Sleep(2 * time.Second)
		d.up("app", 0, d.apps[3])
		d.down(d.apps[0])
		got := d.browse(users, post, 3*time.Second)
		got.want(t, 0, len(its))
		wantWaitUnder(t, got.longest, 200*time.Millisecond)
	})
}

func TestABackendThatLeavesDNSAndAnswersLosesItsUsers(t *testing.T) {
	forEachSessionRing(t, func(t *testing.T, d *docker, users []*user) {
		its := usersOn(users, d.apps[0])
		d.unlist(d.apps[0])
		got := d.browse(users, get, 70*time.Second)
		got.want(t, 0, len(its))
		wantWaitUnder(t, got.longest, 200*time.Millisecond)
	})
}

func TestNobodyGetsAnErrorWhenAllContainersAreReplaced(t *testing.T) {
	for name, boot := range map[string]time.Duration{"at once": 0, "booting": 3 * time.Second} {
		t.Run(name, func(t *testing.T) {
			forEachSessionRing(t, func(t *testing.T, d *docker, users []*user) {
				d.down(d.apps[:3]...)
				time.AfterFunc(2*time.Second, func() { d.up("app", boot, d.apps[3:6]...) })
				done := make(chan tally, 1)
				go func() { done <- d.browse(users, post, 0) }()
				d.wantNewUsersOn(20, d.apps[3:6]...)
				got := <-done
				got.want(t, 0, len(users))
				wantWaitUnder(t, got.longest, boot+4*time.Second)
			})
		})
	}
}

func TestNewUsersWaitForHoldAtMostAndNotForANameThatNeverResolved(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.serve("lb_policy consistent_ring browser")
		began := time.Now()
		if got := d.send(newUser(), get, "/"); got.status != http.StatusServiceUnavailable {
			t.Errorf("got %+v, want 503", got)
		}
		wantWaitUnder(t, time.Since(began), time.Millisecond)

		d.up("app", 0, d.apps[:2]...)
		time.Sleep(1100 * time.Millisecond)
		d.wantNewUsersOn(5, d.apps[:2]...)
		d.down(d.apps[:2]...)
		for _, limit := range []time.Duration{hold + time.Second, time.Second} {
			served, longest := d.arrive(5)
			if served != nil {
				t.Errorf("%d users were served by no container", len(served))
			}
			wantWaitUnder(t, longest, limit)
		}
	})
}

func TestKeysFindNewContainersAtTheirFirstRefusal(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("app", 0, d.apps[:3]...)
		d.serve(byKeyOnly)
		users := d.wantNewUsersOn(20, d.apps[:3]...)
		time.Sleep(2 * time.Second)
		d.down(d.apps[:3]...)
		d.up("app", 0, d.apps[3:6]...)
		d.browse(users, post, 0).want(t, 0, len(users))
	})
}

func TestAFailureOfDNSHarmsNobody(t *testing.T) {
	for name, state := range map[string]resolverState{"errors": misbehaving, "silence": mute} {
		t.Run(name, func(t *testing.T) {
			forEachSessionRing(t, func(t *testing.T, d *docker, users []*user) {
				time.Sleep(50 * time.Second)
				d.setResolver(state)
				got := d.browse(users, get, 40*time.Second)
				got.want(t, 0, 0)
				wantWaitUnder(t, got.longest, 100*time.Millisecond)
				d.reload()
				d.wantNewUsersOn(10, d.apps[:3]...)
				if status := d.status(); status.Names[0].KeptUntil.IsZero() || !status.Members[0].Kept {
					t.Errorf("status shows no kept answer: %+v", status.Pool)
				}
			})
		})
	}
}

func TestAKeptAnswerLapses(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("app", 0, d.apps[0])
		d.serve(byKeyOnly)
		u := d.wantNewUsersOn(1, d.apps[0])
		d.setResolver(misbehaving)
		d.browse(u, get, 110*time.Second).want(t, 0, 0)
		time.Sleep(12 * time.Second)
		d.browse(u, get, 0).want(t, 1, 0)
	})
}

func TestAContainerRestartsWhileDNSIsSilent(t *testing.T) {
	forEachSessionRing(t, func(t *testing.T, d *docker, users []*user) {
		d.setResolver(mute)
		d.apps[0].suffer(refusing, 2*time.Second)
		d.browse(users, post, 15*time.Second).want(t, 0, 0)
	})
}

func TestListedUpstreamsTakeOverWhileANameGivesNoAddress(t *testing.T) {
	for name, policy := range map[string]string{"keys": byKeyOnly, "sessions": "lb_policy consistent_ring browser"} {
		t.Run(name, func(t *testing.T) {
			inDocker(t, func(t *testing.T, d *docker) {
				d.up("app", 0, d.apps[:2]...)
				standby := d.apps[2]
				standby.set(none)
				d.serve("to APP2\n" + policy)
				users := d.wantNewUsersOn(10, d.apps[:2]...)
				d.setResolver(misbehaving)
				time.Sleep(61 * time.Second)
				d.wantNewUsersOn(10, standby)
				d.browse(users, get, 0).want(t, 0, map[string]int{"keys": 10, "sessions": 0}[name])
				d.setResolver(answering)
				time.Sleep(2 * time.Second)
				d.wantNewUsersOn(10, d.apps[:2]...)
			})
		})
	}
}

func TestAnotherServiceAtAContainersAddressGetsNoRequest(t *testing.T) {
	policies := map[string]string{"keys": byKeyOnly, "sessions": "lb_policy consistent_ring browser", "fallback": "lb_policy consistent_ring header X-None {\nfallback round_robin\n}"}
	for name, policy := range policies {
		for pool, size := range map[string]int{"one of three": 3, "the only one": 1} {
			t.Run(name+"/"+pool, func(t *testing.T) {
				inDocker(t, func(t *testing.T, d *docker) {
					d.up("app", 0, d.apps[:size]...)
					d.serve(policy)
					users, _ := d.arrive(30)
					stranger := d.apps[0]
					d.down(stranger)
					before := stranger.requests.Load()
					time.AfterFunc(1500*time.Millisecond, func() { d.up("other", 0, stranger) })
					d.browse(users, post, 3*time.Minute)
					if got := stranger.requests.Load() - before + stranger.probes.Load(); got > 0 {
						t.Errorf("the other service got %d requests", got)
					}
				})
			})
		}
	}
}

func TestTheOnlyContainerServesKeysAsSoonAsItIsBack(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("app", 0, d.apps[0])
		d.serve(byKeyOnly)
		u := d.wantNewUsersOn(1, d.apps[0])[0]
		d.down(d.apps[0])
		if got := d.send(u, post, "/"); got.status != http.StatusBadGateway {
			t.Errorf("got %+v, want 502", got)
		}
		// In virtual time, a check at the very instant of the start could come first.
		time.Sleep(20*time.Second + 37*time.Millisecond)
		d.up("app", 0, d.apps[0])
		d.browse([]*user{u}, post, 0).want(t, 0, 0)
	})
}

func TestADrainOfAnAddressEndsWithItsContainer(t *testing.T) {
	forEachSessionRing(t, func(t *testing.T, d *docker, _ []*user) {
		gone := d.apps[:2]
		addresses := []string{gone[0].address, gone[1].address}
		d.drain(cluster.Order{Names: addresses, Now: true})
		time.Sleep(time.Hour)
		d.wantNewUsersOn(10, d.apps[2])
		d.down(gone...)
		time.Sleep(4 * time.Second)
		if state := d.drainState(addresses...); !state.Drained || !state.Done() {
			t.Errorf("a wait for the drain would find %+v", state)
		}
		d.up("app", 0, gone...)
		time.Sleep(2 * time.Second)
		users, _ := d.arrive(60)
		if got := len(usersOn(users, gone...)); got < 20 {
			t.Errorf("the new containers have got %d of 60 new users", got)
		}
	})
}

func TestACommandFindsAContainerThatNoRequestHasBrought(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("app", 0, d.apps[0])
		d.serve("lb_policy consistent_ring browser")
		d.wantNewUsersOn(1, d.apps[0])
		d.up("app", 0, d.apps[1])
		d.drain(cluster.Order{Names: []string{d.apps[0].address}})
		d.wantNewUsersOn(5, d.apps[1])
	})
}

func TestAUserWhoseBackendAnotherCaddyFoundFirstStays(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("app", 0, d.apps[:2]...)
		d.serve("lb_policy consistent_ring browser {\npin {\nstore memory\n}\n}")
		users := d.wantNewUsersOn(20, d.apps[:2]...)
		// The next Caddy has an older answer.
		d.unlist(d.apps[1])
		d.restart()
		d.wantNewUsersOn(1, d.apps[0])
		d.list("app", d.apps[1])
		d.browse(usersOn(users, d.apps[1]), get, 0).want(t, 0, 0)
	})
}

func TestANameStandsForItsAddressesInOptions(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("big", 0, d.apps[:2]...)
		d.up("one", 0, d.apps[2])
		d.up("spare", 0, d.apps[3])
		d.config = "reverse_proxy {\ndynamic multi {\n" + sourceFor("big") + sourceFor("one") + sourceFor("spare") + "}\n" +
			byKeyOnly + " {\nweight Big.test:8080 3\nweight APP1 2\nidentity one.test:8080 shard\nbackup spare.test:8080\n}\n}"
		d.reload()
		users := d.wantNewUsersOn(100, d.apps[:3]...)
		for i, want := range []float64{3, 2, 1} {
			if got := d.status().Members[i].Weight; got != want {
				t.Errorf("container %d has the weight %v, want %v", i, got, want)
			}
		}
		its := usersOn(users, d.apps[2])
		d.down(d.apps[2])
		d.up("one", 0, d.apps[4])
		time.Sleep(time.Minute)
		d.browse(users, get, 0).want(t, 0, len(its))
		if heirs := usersOn(its, d.apps[4]); len(heirs) != len(its) {
			t.Errorf("the container that has taken over the identity has %d of its %d keys", len(heirs), len(its))
		}
	})
}

func TestNamesWithPlaceholdersAreLookedUpOnlyForRequests(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("red", 0, d.apps[:2]...)
		d.config = "reverse_proxy {\ndynamic " + sourceFor("{http.request.header.Tenant}") + "lb_policy consistent_ring browser\n}"
		d.reload()
		u := newUser()
		u.header = http.Header{"Tenant": {"nobody"}}
		if got := d.send(u, get, "/"); got.status != http.StatusServiceUnavailable {
			t.Errorf("an unknown tenant got %+v", got)
		}
		u.header = http.Header{"Tenant": {"red"}}
		u.home = d.send(u, get, "/").app
		time.Sleep(10 * time.Minute)
		if pools := d.status().Pools; !slices.Equal(pools, []string{"red"}) {
			t.Errorf("the pools are %q", pools)
		}
		if queries := d.queriesFor("red"); queries != 1 {
			t.Errorf("the name was looked up %d times, want once", queries)
		}
		d.browse([]*user{u}, post, 0).want(t, 0, 0)
		d.reload()
		d.down(u.home)
		time.AfterFunc(2*time.Second, func() { d.up("red", 0, u.home) })
		d.browse([]*user{u}, post, 0).want(t, 0, 0)
		_, err := cluster.Process.Switch(cluster.Order{Names: []string{"green"}})
		wantError(t, err, `no version "green"`)
	})
}

func TestAnOuterPolicyGetsTheRingsPool(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("app", 0, d.apps[:3]...)
		d.serve("lb_policy header X-Key {\nfallback consistent_ring browser\n}")
		users := d.wantNewUsersOn(40, d.apps[:3]...)
		if got := len(usersOn(users, d.apps[0])); got == 0 || got == len(users) {
			t.Errorf("one of three containers has %d of %d keys", got, len(users))
		}
	})
}

func TestPassiveChecksCoverBackendsFromDNS(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("app", 0, d.apps[:2]...)
		d.serve(byKeyOnly + " {\nprobe off\n}\nfail_duration 1m\nunhealthy_status 5xx")
		users := d.wantNewUsersOn(30, d.apps[:2]...)
		its := usersOn(users, d.apps[0])
		d.apps[0].set(buggy)
		d.browse(its, get, 0).want(t, 1, len(its)-1)
		if state := d.status().Members[0].State; !strings.HasPrefix(state, "unhealthy") {
			t.Errorf("it is %s", state)
		}
	})
}

func TestAnAddressThatDNSDeniesIsUsedOnlyBriefly(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("app", 0, d.apps[0])
		d.serve("lb_policy consistent_ring browser")
		users := d.wantNewUsersOn(3, d.apps[0])
		time.Sleep(58 * time.Second)
		// This may be the resolver's mistake, or another service may have taken the address with no gap.
		d.unlist(d.apps[0])
		got := d.browse(users, post, 8*time.Second)
		got.want(t, 0, 0)
		wantWaitUnder(t, got.longest, 100*time.Millisecond)
		d.browse(users, post, 6*time.Second)
		before := d.apps[0].requests.Load()
		d.browse(users, post, 30*time.Second)
		if more := d.apps[0].requests.Load() - before; more > 0 {
			t.Errorf("it has got %d more requests", more)
		}
		// They have waited hold once already.
		wantWaitUnder(t, d.browse(users, post, time.Minute).longest, hold/2)
	})
}

func TestATenantsOldAddressGetsNoRequest(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		container := d.apps[0]
		d.up("red", 0, container)
		d.config = "reverse_proxy {\ndynamic " + sourceFor("{http.request.header.Tenant}") + "lb_policy consistent_ring browser\n}"
		d.reload()
		u := newUser()
		u.header = http.Header{"Tenant": {"red"}}
		d.send(u, get, "/")
		d.down(container)
		time.Sleep(61 * time.Second)
		d.up("other", 0, container)
		if got := d.send(u, post, "/"); got.app != nil {
			t.Error("the other tenant has got the request")
		}
	})
}

func TestNewUsersWaitWithinTheTryDuration(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("app", 0, d.apps[0])
		d.serve("lb_policy consistent_ring browser\nlb_try_duration 15s")
		d.wantNewUsersOn(1, d.apps[0])
		d.down(d.apps[0])
		_, longest := d.arrive(3)
		wantWaitUnder(t, longest, 16*time.Second)
	})
}

func TestAVeryShortRefreshIsKept(t *testing.T) {
	inDocker(t, func(t *testing.T, d *docker) {
		d.up("app", 0, d.apps[0])
		source := strings.Replace(sourceFor("app"), "{", "{\nrefresh 20ms", 1)
		d.config = "reverse_proxy {\ndynamic " + source + byKeyOnly + "\n}"
		d.reload()
		d.arrive(1)
		d.up("app", 0, d.apps[1])
		time.Sleep(30 * time.Millisecond)
		if users, _ := d.arrive(40); len(usersOn(users, d.apps[1])) == 0 {
			t.Error("the new container has got no key")
		}
	})
}
