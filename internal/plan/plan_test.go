package plan

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

func side(dials ...string) Side {
	key := []string{"path"}
	return Side{Traits: cluster.Traits{Dials: dials, Key: key}, Spec: placement.Spec{Layout: "native", Replicas: 1, Key: key}}
}

func planOf(t *testing.T, from, to Side, carried bool) *Plan {
	t.Helper()
	p, err := New(from, to, carried)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestGrowthMovesOnlyWhatTheNewcomerTakes(t *testing.T) {
	p := planOf(t, side("a:1", "b:1", "c:1"), side("d:1", "c:1", "b:1", "a:1"), true)
	p.Keys = new(KeyCounts)
	for i := range 4000 {
		if flow := p.Place(strconv.Itoa(i)); flow != nil && flow.To != "d:1" {
			t.Fatalf("%+v", flow)
		}
	}
	added := p.Members[3]
	if added.Change != "added" || math.Abs(p.Moved-added.After) > 1e-12 || math.Abs(p.Least-p.Moved) > 1e-12 || p.Modulo != 0.75 || len(p.Flows) != 3 ||
		math.Abs(float64(p.Keys.Moved)/4000-p.Moved) > 0.03 || math.Abs(float64(p.Keys.Modulo)/4000-0.75) > 0.03 {
		t.Errorf("%+v with %+v", p, p.Keys)
	}
}

func TestEachChangeOfAMemberIsNamed(t *testing.T) {
	from, to := side("a:1", "b:1", "c:1", "d:1", "e:1"), side("z:1", "b:1", "c:1", "d:1")
	from.Spec.Backup = []string{"d:1"}
	to.Spec.Identity, to.Spec.Weight, to.Spec.Backup = map[string]string{"z:1": "a:1"}, map[string]float64{"b:1": 2}, []string{"c:1"}
	var changes []string
	for _, m := range planOf(t, from, to, true).Members {
		changes = append(changes, m.Change)
	}
	if !slices.Equal(changes, []string{"readdressed", "reweighted", "demoted", "promoted", "removed"}) {
		t.Error(changes)
	}
}

func TestDrainsAndPinsThatAChangeEnds(t *testing.T) {
	running := Running(report.Status{
		Placement: side().Spec, Drains: []string{"a:1"}, Pins: new(report.Pins),
		Pool: report.Pool{Members: []report.Member{{Upstream: "a:1", State: "drained", Pins: 1}, {Upstream: "b:1", Pins: 2, FleetPins: new(10)}, {Upstream: "c:1", Pins: 100}}},
	})
	for _, c := range []struct {
		to              Side
		carried, pinned bool
		ended, broken   int
		moves           bool
	}{
		{side("a:1", "b:1", "c:1"), true, true, 0, 0, false},
		{side("b:1", "c:1"), true, true, 1, 1, false},
		{side("a:1", "c:1"), true, true, 0, 10, true},
		{side("a:1", "b:1", "c:1"), true, false, 0, 111, false},
		{side("a:1", "b:1", "c:1"), false, true, 1, 111, true},
	} {
		c.to.Pinned = c.pinned
		if p := planOf(t, running, c.to, c.carried); len(p.EndedDrains) != c.ended || *p.Pins != (PinCounts{Total: 111, Broken: c.broken}) || (p.Moved > 0) != c.moves {
			t.Errorf("%+v: ends %v, breaks %+v and moves %v", c, p.EndedDrains, p.Pins, p.Moved)
		}
	}
	if losses := running.Losses(); !strings.Contains(losses, "111 pinned") || !strings.Contains(losses, "drains of a:1") {
		t.Error(losses)
	}
}

func TestOnlyAReloadsOwnPairsCarryState(t *testing.T) {
	one, two, stock := side("a:1"), side("a:1"), side("s:1")
	one.Name, one.Named, two.Name, two.Named, stock.Stock = "one", true, "two", true, true
	for _, c := range []struct {
		olds, news []Side
		want       []Pairing
	}{
		{[]Side{one}, []Side{two}, []Pairing{{0, false}}},
		{[]Side{stock, one}, []Side{one, side("s:1"), side("x:1")}, []Pairing{{1, true}, {0, false}, {-1, false}}},
	} {
		if got := Pair(c.olds, c.news); !slices.Equal(got, c.want) {
			t.Errorf("got %v, want %v", got, c.want)
		}
	}
}

func TestEditsSpellMembersAsTheirPoolDoes(t *testing.T) {
	s := side("tcp4/a.svc.:1", "tcp4/b.svc.:1")
	s.Dynamic, s.Spec.Identity, s.Spec.Backup = true, map[string]string{"a.svc:1": "first"}, []string{"a.svc:1"}
	edited, err := s.Edited([]string{"first"}, []string{"c.svc:1"})
	if err != nil || !slices.Equal(edited.Dials, []string{"tcp4/b.svc.:1", "tcp4/c.svc.:1"}) || len(edited.Spec.Identity)+len(edited.Spec.Backup) > 0 || len(s.Spec.Identity) != 1 {
		t.Errorf("%+v, %v", edited, err)
	}
	if _, err := s.Edited(nil, []string{"B.svc:1"}); err == nil {
		t.Error("a member was added twice")
	}
}

func TestAWiderShareMovesKeysOnlyIntoItsVersion(t *testing.T) {
	canary := func(percent float64) Side {
		s := side("a:1", "b:1", "c:1")
		s.Spec.Versions = []placement.Version{{Name: "canary", Percent: &percent, Upstreams: []string{"c:1"}}}
		return s
	}
	without, err := canary(10).Edited([]string{"Canary"}, nil)
	if err != nil || math.Abs(planOf(t, canary(10), without, true).Moved-0.1) > 0.01 {
		t.Errorf("%+v, %v", without, err)
	}
	p := planOf(t, canary(10), canary(50), true)
	p.Keys = new(KeyCounts)
	for i := range 4000 {
		if flow := p.Place(strconv.Itoa(i)); flow != nil && flow.To != "c:1" {
			t.Fatalf("%+v", flow)
		}
	}
	if math.Abs(p.Moved-0.4) > 0.01 || math.Abs(float64(p.Keys.Moved)/4000-0.4) > 0.03 || !strings.Contains(p.Notes[0], "canary from 10% to 50%") {
		t.Errorf("%+v", p)
	}
}

func TestPinsOnBackendsThatWillLingerDoNotBreak(t *testing.T) {
	running := Running(report.Status{
		Placement: side().Spec, Pins: &report.Pins{Linger: 60},
		Pool: report.Pool{Members: []report.Member{{Upstream: "a:1", Pins: 30}}, Lingering: []report.Lingering{{Upstream: "z:1", Pins: 2}}},
	})
	replaced, _ := running.Edited([]string{"a:1"}, []string{"b:1"})
	if p := planOf(t, running, replaced, true); *p.Pins != (PinCounts{Total: 32, Lingering: 32}) {
		t.Errorf("%+v", p.Pins)
	}
	replaced.Linger = 0
	if p := planOf(t, running, replaced, true); p.Pins.Broken != 32 {
		t.Errorf("without linger: %+v", p.Pins)
	}
}
