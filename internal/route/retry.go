package route

import (
	"cmp"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// Step is what follows a try.
type Step uint8

// The steps.
const (
	// Done gives the client the try's response or error.
	Done Step = iota
	// Again sends the request to the same backend once more.
	Again
	// Elsewhere has it routed again.
	Elsewhere
)

// Report names the result of sending the request, which began at the given time.
func (a *Attempt) Report(result backend.Result, began time.Time) {
	a.result = result
	b, key := a.backend, a.Key.Hash()
	if a.Basis == ByPrompt {
		// Many clients may send the same prompt.
		key = a.Dice
	}
	if b == nil || result == backend.ClientsFault {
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
	if result == backend.Erred {
		return
	}
	a.failedOn, a.failedAt = b, time.Now()
	a.reached = a.reached || result != backend.Refused
	if result == backend.Cut {
		a.cuts++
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

// Options says what Caddy and the request allow after a failure.
type Options struct {
	// Repeatable is set if the request may be sent again as it is: it is a GET or a repeatable call, or no connection was made.
	Repeatable bool
	// Retry is set if Caddy would route the request again.
	Retry bool
	// HasReplica is set for a read that has got no response, and that another backend may have a copy for.
	HasReplica bool
	// CaddyRetries is set if the operator has asked for retries, which then decide about a request that was cut.
	CaddyRetries bool
	// HandBack is set if a wait would use up lb_try_duration, after which Caddy would try no other backend. It then belongs in Route.
	HandBack bool
	// TimedOut is set if the try has used up a time that the operator has set.
	TimedOut bool
}

// Next decides what follows a try that has not been answered. It may wait for the backend first.
func (a *Attempt) Next(o Options) Step {
	if a.backend == nil || !a.Pool.FailsOver() || a.result < backend.Unserved || a.result == backend.ClientsFault {
		return Done
	}
	atHome := a.Outcome == balance.Pinned && !a.flags.Has(pin.Unanswered)
	if a.Call.Repeatable && o.Repeatable && !atHome {
		return a.nextForCall(o)
	}
	if a.result == backend.Cut {
		a.awaitProbe()
	}
	if atHome {
		return a.nextAtHome(o)
	}
	away := a.result == backend.Refused || a.result == backend.Cut && a.backend.Has(backend.Refusing)
	if !o.Repeatable || !o.Retry || !a.hasAlternative() {
		return Done
	}
	if away && a.cuts < mostCuts || a.result == backend.Refused {
		return Elsewhere
	}
	if (a.Free || o.HasReplica || a.flags.Has(pin.Unanswered)) && !a.triedAnother {
		a.triedAnother = true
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

func (a *Attempt) nextAtHome(o Options) Step {
	b, waited := a.backend, false
	for a.Context.Err() == nil {
		// A reload may have come, and a drain or a removal with it.
		a.Pool = a.Pool.latest()
		r := ruling{leave: LeftPool}
		if a.isOn(a.home) && !b.Has(backend.Cleared) {
			r = a.judge(b, a.Upstream)
		}
		switch {
		case r.leave == LeftPool, r.leave != "" && !a.isStrict():
			if o.Repeatable && o.Retry && a.hasAlternative() {
				a.givenUp = b
				return Elsewhere
			}
			if a.result != backend.Refused {
				b.SendAway(a.Key.Hash())
			}
			return Done
		case r.leave != "", r.futile, !o.Repeatable, a.result == backend.Unserved:
			return Done
		case r.wait.until.IsZero():
			return a.resend(o, waited)
		case o.HandBack && o.Retry:
			return Elsewhere
		case !a.await(r.wait):
			return Done
		}
		waited = true
	}
	return Done
}

// resend is for a request whose backend takes connections.
func (a *Attempt) resend(o Options, waited bool) Step {
	switch {
	case a.result == backend.Refused && a.Pool.VariesByRequest(a.Upstream.String()):
		return Done
	case a.result == backend.Refused:
		return Again
	case a.cuts >= mostCuts, o.TimedOut, o.CaddyRetries && !waited:
		return Done
	}
	return Again
}

// hasAlternative reports whether a backend that the request has not tried could take it.
func (a *Attempt) hasAlternative() bool {
	p := a.Pool
	r := balance.Request{Upstreams: p.Upstreams(), Tried: a.Tried, Excluded: a.Excluded, HasSlot: a.HasSlot}
	a.closeByModel()
	r.Closed = a.Closed
	for member, b := range p.Backends {
		if b == a.backend || p.Balancer.Weights[member] == 0 {
			continue
		}
		if _, rank := p.Balancer.Obstacle(member, &r); rank != balance.Barred {
			return true
		}
	}
	return false
}
