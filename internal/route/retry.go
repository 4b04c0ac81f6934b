package route

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
)

// Direction says where a request goes after a try.
type Direction uint8

// The directions.
const (
	// Done gives the client the try's response or error.
	Done Direction = iota
	// Again lets the same backend have the request once more, perhaps after a wait.
	Again
	// Elsewhere passes that backend over.
	Elsewhere
)

// Step is what follows a try.
type Step struct {
	To Direction
	// IsOwn is set unless the operator has asked for this retry.
	IsOwn bool
	// IsHold is set if the request only waits for its own backend, which is no retry.
	IsHold bool
}

// Failure describes a try that has not been answered.
type Failure struct {
	Result backend.Result
	// Throttled is set for a 429, whose result is Answered: it may be the client's own quota.
	Throttled bool
	// TimedOut is set if the try has used up a timeout, of the connection or of the response.
	TimedOut bool
	// MetClosedConnection is set for a connection that was lost before the request could arrive.
	MetClosedConnection bool
	// Repeatable is set if the request is safe to send again, and lb_retry_match does not forbid that.
	Repeatable bool
	// AnyWillDo is set if another backend could serve the request as well as this one.
	AnyWillDo bool
	// CaddyRetries is set if Caddy would send the request again under a policy of its own.
	CaddyRetries bool
}

// defaultMaxBackends is how many backends a request may reach.
const defaultMaxBackends = 2

// RetriesThrottled reports whether a 429 is a failure for this request.
func (r *Request) RetriesThrottled() bool { return r.plan().MaxBackends > 0 }

// Next decides what follows a try that has not been answered, and charges the budget for it.
func (t *Try) Next(f Failure) Step {
	t.Budget().Record(f, t.Backend, max(t.plan().MaxBackends, defaultMaxBackends)-1)
	h := t.History()
	f.CaddyRetries = f.CaddyRetries && !h.HasDiverged
	step := t.ownStep(f)
	step.IsOwn = step.IsHold || !f.CaddyRetries
	if step.To == Done && f.CaddyRetries {
		step.To = Elsewhere
		if f.Result == backend.ProxysFault {
			step.To = Again
		}
	}
	if step.To != Done && !step.IsHold {
		t.Budget().Spend()
	}
	h.Step = step
	h.HasDiverged = h.HasDiverged || step.IsOwn && h.Budget.HasArrived()
	return step
}

// ownStep is what the ring does of its own accord.
func (t *Try) ownStep(f Failure) Step {
	switch {
	case t.Backend == nil, !t.Pool.FailsOver(), f.Result == backend.ClientsFault, f.Result == backend.ServerError:
		return Step{To: Done}
	case f.Result == backend.ProxysFault:
		// Ports run out for one destination at a time, so a request that has no home can still be served.
		return t.elsewhereIf(f.Repeatable && t.Free && !t.AtHome)
	case f.Result == backend.Refused:
		// The backend may have been replaced, and all others with it.
		AwaitLookUp(t.Context, t.Pool.Directory, time.Now().Add(-discovery.Gap))
	}
	return t.plan().Router.Next(t, f)
}

// Next implements Router. A key leaves its backend only if that is away. A request with no home leaves after any failure.
func (ByHash) Next(t *Try, f Failure) Step {
	if f.Throttled {
		return Step{To: Done}
	}
	isAway := f.Result == backend.Refused || f.Result == backend.ConnectionLost && t.AwaitPortCheck()
	mayLeave := isAway || t.Free || f.AnyWillDo
	return t.elsewhereIf(f.Repeatable && (mayLeave || f.Result == backend.GatewayError && t.isFailingProbes()))
}

func (t *Try) elsewhereIf(wanted bool) Step {
	if wanted && t.Budget().MayGoElsewhere() && t.HasAlternative(t.Pool.Latest()) {
		return Step{To: Elsewhere}
	}
	return Step{To: Done}
}

// AwaitPortCheck waits for a port check of the try's backend, and reports whether that refuses connections. So it tells a lost
// connection that was the request's own fault from a backend that has gone, or a port proxy with nothing behind it.
func (t *Try) AwaitPortCheck() (refuses bool) {
	if dial := t.Pool.Dialer(t.Upstream.String()); dial != nil {
		t.Backend.CheckPort(dial)
		failedAt := t.History().FailedAt
		deadline := failedAt.Add(backend.PortCheckLimit)
		for time.Now().Before(deadline) {
			trouble := t.Backend.Trouble(0)
			if !trouble.PortCheckedAt.Before(failedAt) || !Sleep(t.Context, deadline, trouble.Changed, nil, nil) {
				break
			}
		}
	}
	return t.Backend.Has(backend.Refusing)
}

// HasAlternative reports whether a snapshot has a backend that could take the request and has not failed it.
// After one dial timeout, a backend that is known to be down is not worth a second. Nor is one
// that fails its probes worth the wait, if another has had the request.
func (t *Try) HasAlternative(pool *Pool) bool {
	request := *t.Request
	other := &Try{Request: &request}
	other.Use(pool, pool.Upstreams())
	other.Narrow()
	for member, b := range pool.Backends {
		switch {
		case b == t.Backend, pool.Balancer.Weights[member] == 0:
		case t.Budget().HasTimedOut() && b.Has(backend.Refusing):
		case t.Budget().HasArrived() && b.Has(backend.FailsProbe|backend.Unproven):
		case other.RankOf(member) != balance.Barred:
			return true
		}
	}
	return false
}
