package balance_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/workload"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

var defaults = balance.Rule{Factor: 1.25, Headroom: 8, Replicas: 1}

type backend struct {
	name       string
	load       int
	sick, full bool
}

func (b *backend) String() string   { return b.name }
func (b *backend) Healthy() bool    { return !b.sick }
func (b *backend) Full() bool       { return b.full }
func (b *backend) NumRequests() int { return b.load }
func (b *backend) Fails() int       { return 0 }

type pool struct {
	*balance.Balancer
	backends  []*backend
	upstreams []balance.Upstream
	random    *rand.Rand
}

func newPool(t *testing.T, rule balance.Rule, weights ...float64) *pool {
	t.Helper()
	p := &pool{random: rand.New(rand.NewPCG(1, 2))}
	var members []ring.Member
	var states []*balance.Member
	for i, weight := range weights {
		b := &backend{name: "b" + strconv.Itoa(i)}
		p.backends, p.upstreams = append(p.backends, b), append(p.upstreams, b)
		members, states = append(members, ring.Member{Identity: b.name, Weight: weight}), append(states, new(balance.Member))
	}
	r, err := ring.New(ring.Native(256), members)
	if err != nil {
		t.Fatal(err)
	}
	p.Balancer = balance.New(rule, r, states, balance.NewHotKeys(len(weights), true))
	return p
}

func (p *pool) pick(key string, tried ...string) balance.Choice {
	return p.Pick(&balance.Request{Key: ring.NewKey(key), Upstreams: p.upstreams, Tried: tried, Dice: p.random.Uint64()})
}

func (p *pool) order(key string) []int {
	return p.Ring.Preferred(nil, ring.NewKey(key), len(p.backends), nil)
}

// keyOf returns the nth key that a member owns.
func (p *pool) keyOf(member, n int) string {
	for i := 0; ; i++ {
		if key := "user-" + strconv.Itoa(i); p.Ring.Owner(ring.NewKey(key)) == member {
			if n--; n < 0 {
				return key
			}
		}
	}
}

func (p *pool) heat(key string) {
	for range 400 {
		p.pick(key)
	}
}

func TestEveryPickFollowsTheWrittenRule(t *testing.T) {
	weights := []float64{1, 2, 0.5, 1, 3, 0}
	for _, headroom := range []int{0, 3, 8} {
		p := newPool(t, balance.Rule{Factor: 1.25, Headroom: headroom, Replicas: 1}, weights...)
		p.heat("hot")
		for i := range 4000 {
			total, usableWeight := 1.0, 0.0
			for m, b := range p.backends {
				if b.load, b.sick = p.random.IntN(30), m > 0 && p.random.IntN(5) == 0; !b.sick && weights[m] > 0 {
					total, usableWeight = total+float64(b.load), usableWeight+weights[m]
				}
			}
			key, extra := "hot", 0
			if i%2 == 0 {
				key, extra = strconv.Itoa(i), headroom
			}
			order := p.order(key)
			want := order[slices.IndexFunc(order, func(m int) bool {
				bound := max(int(math.Ceil(1.25*total*weights[m]/usableWeight)), headroom)
				return !p.backends[m].sick && p.backends[m].load < bound+extra
			})]
			if got := p.Pick(&balance.Request{Key: ring.NewKey(key), Upstreams: p.upstreams, DryRun: true}); got.Member != want {
				t.Fatalf("headroom %d, key %s: got %+v, want member %d", headroom, key, got, want)
			}
		}
	}
}

func TestHeldRequestsNeverPassTheCap(t *testing.T) {
	p := newPool(t, defaults, 1, 1, 1, 1, 1)
	for total := 1; total <= 500; total++ {
		b := p.backends[p.pick("one").Member]
		if b.load++; b.load > max(int(math.Ceil(1.25*float64(total)/5)), 8)+8 {
			t.Fatalf("%s holds %d of %d", b.name, b.load, total)
		}
	}
}

func TestNoBoundNeverSpills(t *testing.T) {
	p := newPool(t, balance.Rule{Headroom: 8, Replicas: 1}, 1, 1, 1)
	for range 500 {
		choice := p.pick("room")
		if p.backends[choice.Member].load++; choice.Outcome != balance.Owner {
			t.Fatalf("%+v", choice)
		}
	}
}

func TestEachObstacleHasItsReason(t *testing.T) {
	for want, block := range map[balance.Outcome]func(*pool) (tried []string){
		balance.Unhealthy:  func(p *pool) []string { p.backends[0].sick = true; return nil },
		balance.Drained:    func(p *pool) []string { p.Members[0].Set(balance.Draining, true); return nil },
		balance.Full:       func(p *pool) []string { p.backends[0].full = true; return nil },
		balance.Overloaded: func(p *pool) []string { p.backends[0].load = 16; return nil },
		balance.HotKey:     func(p *pool) []string { p.heat(p.keyOf(0, 0)); p.backends[0].load = 8; return nil },
		balance.SlowStart:  func(p *pool) []string { p.Members[0].Set(balance.Cold, true); return nil },
		balance.Retry:      func(*pool) []string { return []string{"b0"} },
	} {
		p := newPool(t, balance.Rule{Factor: 1.25, Headroom: 8, Replicas: 1, SlowStart: time.Hour}, 1, 1, 1, 1, 1)
		key := p.keyOf(0, 0)
		if got := p.pick(key, block(p)...); got != (balance.Choice{Member: p.order(key)[1], Owner: 0, Outcome: want}) {
			t.Errorf("%s: got %+v", want, got)
		}
	}
}

func TestOnlyUnavailabilityCausesAnError(t *testing.T) {
	for replicas := 1; replicas <= 5; replicas += 2 {
		p := newPool(t, balance.Rule{Factor: 1, Headroom: 2, Replicas: replicas, SlowStart: time.Hour}, 1, 1, 2, 0.01)
		for i := range 5000 {
			var available []int
			for m, b := range p.backends {
				b.load, b.sick, b.full = p.random.IntN(50), p.random.IntN(3) == 0, p.random.IntN(4) == 0
				p.Members[m].Set(balance.Cold, p.random.IntN(2) == 0)
				p.Members[m].Set(balance.Suspect, p.random.IntN(2) == 0)
				if !b.sick && !b.full && m != 1 {
					available = append(available, m)
				}
			}
			if got := p.pick(strconv.Itoa(i%50), "b1").Member; !slices.Contains(available, got) && (got != ring.None || available != nil) {
				t.Fatalf("got %d of %v", got, available)
			}
		}
	}
}

func TestReplicasShareAKeyAndReplaceOneThatFails(t *testing.T) {
	p := newPool(t, balance.Rule{Factor: 1.25, Headroom: 8, Replicas: 3}, 1, 1, 1, 1, 1, 1)
	order := p.order("k")
	check := func(want map[int]balance.Outcome) {
		t.Helper()
		counts := map[int]int{}
		for range 600 {
			choice := p.pick("k")
			if outcome, expected := want[choice.Member]; !expected || outcome != choice.Outcome {
				t.Fatalf("got %+v, want one of %v", choice, want)
			}
			counts[choice.Member]++
		}
		for member := range want {
			if counts[member] < 150 {
				t.Errorf("uneven: %v", counts)
			}
		}
	}
	check(map[int]balance.Outcome{order[0]: balance.Owner, order[1]: balance.Replica, order[2]: balance.Replica})
	p.backends[order[1]].sick = true
	check(map[int]balance.Outcome{order[0]: balance.Owner, order[2]: balance.Replica, order[3]: balance.Unhealthy})
	p.backends[order[0]].load, p.backends[order[3]].load = 1, 1
	check(map[int]balance.Outcome{order[2]: balance.Replica})
}

func TestAMemberThatKeepsTurningKeysAwayLosesItsHeadroom(t *testing.T) {
	p := newPool(t, defaults, 1, 1, 1, 1, 1)
	capAfter := func(load, keys, repeats int) int {
		p.backends[0].load = load
		for i := range keys * repeats {
			p.pick(p.keyOf(0, i/repeats))
		}
		return p.Caps(p.upstreams)[0]
	}
	if got := capAfter(16, 3, 10); got != 16 {
		t.Errorf("three users lowered the cap to %d", got)
	}
	if got := capAfter(16, 20, 1); got != 5 {
		t.Errorf("under strain the cap is %d, want ceil(1.25 × 17 / 5)", got)
	}
	if got := capAfter(2, 20, 1); got != 16 {
		t.Errorf("after recovery the cap is %d", got)
	}
}

func TestSlowStartMovesEachKeyOnceAndGradually(t *testing.T) {
	for name, starts := range map[string]map[int]int{"two join": {2: 0, 3: 0}, "all return in turn": {0: 0, 1: 0, 2: 0, 3: 3}} {
		synctest.Test(t, func(t *testing.T) {
			p := newPool(t, balance.Rule{Factor: 1.25, Headroom: 8, Replicas: 1, SlowStart: 10 * time.Second}, 1, 1, 1, 1)
			at, moves := map[int]int{}, map[int]int{}
			for second := range 14 {
				for member, start := range starts {
					if p.backends[member].sick = second < start; second == start {
						p.Members[member].StartRamp(time.Now())
					}
				}
				onLast := 0
				for i := range 2000 {
					choice := p.pick(strconv.Itoa(i))
					if second > 0 && choice.Member != at[i] {
						moves[i]++
					}
					if at[i] = choice.Member; choice.Member == 3 {
						onLast++
					}
					if moves[i] > 1 || second == 13 && choice.Outcome != balance.Owner {
						t.Fatalf("%s: key %d moved %d times, now %+v", name, i, moves[i], choice)
					}
				}
				if want := 2000 * p.Ring.Shares()[3] * min(float64(second)/10, 1); len(starts) == 2 && math.Abs(float64(onLast)-want) > 50 {
					t.Errorf("%s: %d keys after %d s, want about %.0f", name, onLast, second, want)
				}
				time.Sleep(time.Second)
			}
		})
	}
}

func TestHotKeysAreFoundAndForgotten(t *testing.T) {
	for _, members := range []int{3, 10, 300} {
		random, hot, fair := rand.New(rand.NewPCG(3, 4)), balance.NewHotKeys(members, true), 1/float64(members)
		key := ring.NewKey("hot")
		for range 9 {
			hot.Count(key, 0)
		}
		if hot.IsHot(key.Hash()) {
			t.Error("the first few requests are hot")
		}
		traffic := func(share float64) {
			for range 6000 * members {
				if random.Float64() < share {
					hot.Count(key, random.Uint64())
				} else {
					hot.Count(ring.NewKey(strconv.Itoa(random.IntN(300*members))), random.Uint64())
				}
			}
		}
		traffic(fair / 4)
		for _, list := range [][]balance.Hot{hot.List(), hot.Resized(members+1, true).List()} {
			if len(list) != 1 || list[0].Text != "hot" || math.Abs(list[0].Share/fair-0.25) > 0.1 {
				t.Errorf("%d members: listed %+v", members, list)
			}
		}
		if list := hot.Resized(members, false).List(); list[0].Text != "" {
			t.Errorf("a key's text outlived log_keys: %+v", list)
		}
		if traffic(fair / 50); hot.IsHot(key.Hash()) {
			t.Errorf("%d members: still hot at a fiftieth of a fair share", members)
		}
	}
}

func TestWorkloadsInVirtualTime(t *testing.T) {
	simulate := func(w workload.Workload, rule balance.Rule) *workload.Score {
		score, err := w.Simulate(rule, 1, max(20_000, int(w.Rate()/2)))
		if err != nil {
			t.Fatal(err)
		}
		return score
	}
	for _, kind := range workload.Kinds {
		for _, backends := range []int{3, 10, 100} {
			for _, inFlight := range []float64{0.5, 4, 16, 64} {
				w, limit := workload.Workload{Kind: kind, Backends: backends, InFlight: inFlight}, 0.005
				if kind == workload.Browser {
					// Bursts outgrow the default headroom as load rises.
					limit = map[bool]float64{true: 0.03, false: 0.08}[inFlight <= 4]
				}
				if off := simulate(w, defaults).OffOwner(); off > limit {
					t.Errorf("%+v: %.2f%% off their owner", w, 100*off)
				}
			}
		}
		w := workload.Standard(kind)
		if ours, textbook := simulate(w, defaults).P99(), simulate(w, balance.Rule{Factor: 1.25, Replicas: 1}).P99(); ours > textbook*5/4 {
			t.Errorf("%s: p99 %v, with no headroom %v", kind, ours, textbook)
		}
	}
}
