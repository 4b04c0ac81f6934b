package balance_test

import (
	"math"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// textbookPool has equal members and no headroom, so that each one's cap is its fair load.
func textbookPool(members int) *pool {
	return newPool(balance.Rule{Factor: 1.25, Replicas: 1}, slices.Repeat([]float64{1}, members)...)
}

// shuffleLoad changes every member's load and health without a pick, as other handlers' requests would.
func (p *pool) shuffleLoad() {
	most := 1 + p.random.IntN(60)
	for _, b := range p.Backends {
		b.Load = p.random.IntN(most)
		b.Sick = p.random.IntN(10) == 0
	}
}

// writtenCap is the documented cap of a textbookPool's members at this moment.
func (p *pool) writtenCap() int {
	total, usable := 1, 0
	for _, b := range p.Backends {
		if !b.Sick {
			total += b.Load
			usable++
		}
	}
	return int(math.Ceil(1.25 * float64(total) / float64(usable)))
}

// allowedBy returns the members that the written rule allows under a cap:
// the key's first healthy one that is below it, or else the least loaded ones.
func (p *pool) allowedBy(key string, limit int) []int {
	hasRoom := func(member int) bool { return !p.Backends[member].Sick && p.Backends[member].Load < limit }
	if first := p.Ring.Preferred(nil, ring.NewKey(key), 1, hasRoom); len(first) > 0 {
		return first
	}
	byLoad, least := map[int][]int{}, math.MaxInt
	for member, b := range p.Backends {
		if !b.Sick {
			byLoad[b.Load] = append(byLoad[b.Load], member)
			least = min(least, b.Load)
		}
	}
	return byLoad[least]
}

func TestAPoolOf64FollowsTheRuleAtEveryInstant(t *testing.T) {
	p := textbookPool(64)
	for i := range 1000 {
		p.shuffleLoad()
		key := strconv.Itoa(i)
		if got, allowed := p.pick(key).Member, p.allowedBy(key, p.writtenCap()); !slices.Contains(allowed, got) {
			t.Fatalf("key %s: got member %d, want one of %v", key, got, allowed)
		}
	}
}

func TestALargePoolFollowsTheRuleWithATotalOfTheLastMillisecond(t *testing.T) {
	type pastCap struct {
		at    time.Duration
		limit int
	}
	p := textbookPool(200)
	var caps []pastCap
	for i := range 3000 {
		p.Now += time.Duration(p.random.IntN(8)) * 100 * time.Microsecond
		p.shuffleLoad()
		caps = append(caps, pastCap{p.Now, p.writtenCap()})
		caps = slices.DeleteFunc(caps, func(c pastCap) bool { return p.Now-c.at >= time.Millisecond })

		key := strconv.Itoa(i)
		var allowed []int
		for _, c := range caps {
			allowed = append(allowed, p.allowedBy(key, c.limit)...)
		}
		if got := p.pick(key).Member; !slices.Contains(allowed, got) {
			t.Fatalf("key %s: got member %d, want one of %v", key, got, allowed)
		}
	}
}

// Nothing changes here but the request, so a total that is shared rightly gives the choice of a lookup.
func TestRequestsThatSeeDifferentPoolsShareNoTotal(t *testing.T) {
	const members = 100
	p := textbookPool(members)
	p.VersionOf, p.IdleVersion = make([]int, members), make([]bool, 2)
	var names []string
	closed := make([]balance.Outcome, members)
	for m, b := range p.Backends {
		p.VersionOf[m] = m % 2
		b.Load = p.random.IntN(40)
		// Each group that only some requests can use is heavy enough to move the cap.
		switch m % 10 {
		case 0:
			p.Members[m].Set(backend.Erring, true)
		case 1:
			p.Members[m].Set(backend.NotInFleet, true)
		case 2:
			b.AtLimit = true
		case 4:
			names, closed[m] = append(names, b.Name), balance.Full
		default:
			p.Members[m].Streams.Add(int64(p.random.IntN(10)))
			continue
		}
		b.Load += 60
	}
	p.Members[5].Set(backend.Refusing, true)
	p.Backends[5].Load = 1000

	variations := []func(*balance.Request){
		func(r *balance.Request) { r.Stream = true },
		func(r *balance.Request) { r.Free = true },
		func(r *balance.Request) { r.HasSlot = true },
		func(r *balance.Request) { r.MovesPin = true },
		func(r *balance.Request) { r.InVersion = true },
		func(r *balance.Request) { r.Version = 1 },
		func(r *balance.Request) { r.Tried = names },
		func(r *balance.Request) { r.Excluded = names },
		func(r *balance.Request) { r.Closed = closed },
		func(r *balance.Request) { r.Trial = p.Members[5] },
	}
	for i := range 5000 {
		request := p.Request(strconv.Itoa(i))
		for _, vary := range variations {
			if p.random.IntN(4) == 0 {
				vary(request)
			}
		}
		lookup := *request
		lookup.DryRun = true
		if got, want := p.Pick(request), p.Pick(&lookup); got != want {
			t.Fatalf("request %d: got %+v, want %+v", i, got, want)
		}
	}
}

// countedUpstream counts how often its load is read.
type countedUpstream struct {
	backend.Upstream
	reads *int
}

func (u countedUpstream) NumRequests() int {
	*u.reads++
	return u.Upstream.NumRequests()
}

func TestALargePoolIsAddedUpOnceAMillisecond(t *testing.T) {
	p := textbookPool(200)
	key := p.keyOf(0, 0)
	p.Backends[0].Load = 100
	bystander, passes := p.order(key)[199], 0
	p.Upstreams[bystander] = countedUpstream{p.Upstreams[bystander], &passes}
	for ; p.Now < 5*time.Millisecond; p.Now += 10 * time.Microsecond {
		p.pick(key)
	}
	if passes != 5 {
		t.Errorf("%d passes over the pool in 5 ms", passes)
	}
}

func TestStatusShowsTheCurrentCapsOfALargePool(t *testing.T) {
	p := textbookPool(200)
	p.pick("any")
	for _, b := range p.Backends {
		b.Load = 10
	}
	if got, want := p.Caps(p.Upstreams)[0], p.writtenCap(); got != want {
		t.Errorf("got a cap of %d, want %d", got, want)
	}
}
