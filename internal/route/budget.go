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

// Budget keeps count of the retries that one request has left.
type Budget struct {
	limits Limits
	// began and deadline are when lb_try_duration starts and ends. Both are zero without it.
	began, deadline time.Time

	retries, lost, dialTimeouts int
	// reached is the last backend that may have got the request, or nil. othersLeft is how many more may then get it.
	reached    *backend.Backend
	othersLeft int
}

// SetLimits gives the budget the operator's limits, and starts the clock of lb_try_duration.
func (b *Budget) SetLimits(limits Limits) {
	b.limits = limits
	if limits.Duration > 0 {
		b.began = time.Now()
		b.deadline = b.began.Add(limits.Duration)
	}
}

// Began returns when lb_try_duration started, or the zero time.
func (b *Budget) Began() time.Time { return b.began }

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
		if f.MetClosedConnection {
			return
		}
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
