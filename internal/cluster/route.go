package cluster

import (
	"context"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/affinity"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Basis is what a request is routed by.
type Basis uint8

// The bases.
const (
	ByKey Basis = iota
	ByCookie
	ByPrompt
	ByChance
)

// Request is one attempt to route a request.
type Request struct {
	balance.Request
	Context context.Context
	Basis   Basis
	Cookie  affinity.Cookie
	// Prompt is nil unless the ring has that source and the request has one, whichever source decides.
	Prompt *prompt.Prompt
	// Visit is nil until the attempt has something to give back at its end.
	Visit *Visit
}

// Route is the result of an attempt.
type Route struct {
	balance.Choice
	// Picker is the one that the choice is from, which after a wait may be a later one than the view's.
	Picker *Picker
	// Upstream is nil if there is none. For a member that lingers it is set without the choice's member.
	Upstream balance.Upstream
	Pin      affinity.Fate
}

// Route chooses a member.
func (v *View) Route(r *Request) Route {
	route := Route{Picker: v.Picker}
	switch {
	case r.Basis == ByPrompt:
		route.Choice = prompt.Pick(v.Balancer, v.servers, r.Prompt, &r.Request)
	case v.pins == nil:
		route.Choice = v.Balancer.Pick(&r.Request)
	case r.Basis == ByChance:
		route.Choice = v.pins.Place(&r.Request)
	default:
		return v.routePinned(r)
	}
	if r.Basis == ByChance {
		route.Outcome = balance.Keyless
	}
	return route.to(r)
}

func (route Route) to(r *Request) Route {
	if route.Member != ring.None {
		route.Upstream = r.Upstreams[route.Member]
	}
	return route
}

func (p *Picker) routePinned(r *Request) Route {
	if r.Visit == nil {
		r.Visit = new(Visit)
	}
	stay, replaced := &r.Visit.stay, p.replaced
	if len(r.Tried) > 0 {
		stay.FailedAt = time.Now()
	}
	// A request waits for the store and then for its member, and no change of pools can make that longer.
	for limit := (time.Time{}); r.Context.Err() == nil; {
		var d affinity.Decision
		if r.Basis == ByCookie {
			d = stay.DecideByCookie(p.pins, r.Cookie, &r.Request)
		} else {
			d = stay.Decide(p.pins, &r.Request)
		}
		if d.Waits() && limit.IsZero() {
			limit = time.Now().Add(2*p.pins.Hold + time.Second)
		}
		if !d.Waits() || p.revision.Exiting() || time.Now().After(limit) {
			route := Route{Choice: d.Choice, Picker: p, Pin: stay.Fate()}.to(r)
			if d.Departed != nil {
				route.Upstream = d.Departed.Upstream
			}
			return route
		}
		d.Wait.Block(r.Context, replaced)
		select {
		case <-replaced:
			// The checks of a config that has been replaced say nothing new.
			if replaced = nil; p.successor() != nil {
				p = p.successor()
				r.Upstreams, replaced = *p.upstreams.Load(), p.replaced
			}
		default:
		}
	}
	// The client has gone, and the pool in hand may be only a part. Caddy sends nothing, and given any member it logs no error.
	route := Route{Choice: p.Balancer.Pick(&r.Request), Picker: p}.to(r)
	route.Outcome = balance.Unavailable
	return route
}

func (p *Picker) successor() *Picker {
	if next := p.pool.picker.Load(); next != nil && next != p && next.pins != nil && next.Table.Ring != nil && (next.pins.Browser == nil) == (p.pins.Browser == nil) {
		return next
	}
	return nil
}

// Pinned reports whether the ring has pins.
func (p *Picker) Pinned() bool { return p.pins != nil }
