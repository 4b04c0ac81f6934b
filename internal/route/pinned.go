package route

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

var nobody pin.Member

// session is what a try knows of its key's pin.
type session struct {
	digest pin.Digest
	// home is where the key was, and to where the try goes.
	home, to pin.Member
	flags    pin.Flags
	// cause is why the pin follows the request once that is answered, which it does if moves is set.
	cause pin.Cause
	// cleared is the backend that the key had until "drain --now" ended its pin, if this try has made the next one.
	cleared pin.Member
	// left is the backend that the try leaves for its trouble.
	left *backend.Backend
	// pinned is set if the table is to keep the key, and fetched if its pin came from a shared store.
	pinned, moves, fetched bool
	// gaveCookie is set if the response has the cookie of the browser source.
	gaveCookie bool
	// Visits is set if the try goes to the version that it asks for, and the pin stays on another.
	Visits bool
	// Fresh is set if no Caddy had a pin for the key.
	Fresh bool
}

// wait is what a request waits for before it is decided again. The zero value is no wait.
type wait struct {
	until time.Time
	// changed and backend may be nil.
	changed <-chan struct{}
	backend *backend.Backend
}

func (a *Attempt) routePinned() {
	if a.failedOn != nil {
		a.followReloads()
	}
	for a.Context.Err() == nil {
		a.take(balance.NoChoice)
		var w wait
		if a.Basis == ByCookie {
			w = a.followCookie()
		} else {
			w = a.followPin()
		}
		if w.until.IsZero() || !a.await(w) {
			return
		}
		a.followReloads()
	}
	a.session = session{}
	a.take(balance.NoChoice)
}

// await reports whether the request could wait. It waits for the store and then for its backend, and no change of pools can make that longer.
func (a *Attempt) await(w wait) bool {
	p := a.Pool
	if p.Exiting() || time.Since(a.Arrival()) > 2*p.Pin.Hold+time.Second {
		return false
	}
	// A pin must not lapse during the wait.
	a.openPin()
	replaced := p.replaced
	if p.isOver.Load() && p.latest() == p {
		replaced = nil
	}
	if w.backend != nil {
		w.backend.CountWaiting(1)
		defer w.backend.CountWaiting(-1)
	}
	defer func(began time.Time) { a.Budget.Extend(time.Since(began)) }(time.Now())
	select {
	case <-time.After(time.Until(w.until)):
	case <-w.changed:
	case <-replaced:
	case <-a.Context.Done():
	case <-a.Caller.Waiting():
		return false
	}
	return true
}

// followReloads goes on with the latest pool, since the checks of a config that has been replaced say nothing new.
func (a *Attempt) followReloads() {
	if latest := a.Pool.latest(); latest != a.Pool {
		a.Pool, a.Upstreams, a.Closed = latest, latest.Upstreams(), nil
	}
}

func (a *Attempt) openPin() {
	if a.pinned && a.use.Member == nobody {
		a.use, _ = a.Pool.Pins.Open(a.digest)
	}
}

// followPin routes a key by its pin, or pins it.
func (a *Attempt) followPin() wait {
	p := a.Pool
	a.digest, a.pinned = p.DigestOf(a.Key.Text()), true
	a.home, a.flags = p.Pins.Find(a.digest)
	if a.home == nobody {
		w := a.claim()
		if a.Fresh || a.home == nobody {
			return w
		}
	}
	w := a.goHome()
	if a.moves {
		a.openPin()
		a.followHeir()
		// The key's other requests show that the backend still has it, whatever became of this one. But a stream must join them or take them along.
		home, listed := p.ByName[a.home]
		if a.cause == FailedAttempt && !a.Stream && listed && a.Upstreams[home].Healthy() && a.use.Member != nobody && !a.use.Alone() {
			a.moves = false
		}
	}
	return w
}

// claim pins a key that this process does not know, unless it turns out to have a pin.
func (a *Attempt) claim() wait {
	p := a.Pool
	until, back := p.Pins.AwaitStore(p.Pin.Hold, a.Arrival())
	if !until.IsZero() {
		return wait{until: until, changed: back}
	}
	a.take(a.place())
	guess := pin.Record{Digest: a.digest, Member: a.to, Flags: pin.Unanswered}
	stored, changed, err := p.Pins.Ask(guess, p.Pin.Hold)
	if err != nil {
		until, back = p.Pins.AwaitStore(p.Pin.Hold, a.Arrival())
	}
	switch {
	case !until.IsZero():
		a.take(balance.NoChoice)
		return wait{until: until, changed: back}
	case err == nil && stored.Member != nobody:
		a.replaceUse(p.Pins.Accept(stored))
		a.Fresh, a.fetched = changed, !changed
	case guess.Member == nobody:
		return wait{}
	default:
		use, changed := p.Pins.Swap(guess)
		a.replaceUse(use)
		a.Fresh = changed
	}
	a.home, a.flags = a.use.Member, a.use.Flags
	if a.Fresh {
		a.madePin = true
		p.Pins.Made.Add(1)
		if earlier := p.Pins.Earlier(a.digest); earlier.Cause == pin.Cleared && earlier.From != a.home {
			a.cleared = earlier.From
		}
	}
	return wait{}
}

func (a *Attempt) replaceUse(use pin.Use) {
	a.use.Release()
	a.use = use
}

// goHome routes a key that has a backend. It changes no pin.
func (a *Attempt) goHome() wait {
	p := a.Pool
	a.take(balance.NoChoice)
	member, listed := p.ByName[a.home]
	if !listed {
		member = ring.None
	}
	if a.visit(member) || a.IsPageLoad && (listed || p.departed(a.home) != nil) && a.moveAtPageLoad(member) {
		return wait{}
	}
	if !listed {
		return a.goToDeparted()
	}
	b, u := p.Backends[member], a.Upstreams[member]
	if _, absent := u.(backend.Absent); absent {
		a.leave(member, LeftPool)
		return wait{}
	}
	if b.Has(backend.Cleared) {
		a.leave(member, pin.Cleared)
		return wait{}
	}
	var r ruling
	switch {
	case !b.Troubled() && a.Tried == nil && u.Healthy():
	case a.flags.Has(pin.Unanswered):
		r.leave = a.judgeGuess(member)
	default:
		r = a.judge(b, u)
	}
	switch {
	case !r.wait.until.IsZero():
	case r.leave != "" && (!a.isStrict() || a.flags.Has(pin.Unanswered)):
		a.leaveTrouble(member, r.leave)
	case r.leave == "" && !u.Full() && a.mayReturn(b, r):
		a.stay(member)
	}
	return r.wait
}

// mayReturn reports whether the request may be sent to its own backend. The ring's own retry goes there only with some hope.
func (a *Attempt) mayReturn(home *backend.Backend, r ruling) bool {
	if !a.step.IsOwn {
		return true
	}
	return a.Budget.MayResend() && (!r.futile || a.failedOn != home)
}

// isStrict holds for a request that fails rather than leave its backend. No other server has what a follow-up names.
func (a *Attempt) isStrict() bool { return a.Pool.Pin.Strict || a.Call.FollowsUp }

// judgeGuess is for a pin whose backend has never answered the key, so that there is no session to wait for.
func (a *Attempt) judgeGuess(member int) pin.Cause {
	b, u := a.Pool.Backends[member], a.Upstreams[member]
	switch {
	case slices.Contains(a.Tried, u.String()), b.Has(backend.Erring), b.Trouble(a.Key.Hash()).User.Failures > 0:
		return FailedAttempt
	case b.Has(backend.Refusing):
		return Refused
	case a.Pool.Checks.Poll(u) == backend.FailsPassiveChecks:
		return PassiveChecks
	case !u.Healthy() || b.Has(backend.Suspect):
		return ActiveChecks
	}
	return ""
}

// leaveTrouble chooses any member but home. If there is none, home is still better than nothing.
func (a *Attempt) leaveTrouble(home int, cause pin.Cause) {
	excluded, u := a.Excluded, a.Upstreams[home]
	a.Excluded = append(slices.Clip(excluded), u.String())
	a.leave(home, cause)
	a.Excluded = excluded
	switch {
	case a.Upstream != nil:
		a.left = a.Pool.Backends[home]
	case u.Healthy() && !u.Full() && a.mayReturn(a.Pool.Backends[home], ruling{futile: true}):
		a.stay(home)
	}
}

func (a *Attempt) goToDeparted() wait {
	d := a.Pool.departed(a.home)
	if d == nil || !a.Pool.lingers(d, time.Now()) || d.Has(backend.Cleared) {
		a.leave(ring.None, LeftPool)
		return wait{}
	}
	r := a.judge(d.Backend, d.Upstream)
	switch {
	case r.leave != "":
		a.leave(ring.None, r.leave)
		a.left = d.Backend
	case r.wait.until.IsZero() && !d.Upstream.Full() && a.mayReturn(d.Backend, r):
		a.stay(ring.None)
		a.Upstream, a.backend, a.to = d.Upstream, d.Backend, a.home
	}
	return r.wait
}

// stay spares the lookup of the owner.
func (a *Attempt) stay(member int) {
	a.take(balance.Choice{Member: member, Owner: ring.None, Outcome: balance.Pinned})
}

// leave chooses another member than home, which is ring.None if it is not in the pool.
func (a *Attempt) leave(home int, cause pin.Cause) {
	a.MovesPin = true
	choice := a.place()
	switch choice.Member {
	case ring.None:
		a.take(choice)
	case home:
		// It is in doubt, and there is no better.
		a.stay(home)
	default:
		if choice.Outcome != balance.Backup {
			choice.Outcome = reasonFor(cause)
		}
		a.take(choice)
		a.moves, a.cause = true, cause
	}
}

// followHeir sends the requests of a key that is moving to one backend, whatever the load would say.
func (a *Attempt) followHeir() {
	if a.use.Member == nobody {
		return
	}
	heir := a.use.Member
	if heir == a.home {
		heir = a.use.Heir(a.to, nobody)
	}
	member, listed := a.Pool.ByName[heir]
	if !listed || a.Pool.Backends[member].Has(backend.Erring) || a.Pool.Balancer.PinObstacle(member, &a.Request.Request) != balance.NoObstacle {
		a.use.Heir(a.to, heir)
		return
	}
	choice := a.Choice
	choice.Member = member
	a.take(choice)
}

// holdPin keeps the key's pin in use until the attempt ends.
func (a *Attempt) holdPin() {
	a.openPin()
	if a.Basis == ByCookie && !a.moves && a.use.Member != a.home {
		a.countBrowser(a.home)
	}
	if a.moves && a.use.Member != nobody {
		a.use.Heir(a.to, nobody)
	}
}

// isOn reports whether a name is one of those of the attempt's backend.
func (a *Attempt) isOn(name pin.Member) bool {
	if member, listed := a.Pool.ByName[name]; listed {
		return a.Pool.Backends[member] == a.backend
	}
	d := a.Pool.departed(name)
	return d != nil && d.Backend == a.backend
}

// answered moves the pin if the attempt has left its backend.
func (a *Attempt) answered() {
	p := a.Pool
	if a.left != nil {
		a.left.ResetClock(a.Key.Hash())
	}
	if !a.moves {
		if a.isOn(a.use.Member) {
			a.use.Answered()
		}
		if a.cleared != nobody {
			a.logMove(a.cleared, pin.Cleared)
		}
		return
	}
	earlier := a.use
	if !a.movePin() {
		return
	}
	p.Pins.Moved.Add(1)
	// A cookie cannot name a backend that has gone, but the table may have counted its user there.
	from := cmp.Or(a.home, earlier.Member)
	p.Pins.ExplainMove(a.digest, from, a.cause)
	a.logMove(from, a.cause)
}

// movePin reports whether this request is the one that has moved it.
func (a *Attempt) movePin() (moved bool) {
	if a.Basis == ByCookie {
		return a.countBrowser(a.to)
	}
	pins := a.Pool.Pins
	move := pin.Record{Digest: a.digest, Member: a.to, From: a.home, Flags: pin.Firm | pin.Moved | a.flags&pin.Learned}
	var use pin.Use
	if present, _ := pins.Peek(a.digest); present.Member == a.to {
		use, _ = pins.Swap(move)
	} else {
		use, moved = pins.SwapEverywhere(move, a.Pool.Pin.Hold)
	}
	a.replaceUse(use)
	return moved
}
