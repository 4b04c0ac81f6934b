package session

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

// peerWith returns another Caddy that can use some backends.
func peerWith(name string, usable ...string) fleet.Peer {
	return fleet.Peer{Name: name, Pools: map[string]fleet.Listing{"": {Usable: usable}}}
}

// hear gives a ring the news of its store, as if that were shared.
func hear(p *fakeproxy.Process, ring *fakeproxy.Ring, peers ...fleet.Peer) {
	// The keeper's first round would wipe the news out.
	p.Sleep(0)
	featureOf(ring.Revision).store.Hear(pin.News{Peers: peers}, 0, true)
}

// holdBackAt has a ring decide which members it holds back, as it would at another time.
func holdBackAt(ring *fakeproxy.Ring, now time.Time) {
	featureOf(ring.Revision).store.eachPool(func(f *Feature, p *cluster.Snapshot) { f.holdBack(p, now) })
}

func TestOtherCaddysHoldANewMemberBackForTenMinutes(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = withPins
		ring := p.Load(fakeproxy.Backends("a:1", "b:1", "c:1")...)
		for i := range 100 {
			orphan := pin.Record{Digest: pin.DigestOf("", fmt.Sprint("moved", i)), Member: pin.Named("gone:1")}
			use, _ := featureOf(ring.Revision).Pins.Swap(orphan)
			use.Release()
		}
		hear(p, ring, peerWith("behind", "a:1", "b:1"), fleet.Peer{Name: "stale"})

		for round, passed := range []time.Duration{0, fleet.HoldBackLimit} {
			holdBackAt(ring, time.Now().Add(passed))
			took := false
			for i := range 50 {
				took = took || ring.Send(fmt.Sprint(passed, i)) == "c:1"
				if ring.Send(fmt.Sprint("moved", 50*round+i)) == "c:1" {
					t.Fatalf("after %v a pin moved to a member that another Caddy lacks", passed)
				}
			}
			if took != (passed > 0) {
				t.Errorf("after %v the member takes new keys: %v", passed, took)
			}
			awaited := featureOf(ring.Revision).awaited(Of(ring.Revision.Listed().Pool), 2, time.Now())
			if !slices.Equal(awaited, []string{"behind"}) {
				t.Errorf("after %v the member awaits %q", passed, awaited)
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
		"level":  {peerWith("other", "a:1", "b:1"), nil},
	} {
		t.Run(name, func(t *testing.T) {
			fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
				p.Configure = withPins
				ring := p.Load()
				hear(p, ring, c.peer)
				ring.Discover(fakeproxy.Backends("a:1")...)
				if awaits := p.Status().Members[0].Awaits; awaits != nil {
					t.Errorf("the first answer awaits %q", awaits)
				}

				ring.Discover(fakeproxy.Backends("a:1", "b:1")...)
				if took := slices.Contains(ring.Place(), "b:1"); took != (c.awaits == nil) {
					t.Errorf("the newcomer takes keys: %v", took)
				}
				if awaits := p.Status().Members[1].Awaits; !slices.Equal(awaits, c.awaits) {
					t.Errorf("the newcomer awaits %q, want %q", awaits, c.awaits)
				}

				holdBackAt(ring, time.Now().Add(fleet.ReportTime))
				featureOf(ring.Revision).Pins.EndAll([]string{"a:1"})
				if !slices.Contains(ring.Place(), "b:1") {
					t.Error("an idle Caddy goes on holding the newcomer back")
				}
			})
		})
	}
}

func TestADrainWaitsForWhatOtherCaddysHaveAndHaveHeard(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = withPins
		ring := p.Load(fakeproxy.Backends("a:1", "b:1")...)
		p.Drain("a:1")
		hear(p, ring, fleet.Peer{Name: "busy", Draining: map[string]int{"a:1": 2}}, fleet.Peer{Name: "deaf"})
		state, err := p.Registry.DrainState(cluster.Order{Names: []string{"a:1"}})
		if err != nil {
			t.Fatal(err)
		}
		if state.InFlight != 2 {
			t.Errorf("%d requests are in flight, want 2", state.InFlight)
		}
		if want := "no word yet from deaf"; state.Unconfirmed != want {
			t.Errorf("the drain is unconfirmed for %q, want %q", state.Unconfirmed, want)
		}
	})
}

func TestAStoresDrainReachesAMemberThatOnlyTheIncomingConfigHas(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = withPins
		p.Load(fakeproxy.Backends("b:1")...)
		p.Sleep(0)
		next := p.Provision(fakeproxy.Backends("a:1", "b:1")...)
		next.Revision.Stage.Start()
		featureOf(next.Revision).store.Hear(pin.News{Drains: map[string]fleet.Drain{"a:1": {}}}, 0, true)
		if slices.Contains(next.Place(), "a:1") {
			t.Error("the drained member got a request")
		}
		p.Start(next)
	})
}
