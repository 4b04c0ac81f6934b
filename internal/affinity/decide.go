package affinity

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Decision is where a request goes, or what it waits for before it is decided again.
type Decision struct {
	balance.Choice
	// Departed is set in place of the choice's member for a member that lingers.
	Departed *Departed
	// Moves is set if the key's pin will follow the request once that is answered.
	Moves bool
	cause pin.Cause
	Wait  Wait
}

// Waits reports whether the request has to wait.
func (d *Decision) Waits() bool { return !d.Wait.Until.IsZero() }

var (
	unavailable = Decision{Choice: balance.NoChoice}
	nobody      pin.Member
)

func waiting(w Wait) Decision { return Decision{Choice: unavailable.Choice, Wait: w} }

// staying spares the lookup of the owner.
func staying(member int) Decision {
	return Decision{Choice: balance.Choice{Member: member, Owner: ring.None, Outcome: balance.Pinned}}
}

// session is what a decision depends on, apart from the pool and the request.
type session struct {
	home pin.Member
	// unanswered is set if home has never answered the key, and so has no session to wait for.
	unanswered bool
	// failedAt is when the request's last attempt failed.
	failedAt time.Time
}

// decide changes no pin.
func (p *Pool) decide(s session, r *balance.Request) Decision {
	member, listed := p.ByName[s.home]
	if !listed {
		return p.decideDeparted(s, r)
	}
	backend, obstacle, u := p.Backends[member], p.Balancer.PinObstacle(member, &r.Attempt), r.Upstreams[member]
	switch _, absent := u.(balance.Absent); {
	case absent:
		return p.leave(member, LeftPool, r)
	case p.watchesOutages() && !s.unanswered && (obstacle != balance.NoObstacle || backend.troubled.Load()):
		switch v := backend.judge(p, p.health(member, u), s.failureOn(u, r)); {
		case !v.wait.Until.IsZero():
			return waiting(v.wait)
		case v.lost != "" && !p.Strict:
			r.Leaving = backend.Member
			return p.leave(member, v.lost, r)
		case v.lost != "", u.Full():
			return unavailable
		}
	case obstacle == balance.Full:
		return unavailable
	case obstacle == balance.Retry:
		return p.leave(member, FailedAttempt, r)
	case obstacle == balance.Unhealthy:
		return p.leave(member, p.illness(member, u), r)
	}
	return staying(member)
}

func (p *Pool) illness(member int, u balance.Upstream) pin.Cause {
	switch {
	case p.Balancer.Members[member].Has(balance.Refusing):
		return Refused
	case p.health(member, u) == FailsPassiveChecks:
		return PassiveChecks
	}
	return ActiveChecks
}

func (s session) failureOn(u balance.Upstream, r *balance.Request) time.Time {
	if slices.Contains(r.Tried, u.String()) {
		return s.failedAt
	}
	return time.Time{}
}

func (p *Pool) decideDeparted(s session, r *balance.Request) Decision {
	d := p.departed[s.home]
	if d == nil || !p.lingers(d, time.Now()) || d.Member.Has(balance.Cleared) {
		return p.leave(ring.None, LeftPool, r)
	}
	// No check covers it any more.
	switch v := d.judge(p, Healthy, s.failureOn(d.Upstream, r)); {
	case !v.wait.Until.IsZero():
		return waiting(v.wait)
	case v.lost != "":
		return p.leave(ring.None, v.lost, r)
	case d.Upstream.Full():
		return unavailable
	}
	return Decision{Choice: staying(ring.None).Choice, Departed: d}
}

// leave chooses another member than home, which is ring.None if it is not in the pool.
func (p *Pool) leave(home int, cause pin.Cause, r *balance.Request) Decision {
	r.MovesPin = true
	switch choice := p.Place(r); {
	case choice.Member == ring.None:
		return Decision{Choice: choice}
	case choice.Member == home:
		// It is in doubt, and there is no better.
		return staying(home)
	case choice.Outcome == balance.Backup:
		return Decision{Choice: choice, Moves: true, cause: cause}
	default:
		choice.Outcome = reasonFor(cause)
		return Decision{Choice: choice, Moves: true, cause: cause}
	}
}

func reasonFor(cause pin.Cause) balance.Outcome {
	switch cause {
	case FailedAttempt:
		return balance.Retry
	case pin.Cleared:
		return balance.Drained
	}
	return balance.Unhealthy
}

// Preview says where a key with a pin, or with none, would go now.
func (p *Pool) Preview(pinned pin.Member, r *balance.Request) Decision {
	if pinned == nobody {
		return Decision{Choice: p.Place(r)}
	}
	return p.decide(session{home: pinned}, r)
}
