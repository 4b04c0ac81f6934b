package cluster

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
)

func TestADrainWhileConfigsOverlapHoldsInBoth(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		old, next := p.load(fakes("a:1", "b:1")...), p.provision(fakes("a:1", "b:1", "c:1")...)
		next.Stage.Start()
		p.drain("a:1")
		if placed := slices.Concat(place(old.Listed()), place(next.Listed()), place(p.finish(next).Listed())); slices.Contains(placed, "a:1") {
			t.Error("the drained member got a request")
		}
	})
}

func TestDrainOutlastsAGapInDNSButNotTheMember(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		ViewOf(p.load(), "", fakes("a:1", "b:1"), true)
		p.drain("a:1")
		for _, gap := range []time.Duration{fleet.AbsentDrainLife / 2, fleet.AbsentDrainLife * 2} {
			ViewOf(p.running, "", fakes("b:1"), true)
			for range gap / time.Minute {
				time.Sleep(time.Minute)
				p.load()
			}
			if back := slices.Contains(place(ViewOf(p.running, "", fakes("a:1", "b:1"), true)), "a:1"); back != (gap > fleet.AbsentDrainLife) {
				t.Errorf("after a gap of %s, the member takes keys: %v", gap, back)
			}
			time.Sleep(time.Second)
		}
	})
}

func TestRemovalFromTheConfigEndsADrain(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		upstreams := fakes("a:1", "b:1")
		p.load(upstreams...)
		p.drain("a:1")
		upstreams[0].load.Store(2)
		p.load(upstreams[1])
		state, err := p.registry.DrainState(orderFor("a:1"))
		if err != nil {
			t.Fatal(err)
		}
		if state.InFlight != 2 {
			t.Errorf("%d requests are in flight, want 2", state.InFlight)
		}
		if drains := p.status().Drains; drains != nil {
			t.Errorf("status still lists the drains %v", drains)
		}
		if !slices.Contains(place(p.load(upstreams...).Listed()), "a:1") {
			t.Error("the member is still drained")
		}
	})
}

func TestTheLastUsableMemberIsNotDrained(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		upstreams := fakes("a:1", "b:1", "c:1")
		p.load(upstreams...)
		p.drain("b:1")
		upstreams[0].sick.Store(true)
		if _, err := p.registry.Drain(orderFor("c:1")); !errors.Is(err, ErrNoneRemains) {
			t.Error(err)
		}
	})
}

func TestAnUndrainedMemberStartsSlowly(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		p.edit = func(d *Definition) { d.Rule.SlowStart = time.Minute }
		r := p.load(fakes("a:1", "b:1")...)
		before := place(r.Listed())
		p.drain("a:1")
		if _, err := p.registry.Undrain(orderFor("a:1")); err != nil {
			t.Fatal(err)
		}
		if slices.Contains(place(r.Listed()), "a:1") {
			t.Error("it has keys at once")
		}
		if time.Sleep(time.Minute); !slices.Equal(before, place(r.Listed())) {
			t.Error("its keys have not returned")
		}
	})
}
