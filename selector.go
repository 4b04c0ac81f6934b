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
	p := s.passOf(r)
	if s.static != nil && s.isListed(pool) {
		p.view = s.ring.StaticView()
		return s.route(p, pool, s.static, w)
	}
	seats := state.Seat(s.ring, s.poolID(pool, r), pool)
	defer seats.Release()
	p.view = seats.View
	return s.route(p, pool, seats.Upstreams, w)
}

// route takes the pool both as Caddy gave it and in the order of the view's members.
func (s *Selection) route(p *pass, pool reverseproxy.UpstreamPool, members []balance.Upstream, w http.ResponseWriter) *reverseproxy.Upstream {
	dice := rand.Uint64()
	p.selected, p.owner = nil, ring.None
	switch {
	case p.key.Text() == "":
		p.outcome = balance.Keyless
		p.selected = s.fallBack(p, pool, w)
	case len(pool) == 0:
		p.outcome = balance.Unavailable
	case p.view.Balancer == nil:
		p.outcome = balance.BadPool
		p.selected = s.fallBack(p, pool, w)
	default:
		request := balance.Request{Key: p.key, Upstreams: members, Tried: p.triedSoFar(), Dice: dice}
		choice := p.view.Balancer.Pick(&request)
		if p.owner, p.outcome = int32(choice.Owner), choice.Outcome; choice.Member != ring.None {
			p.selected = members[choice.Member].(*reverseproxy.Upstream)
		}
		if choice.Outcome.Reassigned() {
			s.ring.CountReassignment(p.view, &request, choice)
			return p.selected
		}
	}
	if p.selected == nil && p.tried != nil {
		// Every available upstream has failed once. Start over, or lb_try_duration could never succeed.
		p.tried = nil
		return s.route(p, pool, members, w)
	}
	s.ring.Count(p.outcome, dice)
	return p.selected
}
