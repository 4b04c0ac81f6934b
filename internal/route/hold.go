package route

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

const (
	// A user's own clock takes this many failed requests.
	leastFailures = 3
	// witnesses is how many other backends are probed during an outage, to know that the fault is not Caddy's own.
	witnesses = 2
	// returnTime is how long it may take to notice that a backend is back from a long outage.
	returnTime = 1200 * time.Millisecond
)

// ruling is what becomes of a request whose session is on a backend. The zero value sends it there.
type ruling struct {
	// leave is why the session is given up, or "".
	leave pin.Cause
	wait  wait
	// futile is set if the backend is away, and there is nothing to wait for and nowhere to go.
	futile bool
}

// judge applies the rules for moving a user, apart from the last: that another backend answers.
func (a *Attempt) judge(b *backend.Backend, u backend.Upstream) ruling {
	p, now := a.Pool, time.Now()
	t := b.Trouble(a.Key.Hash())
	if p.Pin.Hold == 0 && !p.Pin.Strict && slices.Contains(a.Tried, u.String()) {
		return ruling{leave: FailedAttempt}
	}
	if !t.RefusingSince.IsZero() {
		if r := a.judgeOutage(b, u, t, now); r != (ruling{}) {
			return r
		}
	}
	if p.Pin.Hold == 0 {
		return ruling{leave: a.judgeWithoutHold(b, u, t, now)}
	}
	if since := t.FailsChecksSince; !since.IsZero() && now.Sub(since) >= p.Pin.Linger {
		if until := since.Add(p.Pin.Hold); now.Before(until) {
			return ruling{wait: wait{until, t.Changed, b}}
		}
		if t.ChecksConfirmed && p.hasLasted(b, since, now) {
			return ruling{leave: ActiveChecks}
		}
	}
	if a.userClockHasRun(b, t.User, now) {
		return ruling{leave: Failing}
	}
	return ruling{}
}

// judgeOutage goes by the backend's clock, so that only the first users wait.
func (a *Attempt) judgeOutage(b *backend.Backend, u backend.Upstream, t backend.Trouble, now time.Time) ruling {
	p := a.Pool
	start, witnessed := p.clockStart(b, t.RefusingSince, true, now)
	due := start.Add(p.Pin.Hold)
	if !witnessed && len(p.Backends) > 1 {
		// If another backend has just come back, this one may be about to.
		due = backend.Later(due, a.Arrival().Add(min(returnTime, p.Pin.Hold)))
	}
	overdue := !now.Before(due)
	failed := a.failedOn == b
	met := failed || !t.RefusedAt.Before(a.Arrival())
	open := !t.OpenAt.IsZero() && (!failed || !t.OpenAt.Before(a.failedAt))
	// A port that has just opened deserves a try, unless the request has had a connection to it already.
	promising := open && !a.Budget.HasArrived()
	dial := p.Dialer(u.String())
	switch {
	case overdue && witnessed && (t.User.Leaving || a.givenUp == b || met && !promising):
		return ruling{leave: Refused}
	case open && a.Budget.MayResend():
		return ruling{}
	case overdue && met, a.DryRun && overdue:
		return ruling{futile: true}
	case a.DryRun:
	case dial == nil && (overdue || !a.Budget.HasTimedOut() && b.TakeTrial(false)):
		return ruling{}
	case dial == nil:
		return ruling{wait: wait{earlier(due, now.Add(time.Second)), t.Changed, b}}
	case overdue:
		// Nobody moves on what others have met, so a connection is tried for this request.
		due = now.Add(backend.ProbeLimit)
		fallthrough
	case !met:
		b.Probe(dial)
	}
	return ruling{wait: wait{due, t.Changed, b}}
}

// judgeWithoutHold gives a session up at the first sign of trouble.
func (a *Attempt) judgeWithoutHold(b *backend.Backend, u backend.Upstream, t backend.Trouble, now time.Time) pin.Cause {
	p := a.Pool
	finding := p.Checks.Poll(u)
	lingers := p.Pin.Linger > 0 && (t.FailsChecksSince.IsZero() || now.Sub(t.FailsChecksSince) < p.Pin.Linger)
	switch {
	case finding == backend.FailsPassiveChecks:
		return PassiveChecks
	case (finding == backend.FailsActiveChecks || b.Has(backend.Suspect)) && !lingers:
		return ActiveChecks
	case a.userClockHasRun(b, t.User, now):
		return Failing
	}
	return ""
}

func (a *Attempt) userClockHasRun(b *backend.Backend, user backend.UserClock, now time.Time) bool {
	if user.Failures < leastFailures || a.failedOn != b && !user.Leaving {
		return false
	}
	// A stream that is still open shows that the backend has the session.
	a.openPin()
	return !a.use.Streaming() && a.Pool.hasLasted(b, user.Since, now)
}

// hasLasted reports whether the trouble of a backend's app has lasted hold while another's was up.
func (p *Pool) hasLasted(b *backend.Backend, since, now time.Time) bool {
	start, witnessed := p.clockStart(b, since, false, now)
	return witnessed && now.Sub(start) >= p.Pin.Hold
}

// clockStart returns the time from which a backend's trouble counts: only while another has been up, since the
// fault may otherwise be Caddy's own. witnessed is false if no other is up. port is set if the trouble is an outage.
func (p *Pool) clockStart(b *backend.Backend, since time.Time, port bool, now time.Time) (start time.Time, witnessed bool) {
	start = now
	for member, other := range p.Backends {
		if other == b || p.Balancer.Weights[member] == 0 {
			continue
		}
		start = earlier(start, other.UpSince(port, port && p.dialerOf(member) != nil, now))
		if !start.After(since) && start.Before(now) {
			break
		}
	}
	if !start.Before(now) {
		return since, false
	}
	return backend.Later(since, start), true
}

// probeWitnesses finds out, during an outage of one backend, whether others are up.
func (p *Pool) probeWitnesses(now time.Time) {
	found := 0
	for member := 0; member < len(p.Backends) && found < witnesses; member++ {
		b := p.Backends[member]
		if p.Balancer.Weights[member] == 0 || !b.UpSince(true, false, now).Before(now) {
			continue
		}
		found++
		if b.ProbeIsDue(now) {
			b.Probe(p.dialerOf(member))
		}
	}
}

// Observe takes in what Caddy's checks say of each member. The watcher calls it in every round.
func (p *Pool) Observe(findings []backend.Finding, now time.Time) {
	p.forgetFormer(now)
	outage := false
	for member, b := range p.Backends {
		b.Observe(findings[member], &p.Checks, now)
		outage = outage || b.Has(backend.Refusing)
	}
	for _, d := range p.Lingering(now) {
		// No check covers it any more.
		d.Observe(backend.Healthy, &p.Checks, now)
		outage = outage || d.Has(backend.Refusing)
	}
	if outage && p.Pin != nil {
		p.probeWitnesses(now)
	}
}

// WaitedFor reports whether a member's users would wait for it now.
func (p *Pool) WaitedFor(member int) bool {
	b := p.Backends[member]
	if !b.Troubled() {
		return false
	}
	a := p.preview(ring.Key{})
	return !a.judge(b, a.Upstreams[member]).wait.until.IsZero()
}

func earlier(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}
