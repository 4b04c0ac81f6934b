package route

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Basis is what a request is routed by.
type Basis uint8

// The bases.
const (
	ByKey Basis = iota
	ByCookie
	ByPrompt
	ByChance
)

// Fallback is another policy, for the requests that the ring does not place.
type Fallback interface {
	// Choose returns nil if there is no upstream. excluded has dial addresses.
	Choose(excluded []string) backend.Upstream
}

// Request is what stays the same through the tries of one request.
type Request struct {
	balance.Request
	Context context.Context
	Basis   Basis
	// Cookie has no id unless the ring has the browser source.
	Cookie cookie.Cookie
	// Prompt is nil unless the ring has that source and the request has one, whichever source decides.
	Prompt *prompt.Prompt
	// Fallback is always set. It takes requests without a key only if HasFallback is set.
	Fallback    Fallback
	HasFallback bool

	// arrived is set when it is first needed. failedAt is when the last try failed.
	arrived, failedAt time.Time
	// madePin is set if this try or an earlier one has made the key's pin.
	madePin bool
}

// Attempt is one try of a request. Route decides it, and holds nothing, since Caddy may give up before it
// sends the request. Begin takes the counts, Finish names the result, and End gives the counts back.
type Attempt struct {
	Request
	try

	// mu is for End, which a client that hangs up can cause on another goroutine. It guards ended, use and releases.
	mu sync.Mutex
}

// try is what a retry starts afresh.
type try struct {
	// Pool is the snapshot that the choice is from. After a wait that may be a later one than the request began with.
	Pool *Pool
	// Choice has no member for a backend that lingers.
	balance.Choice
	// Upstream is nil if there is none.
	Upstream backend.Upstream
	backend  *backend.Backend
	session

	load     balance.Load
	queued   prompt.Queued
	use      pin.Use
	releases []func()
	ended    bool
}

// Route chooses an upstream. pool is nil if no backend is known. upstreams is in its table's order, and is not kept.
func (a *Attempt) Route(pool *Pool, upstreams []backend.Upstream) {
	a.route(pool, upstreams)
	if a.Upstream == nil && a.Tried != nil {
		// Every available upstream has failed once. Start over, or lb_try_duration could never succeed.
		a.Tried = nil
		a.route(pool, upstreams)
	}
	a.use.Release()
	a.use, a.Upstreams = pin.Use{}, nil
}

func (a *Attempt) route(pool *Pool, upstreams []backend.Upstream) {
	a.Pool, a.Upstreams, a.Leaving, a.MovesPin = pool, upstreams, nil, false
	switch {
	case pool == nil:
		a.take(balance.NoChoice)
	case pool.Table.Ring == nil && len(upstreams) > 0:
		a.fallBack(balance.BadPool)
	case a.Basis == ByChance && a.HasFallback:
		a.fallBack(balance.Keyless)
	case a.Basis == ByPrompt:
		a.take(prompt.Pick(pool.Balancer, pool.Servers, a.Prompt, &a.Request.Request))
	case a.Basis == ByChance || pool.Pin == nil:
		a.take(pool.place(&a.Request.Request))
	default:
		a.routePinned()
	}
	if a.Basis == ByChance {
		a.Outcome = balance.Keyless
	}
}

func (a *Attempt) take(choice balance.Choice) {
	a.Choice, a.Upstream, a.backend, a.to = choice, nil, nil, nobody
	if choice.Member == ring.None {
		return
	}
	a.Upstream, a.backend = a.Upstreams[choice.Member], a.Pool.Backends[choice.Member]
	if a.Pool.Pin != nil {
		a.to = a.Pool.Names[choice.Member]
	}
}

// fallBack keeps the fallback from upstreams that were tried, and from all but the best rank.
func (a *Attempt) fallBack(outcome balance.Outcome) {
	p := a.Pool
	rankOf := func(member int) balance.Rank {
		_, rank := p.Balancer.Obstacle(member, &a.Request.Request)
		return rank
	}
	best := balance.Barred
	for member := 0; member < len(p.Backends) && best > balance.Usable; member++ {
		best = min(best, rankOf(member))
	}
	excluded := slices.Concat(a.Tried, a.Excluded)
	for member, u := range a.Upstreams {
		// Policies pass over an upstream that is unavailable by themselves.
		if rank := rankOf(member); rank > best && rank != balance.Barred {
			excluded = append(excluded, u.String())
		}
	}
	choice := balance.Choice{Member: ring.None, Owner: ring.None, Outcome: outcome}
	chosen := a.Fallback.Choose(excluded)
	if chosen != nil {
		if member, known := p.Table.MemberAt(chosen.String()); known {
			choice.Member = member
		}
	}
	a.take(choice)
	a.Upstream = chosen
}

// Retry makes the attempt the request's next try.
func (a *Attempt) Retry() {
	a.End()
	a.Tried = slices.Clip(a.Tried)
	if a.Upstream != nil {
		a.Tried = append(a.Tried, a.Upstream.String())
	} else {
		a.Tried = nil
	}
	a.failedAt = time.Now()
	a.try = try{}
}

func (a *Attempt) arrival() time.Time {
	if a.arrived.IsZero() {
		a.arrived = time.Now()
	}
	return a.arrived
}

// Begin takes the counts. Without withLoad, another ring has counted the request's load already.
func (a *Attempt) Begin(withLoad bool) {
	p := a.Pool
	if a.pinned {
		a.holdPin()
	}
	if a.Member == ring.None {
		return
	}
	if withLoad {
		a.load = p.Balancer.Begin(&a.Request.Request, a.Choice)
	}
	if withLoad && a.Outcome != balance.Pinned && a.backend.Has(backend.Draining) {
		p.Counters.LastResort.Add(1)
	}
	if a.Prompt != nil && p.Servers != nil {
		a.queued = p.Servers[a.Member].Enqueue(a.Prompt)
	}
}

// Timer is to be paused while the request waits for its client.
func (a *Attempt) Timer() *backend.Timer { return a.load.Timer }

// Finish names the result, with the response's status if there is one. Without a response the attempt ends.
func (a *Attempt) Finish(result backend.Result, status int) {
	if status == 0 || status >= http.StatusBadRequest {
		a.queued.Fail()
	}
	p := a.Pool
	if status != 0 {
		if a.backend != nil && p.Pin != nil {
			a.responded()
		}
		return
	}
	a.moves = false
	if result == backend.Refused && a.Member != ring.None && p.Servers != nil {
		p.Servers[a.Member].Forget()
	}
	if result != backend.ClientsFault && a.backend != nil && p.watchesOutages() {
		a.backend.Failed(result, p.Dialer(a.Upstream.String()), p.Pin.Hold)
	}
	a.end(true)
}

// BodyBegun notes that the backend has read the prompt.
func (a *Attempt) BodyBegun() {
	if a.Prompt != nil {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.queued.Done()
	}
}

// End gives the counts back, and may be called again.
func (a *Attempt) End() { a.end(false) }

func (a *Attempt) end(failed bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ended {
		return
	}
	a.ended = true
	a.load.End(time.Now, failed)
	a.queued.Done()
	for _, release := range slices.Backward(a.releases) {
		release()
	}
	a.use.Release()
}
