package route

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// A backend has failed every attempt only once there were leastFailures. That verdict
// lapses verdictLife after the last of them, so that a request finds out whether it still holds.
const (
	leastFailures = 3
	verdictLife   = 2 * time.Second
)

// watchesOutages holds if any option lets a pin outlast a sign of trouble.
func (r *Ring) watchesOutages() bool {
	return r.Pin != nil && (r.Pin.Hold > 0 || r.Pin.Linger > 0 || r.Pin.Strict)
}

// away returns the start of the outage that hold counts from, or the zero time.
func (p *Pool) away(t backend.Trouble, now time.Time) (since time.Time, cause pin.Cause) {
	failsChecks := t.Finding == backend.FailsActiveChecks && now.Sub(t.UnhealthySince) >= p.Pin.Linger
	switch {
	case failsChecks && t.RefusingSince.IsZero():
		return t.UnhealthySince, ActiveChecks
	case failsChecks && t.UnhealthySince.Before(t.RefusingSince):
		return t.UnhealthySince, Refused
	}
	return t.RefusingSince, Refused
}

// WaitedFor reports whether a member's users would wait for it now.
func (p *Pool) WaitedFor(member int, now time.Time) bool {
	since, _ := p.away(p.Backends[member].Trouble(now), now)
	return !since.IsZero() && now.Sub(since) < p.Pin.Hold
}

// judge applies hold and linger. It returns why the backend has lost the session, or what to wait for, or neither.
func (a *Attempt) judge(b *backend.Backend, u backend.Upstream) (lost pin.Cause, _ wait) {
	p, now := a.Pool, time.Now()
	hold := p.Pin.Hold
	t := b.Trouble(now.Add(hold))
	awaySince, cause := p.away(t, now)
	switch {
	case !awaySince.IsZero() && now.Sub(awaySince) < hold:
		return "", wait{awaySince.Add(hold), t.Changed, b}
	case !awaySince.IsZero():
		return cause, wait{}
	case t.Finding == backend.FailsPassiveChecks && (hold == 0 || now.Sub(t.UnhealthySince) >= p.Checks.FailDuration+hold):
		return PassiveChecks, wait{}
	case hold > 0 && t.Failures >= leastFailures && t.LastFailure.Sub(t.FailingSince) >= hold && now.Sub(t.LastFailure) < verdictLife:
		return Failing, wait{}
	case !slices.Contains(a.Tried, u.String()):
	case hold == 0 && !p.Pin.Strict:
		return FailedAttempt, wait{}
	case t.Probing && t.ProbedAt.Before(t.LastFailure) && now.Sub(a.failedAt) < hold:
		// The retry may be the request's last, and is not spent on a port that is just closing.
		return "", wait{a.failedAt.Add(hold), t.Changed, b}
	}
	return "", wait{}
}

func (p *Pool) illness(b *backend.Backend, u backend.Upstream) pin.Cause {
	switch {
	case b.Has(backend.Refusing):
		return Refused
	case p.Checks.Poll(u) == backend.FailsPassiveChecks:
		return PassiveChecks
	}
	return ActiveChecks
}
