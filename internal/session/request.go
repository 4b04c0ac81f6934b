package session

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Homes knows which backend has a user's session. That is the table of pins, unless another feature takes its place.
type Homes interface {
	// Route routes a visit, or returns what it has to wait for first.
	Route(*Visit) Wait
	// Begin is called before a visit with a pin is sent.
	Begin(*Visit)
	// Move records that the user is now on the visit's backend. It reports whether this request is the one that has moved them.
	Move(*Visit) bool
}

// Request is one request in a ring with pins. It is its route.Router, and observes its response.
type Request struct {
	Exchange *proxy.Exchange
	// Homes may be replaced before the request is routed.
	Homes Homes
	// MadePin is set if this try or an earlier one has made the key's pin.
	MadePin bool

	feature *Feature
	// unpinned routes the request if it has no key that can be pinned.
	unpinned route.Router
	// rules says where the response may have an id.
	rules []*source.Rule
	// visit is that of the latest try.
	visit *Visit
	// arrived is set when it is first needed.
	arrived time.Time
	// givenUp is the backend that the request has been ruled to leave.
	givenUp *backend.Backend
	// isPageLoad is set only under "move page_load".
	isPageLoad bool
	// ranClock is set once the request has counted against its user, and renewedKeys once it has counted as a use of its keys.
	ranClock, renewedKeys bool
	// wasSentOnReturn is set once it has been sent again because its backend had just come back.
	wasSentOnReturn bool
}

// Reader returns the Reader of a ring that has pins.
func (f *Feature) Reader(next proxy.Reader) proxy.Reader {
	return func(e *proxy.Exchange, given source.Given) { f.Join(e, given, next) }
}

// Join has the next Reader find the key, and takes part in the request from there on.
func (f *Feature) Join(e *proxy.Exchange, given source.Given, next proxy.Reader) *Request {
	r := &Request{Exchange: e, Homes: pinTable{}, feature: f}
	// This also asks the backend not to compress a body that has to be read.
	r.rules = f.learner.RulesFor(e.HTTP)
	r.isPageLoad = f.MoveOnPageLoad && e.IsGet && source.IsPageLoad(e.Header)
	given.Issuer = r
	next(e, given)

	plan := e.EditPlan()
	r.unpinned = plan.Router
	plan.Router = r
	if f.Fewest {
		plan.Picker = fewestPins{}
	}
	hooks := e.EditHooks()
	hooks.Observers = append(hooks.Observers, r)
	hooks.Describers = append(hooks.Describers, r)
	return r
}

// HasIssued implements source.Issuer. The answer decides the request's key, so a shared store gets as long as it has for that key's pin.
func (r *Request) HasIssued(id string) bool {
	view := r.Exchange.Host.View()
	if view == nil {
		return false
	}
	defer view.Release()
	p := Of(view.Pool)
	return p.FindPin(p.DigestOf(id), p.Sessions.Hold).Has(pin.Learned)
}

// Arrival returns when the request came. It reads the clock only for a request that needs it, and once.
func (r *Request) Arrival() time.Time {
	if r.arrived.IsZero() {
		r.arrived = time.Now()
	}
	return r.arrived
}

// VisitOf returns the sessions' side of one of the request's tries.
func (r *Request) VisitOf(t *route.Try) *Visit {
	if r.visit == nil || r.visit.Try != t {
		r.visit = &Visit{Try: t, request: r}
	}
	return r.visit
}

// Route implements route.Router.
func (r *Request) Route(t *route.Try) {
	if t.Keyless || t.KeyIsShared {
		r.routeUnpinned(r.VisitOf(t))
		if !t.HasFallback {
			countPlacement(t, t.Choice)
		}
		return
	}
	isFirstPass := r.visit == nil || r.visit.Try != t
	v := r.VisitOf(t)
	if isFirstPass {
		t.Hold(v)
	}
	r.routePinned(v)
	// Caddy may give up before it sends the request, so the pin is taken again then.
	v.UsePin(pin.Use{})
	t.AtHome = t.Outcome == balance.Pinned && !v.flags.Has(pin.Unanswered)
	t.LogsOwnMove = v.fate() == moved
	r.renewKeys(v)
}

// routePinned waits for as long as the rules say, and routes the request afresh after each wait.
func (r *Request) routePinned(v *Visit) {
	defer v.countAsWaitingFor(nil)
	for v.Context.Err() == nil {
		v.Take(balance.NoChoice)
		v.opening = Wait{}
		wait := r.Homes.Route(v)
		if wait.Until.IsZero() && v.Upstream == nil {
			wait = v.opening
		}
		if wait.Until.IsZero() || !r.await(v, wait) {
			return
		}
		v.FollowReloads()
	}
	v.Take(balance.NoChoice)
}

// routeUnpinned is for a request with no key that could be pinned. One without any key may be about to begin a session, and so is a new user.
func (r *Request) routeUnpinned(v *Visit) {
	defer v.countAsWaitingFor(nil)
	for !v.KeyIsShared {
		if v.MayPlace() {
			r.unpinned.Route(v.Try)
			// Another request may just have found the last open backend refusing.
			if v.HasFallback || v.MayPlace() {
				return
			}
			v.Take(balance.NoChoice)
		}
		if !r.await(v, v.opening) {
			break
		}
		v.FollowReloads()
	}
	r.unpinned.Route(v.Try)
}

// Wait is what a request waits for before it is routed again. The zero value is no wait.
type Wait struct {
	Until time.Time
	// changed and backend may be nil.
	changed <-chan struct{}
	backend *backend.Backend
	// isForAny is set if any backend would do. That is what lb_try_duration is for, so the wait counts towards it.
	isForAny bool
}

// await reports whether the request could wait. It may wait for the store and then for its backend, and no change of pools can make that longer.
func (r *Request) await(v *Visit, w Wait) bool {
	p := Of(v.Pool)
	if p.Exiting() || time.Since(r.Arrival()) > 2*p.Sessions.Hold+time.Second {
		return false
	}
	// A pin must not lapse during the wait.
	v.OpenPin()
	v.countAsWaitingFor(w.backend)
	began := time.Now()
	couldWait := v.Wait(w.Until, w.changed, p.Replaced())
	if !w.isForAny {
		v.Budget().Extend(time.Since(began))
	}
	return couldWait
}

// countAsWaitingFor counts the visit on a backend, or on none. The count lasts from one wait to the next,
// since all of a backend's requests wake together, and status and the port checks would find none waiting.
func (v *Visit) countAsWaitingFor(b *backend.Backend) {
	if b == v.awaited {
		return
	}
	if v.awaited != nil {
		v.awaited.CountWaiting(-1)
	}
	if b != nil {
		b.CountWaiting(1)
	}
	v.awaited = b
}

// Next implements route.Router. Any wait is left to the next Route.
func (r *Request) Next(t *route.Try, f route.Failure) route.Step {
	v := r.VisitOf(t)
	if !t.AtHome {
		f.AnyWillDo = f.AnyWillDo || v.flags.Has(pin.Unanswered)
		if r.waitsForOpening(v, f) {
			return route.Step{To: route.Again, IsHold: f.Result == backend.Refused}
		}
		return r.unpinned.Next(t, f)
	}
	if f.Throttled {
		return route.Step{To: route.Done}
	}
	if f.Result == backend.ConnectionLost {
		t.AwaitPortCheck()
	}
	// A request that was refused has not been sent, so waiting for its backend is no retry.
	isHeld := f.Result == backend.Refused && Of(t.Pool).Sessions.Hold > 0
	mayRepeat := f.Repeatable && t.Budget().MayDial() && (isHeld || t.Budget().HasRetry())
	if f.Result == backend.GatewayError && mayRepeat {
		t.AwaitVerdict()
	}
	to := r.nextAtHome(v, f, mayRepeat)
	return route.Step{To: to, IsHold: isHeld && to != route.Done}
}

// waitsForOpening reports whether a request with no home has just found the last backend that takes new users refusing.
func (r *Request) waitsForOpening(v *Visit, f route.Failure) bool {
	budget := v.Budget()
	mayRepeat := f.Result == backend.Refused && budget.MayDial() || f.Result == backend.ConnectionLost && budget.MayResend() && budget.HasRetry()
	if !f.Repeatable || !mayRepeat || v.KeyIsShared || !Of(v.Pool).holdsNewUsers() {
		return false
	}
	if f.Result == backend.ConnectionLost && !v.AwaitPortCheck() {
		return false
	}
	// The try itself keeps its target, for the counts.
	request := *v.Request
	request.Trial = nil
	next := &Visit{Try: &route.Try{Request: &request}, request: r}
	latest := v.Pool.Latest()
	next.Use(latest, latest.Upstreams())
	return !next.MayPlace() || next.Trial != nil
}

// nextAtHome is for a request that its user's own backend has failed.
func (r *Request) nextAtHome(v *Visit, f route.Failure, mayRepeat bool) route.Direction {
	// A reload may have come, and a drain or a removal with it.
	p := Of(v.Pool.Latest())
	verdict := ruling{leave: LeftPool}
	if p.IsNameOf(v.Home, v.Backend) && !v.Backend.Has(backend.Cleared) {
		verdict = v.judge(p, v.Backend, v.Upstream)
	}
	switch {
	case verdict.leave == LeftPool, verdict.leave != "" && !v.isStrict(p):
		if mayRepeat && v.HasAlternative(p.Pool) {
			r.givenUp = v.Backend
			return route.Elsewhere
		}
		if f.Result != backend.Refused {
			v.Backend.SendAway(v.Key.Hash())
		}
		return route.Done
	case verdict.leave != "", verdict.futile, !mayRepeat:
		return route.Done
	case !verdict.wait.Until.IsZero():
		return route.Again
	case f.Result == backend.GatewayError:
		return r.againIfJustBack(v)
	case f.Result == backend.Refused && p.VariesByRequest(v.Upstream.String()):
		return route.Done
	case f.Result == backend.ConnectionLost && (!v.Budget().MayResend() || f.TimedOut || f.CaddyRetries):
		return route.Done
	}
	return route.Again
}

// justBack is how long before a failure a backend's return still explains that failure.
const justBack = time.Second

// againIfJustBack sends a request once more that has failed in the last moment of its backend's trouble.
func (r *Request) againIfJustBack(v *Visit) route.Direction {
	acquittedAt := v.Backend.Trouble(0).AcquittedAt
	if r.wasSentOnReturn || acquittedAt.Before(v.History().FailedAt.Add(-justBack)) {
		return route.Done
	}
	r.wasSentOnReturn = true
	return route.Again
}

// Placeholder implements proxy.Describer.
func (r *Request) Placeholder(name string) string {
	if name != "pin" {
		return ""
	}
	return string(r.VisitOf(r.Exchange.Try).fate())
}

// fewestPins is the route.Picker of "place fewest".
type fewestPins struct{}

func (fewestPins) Pick(t *route.Try) balance.Choice {
	p := t.Pool
	return p.Balancer.PickCheapest(t.Placing(), balance.Fewest, func(member int, _ bool) float64 {
		return float64(p.Backends[member].Pins.Load()) / p.Balancer.Weights[member]
	})
}

// countPlacement spreads a burst of newcomers under "place fewest", until the pins are next counted.
func countPlacement(t *route.Try, choice balance.Choice) {
	if choice.Member != ring.None && Of(t.Pool).Sessions.Fewest && !t.DryRun {
		t.Pool.Backends[choice.Member].Pins.Add(1)
	}
}
