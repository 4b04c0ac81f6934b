package route

import (
	"context"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
)

// Caller is the HTTP request that is being routed.
type Caller interface {
	// FallBack asks another policy, and returns nil if that has no upstream. excluded has dial addresses.
	FallBack(excluded []string) backend.Upstream
	// Client describes the request for the log.
	Client() (host, address string)
	// IsForAsset holds for a script, style, font or image.
	IsForAsset() bool
	// PrepareToWait is called before each wait. The channel, which may be nil, is closed if the request can wait no longer.
	PrepareToWait() (tooLong <-chan struct{})
}

// Request is what stays the same through the tries of one request.
type Request struct {
	balance.Request
	Context context.Context
	Caller  Caller
	// Plan is nil unless a feature has a say in the request's routing.
	Plan *Plan
	// history is nil until it is needed, which for most requests is never.
	history *History

	// Keyless is set if the request has no key, and Key is random.
	Keyless bool
	// HasFallback is set if another policy takes the requests without a key.
	HasFallback bool
	// IsGet is set for a GET, and Repeatable for any request that is safe to send twice.
	IsGet, Repeatable bool
	// KeyIsShared is set if unrelated clients may send the same key. It then stands for no user, and is not kept anywhere.
	KeyIsShared bool
}

// Plan has what features add to the routing of one request.
type Plan struct {
	Router      Router
	Constraints []Constraint
	// Picker is nil unless something other than the hash places the request.
	Picker Picker
	// AskedVersion is the version that the request is to reach whatever its key, or "".
	AskedVersion string
	// NeedsHome is set if the request must fail rather than leave the backend that has its key.
	NeedsHome bool
	// MaxBackends is how many backends may respond with an error, or ask it to slow down, before the client
	// gets that response. With 0 it is two, and a response that asks the client to slow down is final.
	MaxBackends int
}

var plainPlan = Plan{Router: ByHash{}}

// Placing returns the request as the balancer sees it.
func (r *Request) Placing() *balance.Request { return &r.Request }

// EditPlan returns the request's plan for a feature to change.
func (r *Request) EditPlan() *Plan {
	if r.Plan == nil {
		r.Plan = new(plainPlan)
	}
	return r.Plan
}

func (r *Request) plan() *Plan {
	if r.Plan == nil {
		return &plainPlan
	}
	return r.Plan
}

// History is what a request remembers of its failed tries.
type History struct {
	Budget *Budget
	// Step is what was decided after the last of them.
	Step Step
	// FailedOn is the backend that has last failed the request, at FailedAt, or nil.
	FailedOn *backend.Backend
	FailedAt time.Time
	// LostBy is the dial address of the first backend that gave no response, or "".
	LostBy string
	// HasDiverged is set once the ring has sent the request again where Caddy's own policy would have ended it.
	// The operator's retries are then only a limit, since Caddy would have made no more of them.
	HasDiverged bool
}

// History returns the request's, which is empty before a failure.
func (r *Request) History() *History {
	if r.history == nil {
		r.history = &History{Budget: new(Budget)}
	}
	return r.history
}

// Budget returns the retries that the request has left.
func (r *Request) Budget() *Budget { return r.History().Budget }

// HasFailed reports whether a backend has failed the request.
func (r *Request) HasFailed() bool { return r.history != nil && r.history.FailedOn != nil }

// IsOwnRetry reports whether the present try is a retry that the operator has not asked for.
func (r *Request) IsOwnRetry() bool { return r.history != nil && r.history.Step.IsOwn }

// Retry ends a try, and returns the request's next.
func (t *Try) Retry() *Try {
	t.Fail()
	switch {
	case t.Upstream == nil:
		t.Tried = nil
	case t.History().Step.To != Again:
		t.Tried = append(slices.Clip(t.Tried), t.Upstream.String())
	}
	return &Try{Request: t.Request}
}

// Wait blocks until a time, until one of two channels is closed, or until the client has gone. Either channel may be nil.
// It reports false if the request can wait no longer. It touches nothing of the request's try.
func (r *Request) Wait(until time.Time, one, other <-chan struct{}) bool {
	return Sleep(r.Context, until, one, other, r.Caller.PrepareToWait())
}

// Sleep is the one place where requests wait. It is Wait, with the channel that ends the wait for good given as tooLong.
func Sleep(ctx context.Context, until time.Time, one, other, tooLong <-chan struct{}) bool {
	timer := time.NewTimer(time.Until(until))
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-one:
	case <-other:
	case <-ctx.Done():
		return false
	case <-tooLong:
		return false
	}
	return true
}
