package workload

import (
	"container/heap"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Simulation runs the real balancer on simulated backends, in virtual time.
type Simulation struct {
	*balance.Balancer
	Backends  []*Backend
	Upstreams []backend.Upstream
	Now       time.Duration

	judged, usual time.Duration
	open          openRequests
	dice          *rand.PCG
}

// NewSimulation has a backend for each weight, which serves that many requests at once and queues the rest.
func NewSimulation(rule balance.Rule, workers int, weights ...float64) *Simulation {
	s, start := &Simulation{dice: rand.NewPCG(1, 1)}, time.Unix(1e9, 0)
	s.Balancer = &balance.Balancer{
		Rule: rule, Weights: weights, Backup: make([]bool, len(weights)), Hot: balance.NewHotKeys(len(weights), true),
		Clock: func() time.Time { return start.Add(s.Now) },
	}
	var members []ring.Member
	for i, weight := range weights {
		b := &Backend{Name: "backend-" + strconv.Itoa(i), freeAt: make([]time.Duration, workers)}
		s.Backends, s.Upstreams = append(s.Backends, b), append(s.Upstreams, b)
		members, s.Members = append(members, ring.Member{Identity: b.Name, Weight: weight}), append(s.Members, &backend.Backend{Streams: new(backend.Streams)})
	}
	var err error
	if s.Ring, err = ring.New(ring.Native(2048), members); err != nil {
		panic(err)
	}
	return s
}

// Request prepares an attempt for a key.
func (s *Simulation) Request(key string, tried ...string) *balance.Request {
	return &balance.Request{Upstreams: s.Upstreams, Tried: tried, Key: ring.NewKey(key), Random: s.dice.Uint64()}
}

// Send routes a request now. work says how long each backend would need for it.
func (s *Simulation) Send(r *balance.Request, work func(backend int) time.Duration) (choice balance.Choice, latency time.Duration) {
	choice = s.Pick(r)
	b := s.Backends[choice.Member]
	done := s.Now + work(choice.Member)
	if !r.Stream {
		done += max(b.freeAt[0]-s.Now, 0)
		i, _ := slices.BinarySearch(b.freeAt[1:], done)
		b.freeAt = slices.Insert(b.freeAt[1:], i, done)
	}
	s.Carry(r, choice, done)
	return choice, done - s.Now
}

// Carry keeps a request in flight on the chosen backend until a time.
func (s *Simulation) Carry(r *balance.Request, choice balance.Choice, done time.Duration) {
	b := s.Backends[choice.Member]
	b.Load++
	heap.Push(&s.open, openRequest{done, b, s.Begin(r, choice)})
}

// Advance lets time pass, ending requests and judging members on the way.
func (s *Simulation) Advance(to time.Duration) {
	for {
		switch round := s.judged + balance.Round; {
		case len(s.open) > 0 && s.open[0].done <= min(to, round):
			ended := heap.Pop(&s.open).(openRequest)
			s.Now = ended.done
			ended.backend.Load--
			ended.load.End(s.Clock, false)
		case round <= to:
			s.Now, s.judged = round, round
			s.usual = s.Judge(s.Upstreams, s.usual)
		default:
			s.Now = to
			return
		}
	}
}

// Simulate plays a number of the workload's requests.
func (w Workload) Simulate(rule balance.Rule, seed uint64, requests int) *Score {
	s, keys, score := NewSimulation(rule, w.Workers(), slices.Repeat([]float64{1}, w.Backends)...), w.Keys(), &Score{Workload: w}
	for _, request := range w.Schedule(seed, time.Duration(float64(requests)/w.Rate()*float64(time.Second))) {
		s.Advance(request.At)
		r := s.Request(keys[request.Key])
		r.Stream = request.Stream
		choice, latency := s.Send(r, func(backend int) time.Duration { return request.Work * w.Slowdown(backend) })
		score.Add(request, choice.Owner, choice.Member, latency)
	}
	return score
}

// Backend is a simulated upstream.
type Backend struct {
	Name          string
	Load          int
	Sick, AtLimit bool
	// freeAt has each worker's next idle moment, in order.
	freeAt []time.Duration
}

func (b *Backend) String() string   { return b.Name }
func (b *Backend) NumRequests() int { return b.Load }
func (b *Backend) Healthy() bool    { return !b.Sick }
func (b *Backend) Full() bool       { return b.AtLimit }
func (*Backend) Fails() int         { return 0 }

type openRequest struct {
	done    time.Duration
	backend *Backend
	load    balance.Load
}

type openRequests []openRequest

func (h openRequests) Len() int           { return len(h) }
func (h openRequests) Less(a, b int) bool { return h[a].done < h[b].done }
func (h openRequests) Swap(a, b int)      { h[a], h[b] = h[b], h[a] }
func (h *openRequests) Push(r any)        { *h = append(*h, r.(openRequest)) }

func (h *openRequests) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
