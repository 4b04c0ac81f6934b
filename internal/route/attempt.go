package route

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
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

// Caller is the request as Caddy has it.
type Caller interface {
	// FallBack asks another policy, and returns nil if that has no upstream. excluded has dial addresses.
	FallBack(excluded []string) backend.Upstream
	// Client describes the request for the log.
	Client() (host, address string)
	// Browser returns a mark that is equal for the requests of one browser, or 0 for any other client.
	Browser() (mark uint64, pageLoad bool)
	// IsForAsset holds for a script, style, font or image.
	IsForAsset() bool
	// ClientMark tells clients apart by their API key, or else by their address.
	ClientMark() uint64
	// BodySize is how much of the body is in memory.
	BodySize() int
	// AskServers has the pool's LLM servers asked for their models and slots if that is due. Each channel is closed with an answer.
	AskServers(upstreams []backend.Upstream) []<-chan struct{}
	// Waiting is called before each wait. The channel, which may be nil, is closed if the request can wait no longer.
	Waiting() (impatient <-chan struct{})
}

// Request is what stays the same through the tries of one request.
type Request struct {
	balance.Request
	Context context.Context
	Basis   Basis
	// Visitor has no id unless the ring has the browser source.
	Visitor Visitor
	// Call is read if the ring has the prompt source, whichever source decides.
	Call   prompt.Call
	Budget Budget
	Caller Caller
	// HasFallback is set if another policy takes the requests without a key. IsGet is set for a GET.
	HasFallback, IsGet bool
	// AskedVersion is the request's ring_version. IsPageLoad is set only under "move page_load".
	AskedVersion string
	IsPageLoad   bool

	// arrived is set when it is first needed.
	arrived time.Time
	// failedOn is the backend that has last failed the request, at failedAt.
	failedOn *backend.Backend
	failedAt time.Time
	// step is what Next has decided after the last try.
	step Step
	// cutBy is the first backend that has cut the request.
	cutBy string
	// givenUp is the backend that the request has been ruled to leave.
	givenUp *backend.Backend
	// ranClock is set once the request has counted against its user.
	ranClock bool
	// madePin is set if this try or an earlier one has made the key's pin.
	madePin bool
}

// Attempt is one try of a request. Route decides it, and Caddy may still give up before it
// sends the request. Begin takes the counts, Report names the result, and End gives the counts back.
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
	result   backend.Result
	session

	load         balance.Load
	job          prompt.Job
	tokens       prompt.TokenWatch
	use          pin.Use
	releases     []func()
	began, ended bool
}

// Route chooses an upstream. pool is nil if no backend is known. upstreams is in its table's order, and is not kept.
func (a *Attempt) Route(pool *Pool, upstreams []backend.Upstream) {
	defer func() {
		a.use.Release()
		a.use, a.Upstreams = pin.Use{}, nil
	}()
	a.route(pool, upstreams)
	if a.Upstream == nil && a.Tried != nil && !a.step.IsOwn {
		// Every available upstream has failed once. Start over, or lb_try_duration could never succeed.
		a.Tried = nil
		a.route(pool, upstreams)
	}
}

func (a *Attempt) route(pool *Pool, upstreams []backend.Upstream) {
	a.Pool, a.Upstreams, a.Trial, a.Closed, a.MovesPin = pool, upstreams, nil, nil, false
	a.Free = a.Basis == ByChance || a.Basis == ByPrompt
	switch {
	case pool == nil:
		a.take(balance.NoChoice)
	case pool.Table.Ring == nil && len(upstreams) > 0:
		a.fallBack(balance.BadPool)
	case a.Basis == ByChance && a.HasFallback:
		a.fallBack(balance.Keyless)
	case a.Basis == ByPrompt && pool.Table.Ring != nil:
		a.routePrompt()
	case a.Free || pool.Pin == nil:
		a.take(a.place())
	default:
		a.routePinned()
	}
	if a.Basis == ByChance {
		a.Outcome = balance.Keyless
	}
}

// place chooses a member for a request that has no session there yet.
func (a *Attempt) place() balance.Choice {
	p := a.Pool
	a.Free = p.FailsOver() && (a.Free || p.Pin != nil)
	a.closeByModel()
	a.chooseVersion()
	return a.choose()
}

func (a *Attempt) choose() balance.Choice {
	p := a.Pool
	choice := a.pick()
	if choice.Member != choice.Owner && choice.Owner != ring.None && a.Trial == nil && a.getsTrial(choice.Owner) {
		a.Trial = p.Backends[choice.Owner]
		choice = a.pick()
	}
	choice = a.keepInVersion(choice)
	if choice.Member != ring.None && p.Pin != nil && p.Pin.Fewest && !a.DryRun {
		// This spreads a burst, until the pins are next counted.
		p.Backends[choice.Member].Pins.Add(1)
	}
	return choice
}

func (a *Attempt) pick() balance.Choice {
	p, r := a.Pool, &a.Request.Request
	switch {
	case a.Basis == ByPrompt:
		return prompt.Pick(p.Balancer, p.Servers, a.Call.Prompt, r)
	case p.Pin != nil && p.Pin.Fewest:
		return p.Balancer.PickCheapest(r, balance.Fewest, func(member int, _ bool) float64 {
			return float64(p.Backends[member].Pins.Load()) / p.Balancer.Weights[member]
		})
	}
	return p.Balancer.Pick(r)
}

// getsTrial lets a request find out now and then whether a member is back, where no probe can.
func (a *Attempt) getsTrial(member int) bool {
	b := a.Pool.Backends[member]
	switch {
	case !b.Has(backend.Refusing|backend.Erring) || a.DryRun || a.MovesPin || len(a.Tried) > 0:
		return false
	case b.Has(backend.Refusing):
		return a.Pool.dialerOf(member) == nil && b.TakeTrial(false)
	}
	return a.Free && b.TakeTrial(!a.IsGet)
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
	a.Free = p.FailsOver()
	a.closeByModel()
	a.chooseVersion()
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
		rank, lacksModel := rankOf(member), a.Closed != nil && a.Closed[member] != balance.NoObstacle
		if lacksModel || rank > best && rank != balance.Barred && !a.getsTrial(member) {
			excluded = append(excluded, u.String())
		}
	}
	choice := balance.Choice{Member: ring.None, Owner: ring.None, Outcome: outcome}
	chosen := a.Caller.FallBack(excluded)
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
	switch {
	case a.Upstream == nil:
		a.Tried = nil
	case a.step.To != Again:
		a.Tried = append(a.Tried, a.Upstream.String())
	}
	a.try = try{}
}

// Arrival reads the clock only for a request that needs it, and once.
func (a *Attempt) Arrival() time.Time {
	if a.arrived.IsZero() {
		a.arrived = time.Now()
	}
	return a.arrived
}

// Begin takes the counts. Without withLoad, another ring has counted the request's load already.
func (a *Attempt) Begin(withLoad bool) {
	p := a.Pool
	a.began = true
	if a.pinned {
		a.holdPin()
	}
	if a.Member == ring.None {
		return
	}
	if p.Table.Versions != nil {
		a.noteUser()
	}
	if withLoad {
		a.load = p.Balancer.Begin(&a.Request.Request, a.Choice)
	}
	if withLoad && a.Outcome != balance.Pinned && a.backend.Has(backend.Draining) {
		p.Counters.LastResort.Add(1)
	}
	a.startJob()
}

// HoldsPlace reports whether routing has taken something, such as a slot, that End must give back even if the try is never sent.
func (a *Attempt) HoldsPlace() bool { return len(a.releases) > 0 || a.job != (prompt.Job{}) }

// UntilEnd has something released when the try ends, or at once if it has.
func (a *Attempt) UntilEnd(release func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.untilEnd(release)
}

// Backend returns nil if the upstream is not one that the ring knows.
func (a *Attempt) Backend() *backend.Backend { return a.backend }

// Timer is to be paused while the request waits for its client.
func (a *Attempt) Timer() *backend.Timer { return a.load.Timer }

// Accept is called with the status of a response that the client will get.
func (a *Attempt) Accept(status int) {
	if status >= http.StatusBadRequest {
		a.job.Fail()
	}
	// A backend that does not know an id has not taken it over, and the one that gave it out may be back.
	isUnknown := status == http.StatusNotFound && a.moves && a.flags.Has(pin.Learned)
	if a.result != backend.Answered || isUnknown {
		a.moves = false
	} else if a.to != nobody {
		a.answered()
	}
}

// Fail ends a try that gives the client no response.
func (a *Attempt) Fail() {
	a.job.Fail()
	a.moves = false
	if a.result == backend.Refused && a.Member != ring.None && a.Pool.Servers != nil {
		a.Pool.Servers[a.Member].Forget()
	}
	a.end(true)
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
	if !a.began {
		a.job.Cancel()
	}
	a.job.End()
	for _, release := range slices.Backward(a.releases) {
		release()
	}
	a.use.Release()
}
