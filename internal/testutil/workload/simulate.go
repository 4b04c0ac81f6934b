package workload

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Simulate runs the real balancer on simulated backends, in virtual time.
func (w Workload) Simulate(rule balance.Rule, seed uint64, requests int) (*Score, error) {
	var now time.Duration
	members, upstreams := make([]ring.Member, w.Backends), make([]balance.Upstream, w.Backends)
	backends, states := make([]*virtualBackend, w.Backends), make([]*balance.Member, w.Backends)
	for i := range backends {
		backends[i] = &virtualBackend{name: "backend-" + strconv.Itoa(i), now: &now, freeAt: make([]time.Duration, w.Workers())}
		members[i], upstreams[i], states[i] = ring.Member{Identity: backends[i].name, Weight: 1}, backends[i], new(balance.Member)
	}
	r, err := ring.New(ring.Native(2048), members)
	if err != nil {
		return nil, err
	}
	balancer := balance.New(rule, r, states, balance.NewHotKeys(w.Backends, false))
	keys, dice, score := w.Keys(), rand.NewPCG(seed, 1), &Score{Workload: w}
	for _, request := range w.Schedule(seed, time.Duration(float64(requests)/w.Rate()*float64(time.Second))) {
		now = request.At
		choice := balancer.Pick(&balance.Request{Key: ring.NewKey(keys[request.Key]), Upstreams: upstreams, Dice: dice.Uint64()})
		done := backends[choice.Member].serve(request.Work * w.Slowdown(choice.Member))
		score.Add(request, choice.Owner, choice.Member, done-now)
	}
	return score, nil
}

type virtualBackend struct {
	name string
	now  *time.Duration
	// freeAt has each worker's next idle moment and doneAt each request's end, both in order.
	freeAt, doneAt []time.Duration
}

func (b *virtualBackend) serve(work time.Duration) time.Duration {
	done := max(*b.now, b.freeAt[0]) + work
	b.freeAt, b.doneAt = insertInOrder(b.freeAt[1:], done), insertInOrder(b.doneAt, done)
	return done
}

func insertInOrder(times []time.Duration, t time.Duration) []time.Duration {
	i, _ := slices.BinarySearch(times, t)
	return slices.Insert(times, i, t)
}

func (b *virtualBackend) NumRequests() int {
	for len(b.doneAt) > 0 && b.doneAt[0] <= *b.now {
		b.doneAt = b.doneAt[1:]
	}
	return len(b.doneAt)
}

func (b *virtualBackend) String() string { return b.name }
func (*virtualBackend) Healthy() bool    { return true }
func (*virtualBackend) Full() bool       { return false }
func (*virtualBackend) Fails() int       { return 0 }
