package route

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

const (
	// maxRetries bounds the ring's own retries where the operator has set no limit.
	maxRetries = 32
	// maxLost is how often a request may get no response before its backend gets it no more. It may be what crashes the backend.
	maxLost = 2
	// maxDialTimeouts is how many connection attempts of one request may run into their timeout.
	maxDialTimeouts = 2
)

// Limits has lb_retries and lb_try_duration. A zero field was not written.
type Limits struct {
	Retries  int
	Duration time.Duration
}

// AreWritten reports whether the operator has asked for retries.
func (l Limits) AreWritten() bool { return l != Limits{} }

// Failure describes a try that has not been answered.
type Failure struct {
	Result backend.Result
	// Throttled is set for a 429, whose result is Answered: it may be the client's own quota.
	Throttled bool
	// TimedOut is set if the try has used up a timeout, of the connection or of the response.
	TimedOut bool
	// Repeatable is set if the request is safe to send again, and lb_retry_match does not forbid that.
	Repeatable bool
	// HasReplica is set for a read that has got no response, and that another backend may have a copy for.
	HasReplica bool
	// CaddyRetries is set if Caddy would send the request again under a policy of its own.
	CaddyRetries bool
}

// Budget keeps count of the retries that one request has left.
type Budget struct {
	limits Limits
	// deadline is when lb_try_duration ends, or zero.
	deadline time.Time

	retries, lost, dialTimeouts int
	// reached is the last backend that may have got the request, or nil. othersLeft is how many more may then get it.
	reached    *backend.Backend
	othersLeft int
}

// NewBudget starts the clock of lb_try_duration.
func NewBudget(limits Limits) Budget {
	b := Budget{limits: limits}
	if limits.Duration > 0 {
		b.deadline = time.Now().Add(limits.Duration)
	}
	return b
}

// Deadline returns when lb_try_duration ends, or the zero time.
func (b *Budget) Deadline() time.Time { return b.deadline }

// HasRetry reports whether the limits allow one more retry.
func (b *Budget) HasRetry() bool {
	switch {
	case !b.limits.AreWritten():
		return b.retries < maxRetries
	case b.limits.Retries > 0 && b.retries >= b.limits.Retries:
		return false
	}
	return b.deadline.IsZero() || time.Now().Before(b.deadline)
}

// Spend uses up one retry.
func (b *Budget) Spend() { b.retries++ }

// Extend keeps a wait for the user's own backend from using up lb_try_duration.
func (b *Budget) Extend(waited time.Duration) {
	if !b.deadline.IsZero() {
		b.deadline = b.deadline.Add(waited)
	}
}

// Record notes a failure on a backend. others is how many more backends a request may reach if this one has responded with an error.
func (b *Budget) Record(f Failure, on *backend.Backend, others int) {
	switch f.Result {
	case backend.Refused:
		if f.TimedOut {
			b.dialTimeouts++
		}
		return
	case backend.ProxysFault, backend.ClientsFault:
		return
	case backend.ConnectionLost:
		b.lost++
		others = 1
	}
	switch b.reached {
	case nil:
		b.othersLeft = others
	case on:
		b.othersLeft = min(b.othersLeft, others)
	default:
		b.othersLeft = min(b.othersLeft-1, others)
	}
	b.reached = on
}

// MayDial reports whether the request may wait for one more connection.
func (b *Budget) MayDial() bool { return b.dialTimeouts < maxDialTimeouts }

// MayResend reports whether a backend that has lost the request may get it once more.
func (b *Budget) MayResend() bool { return b.lost < maxLost }

// MayGoElsewhere reports whether a backend that has not had the request may get it.
func (b *Budget) MayGoElsewhere() bool {
	return b.HasRetry() && b.MayDial() && (b.reached == nil || b.othersLeft > 0)
}

// HasArrived reports whether a try that had a connection has failed.
func (b *Budget) HasArrived() bool { return b.reached != nil }

// HasTimedOut reports whether a connection attempt has run into its timeout.
func (b *Budget) HasTimedOut() bool { return b.dialTimeouts > 0 }
