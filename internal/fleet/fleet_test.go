package fleet

import (
	"slices"
	"testing"
	"time"
)

func TestAMemberCountsOnceEveryCaddyWithThePoolCanUseIt(t *testing.T) {
	var p Peers
	now := time.Now()
	p.Hear([]Peer{
		{Name: "behind", Pools: map[string]Listing{"": {Usable: []string{"a"}, Unhealthy: []string{"b"}}}, Draining: map[string]int{"a:1": 2}, Keeping: []string{"a:1"}},
		{Name: "idle"},
	}, true, now)
	if !p.AllCanUse("", "a", false) || p.AllCanUse("", "a", true) || p.AllCanUse("", "b", false) || !p.AllCanUse("other", "b", false) {
		t.Error("the wrong members count")
	}
	if !slices.Equal(p.Lacking("", "b", false), []string{"behind"}) || !slices.Equal(p.Lacking("", "a", true), []string{"idle"}) || !p.List([]string{"b"}) || p.List([]string{"c"}) {
		t.Error("the wrong Caddys are named")
	}
	if inFlight, unaware := p.Draining("a:1", false); inFlight != 2 || !slices.Equal(unaware, []string{"idle"}) {
		t.Errorf("%d in flight, and %q have not heard", inFlight, unaware)
	}
	if _, unaware := p.Draining("a:1", true); !slices.Equal(unaware, []string{"behind", "idle"}) {
		t.Errorf("%q have not heard that the users are to move", unaware)
	}
	for _, silence := range []time.Duration{HoldBackLimit, HoldBackLimit + 1} {
		if p.Hear(nil, false, now.Add(silence)); p.AllCanUse("", "b", false) != (silence > HoldBackLimit) {
			t.Errorf("after %v without the store there are %q", silence, p.Names())
		}
	}
}

func TestAnEditOutranksTheStoreUntilThatHasHeardIt(t *testing.T) {
	d := NewDrains()
	d.Add("a:1", nil, nil)
	_, before := d.Edits()
	d.Remove("a:1")
	d.Add("b:1", nil, nil)
	edited, last := d.Edits()
	for _, heard := range []int{before, last} {
		d.Mirror(map[string]Drain{"a:1": {}}, heard)
		_, a := d.Of("a:1")
		if _, b := d.Of("b:1"); a != (heard == last) || b == a || len(edited) != 2 {
			t.Errorf("with a store that has heard edit %d, the drains are %v", heard, d.Active())
		}
	}
}

func TestPinsAreClearedOncePerOrder(t *testing.T) {
	d := NewDrains()
	for _, c := range []struct {
		cleared int64
		want    bool
	}{{0, false}, {5, true}, {5, false}, {6, true}} {
		if names, _ := d.Mirror(map[string]Drain{"a:1": {Names: []string{"blue"}, Cleared: c.cleared}}, 0); slices.Contains(names, "blue") != c.want {
			t.Errorf("%+v gave %q", c, names)
		}
	}
}

func TestADrainEndsOnlyWhenNobodyHasItsMember(t *testing.T) {
	for _, c := range []struct {
		inUse, configured bool
		after             time.Duration
		lasts             bool
	}{
		{false, true, 0, false}, {true, true, 2 * AbsentDrainLife, true}, {false, false, AbsentDrainLife / 2, true}, {false, false, AbsentDrainLife, false},
	} {
		d, start := NewDrains(), time.Now()
		d.Add("a:1", nil, nil)
		for _, now := range []time.Time{start, start.Add(c.after)} {
			d.Expire(Census{InUse: map[string]bool{"a:1": c.inUse}, Configured: c.configured}, now)
		}
		if _, drained := d.Of("a:1"); drained != c.lasts {
			t.Errorf("%+v: drained is %v", c, drained)
		}
	}
}
