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
	backend, obstacle := p.Backends[member], p.Balancer.PinObstacle(member, &r.Attempt)
	u := r.Upstreams[member]
	if _, absent := u.(balance.Absent); p.watchesOutages() && !s.unanswered && !absent && (obstacle != balance.NoObstacle || backend.troubled.Load()) {
		switch v := backend.judge(p, p.health(member, u), s.failureOn(u, r)); {
		case !v.wait.Until.IsZero():
			return waiting(v.wait)
		case v.lost != balance.NoObstacle && p.Strict:
			return unavailable
		case v.lost != balance.NoObstacle:
			obstacle, r.Leaving = v.lost, backend.Member
		case u.Full():
			obstacle = balance.Full
		default:
			obstacle = balance.NoObstacle
		}
	}
	switch obstacle {
	case balance.NoObstacle:
		return staying(member)
	case balance.Full:
		return unavailable
	}
	return p.leave(member, obstacle, r)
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
		return p.leave(ring.None, balance.Unhealthy, r)
	}
	// No check covers it any more.
	switch v := d.judge(p, Healthy, s.failureOn(d.Upstream, r)); {
	case !v.wait.Until.IsZero():
		return waiting(v.wait)
	case v.lost != balance.NoObstacle:
		return p.leave(ring.None, v.lost, r)
	case d.Upstream.Full():
		return unavailable
	}
	return Decision{Choice: staying(ring.None).Choice, Departed: d}
}

// leave chooses another member than home, which is ring.None if it is not in the pool.
func (p *Pool) leave(home int, reason balance.Outcome, r *balance.Request) Decision {
	r.MovesPin = true
	switch choice := p.Place(r); {
	case choice.Member == ring.None:
		return Decision{Choice: choice}
	case choice.Member == home:
		// It is in doubt, and there is no better.
		return staying(home)
	case choice.Outcome == balance.Backup:
		return Decision{Choice: choice, Moves: true}
	default:
		choice.Outcome = reason
		return Decision{Choice: choice, Moves: true}
	}
}

// Preview says where a key with a pin, or with none, would go now.
func (p *Pool) Preview(pinned pin.Member, r *balance.Request) Decision {
	if pinned == nobody {
		return Decision{Choice: p.Place(r)}
	}
	return p.decide(session{home: pinned}, r)
}
