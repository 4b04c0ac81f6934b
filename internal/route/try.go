package route

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Progress is how far a try has come.
type Progress uint8

// A try passes through these in order, and may stop at any of them.
const (
	// Routing lasts until the request is about to be sent.
	Routing Progress = iota
	// Sending lasts until there is a response for the client.
	Sending
	// Accepted is a try whose response the client gets.
	Accepted
)

// Target is where a try goes.
type Target struct {
	// Choice has no member for a backend that lingers. Otherwise Member is an index into the try's Pool.
	balance.Choice
	// Upstream is nil if the try has no target.
	Upstream backend.Upstream
	// Backend is nil too if a fallback has chosen an upstream that the ring does not know.
	Backend *backend.Backend
}

// Try is one attempt to send a request. Route decides it, Begin takes the counts,
// Report names the result, and End or Fail gives back all that it has taken.
type Try struct {
	*Request
	// Pool is the snapshot that the target is from, or nil. After a wait it may be a later one than the request began with.
	Pool *Pool
	Target

	load balance.Load
	// held is nil until the try holds something beside its load.
	held *holdings
	// mu is for End, which a client that hangs up causes on another goroutine. It guards ended, and held once the try is routed.
	mu sync.Mutex

	Progress Progress
	Result   backend.Result
	// AtHome is set if the target has the user's session, and LogsOwnMove if the router logs a move by itself.
	AtHome, LogsOwnMove bool
	// LeavesHistory is set if the key is shared, and another backend than the target has had the conversation.
	LeavesHistory                      bool
	isForAsset, isCountedAsMove, ended bool
}

type holdings struct {
	leases   []Lease
	releases []func()
	// stopWatching undoes endsWithRequest once the try is routed. It reports false if the request has ended already.
	endsWithRequest bool
	stopWatching    func() bool
}

func (t *Try) holdings() *holdings {
	if t.held == nil {
		t.held = new(holdings)
	}
	return t.held
}

func (t *Try) leases() []Lease {
	if t.held == nil {
		return nil
	}
	return t.held.leases
}

// Take makes a member the target. The choice may have none.
func (t *Try) Take(choice balance.Choice) {
	t.Target = Target{Choice: choice}
	if choice.Member != ring.None {
		t.Upstream = t.Upstreams[choice.Member]
		t.Backend = t.Pool.Backends[choice.Member]
	}
}

// Hold gives the try a lease that has taken nothing so far, and so needs no End if Caddy gives up before Begin.
// A router that takes something at once also calls EndWithRequest.
func (t *Try) Hold(lease Lease) {
	held := t.holdings()
	held.leases = append(held.leases, lease)
}

// EndWithRequest has the try ended with its request, if it is never sent.
func (t *Try) EndWithRequest() {
	t.holdings().endsWithRequest = true
}

// watchRequest is called when routing is over, so that no End can run beside a router.
func (t *Try) watchRequest() {
	if t.held == nil || !t.held.endsWithRequest {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.held.stopWatching = context.AfterFunc(t.Context, t.Fail)
}

// OnEnd has a function called when the try ends, after its leases have, or at once if it has ended. Any goroutine may call it.
func (t *Try) OnEnd(release func()) {
	t.mu.Lock()
	ended := t.ended
	if !ended {
		held := t.holdings()
		held.releases = append(held.releases, release)
	}
	t.mu.Unlock()
	if ended {
		release()
	}
}

// Begin takes the counts just before the request is sent. Without withLoad, another ring has counted its load already.
// It reports false if the try has ended, because its client has gone.
func (t *Try) Begin(withLoad bool) bool {
	if t.held != nil && t.held.stopWatching != nil && !t.held.stopWatching() {
		return false
	}
	t.Progress = Sending
	for _, lease := range t.leases() {
		lease.Begin()
	}
	t.noteRequest()
	if !withLoad || t.Member == ring.None {
		return true
	}
	t.load = t.Pool.Balancer.Begin(t.Placing(), t.Choice)
	if b := t.Backend; t.TriesOutDrained() {
		b.Tryouts.Add(1)
		t.OnEnd(func() { b.Tryouts.Add(-1) })
	} else if t.Outcome != balance.Pinned && b.Has(backend.Draining) {
		t.Pool.Counters.LastResort.Add(1)
	}
	return true
}

// Timer is to be paused while the request waits for its client. It may be nil.
func (t *Try) Timer() *backend.Timer { return t.load.Timer }

// Report names the result of sending the request, which began at the given time, and tells the backend's record of it.
func (t *Try) Report(result backend.Result, began time.Time) {
	t.Result = result
	if t.Backend == nil || !result.IsAboutBackend() {
		return
	}
	t.Pool.count(t.Backend, t.Member, result)
	if result == backend.Answered {
		t.reportAnswer(began)
	} else {
		t.reportFailure(began)
	}
	for _, lease := range t.leases() {
		lease.Report(result)
	}
}

// culprit is what errors are counted by, so that one user's cannot pass for those of many.
func (t *Try) culprit() uint64 {
	if t.KeyIsShared {
		return t.Random
	}
	return t.Key.Hash()
}

func (t *Try) reportAnswer(began time.Time) {
	if t.Backend.Troubled() && t.Pool.KeepsKeys && t.Caller.IsForAsset() {
		t.Backend.ServedFile(began)
		return
	}
	t.Backend.Answered(t.culprit(), began)
}

func (t *Try) reportFailure(began time.Time) {
	// The time of a failure says nothing about the backend's speed.
	t.load.Timer.Stop(time.Now, true)
	t.load.Timer = nil
	address := t.Upstream.String()
	if t.IsOutage() {
		t.Backend.Refused(began, t.Pool.Dialer(address))
	} else {
		t.Backend.Failed(t.culprit())
		t.suspect(address)
	}
	if t.Result == backend.ServerError {
		return
	}
	h := t.History()
	h.FailedOn = t.Backend
	h.FailedAt = time.Now()
	if t.Result == backend.ConnectionLost && h.LostBy == "" {
		h.LostBy = address
	}
}

func (t *Try) suspect(address string) {
	if t.Pool.Probes != nil && t.Result != backend.Refused {
		t.Backend.Suspect()
		t.Pool.examine(t.Backend, address)
	}
}

// NoteProgress is called when the body of the request, or of its response, has moved. It takes the argument of Backend.NoteProgress.
func (t *Try) NoteProgress(began time.Time) {
	if t.Backend != nil && !t.Stream {
		t.Backend.NoteProgress(began)
	}
}

// IsOutage reports whether the try's result shows that its backend takes no connections.
func (t *Try) IsOutage() bool { return t.Pool.startsOutage(t.Result, t.Upstream.String()) }

// Accept is called with the status of a response that the client will get.
func (t *Try) Accept(status int) {
	t.Progress = Accepted
	t.load.Timer.NoteResponse()
	for _, lease := range t.leases() {
		lease.Accept(status)
	}
}

// End ends a try whose response is over. It may be called again, and so may Fail.
func (t *Try) End() { t.end(false) }

// Fail ends a try that gives the client no response.
func (t *Try) Fail() { t.end(true) }

func (t *Try) end(failed bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ended {
		return
	}
	t.ended = true
	t.load.End(time.Now, failed)
	if t.held == nil {
		return
	}
	for _, lease := range slices.Backward(t.held.leases) {
		lease.End(failed)
	}
	for _, release := range slices.Backward(t.held.releases) {
		release()
	}
}
