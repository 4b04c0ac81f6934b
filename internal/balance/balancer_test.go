package balance_test

import (
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/workload"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

var defaults = balance.DefaultRule()

// The simulations make much garbage and keep little, so the default would collect all the time.
func TestMain(m *testing.M) {
	debug.SetGCPercent(800)
	os.Exit(m.Run())
}

type pool struct {
	*workload.Simulation
	random *rand.Rand
}

// newPool has backends that never queue.
func newPool(rule balance.Rule, weights ...float64) *pool {
	return &pool{workload.NewSimulation(rule, 2000, weights...), rand.New(rand.NewPCG(1, 2))}
}

func (p *pool) pick(key string, tried ...string) balance.Choice {
	return p.Pick(p.Request(key, tried...))
}

func lasting(d time.Duration) func(int) time.Duration { return func(int) time.Duration { return d } }

func (p *pool) order(key string) []int {
	return p.Ring.Preferred(nil, ring.NewKey(key), len(p.Backends), nil)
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

// heat keeps ten requests of a key in flight for two seconds, and leaves none.
func (p *pool) heat(key string) {
	for range 400 {
		p.Send(p.Request(key), lasting(50*time.Millisecond))
		p.Advance(p.Now + 5*time.Millisecond)
	}
	p.Advance(p.Now + 60*time.Millisecond)
}

func TestEveryPickFollowsTheWrittenRule(t *testing.T) {
	weights := []float64{1, 2, 0.5, 1, 3, 0}
	for _, headroom := range []int{0, 3, 8} {
		p := newPool(balance.Rule{Factor: 1.25, Headroom: headroom, Replicas: 1}, weights...)
		p.heat("hot")
		for i := range 4000 {
			total, usableWeight := 1.0, 0.0
			for m, b := range p.Backends {
				if b.Load, b.Sick = p.random.IntN(30), m > 0 && p.random.IntN(5) == 0; !b.Sick && weights[m] > 0 {
					total, usableWeight = total+float64(b.Load), usableWeight+weights[m]
				}
			}
			key, extra := "hot", 0
			if i%2 == 0 {
				key, extra = strconv.Itoa(i), headroom
			}
			order := p.order(key)
			want := order[slices.IndexFunc(order, func(m int) bool {
				bound := max(int(math.Ceil(1.25*total*weights[m]/usableWeight)), headroom)
				return !p.Backends[m].Sick && p.Backends[m].Load < bound+extra
			})]
			if got := p.Pick(&balance.Request{Key: ring.NewKey(key), Upstreams: p.Upstreams, DryRun: true}); got.Member != want {
				t.Fatalf("headroom %d, key %s: got %+v, want member %d", headroom, key, got, want)
			}
		}
	}
}

func TestHeldRequestsNeverPassTheCap(t *testing.T) {
	p := newPool(defaults, 1, 1, 1, 1, 1)
	for total := 1; total <= 500; total++ {
		b := p.Backends[p.pick("one").Member]
		if b.Load++; b.Load > max(int(math.Ceil(1.25*float64(total)/5)), 8)+max(16, int(5*math.Sqrt(math.Ceil(1.25*float64(total)/5)))) {
			t.Fatalf("%s holds %d of %d", b.Name, b.Load, total)
		}
	}
}

func TestNoBoundNeverSpills(t *testing.T) {
	p := newPool(balance.Rule{Headroom: 8, Replicas: 1}, 1, 1, 1)
	for range 500 {
		choice := p.pick("room")
		if p.Backends[choice.Member].Load++; choice.Outcome != balance.Owner {
			t.Fatalf("%+v", choice)
		}
	}
}

func TestEachObstacleHasItsReason(t *testing.T) {
	for want, block := range map[balance.Outcome]func(*pool) (tried []string){
		balance.Unhealthy:  func(p *pool) []string { p.Backends[0].Sick = true; return nil },
		balance.Drained:    func(p *pool) []string { p.Members[0].Set(backend.Draining, true); return nil },
		balance.Full:       func(p *pool) []string { p.Backends[0].AtLimit = true; return nil },
		balance.Overloaded: func(p *pool) []string { p.Backends[0].Load = 16; return nil },
		balance.HotKey:     func(p *pool) []string { p.heat(p.keyOf(0, 0)); p.Backends[0].Load = 8; return nil },
		balance.SlowStart:  func(p *pool) []string { p.Members[0].Set(backend.Cold, true); return nil },
		balance.Retry:      func(*pool) []string { return []string{"backend-0"} },
	} {
		p := newPool(balance.Rule{Factor: 1.25, Headroom: 8, Replicas: 1, SlowStart: time.Hour}, 1, 1, 1, 1, 1)
		key := p.keyOf(0, 0)
		if got := p.pick(key, block(p)...); got.Member != p.order(key)[1] || got.Owner != 0 || got.Outcome != want {
			t.Errorf("%s: got %+v", want, got)
		}
	}
}

func TestOnlyUnavailabilityCausesAnError(t *testing.T) {
	for replicas := 1; replicas <= 5; replicas += 2 {
		p := newPool(balance.Rule{Factor: 1, Headroom: 2, Replicas: replicas, SlowStart: time.Hour}, 1, 1, 2, 0.01)
		for i := range 5000 {
			var available []int
			for m, b := range p.Backends {
				b.Load, b.Sick, b.AtLimit = p.random.IntN(50), p.random.IntN(3) == 0, p.random.IntN(4) == 0
				p.Members[m].Set(backend.Cold, p.random.IntN(2) == 0)
				p.Members[m].Set(backend.Suspect, p.random.IntN(2) == 0)
				if !b.Sick && !b.AtLimit && m != 1 {
					available = append(available, m)
				}
			}
			if got := p.pick(strconv.Itoa(i%50), "backend-1").Member; !slices.Contains(available, got) && (got != ring.None || available != nil) {
				t.Fatalf("got %d of %v", got, available)
			}
		}
	}
}

func TestReplicasShareAKeyAndReplaceOneThatFails(t *testing.T) {
	p := newPool(balance.Rule{Factor: 1.25, Headroom: 8, Replicas: 3}, 1, 1, 1, 1, 1, 1)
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
	p.Backends[order[1]].Sick = true
	check(map[int]balance.Outcome{order[0]: balance.Owner, order[2]: balance.Replica, order[3]: balance.Unhealthy})
	p.Backends[order[0]].Load, p.Backends[order[3]].Load = 1, 1
	check(map[int]balance.Outcome{order[2]: balance.Replica})
}

func TestSlowStartMovesEachKeyOnceAndGradually(t *testing.T) {
	for name, starts := range map[string]map[int]int{"two join": {2: 0, 3: 0}, "all return in turn": {0: 0, 1: 0, 2: 0, 3: 3}} {
		bubble.Test(t, func(t *testing.T) {
			p := newPool(balance.Rule{Factor: 1.25, Headroom: 8, Replicas: 1, SlowStart: 10 * time.Second}, 1, 1, 1, 1)
			p.Clock = time.Now
			at, moves := map[int]int{}, map[int]int{}
			for second := range 14 {
				for member, start := range starts {
					if p.Backends[member].Sick = second < start; second == start {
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

func TestBusyKeysAreFoundAndForgotten(t *testing.T) {
	for _, members := range []int{3, 10, 300} {
		random, hot, fair := rand.New(rand.NewPCG(3, 4)), balance.NewHotKeys(members, true), 1/float64(members)
		key := ring.NewKey("hot")
		for range 9 {
			hot.Count(key, 0)
		}
		if len(hot.List()) > 0 {
			t.Error("the first few requests are busy")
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
		for _, list := range [][]balance.Busy{hot.List(), hot.Resized(members+1, true).List()} {
			if len(list) != 1 || list[0].Text != "hot" || math.Abs(list[0].Share/fair-0.25) > 0.1 {
				t.Errorf("%d members: listed %+v", members, list)
			}
		}
		if list := hot.Resized(members, false).List(); len(list) > 0 {
			t.Errorf("a key's text outlived log_keys: %+v", list)
		}
		if traffic(fair / 50); len(hot.List()) > 0 {
			t.Errorf("%d members: still busy at a fiftieth of a fair share", members)
		}
	}
}

func TestRanksAreTriedInOrder(t *testing.T) {
	p := newPool(defaults, 1, 1, 1, 1, 1, 1)
	members := p.Ring.Members()
	p.Backup[2], p.Backup[3] = true, true
	for i := range members {
		members[i].Weight = map[bool]float64{true: 1}[p.Backup[i]]
	}
	p.Backups, _ = ring.New(ring.Native(2048), members)
	p.Ring = p.Ring.Without(2, 3)
	p.Members[1].Set(backend.HeldBack, true)
	p.Members[4].Set(backend.Suspect, true)
	p.Members[5].Set(backend.Draining, true)
	for _, want := range [][]int{{0}, {1}, {2, 3}, {4}, {5}, {ring.None}} {
		served := map[int]bool{}
		for i := range 200 {
			choice := p.pick(strconv.Itoa(i))
			if served[choice.Member] = true; (choice.Outcome == balance.Backup) != (len(want) == 2) {
				t.Fatalf("%+v", choice)
			}
			if choice.Member != ring.None {
				// Load alone brings in no further rank.
				p.Backends[choice.Member].Load++
			}
		}
		if got := slices.Sorted(maps.Keys(served)); !slices.Equal(got, want) {
			t.Fatalf("served by %v, want %v", got, want)
		}
		for _, member := range want {
			p.Backends[max(member, 0)].Sick = true
		}
	}
}
