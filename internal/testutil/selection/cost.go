package selection

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"net/url"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Case is one setting for a policy. The zero values give consistent_ring, keyed by X-Key, on an idle static pool.
type Case struct {
	// Policy is "header" or "cookie" for Caddy's own.
	Policy    string
	Upstreams int
	// Source is one of Sources or "browser", and Options more fields of the policy's JSON.
	Source, Options string

	// UUID gives keys of 36 bytes, where they have at most 9 otherwise.
	UUID, Retries, Parallel, OverBound, HalfDown, Pinned bool
	// Dynamic is a pool from DNS. With Shuffled it comes from a plugin instead, in another order at each call.
	Dynamic, Shuffled bool
}

// Sources lists the key sources.
var Sources = []string{"header", "cookie", "query", "uri", "path", "host", "client_ip", "normalized_uri", "template"}

var sourceJSON = map[string]string{
	"header":         `{"source": "header", "name": "X-Key"}`,
	"browser":        `{"source": "browser", "name": "lb"}`,
	"cookie":         `{"source": "cookie", "name": "k"}`,
	"query":          `{"source": "query", "name": "k"}`,
	"uri":            `{"source": "uri"}`,
	"path":           `{"source": "path"}`,
	"host":           `{"source": "host"}`,
	"client_ip":      `{"source": "client_ip"}`,
	"normalized_uri": `{"source": "normalized_uri", "ignore": ["utm_*"]}`,
	"template":       `{"source": "template", "text": "{http.request.host}:{http.request.header.X-Key}"}`,
}

// Cases lists the settings that are benchmarked.
func Cases() (cases []Case) {
	variants := []Case{{}, {Retries: true}, {Parallel: true}, {Pinned: true}, {Pinned: true, Parallel: true}, {OverBound: true}, {HalfDown: true}, {Dynamic: true}, {Dynamic: true, Shuffled: true}}
	for _, source := range Sources[1:] {
		variants = append(variants, Case{Source: source})
	}
	for _, c := range variants {
		for _, c.UUID = range []bool{true, false} {
			for _, c.Upstreams = range []int{3, 10, 100, 1000} {
				cases = append(cases, c)
			}
		}
	}
	return cases
}

// Variant names a case apart from its policy, keys and size.
func (c Case) Variant() string {
	switch {
	case c.Pinned && c.Parallel:
		return "pinned, all cores"
	case c.Pinned:
		return "pinned"
	case c.Retries:
		return "with lb_retries"
	case c.Parallel:
		return "all cores"
	case c.OverBound:
		return "owner over its bound"
	case c.HalfDown:
		return "half down"
	case c.Shuffled:
		return "dynamic, from a plugin"
	case c.Dynamic:
		return "dynamic"
	}
	return "key " + cmp.Or(c.Source, "header")
}

// Keys names the kind of key.
func (c Case) Keys() string {
	if c.UUID {
		return "UUID"
	}
	return "short"
}

func (c Case) String() string { return fmt.Sprintf("%s/%s/%d", c.Variant(), c.Keys(), c.Upstreams) }

// users is how many keys the requests have.
const users = 3000

// request carries the nth key in the case's source, and in X-Key for Caddy's policy.
func (s *Subject) request(ctx context.Context, n int) *http.Request {
	c := s.Case
	n %= users
	if c.OverBound {
		n = 0
	}
	key := "user-" + strconv.Itoa(n)
	if hash := ring.NewKey(key).Hash(); c.UUID {
		key = fmt.Sprintf("%08x-%04x-4%03x-8000-%012x", uint32(hash), uint16(n), n%4096, hash>>16)
	}
	r := &http.Request{
		Method: http.MethodGet, Host: "example.com", URL: &url.URL{Path: "/"}, RemoteAddr: "192.0.2.1:4000",
		Header: http.Header{"Accept": {"*/*"}, "User-Agent": {"bench"}, "X-Key": {key}},
	}
	switch c.Source {
	case "cookie":
		r.Header.Set("Cookie", "theme=dark; k="+key+"; lang=en")
	case "browser":
		if n < len(s.cookies) {
			r.Header.Set("Cookie", "theme=dark; "+s.cookies[n]+"; lang=en")
		}
	case "host":
		r.Host = key + ".example.com"
	case "client_ip":
		r.RemoteAddr = fmt.Sprintf("198.18.%d.%d:4000", n/250, n%250)
	case "query", "uri", "path", "normalized_uri":
		r.URL.Path, r.URL.RawQuery = "/items/"+key, "page=2&k="+key+"&utm_source=mail"
	}
	r.RequestURI = r.URL.RequestURI()
	return Prepare(r.WithContext(ctx))
}

// Batch is how many requests are made at a time, outside the timed part. They fit in a core's cache, as a live one does.
const Batch = 16

// serve is all that a policy does for a request: Select, its part of the transport, and the end of the response.
func (s *Subject) serve(pool reverseproxy.UpstreamPool, r *http.Request) {
	if s.Policy.Select(pool, r, nil) == nil {
		panic("no upstream selected")
	}
	roundTrip(s.transport, r)
}

//go:noinline
func roundTrip(transport http.RoundTripper, r *http.Request) {
	response, err := transport.RoundTrip(r)
	if err != nil {
		panic(err)
	}
	_ = response.Body.Close()
}

// Time returns the nanoseconds that one request takes in each batch. Every call has a fresh one.
func (s *Subject) Time(batches int) (costs []float64) {
	pools, workers := s.pools(), 1
	if s.Parallel {
		workers = runtime.GOMAXPROCS(0)
	}
	var running sync.WaitGroup
	var arrived atomic.Int64
	costs = make([]float64, workers*batches)
	for worker := range workers {
		running.Go(func() {
			var requests [Batch]*http.Request
			var ends [Batch]context.CancelFunc
			for batch := range batches {
				for i := range requests {
					var ctx context.Context
					ctx, ends[i] = context.WithCancel(context.Background())
					requests[i] = s.request(ctx, (worker*batches+batch)*Batch+i)
				}
				// Making requests takes longer than selecting, so without a barrier the cores would seldom select at once.
				for arrived.Add(1); arrived.Load() < int64((batch+1)*workers); {
					runtime.Gosched()
				}
				start := time.Now()
				for i, r := range requests {
					s.serve(pools[i%len(pools)], r)
				}
				costs[worker*batches+batch] = float64(time.Since(start)) / Batch
				for _, end := range ends {
					end()
				}
			}
		})
	}
	running.Wait()
	return costs
}

// pools has the orders that the pool comes in. A dynamic one has new strings, as after a DNS refresh.
func (s *Subject) pools() []reverseproxy.UpstreamPool {
	if !s.Dynamic {
		return []reverseproxy.UpstreamPool{s.Pool}
	}
	pools, random := make([]reverseproxy.UpstreamPool, 1), rand.New(rand.NewPCG(1, 1))
	for _, i := range random.Perm(len(s.Pool)) {
		pools[0] = append(pools[0], &reverseproxy.Upstream{Dial: strings.Clone(s.Pool[i].Dial), Host: s.Pool[i].Host})
	}
	for s.Shuffled && len(pools) < 16 {
		pool := slices.Clone(pools[0])
		random.Shuffle(len(pool), func(a, b int) { pool[a], pool[b] = pool[b], pool[a] })
		pools = append(pools, pool)
	}
	return pools
}

// Allocations returns how many one request makes, with the two of the backend's response.
func (s *Subject) Allocations() float64 {
	requests, pool := make([]*http.Request, Batch+1), s.pools()[0]
	for i := range requests {
		requests[i] = s.request(context.Background(), i)
	}
	return testing.AllocsPerRun(Batch, func() {
		s.serve(pool, requests[0])
		requests = requests[1:]
	})
}

// Bytes returns how many one request allocates, less those of the backend's response.
func (s *Subject) Bytes() int {
	pool := s.pools()[0]
	whole := s.leastBytes(func(r *http.Request) { s.serve(pool, r) })
	// The stub is called through an interface, so that its response is allocated as in serve.
	var stub http.RoundTripper = instantBackend{}
	return whole - s.leastBytes(func(r *http.Request) { roundTrip(stub, r) })
}

// leastBytes takes the least of several batches, since other goroutines allocate too.
func (s *Subject) leastBytes(serve func(*http.Request)) int {
	least := math.MaxInt
	for range 20 {
		var requests [Batch]*http.Request
		for i := range requests {
			requests[i] = s.request(context.Background(), i)
		}
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		for _, r := range requests {
			serve(r)
		}
		runtime.ReadMemStats(&after)
		least = min(least, int(after.TotalAlloc-before.TotalAlloc)/Batch)
	}
	return least
}

// Mean is the cost of a request over all batches.
func Mean(costs []float64) (mean float64) {
	for _, cost := range costs {
		mean += cost / float64(len(costs))
	}
	return mean
}
