package browser

import (
	"context"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session"
)

// visitor is what a request's cookies say of its browser.
type visitor struct {
	// Cookie is the one that decides, under the name that the next is to be set by. A newcomer's has no backend.
	cookie.Cookie
	// home is session.Nobody unless the cookie, or else the table of pins, names a backend.
	home pin.Member
	// returning is set if the browser has had a cookie of this ring, and current if that needs no change.
	returning, current bool
}

// isNew reports whether the browser has shown no cookie that the ring can follow.
func (v *visitor) isNew() bool { return v.home == session.Nobody && v.Backend == "" }

// identify chooses among a request's cookies, which are in the order that cookie.Browser.Read gives. host is the Host header.
func (p *pool) identify(cookies []cookie.Cookie, host string, now time.Time) visitor {
	ownCount := slices.IndexFunc(cookies, func(c cookie.Cookie) bool { return !c.Own })
	if ownCount < 0 {
		ownCount = len(cookies)
	}
	own, others := cookies[:ownCount], cookies[ownCount:]
	v := p.recognise(own, now)
	if v.Own && p.backendNamedBy(v.Backend) != session.Nobody {
		v.current = true
		return p.followRenamed(v, others)
	}
	if v.isNew() {
		v = p.recognise(others, now)
	}
	name := p.freeName(own, host, now)
	if v.Own && v.Date.IsZero() && v.home != session.Nobody && v.ID != "" {
		// The table knows the user, so the cookie is this ring's own, from before a new secret.
		name = v.Name
	}
	if v.isNew() && len(own) > 0 && !own[0].Date.IsZero() {
		// Its backend has gone, or else the cookie is that of a Caddy on another port.
		v = visitor{Cookie: own[0], returning: name == own[0].Name}
	}
	v.Name = name
	return v
}

// awaitUnknownBackend has DNS asked before a user is taken for one whose backend has gone: another Caddy may have found it first.
// It reports whether it has waited.
func (p *pool) awaitUnknownBackend(ctx context.Context, cookies []cookie.Cookie, now time.Time) bool {
	if p.Directory == nil || len(cookies) == 0 {
		return false
	}
	c := cookies[0]
	if !c.Own || c.Date.IsZero() || p.backendNamedBy(c.Backend) != session.Nobody {
		return false
	}
	// A look-up from before the cookie says nothing about its backend. The margin is for the other Caddy's clock.
	since := backend.Earlier(now, c.Date.Add(discovery.Gap))
	return route.AwaitLookUp(ctx, p.Directory, backend.Later(since, now.Add(-discovery.Gap)))
}

// followRenamed is for a user who has moved while the cookie had another name, as when a change of the config is undone.
func (p *pool) followRenamed(v visitor, others []cookie.Cookie) visitor {
	for _, c := range others {
		home := p.backendNamedBy(c.Backend)
		isLaterMove := c.ID == v.ID && c.Date.After(v.Date) && home != session.Nobody && home != v.home
		// The table tells that from a move in another ring, which has the same backends.
		if isLaterMove && p.FindPin(p.DigestOf(c.ID), 0).Member == home {
			v.home = home
			v.current = false
			break
		}
	}
	return v
}

// recognise goes by the first cookie that names a backend of the pool, and else by the table.
func (p *pool) recognise(cookies []cookie.Cookie, now time.Time) visitor {
	otherCaddy := &p.feature.seen.otherCaddy
	for _, c := range cookies {
		home := p.backendNamedBy(c.Backend)
		if home != session.Nobody && c.ShowsFleet() && c.Date.UnixMilli() > otherCaddy.Load() {
			otherCaddy.Store(c.Date.UnixMilli())
		}
		if home != session.Nobody || c.Own && p.mayBeJoining(c, now) {
			return visitor{Cookie: c, home: home, returning: c.ID != ""}
		}
	}
	for _, c := range cookies {
		if c.ID == "" {
			continue
		}
		p.Sessions.Pins.AwaitLoad()
		if home := p.FindPin(p.DigestOf(c.ID), 0).Member; home != session.Nobody {
			return visitor{Cookie: c, home: home, returning: true}
		}
	}
	return visitor{}
}

// freeName returns the name to set for a browser that has no cookie which is this ring's beyond doubt.
func (p *pool) freeName(own []cookie.Cookie, host string, now time.Time) string {
	b := p.feature.cookie
	name := b.Name
	for _, c := range own {
		if len(c.Name) > len(name) {
			name = c.Name
		}
	}
	switch {
	case name != b.Name:
		return name
	case now.Sub(time.UnixMilli(p.feature.seen.nameTaken.Load())) < p.Sessions.Idle:
		return b.InFront(name)
	case len(own) > 0:
		return b.OnPort(host)
	}
	return name
}

// mayBeJoining reports whether the unknown backend of a cookie is worth waiting for. A fleet is reloaded one Caddy at a time.
func (p *pool) mayBeJoining(c cookie.Cookie, now time.Time) bool {
	return c.Foreign && now.Sub(c.Date) < p.Sessions.Hold && p.feature.otherCaddysSetCookies(now)
}
