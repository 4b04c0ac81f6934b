package balance_test

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/workload"
)

const quick = 20 * time.Millisecond

func equal(members int) *pool { return newPool(defaults, slices.Repeat([]float64{1}, members)...) }

func (p *pool) openStreams(key string, n int) {
	for range n {
		r := p.Request(key)
		r.Stream = true
		p.Send(r, lasting(time.Hour))
	}
}

// crowd sends a request of one of 1,000 users every 2 ms, and returns how many left their owner.
// each runs before each of them.
func (p *pool) crowd(length time.Duration, work func(int) time.Duration, each func()) (moved int) {
	for end := p.Now + length; p.Now < end; p.Advance(p.Now + 2*time.Millisecond) {
		if each != nil {
			each()
		}
		if choice, _ := p.Send(p.Request("crowd-"+strconv.Itoa(p.random.IntN(1000))), work); choice.Member != choice.Owner {
			moved++
		}
	}
	return moved
}

func (p *pool) slow() (members []int) {
	for i, m := range p.Members {
		if m.Has(backend.Slow) {
			members = append(members, i)
		}
	}
	return members
}

func firstTakes(d time.Duration) func(int) time.Duration {
	return func(backend int) time.Duration { return map[bool]time.Duration{true: d, false: quick}[backend == 0] }
}

func TestIdleStreamsMoveNoRequest(t *testing.T) {
	p := equal(3)
	// They are put on one member past the bound, as pins would. Spread evenly they would move nobody, however they were counted.
	for range 1000 {
		r := p.Request("room")
		r.Stream = true
		p.Carry(r, balance.Choice{Member: 1, Outcome: balance.Pinned}, time.Hour)
	}
	if moved := p.crowd(3*time.Second, lasting(quick), nil); moved > 0 || p.slow() != nil {
		t.Errorf("%d requests moved, and %v are held slow", moved, p.slow())
	}
}

func TestStreamsAreBoundedAgainstStreams(t *testing.T) {
	p := equal(5)
	p.Backends[0].Load = 500
	if p.openStreams(p.keyOf(0, 0), 40); p.Members[0].OpenStreams() != 10+16 {
		t.Errorf("the owner has %d of 40 streams", p.Members[0].OpenStreams())
	}
	if p.Advance(2 * time.Hour); p.Members[0].OpenStreams() != 0 {
		t.Errorf("%d streams outlived their end", p.Members[0].OpenStreams())
	}
}

func TestAPauseIsForgottenWithinFiveSeconds(t *testing.T) {
	for _, foreignSockets := range []int{0, 7} {
		p := equal(5)
		p.Backends[0].Load = foreignSockets
		p.crowd(time.Second, lasting(quick), nil)
		resumes := p.Now + 2*time.Second
		moved := p.crowd(2*time.Second, func(backend int) time.Duration { return firstTakes(resumes - p.Now + quick)(backend) }, nil)
		if !slices.Equal(p.slow(), []int{0}) || moved < 100 {
			t.Fatalf("during the pause %v are slow and %d requests moved", p.slow(), moved)
		}
		p.crowd(5*time.Second, lasting(quick), nil)
		if moved := p.crowd(5*time.Second, lasting(quick), nil); moved > 0 || p.slow() != nil {
			t.Errorf("with %d sockets of another policy, %d requests still move and %v are slow", foreignSockets, moved, p.slow())
		}
	}
}

func TestAVerdictLapsesWithoutTraffic(t *testing.T) {
	p := equal(3)
	if p.crowd(3*time.Second, firstTakes(10*quick), nil); p.slow() == nil || p.Members[0].Delay() < 5*quick {
		t.Fatalf("no verdict at a delay of %v", p.Members[0].Delay())
	}
	if p.Advance(p.Now + 4*time.Second); p.slow() != nil {
		t.Error("the verdict stands")
	}
}

func TestABackendThatStopsAnsweringIsHeldSlowAtAnyRate(t *testing.T) {
	for _, perStep := range []int{0, 20} {
		p := equal(4)
		more := func(work func(int) time.Duration) func() {
			return func() {
				for range perStep {
					p.Send(p.Request(strconv.Itoa(p.random.IntN(5000))), work)
				}
			}
		}
		p.crowd(1050*time.Millisecond, lasting(time.Millisecond), more(lasting(time.Millisecond)))
		hung := func(backend int) time.Duration {
			return map[bool]time.Duration{true: time.Hour, false: time.Millisecond}[backend == 0]
		}
		if p.crowd(10*time.Second, hung, more(hung)); !slices.Equal(p.slow(), []int{0}) || p.Backends[0].Load > 45 {
			t.Errorf("%v are slow, and the backend holds %d", p.slow(), p.Backends[0].Load)
		}
	}
}

func TestOnlyAClearDifferenceOverManyKeysIsSlow(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 5))
	for _, c := range []struct {
		name    string
		work    func(int) time.Duration
		tenants int
	}{
		{"under three times as long", firstTakes(5 * quick / 2), 0},
		{"a few milliseconds longer", func(backend int) time.Duration { return firstTakes(10*quick)(backend) / 20 }, 0},
		{"three slow tenants", lasting(quick), 3},
		{"quick and slow routes", func(int) time.Duration { return time.Duration(1+random.IntN(2)*99) * time.Millisecond }, 0},
	} {
		p, steps := equal(4), 0
		moved := p.crowd(10*time.Second, c.work, func() {
			if steps++; steps%100 == 0 {
				for tenant := range c.tenants {
					p.Send(p.Request(p.keyOf(0, tenant)), lasting(10*quick))
				}
			}
		})
		if moved > 0 {
			t.Errorf("%s: %d requests moved", c.name, moved)
		}
	}
}

func TestTenantsReturnOnceTheyCalmDown(t *testing.T) {
	p := equal(8)
	tenants := []string{p.keyOf(0, 0), p.keyOf(0, 1), p.keyOf(0, 2), p.keyOf(0, 3), p.keyOf(1, 0), p.keyOf(2, 0)}
	run := func(inFlight int, length time.Duration) (moved int) {
		for end := p.Now + length; p.Now < end; p.Advance(p.Now + quick) {
			for i := range inFlight * len(tenants) {
				if choice, _ := p.Send(p.Request(tenants[i%len(tenants)]), lasting(quick)); choice.Member != choice.Owner {
					moved++
				}
			}
		}
		return moved
	}
	if run(16, 5*time.Second) == 0 {
		t.Fatal("nothing overflowed")
	}
	run(1, 5*time.Second)
	if moved := run(1, 5*time.Second); moved > 0 {
		t.Errorf("%d requests still move", moved)
	}
}

func TestAPageOfTwentyRequestsIsNoHotKey(t *testing.T) {
	for _, work := range []time.Duration{quick, time.Second} {
		p := equal(3)
		for range 30 {
			for range 20 {
				if choice, _ := p.Send(p.Request("reader"), lasting(work)); choice.Outcome != balance.Owner {
					t.Fatalf("at %v with requests of %v: %+v", p.Now, work, choice)
				}
			}
			p.Advance(p.Now + 2*time.Second)
		}
	}
}

func TestAHotKeyCoolsDown(t *testing.T) {
	p := equal(5)
	if p.heat("hot"); !p.Hot.List()[0].Hot {
		t.Fatalf("%+v", p.Hot.List())
	}
	if p.Advance(p.Now + time.Second); p.Hot.List()[0].Hot {
		t.Errorf("%+v", p.Hot.List())
	}
}

func TestLongAnswersAreWork(t *testing.T) {
	p := newPool(balance.Rule{Factor: 1.25, Headroom: 2, Replicas: 1}, 1, 1, 1)
	for i := range 30 {
		p.Send(p.Request(p.keyOf(0, i)), lasting(time.Minute))
		p.Advance(p.Now + time.Second)
	}
	if load := p.Backends[0].Load; load > 15 {
		t.Errorf("the owner has %d of 30", load)
	}
}

func TestWorkloadsOnTheGrid(t *testing.T) {
	for _, kind := range workload.Kinds {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			limit := map[bool]float64{true: 0.003, false: 0.0005}[kind == workload.Browser]
			for _, backends := range []int{3, 10, 100} {
				for _, inFlight := range []float64{0.5, 4, 16, 64} {
					w := workload.Workload{Kind: kind, Backends: backends, InFlight: inFlight}
					requests := max(40_000, int(w.Rate()*0.6))
					ours, textbook := w.Simulate(defaults, 1, requests), w.Simulate(balance.Rule{Factor: 1.25, Replicas: 1}, 1, requests)
					if ours.OffOwner() > limit || float64(ours.P99()) > 1.15*float64(textbook.P99()) {
						t.Errorf("%+v: %.3f%% off their owner, and a p99 of %v against %v", w, 100*ours.OffOwner(), ours.P99(), textbook.P99())
					}
				}
			}
		})
	}
}

func TestOneTenantOnAQuietMemberIsNoVerdict(t *testing.T) {
	p := equal(3)
	for n := range 40 {
		for member := range 3 {
			p.Send(p.Request(p.keyOf(member, n*member)), firstTakes(5*quick))
		}
		p.Advance(p.Now + balance.Round)
	}
	if p.slow() != nil {
		t.Error("one key made its member slow")
	}
}

func TestFailedAttemptsAreNotTimed(t *testing.T) {
	p := equal(1)
	r := p.Request("k")
	visit := p.Begin(r, p.Pick(r))
	p.Advance(time.Second)
	visit.End(p.Clock, true)
	if p.Advance(2 * time.Second); p.Members[0].Delay() != 0 {
		t.Errorf("the delay is %v", p.Members[0].Delay())
	}
}

func TestAPinLeavesASuspectButNotADrainedOrSlowMember(t *testing.T) {
	for flag, want := range map[backend.Flag]balance.Outcome{backend.Suspect: balance.Unhealthy, backend.Draining | backend.Slow: balance.Owner} {
		p := equal(2)
		if p.Members[0].Set(flag, true); p.PinObstacle(0, p.Request("k")) != want {
			t.Errorf("with flags %b the obstacle is not %s", flag, want)
		}
	}
}

func TestAPoolThatSlowsDownAsAWholeHasNoSlowMember(t *testing.T) {
	for _, members := range []int{3, 10} {
		p := equal(members)
		p.crowd(time.Second, lasting(time.Millisecond), nil)
		p.crowd(3*time.Second, lasting(3*quick), func() {
			if p.slow() != nil {
				t.Fatalf("at %v, %v of %d are slow", p.Now, p.slow(), members)
			}
		})
	}
}

func TestASlowMembersCap(t *testing.T) {
	for _, c := range []struct {
		rule       balance.Rule
		load, want int
	}{{defaults, 4, 5}, {defaults, 0, 1}, {balance.Rule{Factor: 1.25, Headroom: 8, Replicas: 1}, 4, 6}} {
		p := newPool(c.rule, 1, 1)
		p.Backends[0].Load, p.Backends[1].Load = c.load, c.load
		if p.Members[0].Set(backend.Slow, true); p.Caps(p.Upstreams)[0] != c.want {
			t.Errorf("%+v: got %d", c, p.Caps(p.Upstreams)[0])
		}
	}
}

func TestAVerdictOnABusyMemberDoesNotFlicker(t *testing.T) {
	p, random := equal(3), rand.New(rand.NewPCG(3, 3))
	work := func(backend int) time.Duration {
		return time.Duration(float64(firstTakes(10*quick)(backend)) * 1.25 * (1 + random.ExpFloat64()))
	}
	p.crowd(time.Second, work, nil)
	p.crowd(time.Minute, work, func() {
		if !slices.Equal(p.slow(), []int{0}) {
			t.Fatalf("at %v, %v are slow", p.Now, p.slow())
		}
	})
}
