// Package workload describes the traffic that tests and benchmarks measure
// the load bound with, in real and in virtual time.
package workload

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"time"
)

// Kind is a pattern of traffic.
type Kind string

// The workloads.
const (
	Uniform     Kind = "uniform"
	Browser     Kind = "browser"
	HotKey      Kind = "hot key"
	SlowBackend Kind = "slow backend"
	// Streams is uniform traffic beside idle streams, most of them in a few large rooms.
	Streams Kind = "streams"
)

// Kinds lists the workloads.
var Kinds = []Kind{Uniform, Browser, HotKey, SlowBackend, Streams}

const meanService = 50 * time.Millisecond

// Workload is open-loop Poisson traffic on a pool of backends.
type Workload struct {
	Kind     Kind
	Backends int
	// InFlight is the mean number of requests on a backend when none has to queue.
	InFlight float64
}

// Standard has ten backends with ten workers each, at 800 requests a second over 3,000 keys.
func Standard(kind Kind) Workload { return Workload{kind, 10, 4} }

// Workers is how many requests a backend serves at once; the rest queue.
func (w Workload) Workers() int { return max(10, int(2.5*w.InFlight)) }

// Rate is the number of requests a second.
func (w Workload) Rate() float64 { return w.InFlight * float64(w.Backends) / meanService.Seconds() }

// Keys lists the keys. The first is the hot one.
func (w Workload) Keys() []string {
	keys := make([]string, 300*w.Backends)
	for i := range keys {
		keys[i] = "user-" + strconv.Itoa(i)
	}
	return keys
}

// Request is one request of a schedule.
type Request struct {
	At time.Duration
	// Key is an index into Keys.
	Key int
	// Work is the time that a backend of normal speed needs for it.
	Work time.Duration
	// Stream marks a request that stays open for that time and takes no worker.
	Stream bool
}

// Schedule draws the requests of one run, in order of arrival.
func (w Workload) Schedule(seed uint64, length time.Duration) (requests []Request) {
	random, arrivals := rand.New(rand.NewPCG(seed, 0)), w.Rate()
	if w.Kind == Browser {
		arrivals /= 3.5
	}
	for i := 0; w.Kind == Streams && i < 10*w.Backends; i++ {
		// Rooms of 20 hold four fifths of the streams.
		key := i
		if i%5 != 0 {
			key = i / 25
		}
		requests = append(requests, Request{Key: key, Work: length, Stream: true})
	}
	for at := time.Duration(0); at < length; at += time.Duration(random.ExpFloat64() / arrivals * float64(time.Second)) {
		key, parallel := random.IntN(300*w.Backends), 1
		if w.Kind == HotKey && random.Float64() < 0.3 {
			key = 0
		} else if w.Kind == Browser {
			parallel += random.IntN(6)
		}
		for range parallel {
			requests = append(requests, Request{At: at, Key: key, Work: time.Duration((1 + random.ExpFloat64()) * float64(meanService/2))})
		}
	}
	return requests
}

// Slowdown is the factor on a backend's service times.
func (w Workload) Slowdown(backend int) time.Duration {
	if w.Kind == SlowBackend && backend == 0 {
		return 10
	}
	return 1
}

// Score collects the fate of a run's requests.
type Score struct {
	Workload
	ordinary, moved int
	latencies       []time.Duration
}

// Add notes one request, unless it is a stream. Its owner is where its key goes on an idle system.
func (s *Score) Add(r Request, owner, servedBy int, latency time.Duration) {
	if r.Stream {
		return
	}
	s.latencies = append(s.latencies, latency)
	if s.Kind == HotKey && r.Key == 0 || s.Slowdown(owner) > 1 {
		return
	}
	s.ordinary++
	if servedBy != owner {
		s.moved++
	}
}

// OffOwner is the share of ordinary requests that left their owner.
func (s *Score) OffOwner() float64 { return float64(s.moved) / float64(s.ordinary) }

// P99 is the 99th percentile of all requests' latencies.
func (s *Score) P99() time.Duration {
	slices.Sort(s.latencies)
	return s.latencies[len(s.latencies)*99/100]
}
