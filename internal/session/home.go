package session

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// MayPlace reports whether a user who has no session can be given a backend now. If not, the visit waits, unless it finds a backend otherwise.
func (v *Visit) MayPlace() bool {
	v.opening = v.waitForOpening()
	return v.opening.Until.IsZero()
}

// PlaceNewcomer chooses a member for a user who has no session yet. It chooses none if they are to wait.
func (v *Visit) PlaceNewcomer() balance.Choice {
	if !v.MayPlace() {
		return balance.NoChoice
	}
	choice := v.Place()
	// Another request may just have found the last open backend refusing.
	if !v.MayPlace() {
		return balance.NoChoice
	}
	countPlacement(v.Try, choice)
	return choice
}

// GoHome routes a visit whose user has a backend, or returns what it has to wait for first. It changes no pin.
func (v *Visit) GoHome() Wait {
	p := Of(v.Pool)
	v.Take(balance.NoChoice)
	home := p.MemberNamed(v.Home)
	if v.takeDetour(home) || v.moveAtPageLoad(home) {
		return Wait{}
	}
	if home == ring.None {
		return v.goToDeparted()
	}
	b, u := p.Backends[home], v.Upstreams[home]
	if _, absent := u.(backend.Absent); absent {
		v.leave(home, LeftPool)
		return Wait{}
	}
	if b.Has(backend.Cleared) {
		v.leave(home, pin.Cleared)
		return Wait{}
	}
	isGuess := v.flags.Has(pin.Unanswered)
	var verdict ruling
	switch {
	case !b.Troubled() && v.Tried == nil && u.Healthy():
	case isGuess:
		verdict.leave = v.judgeGuess(home)
	default:
		verdict = v.judge(p, b, u)
	}
	switch {
	case !verdict.wait.Until.IsZero():
	case verdict.leave != "" && (isGuess || !v.isStrict(p)):
		v.leaveTrouble(home, verdict.leave)
	case verdict.leave == "" && !u.Full() && v.mayReturn(b, verdict):
		v.stay(home)
	}
	return verdict.wait
}

// mayReturn reports whether the request may be sent to its own backend. The ring's own retry goes there only with some hope.
func (v *Visit) mayReturn(home *backend.Backend, verdict ruling) bool {
	if !v.IsOwnRetry() {
		return true
	}
	return v.Budget().MayResend() && (!verdict.futile || v.History().FailedOn != home)
}

// isStrict holds for a request that fails rather than leave its backend.
func (v *Visit) isStrict(p *Pool) bool { return p.Sessions.Strict || v.Plan.NeedsHome }

// leaveTrouble chooses any member but home. If there is none, home is still better than nothing.
func (v *Visit) leaveTrouble(home int, cause pin.Cause) {
	b, u := v.Pool.Backends[home], v.Upstreams[home]
	excluded := v.Excluded
	v.Excluded = append(slices.Clip(excluded), u.String())
	v.leave(home, cause)
	v.Excluded = excluded
	switch {
	case v.Upstream != nil:
		v.left = b
	case u.Healthy() && !u.Full() && v.mayReturn(b, ruling{futile: true}):
		v.stay(home)
	}
}

// goToDeparted is for a user whose backend has left the pool. They stay with it while it lingers.
func (v *Visit) goToDeparted() Wait {
	p := Of(v.Pool)
	d := p.DepartedNamed(v.Home)
	if d == nil || !p.lingers(d, time.Now()) || d.Has(backend.Cleared) {
		wait := v.waitForListing(d)
		if wait.Until.IsZero() {
			v.leave(ring.None, LeftPool)
		}
		return wait
	}
	verdict := v.judge(p, d.Backend, d.Upstream)
	switch {
	case verdict.leave != "":
		v.leave(ring.None, verdict.leave)
		v.left = d.Backend
	case verdict.wait.Until.IsZero() && !d.Upstream.Full() && v.mayReturn(d.Backend, verdict):
		v.stay(ring.None)
		v.Upstream = d.Upstream
		v.Backend = d.Backend
	}
	return verdict.wait
}

// stay sends the request to its user's own member. It spares the lookup of the key's owner.
func (v *Visit) stay(home int) {
	v.Take(balance.Choice{Member: home, Owner: ring.None, Outcome: balance.Pinned})
}

// leave chooses another member than home, which is ring.None if it is not in the pool.
func (v *Visit) leave(home int, cause pin.Cause) {
	v.MovesPin = true
	choice := v.PlaceNewcomer()
	switch choice.Member {
	case ring.None:
		v.Take(choice)
	case home:
		// It is in doubt, and there is no better.
		v.stay(home)
	default:
		if choice.Outcome != balance.Backup {
			choice.Outcome = reasonFor(cause)
		}
		v.Take(choice)
		v.Moves = true
		v.cause = cause
	}
}

func reasonFor(cause pin.Cause) balance.Outcome {
	switch cause {
	case FailedAttempt:
		return balance.Retry
	case pin.Cleared, pin.Lapsed, PageLoad:
		return balance.Drained
	}
	return balance.Unhealthy
}

// FollowHeir sends all requests of a key that is moving to one backend, whatever the load would say.
func (v *Visit) FollowHeir() {
	v.OpenPin()
	if v.Pin.Member == Nobody {
		return
	}
	heir := v.Pin.Member
	if heir == v.Home {
		heir = v.Pin.Heir(v.To(), Nobody)
	}
	p := Of(v.Pool)
	member, listed := p.ByName[heir]
	canServe := listed && !p.Backends[member].Has(backend.Erring) && p.Balancer.PinObstacle(member, v.Placing()) == balance.NoObstacle
	if !canServe {
		v.Pin.Heir(v.To(), heir)
		return
	}
	choice := v.Choice
	choice.Member = member
	v.Take(choice)
}

// takeDetour sends a user who asks for another version than home's there, and leaves their pin alone. It reports whether it has.
func (v *Visit) takeDetour(home int) bool {
	table, asked := v.Pool.Table, v.Plan.AskedVersion
	if asked == "" || table.VersionNamed(asked) == placement.Unversioned || table.VersionName(home) == asked {
		return false
	}
	v.Narrow()
	choice := v.Pool.Balancer.Pick(v.Placing())
	v.IsDetour = table.VersionName(choice.Member) == asked
	if v.IsDetour {
		v.Take(choice)
	}
	return v.IsDetour
}

// TryOut sends a user who asks for a drained version to a new build there, and reports whether it has.
// The visit then has no pin, so that it holds up no drain. A user whose session is elsewhere keeps that.
func (v *Visit) TryOut() bool {
	if !v.asksForNewBuild() {
		return false
	}
	v.Narrow()
	home := Of(v.Pool).MemberNamed(v.Home)
	if home != ring.None && v.RankOf(home) == balance.Usable {
		v.stay(home)
	} else {
		v.Take(v.Pool.Balancer.Pick(v.Placing()))
	}
	if !v.TriesOutDrained() {
		v.Take(balance.NoChoice)
		return false
	}
	v.HasPin = false
	v.IsDetour = home != ring.None && v.Member != home
	return true
}

// asksForNewBuild reports whether the request asks for a version that has a new build on a drained backend.
func (v *Visit) asksForNewBuild() bool {
	if v.Plan.AskedVersion == "" {
		return false
	}
	for member, b := range v.Pool.Backends {
		if b.HasNewBuild() && v.Pool.Table.VersionName(member) == v.Plan.AskedVersion {
			return true
		}
	}
	return false
}

// moveAtPageLoad moves a user who is about to get a new page anyway, if home is on
// its way out or their share is another version's. It reports whether it has.
func (v *Visit) moveAtPageLoad(home int) bool {
	p := Of(v.Pool)
	if !v.request.isPageLoad || !p.Has(v.Home) {
		return false
	}
	return (p.IsOutgoing(home) || v.hasLostShare(home)) && v.MoveIfBetter(home, PageLoad)
}

func (v *Visit) hasLostShare(home int) bool {
	table := v.Pool.Table
	switch {
	case table.Versions == nil || table.VersionNamed(v.Plan.AskedVersion) != placement.Unversioned:
		return false
	case v.flags.Has(pin.Learned):
		// The user was placed before the backend issued this id, so its hash says nothing.
		return table.Versions[table.VersionOf[home]].Idle
	}
	return !table.HasShare(home, table.ShareOf(v.Key))
}

// MoveIfBetter moves a user whom home could still serve, unless the other backends are no better. It reports whether it has.
func (v *Visit) MoveIfBetter(home int, cause pin.Cause) bool {
	v.leave(home, cause)
	if v.Moves {
		rank := v.RankOf(v.Member)
		v.Moves = rank <= balance.Unshared || Of(v.Pool).IsOutgoing(home) && rank <= balance.Standby
	}
	if !v.Moves {
		v.MovesPin = false
		v.Take(balance.NoChoice)
	}
	return v.Moves
}
