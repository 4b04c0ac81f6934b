package cluster

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

func pinned(d *Definition) { d.Pin = &pin.Options{Idle: time.Hour, Max: 1000, Store: "memory"} }

func find(upstreams []*fakeUpstream, dial string) *fakeUpstream {
	return upstreams[slices.IndexFunc(upstreams, func(u *fakeUpstream) bool { return u.dial == dial })]
}

func TestAPinOutranksAllButFailure(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		p.edit = pinned
		before := place(p.load(fakes("a:1", "b:1", "c:1")...).Listed())
		p.edit = func(d *Definition) {
			pinned(d)
			d.Placement.Layout, d.Placement.VNodes, d.Rule.SlowStart = "haproxy", 0, time.Hour
			d.Placement.Weight, d.Placement.Backup = map[string]float64{"a:1": 0}, []string{"b:1"}
		}
		upstreams := fakes("d:1", "c:1", "b:1", "a:1")
		v := p.load(upstreams...).Listed()
		p.drain("c:1")
		upstreams[1].load.Store(1000)
		if !slices.Equal(before, place(v)) || send(v, "new") != "d:1" {
			t.Fatalf("%v became %v", before, place(v))
		}

		upstreams[1].sick.Store(true)
		during := place(v)
		upstreams[1].sick.Store(false)
		if pins := p.status().Pins; slices.Contains(during, "c:1") || !slices.Equal(during, place(v)) || pins.Moved == 0 || pins.Made != 61 {
			t.Errorf("%v became %v, with %+v", during, place(v), pins)
		}
	})
}

func TestAFullMemberKeepsItsPins(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		p.edit = pinned
		upstreams := fakes("a:1", "b:1")
		v := p.load(upstreams...).Listed()
		home := find(upstreams, send(v, "k"))
		home.full.Store(true)
		if address, route := open(v, "k"); address != "" || route.Outcome != balance.Unavailable {
			t.Errorf("went to %q with %+v", address, route.Choice)
		}
		if home.full.Store(false); send(v, "k") != home.dial {
			t.Error("the pin has moved")
		}
	})
}

func TestAFailedAttemptMovesAPinUnlessOtherRequestsAreOpen(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		p.edit = pinned
		v := p.load(fakes("a:1", "b:1", "c:1")...).Listed()
		home, socket := open(v, "room")
		if next := send(v, "room", home); next == home || send(v, "room") != home {
			t.Errorf("with an open socket on %s, the retry went to %s and then the key to %s", home, next, send(v, "room"))
		}
		socket.Ticket.End(false)
		if next := send(v, "room", home); next == home || send(v, "room") != next {
			t.Errorf("the retry went from %s to %s, and then the key to %s", home, next, send(v, "room"))
		}
	})
}

func TestAPinFollowsAnIdentity(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		p.edit = pinned
		before := place(p.load(fakes("a:1", "b:1")...).Listed())
		p.edit = func(d *Definition) {
			pinned(d)
			d.Placement.VNodes, d.Placement.Identity = 7, map[string]string{"z:1": "a:1", "b:1": "second"}
		}
		for i, address := range place(p.load(fakes("z:1", "b:1")...).Listed()) {
			if (address == "z:1") != (before[i] == "a:1") {
				t.Fatalf("key %d went from %s to %s", i, before[i], address)
			}
		}
	})
}

func TestOtherCaddysHoldANewMemberBackForTenMinutes(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		p.edit = pinned
		v, start := p.load(fakes("a:1", "b:1", "c:1")...).Listed(), time.Now()
		var f fleet
		f.hear([]pin.Peer{{Name: "behind", Pools: map[string]pin.Listing{"": {Usable: []string{"a:1", "b:1"}}}}, {Name: "stale"}}, true, start)
		v.revision.cluster.mu.Lock()
		defer v.revision.cluster.mu.Unlock()
		for _, passed := range []time.Duration{0, awaitLimit} {
			f.judge(v.Picker, start.Add(passed))
			took := false
			for i := range 50 {
				key := fmt.Sprint(passed, i)
				took = took || send(v, key) == "c:1"
				if v.Learn(key+"moved", 0)(); send(v, key+"moved", "a:1") != "b:1" {
					t.Fatal("a pin moved to a member that another Caddy lacks")
				}
			}
			if took != (passed > 0) || !slices.Equal(f.behind(v.Picker, 2, start), []string{"behind"}) {
				t.Errorf("after %v the member takes new keys: %v", passed, took)
			}
		}
	})
}

func TestANewMemberWaitsForACaddyThatMayJustHaveWoken(t *testing.T) {
	for name, c := range map[string]struct {
		peer   pin.Peer
		awaits []string
	}{
		"silent": {pin.Peer{Name: "other"}, []string{"other"}},
		"level":  {pin.Peer{Name: "other", Pools: map[string]pin.Listing{"": {Usable: []string{"a:1", "b:1"}}}}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, p *process) {
				p.edit = pinned
				r := p.load()
				// The keeper's first round would wipe out what is heard here.
				p.after(0)
				r.cluster.mu.Lock()
				r.cluster.fleet.hear([]pin.Peer{c.peer}, true, time.Now())
				r.cluster.mu.Unlock()
				if Seat(r, "", fakes("a:1"), true); p.status().Members[0].Awaits != nil {
					t.Error("the first answer waits")
				}
				v := Seat(r, "", fakes("a:1", "b:1"), true)
				if took, awaits := slices.Contains(place(v), "b:1"), p.status().Members[1].Awaits; took != (c.awaits == nil) || !slices.Equal(awaits, c.awaits) {
					t.Errorf("the newcomer takes keys: %v, and awaits %q", took, awaits)
				}
				r.cluster.mu.Lock()
				r.cluster.judgeFleet(time.Now().Add(wordTime))
				r.cluster.mu.Unlock()
				if r.keeper.EndAll([]string{"a:1"}); !slices.Contains(place(v), "b:1") {
					t.Error("an idle Caddy goes on holding the newcomer back")
				}
			})
		})
	}
}
