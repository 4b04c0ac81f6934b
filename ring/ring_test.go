package ring_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

var layouts = []ring.Layout{ring.Native(1), ring.Native(64), ring.Caddy(), ring.Nginx(), ring.HAProxy(), ring.Varnish(67)}

func build(t testing.TB, layout ring.Layout, members []ring.Member) *ring.Ring {
	t.Helper()
	r, err := ring.New(layout, members)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func equalMembers(n int, subnet int) []ring.Member {
	members := make([]ring.Member, n)
	for i := range members {
		members[i] = ring.Member{Identity: fmt.Sprintf("10.%d.%d.%d:8080", subnet, i/250, i%250), Weight: 1}
	}
	return members
}

func keys(n int) []ring.Key {
	all := make([]ring.Key, n)
	for i := range all {
		all[i] = ring.NewKey("user-" + strconv.Itoa(i))
	}
	return all
}

// forRandomPools runs a property on seeded pools of 2 to 12 members that every layout accepts.
func forRandomPools(t *testing.T, property func(t *testing.T, layout ring.Layout, members []ring.Member, random *rand.Rand)) {
	for i, layout := range layouts {
		t.Run(layout.String(), func(t *testing.T) {
			for seed := range uint64(12) {
				random := rand.New(rand.NewPCG(seed, uint64(i)))
				members := make([]ring.Member, 2+random.IntN(11))
				for m, id := range random.Perm(9000)[:len(members)] {
					members[m] = ring.Member{Identity: strconv.Itoa(1000 + id), Weight: 1}
					if layout != ring.Caddy() {
						members[m].Weight += float64(random.IntN(3))
					}
				}
				property(t, layout, members, random)
			}
		})
	}
}

func TestChangingOneMemberMovesNoKeyBetweenOthers(t *testing.T) {
	forRandomPools(t, func(t *testing.T, layout ring.Layout, members []ring.Member, random *rand.Rand) {
		before, changed := build(t, layout, members), random.IntN(len(members))
		others := slices.Delete(slices.Clone(members), changed, changed+1)
		rings := map[string]*ring.Ring{"failed": before.Without(changed)}
		// Varnish does not wrap, so the keys above the largest point follow whoever has it.
		if layout.String() != "varnish" {
			rings["added or removed"] = build(t, layout, others)
		}
		if layout.String() != "varnish" && layout != ring.Caddy() {
			rings["reweighted"] = build(t, layout, append(others, ring.Member{Identity: members[changed].Identity, Weight: 5}))
		}
		for change, after := range rings {
			afterMembers := after.Members()
			for _, key := range keys(500) {
				from, to := members[before.Owner(key)].Identity, afterMembers[after.Owner(key)].Identity
				if from != to && from != members[changed].Identity && to != members[changed].Identity {
					t.Fatalf("%s %s: %s moved from %s to %s", members[changed].Identity, change, key.Text(), from, to)
				}
			}
		}
	})
}

func TestListOrderChangesNothing(t *testing.T) {
	forRandomPools(t, func(t *testing.T, layout ring.Layout, members []ring.Member, random *rand.Rand) {
		shuffled := slices.Clone(members)
		random.Shuffle(len(shuffled), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
		a, b := build(t, layout, members), build(t, layout, shuffled)
		if a.Fingerprint() != b.Fingerprint() {
			t.Fatal("fingerprints differ")
		}
		for _, key := range keys(200) {
			if !slices.EqualFunc(a.Preferred(nil, key, 99, nil), b.Preferred(nil, key, 99, nil),
				func(i, j int) bool { return members[i] == shuffled[j] }) {
				t.Fatalf("the order of %s differs", key.Text())
			}
		}
	})
}

func TestSkippingMembersEqualsTheRingWithoutThem(t *testing.T) {
	forRandomPools(t, func(t *testing.T, layout ring.Layout, members []ring.Member, random *rand.Rand) {
		r, away := build(t, layout, members), random.Perm(len(members))[:random.IntN(len(members))]
		rest := r.Without(away...)
		for _, key := range keys(500) {
			all := r.Preferred(nil, key, len(members), nil)
			if len(slices.Compact(slices.Sorted(slices.Values(all)))) != len(members) || all[0] != r.Owner(key) {
				t.Fatalf("%v is not every member once, led by the owner", all)
			}
			want := slices.DeleteFunc(all, func(m int) bool { return slices.Contains(away, m) })
			got := r.Preferred([]int{-7}, key, 2, func(m int) bool { return !slices.Contains(away, m) })[1:]
			if !slices.Equal(got, want[:min(2, len(want))]) || rest.Owner(key) != want[0] {
				t.Fatalf("%s without %v: walk %v, owner %d, want %v", key.Text(), away, got, rest.Owner(key), want)
			}
		}
	})
}

func TestTheOnlyMemberLeftGetsEveryKey(t *testing.T) {
	forRandomPools(t, func(t *testing.T, layout ring.Layout, members []ring.Member, _ *rand.Rand) {
		r := build(t, layout, members)
		for only := range members {
			for _, key := range keys(50) {
				if got := r.Preferred(nil, key, 3, func(m int) bool { return m == only }); !slices.Equal(got, []int{only}) {
					t.Fatalf("got %v, want only %d", got, only)
				}
			}
		}
	})
}

func TestSharesAndFlowsMatchCountedKeys(t *testing.T) {
	sample := keys(40_000)
	for i, layout := range layouts {
		members := []ring.Member{{Identity: "1", Weight: 1}, {Identity: "2", Weight: 1}, {Identity: "3", Weight: 1}, {Identity: "4", Weight: 1}, {Identity: "5", Weight: 1}}
		from := build(t, layout, members[:4]).Without(1)
		for _, to := range []*ring.Ring{build(t, layout, members[1:]), build(t, layouts[(i+2)%len(layouts)], members[1:])} {
			counted, owned, moved := map[[2]int]float64{}, make([]float64, 4), 0.0
			for _, key := range sample {
				a, b, share := from.Owner(key), to.Owner(key), 1/float64(len(sample))
				counted[[2]int{a, b}] += share
				owned[a] += share
				if a != b+1 {
					moved += share
				}
			}
			near := func(a, b float64) bool { return math.Abs(a-b) < 0.012 }
			diff, total := ring.Diff(from, to), 0.0
			for _, flow := range diff.Flows {
				total += flow.Share
				if want := counted[[2]int{flow.From, flow.To}]; !near(flow.Share, want) {
					t.Errorf("%s: flow %+v, counted %f", layout, flow, want)
				}
			}
			if total != 1 || !near(diff.Moved, moved) || !slices.EqualFunc(from.Shares(), owned, near) {
				t.Errorf("%s: total %v, moved %f (counted %f), shares %v (counted %v)", layout, total, diff.Moved, moved, from.Shares(), owned)
			}
		}
	}
}

func TestALeaverMovesExactlyItsShare(t *testing.T) {
	forRandomPools(t, func(t *testing.T, layout ring.Layout, members []ring.Member, random *rand.Rand) {
		if layout == ring.Caddy() {
			return
		}
		r, leaver := build(t, layout, members), random.IntN(len(members))
		if diff := ring.Diff(r, r.Without(leaver)); diff.Moved != r.Shares()[leaver] || diff.Samples != 0 {
			t.Fatalf("moved %v from %d samples, share %v", diff.Moved, diff.Samples, r.Shares()[leaver])
		}
	})
}

func TestARingWithNobodyLeft(t *testing.T) {
	r := build(t, ring.Native(8), equalMembers(2, 0))
	empty := r.Without(0, 1)
	if owner := empty.Owner(ring.NewKey("k")); owner != ring.None {
		t.Errorf("owner %d", owner)
	}
	if out, in := ring.Diff(r, empty), ring.Diff(empty, r); out.Moved != 1 || in.Moved != 1 || out.Flows[0].To != ring.None {
		t.Errorf("out %+v, in %+v", out, in)
	}
}

func TestBusiestShareAtTheDefaults(t *testing.T) {
	for size, limit := range map[int]float64{10: 1.05, 100: 1.07} {
		var peaks []float64
		for subnet := range 21 {
			peaks = append(peaks, slices.Max(build(t, ring.Native(2048), equalMembers(size, subnet)).Shares())*float64(size))
		}
		slices.Sort(peaks)
		if median := peaks[len(peaks)/2]; median > limit {
			t.Errorf("%d members: median peak %.3f, limit %.2f", size, median, limit)
		}
	}
}

func TestSharesFollowWeights(t *testing.T) {
	members := []ring.Member{{Identity: "a", Weight: 0.5}, {Identity: "b", Weight: 1}, {Identity: "c", Weight: 2.5}, {Identity: "d", Weight: 6}, {Identity: "e", Weight: 0}}
	for i, share := range build(t, ring.Native(2048), members).Shares() {
		if want := members[i].Weight / 10; math.Abs(share-want) > 0.08*want {
			t.Errorf("%+v has share %f", members[i], share)
		}
	}
	if points := build(t, ring.Native(1), []ring.Member{{Identity: "tiny", Weight: 1e-9}}).Points(); points != 1 {
		t.Errorf("a positive weight has %d points", points)
	}
}

func TestFingerprintShowsWhatMovesKeys(t *testing.T) {
	// Under Varnish, cache1+"10" and cache11+"0" are one point, so list order decides an arc.
	a, b := ring.Member{Identity: "cache1", Weight: 1}, ring.Member{Identity: "cache11", Weight: 1}
	seen := map[uint64]int{}
	for i, r := range []*ring.Ring{
		build(t, ring.Native(64), []ring.Member{a, b}),
		build(t, ring.Native(65), []ring.Member{a, b}),
		build(t, ring.Native(64), []ring.Member{a}),
		build(t, ring.Native(64), []ring.Member{a, {Identity: "cache11", Weight: 2}}),
		build(t, ring.Varnish(64), []ring.Member{a, b}),
		build(t, ring.Varnish(64), []ring.Member{b, a}),
	} {
		if earlier, found := seen[r.Fingerprint()]; found {
			t.Errorf("rings %d and %d share a fingerprint", earlier, i)
		}
		seen[r.Fingerprint()] = i
	}
}

func TestRefusals(t *testing.T) {
	one := func(identity string, weight float64) []ring.Member {
		return []ring.Member{{Identity: identity, Weight: weight}}
	}
	for _, c := range []struct {
		layout  ring.Layout
		members []ring.Member
		want    string
	}{
		{ring.Native(1), nil, "positive weight"},
		{ring.Native(1), one("a", 0), "positive weight"},
		{ring.Native(1), one("a", math.NaN()), "finite"},
		{ring.Native(1), one("a", math.Inf(1)), "finite"},
		{ring.Native(1), one("a", -1), "finite"},
		{ring.Native(0), one("a", 1), "vnodes"},
		{ring.Native(2048), one("a", math.MaxFloat64), "limit"},
		{ring.Native(4000), equalMembers(4001, 0), "limit of 16000000"},
		{ring.Native(1), equalMembers(4097, 0), "limit of 4096"},
		{ring.Native(1), []ring.Member{{Identity: "a", Weight: 1}, {Identity: "a", Weight: 2}}, "identity"},
		{ring.Caddy(), one("a", 2), "weight 2"},
		{ring.Nginx(), one("a", 1.5), "fractional"},
		{ring.HAProxy(), one("1", 257), "0 to 256"},
		{ring.HAProxy(), one("", 1), "server's id"},
		{ring.HAProxy(), one("07", 1), "server's id"},
	} {
		if _, err := ring.New(c.layout, c.members); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", c.layout, err, c.want)
		}
	}
}

func TestLookupsDoNotAllocate(t *testing.T) {
	for _, layout := range layouts {
		r, dst := build(t, layout, []ring.Member{{Identity: "1", Weight: 1}, {Identity: "2", Weight: 1}, {Identity: "3", Weight: 1}}), make([]int, 0, 2)
		for _, text := range []string{"short", strings.Repeat("long", 200)} {
			if n := testing.AllocsPerRun(50, func() {
				r.Owner(ring.NewKey(text))
				r.Preferred(dst, ring.NewKey(text), 2, nil)
			}); n != 0 {
				t.Errorf("%s: %v allocations for a key of %d bytes", layout, n, len(text))
			}
		}
	}
}

func BenchmarkOwner(b *testing.B) {
	sample := keys(1 << 16)
	for _, size := range []int{3, 10, 100, 1000} {
		r := build(b, ring.Native(2048), equalMembers(size, 0))
		b.Run(strconv.Itoa(size), func(b *testing.B) {
			for i := 0; b.Loop(); i++ {
				r.Owner(ring.NewKey(sample[i%len(sample)].Text()))
			}
		})
	}
}

func BenchmarkBuild1000(b *testing.B) {
	members := equalMembers(1000, 0)
	for b.Loop() {
		build(b, ring.Native(2048), members)
	}
}
