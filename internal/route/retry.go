package route

import (
	"cmp"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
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

// Report names the result of sending the request, which began at the given time.
func (a *Attempt) Report(result backend.Result, began time.Time) {
	a.result = result
	b, key := a.backend, a.Key.Hash()
	if a.Basis == ByPrompt {
		// Many clients may send the same prompt.
		key = a.Random
	}
	if b == nil || result == backend.ClientsFault || result == backend.ProxysFault {
		return
	}
	a.Pool.count(b, result)
	if result == backend.Answered && b.Troubled() && a.Pool.Pin != nil && a.Caller.IsForAsset() {
		b.ServedFile(began)
		return
	}
	if result == backend.Answered {
		b.Answered(key, began)
		return
	}
	// The time of a failure says nothing about the backend's speed.
	a.load.Timer.Stop(time.Now, true)
	a.load.Timer = nil
	address := a.Upstream.String()
	isOutage := result == backend.Refused && a.Pool.FailsOver() && !a.Pool.VariesByRequest(address)
	if isOutage {
		b.Refused(began, a.Pool.Dialer(address))
	} else {
		b.Failed(key)
	}
	if result == backend.ServerError {
		return
	}
	a.failedOn, a.failedAt = b, time.Now()
	if result == backend.ConnectionLost {
		a.cutBy = cmp.Or(a.cutBy, address)
	}
	switch {
	case isOutage:
	case a.left != nil:
		// The fault may be the request's own, or one that all backends share.
		a.left.ResetClock(key)
	case (a.pinned || a.Outcome == balance.Pinned) && !a.ranClock:
		a.ranClock = true
		b.RunClock(key)
	}
}

// Next decides what follows a try that has not been answered, and charges the budget for it.
func (a *Attempt) Next(f Failure) Step {
	others := 1
	if a.Call.Repeatable {
		others = mostServers - 1
	}
	a.Budget.Record(f, a.backend, others)
	step := Step{To: a.direction(f)}
	step.IsHold = step.To != Done && a.isHeld(f)
	step.IsOwn = step.IsHold || !f.CaddyRetries
	if step.To == Done && f.CaddyRetries {
		step.To = Elsewhere
		if f.Result == backend.ProxysFault {
			step.To = Again
		}
	}
	if step.To != Done && !step.IsHold {
		a.Budget.Spend()
	}
	a.step = step
	return step
}

func (a *Attempt) isAtHome() bool { return a.Outcome == balance.Pinned && !a.flags.Has(pin.Unanswered) }

// isHeld reports whether the user's own backend has refused a request that may wait for it.
func (a *Attempt) isHeld(f Failure) bool {
	return f.Result == backend.Refused && a.isAtHome() && a.Pool.Pin.Hold > 0
}

// direction is what the ring does of its own accord.
func (a *Attempt) direction(f Failure) Direction {
	switch {
	case a.backend == nil, !a.Pool.FailsOver(), f.Result == backend.ClientsFault, f.Result == backend.ServerError:
		return Done
	case f.Result == backend.ProxysFault:
		// Ports run out for one destination at a time, so a request that has no home can still be served.
		return a.elsewhereIf(f.Repeatable && a.Free && !a.isAtHome())
	case f.Throttled && a.isAtHome():
		return Done
	case a.Call.Repeatable && f.Repeatable && !a.isAtHome():
		return a.nextForCall(f)
	case f.Throttled:
		return Done
	}
	if f.Result == backend.ConnectionLost {
		a.awaitProbe()
	}
	if a.isAtHome() {
		return a.nextAtHome(f)
	}
	isAway := f.Result == backend.Refused || f.Result == backend.ConnectionLost && a.backend.Has(backend.Refusing)
	hasNoHome := a.Free || f.HasReplica || a.flags.Has(pin.Unanswered)
	return a.elsewhereIf(f.Repeatable && (isAway || hasNoHome))
}

func (a *Attempt) elsewhereIf(wanted bool) Direction {
	if wanted && a.Budget.MayGoElsewhere() && a.hasAlternative() {
		return Elsewhere
	}
	return Done
}

// awaitProbe tells a cut that was the request's own from a backend that has gone, or a port proxy with nothing behind it.
func (a *Attempt) awaitProbe() {
	b, dial := a.backend, a.Pool.Dialer(a.Upstream.String())
	if dial == nil {
		return
	}
	b.Probe(dial)
	limit := a.failedAt.Add(backend.ProbeLimit)
	for a.Context.Err() == nil && time.Now().Before(limit) {
		t := b.Trouble(0)
		if !t.ProbedAt.Before(a.failedAt) {
			return
		}
		select {
		case <-t.Changed:
		case <-a.Context.Done():
		case <-time.After(time.Until(limit)):
		}
	}
}

// nextAtHome is for a request that its user's own backend has failed. Any wait is left to the next Route.
func (a *Attempt) nextAtHome(f Failure) Direction {
	mayRepeat := f.Repeatable && a.Budget.MayDial() && (a.isHeld(f) || a.Budget.HasRetry())
	// A reload may have come, and a drain or a removal with it.
	tried := a.Pool
	defer func() { a.Pool = tried }()
	a.Pool = tried.latest()
	r := ruling{leave: LeftPool}
	if a.isOn(a.home) && !a.backend.Has(backend.Cleared) {
		r = a.judge(a.backend, a.Upstream)
	}
	switch {
	case r.leave == LeftPool, r.leave != "" && !a.isStrict():
		if mayRepeat && a.hasAlternative() {
			a.givenUp = a.backend
			return Elsewhere
		}
		if f.Result != backend.Refused {
			a.backend.SendAway(a.Key.Hash())
		}
		return Done
	case r.leave != "", r.futile, !mayRepeat, f.Result == backend.GatewayError:
		return Done
	case !r.wait.until.IsZero():
		return Again
	case f.Result == backend.Refused && a.Pool.VariesByRequest(a.Upstream.String()):
		return Done
	case f.Result == backend.ConnectionLost && (!a.Budget.MayResend() || f.TimedOut || f.CaddyRetries):
		return Done
	}
	return Again
}

// hasAlternative reports whether a backend that the request has not tried could take it.
// After one dial timeout, a backend that is known to be down is not worth a second.
func (a *Attempt) hasAlternative() bool {
	p := a.Pool
	r := balance.Request{Upstreams: p.Upstreams(), Tried: a.Tried, Excluded: a.Excluded, HasSlot: a.HasSlot}
	a.closeByModel()
	r.Closed = a.Closed
	for member, b := range p.Backends {
		if b == a.backend || p.Balancer.Weights[member] == 0 || a.Budget.HasTimedOut() && b.Has(backend.Refusing) {
			continue
		}
		if _, rank := p.Balancer.Obstacle(member, &r); rank != balance.Barred {
			return true
		}
	}
	return false
}
