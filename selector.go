package consistentring

import (
	"math/rand/v2"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/state"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Select returns the upstream for a request, or nil if none is available.
func (s *Selection) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	s.generation.Inherit()
	a, vars := attempt{policy: s, request: r}, s.sharedVariables(r)
	a.earlier, _ = vars[attemptVar].(*attempt)
	request := balance.Request{Upstreams: s.static, Dice: rand.Uint64()}
	if failed := a.retried(); failed != nil {
		a.key, request.Tried = failed.key, failed.tried()
		s.ring.CountRetry(failed.outcome)
	} else {
		a.key = s.keys.Read(r)
	}
	request.Key = ring.NewKey(a.key)

	var seats *state.Seats
	if s.static != nil && s.isListed(pool) {
		a.view = s.ring.StaticView()
	} else {
		seats = state.Seat(s.ring, s.poolID(pool, r), pool)
		a.view, request.Upstreams = seats.View, seats.Upstreams
	}
	choice := s.route(&a, &request, pool, w)
	if a.selected == nil && request.Tried != nil {
		// Every available upstream has failed once. Start over, or lb_try_duration could never succeed.
		request.Tried = nil
		choice = s.route(&a, &request, pool, w)
	}
	if seats != nil {
		seats.Release()
	}

	a.owner, a.outcome, a.retries = int32(choice.Owner), choice.Outcome, request.Tried != nil
	// A fallback that is a ring too has published its own attempt meanwhile.
	if a.owner == ring.None {
		a.earlier, _ = vars[attemptVar].(*attempt)
	}
	a.publish(vars)
	s.ring.Count(a.view, &request, choice)
	return a.selected
}

// route sets the attempt's upstream, from the ring or else from the fallback.
func (s *Selection) route(a *attempt, request *balance.Request, pool reverseproxy.UpstreamPool, w http.ResponseWriter) balance.Choice {
	choice := balance.Choice{Member: ring.None, Owner: ring.None, Outcome: balance.Keyless}
	switch {
	case a.key == "":
		a.selected = s.fallBack(a, request.Tried, pool, w)
	case len(pool) == 0:
		choice.Outcome = balance.Unavailable
	case a.view.Balancer == nil:
		choice.Outcome = balance.BadPool
		a.selected = s.fallBack(a, request.Tried, pool, w)
	default:
		if choice = a.view.Balancer.Pick(request); choice.Member != ring.None {
			a.selected = request.Upstreams[choice.Member].(*reverseproxy.Upstream)
		}
	}
	return choice
}
