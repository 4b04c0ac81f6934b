package cluster

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
)

func pinned(d *Definition) {
	d.Pin = &keeper.Options{Idle: time.Hour, Max: 1000, StoreOptions: keeper.StoreOptions{Store: "memory"}}
}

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
		if address, a := open(v, "k"); address != "" || a.Outcome != balance.Unavailable {
			t.Errorf("went to %q with %+v", address, a.Choice)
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
		socket.End()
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
		c := v.revision.cluster
		c.mu.Lock()
		defer c.mu.Unlock()
		for i := range 100 {
			v.Pins.Swap(pin.Record{Digest: pin.DigestOf("", fmt.Sprint("moved", i)), Member: pin.Named("gone:1")})
		}
		c.peers.Hear([]fleet.Peer{{Name: "behind", Pools: map[string]fleet.Listing{"": {Usable: []string{"a:1", "b:1"}}}}, {Name: "stale"}}, true, start)
		for round, passed := range []time.Duration{0, fleet.HoldBackLimit} {
			c.holdBack(v.Picker, start.Add(passed))
			took := false
			for i := range 50 {
				key := fmt.Sprint(passed, i)
				took = took || send(v, key) == "c:1"
				if send(v, fmt.Sprint("moved", 50*round+i)) == "c:1" {
					t.Fatal("a pin moved to a member that another Caddy lacks")
				}
			}
			if took != (passed > 0) || !slices.Equal(c.awaited(v.Picker, 2, start), []string{"behind"}) {
				t.Errorf("after %v the member takes new keys: %v", passed, took)
			}
		}
	})
}

func TestANewMemberWaitsForACaddyThatMayJustHaveWoken(t *testing.T) {
	for name, c := range map[string]struct {
		peer   fleet.Peer
		awaits []string
	}{
		"silent": {fleet.Peer{Name: "other"}, []string{"other"}},
		"level":  {fleet.Peer{Name: "other", Pools: map[string]fleet.Listing{"": {Usable: []string{"a:1", "b:1"}}}}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, p *process) {
				p.edit = pinned
				r := p.load()
				// The first round with the store would wipe out what is heard here.
				p.after(0)
				r.cluster.mu.Lock()
				r.cluster.peers.Hear([]fleet.Peer{c.peer}, true, time.Now())
				r.cluster.mu.Unlock()
				if ViewOf(r, "", fakes("a:1"), true); p.status().Members[0].Awaits != nil {
					t.Error("the first answer waits")
				}
				v := ViewOf(r, "", fakes("a:1", "b:1"), true)
				if took, awaits := slices.Contains(place(v), "b:1"), p.status().Members[1].Awaits; took != (c.awaits == nil) || !slices.Equal(awaits, c.awaits) {
					t.Errorf("the newcomer takes keys: %v, and awaits %q", took, awaits)
				}
				r.cluster.mu.Lock()
				r.cluster.judgeFleet(time.Now().Add(fleet.ReportTime))
				r.cluster.mu.Unlock()
				if r.Pins.EndAll([]string{"a:1"}); !slices.Contains(place(v), "b:1") {
					t.Error("an idle Caddy goes on holding the newcomer back")
				}
			})
		})
	}
}

func TestAClientThatHangsUpOnAPartialPoolMovesNoPin(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		p.edit = pinned
		r, upstreams := p.load(), fakes("a:1", "b:1")
		home := send(ViewOf(r, "", upstreams, true), "k")
		gone, hangUp := context.WithCancel(t.Context())
		hangUp()
		v := ViewOf(r, "", slices.DeleteFunc(slices.Clone(upstreams), func(u *fakeUpstream) bool { return u.dial == home }), false)
		attemptOf(gone, "k").Route(v.Pool, v.Upstreams)
		if send(ViewOf(r, "", upstreams, true), "k") != home {
			t.Error("the pin has moved")
		}
	})
}

func TestADrainWaitsForWhatOtherCaddysHaveAndHaveHeard(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		p.edit = pinned
		c := p.load(fakes("a:1", "b:1")...).cluster
		p.drain("a:1")
		p.after(0)
		c.ledger.Hear(pin.News{Peers: []fleet.Peer{{Name: "busy", Draining: map[string]int{"a:1": 2}}, {Name: "deaf"}}}, 0, true)
		if state, _ := p.registry.DrainState(orderFor("a:1")); state.InFlight != 2 || state.Unconfirmed != "no word yet from deaf" {
			t.Errorf("%+v", state)
		}
	})
}

func TestAWaitingRequestFollowsAReloadAndEndsWithTheProcess(t *testing.T) {
	for name, c := range map[string]struct {
		event func(*process, *atomic.Bool)
		want  string
	}{
		"healthy in the next config": {func(p *process, _ *atomic.Bool) { p.load(fakes("a:1", "b:1")...) }, "a:1"},
		"removed":                    {func(p *process, _ *atomic.Bool) { p.load(fakes("c:1")...) }, "c:1"},
		"stopping":                   {func(_ *process, exiting *atomic.Bool) { exiting.Store(true) }, ""},
	} {
		inBubble(t, func(t *testing.T, p *process) {
			var exiting atomic.Bool
			p.edit = func(d *Definition) {
				pinned(d)
				d.Pin.Hold, d.Exiting = time.Hour, exiting.Load
			}
			upstreams := fakes("a:1")
			v, served := p.load(upstreams...).Listed(), make(chan string, 1)
			send(v, "k")
			upstreams[0].sick.Store(true)
			p.after(time.Second)
			go func() { served <- send(v, "k") }()
			if p.after(time.Second); p.status().Members[0].Waiting != 1 {
				t.Errorf("%s: %+v", name, p.status().Members)
			}
			c.event(p, &exiting)
			if p.after(verdict + time.Second); len(served) == 0 || <-served != c.want {
				t.Errorf("%s: the request has not gone to %q", name, c.want)
			}
		})
	}
}
