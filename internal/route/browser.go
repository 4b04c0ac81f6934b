package route

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Visitor is what a request's cookies say of its browser.
type Visitor struct {
	// Cookie is the one that decides, under the name that the next is to be set by. A newcomer's has no backend.
	cookie.Cookie
	// home is nobody unless the cookie, or else the table, names a backend.
	home pin.Member
	// returning is set if the browser has had a cookie of this ring, and current if that needs no change.
	returning, current bool
}

// IsNew reports whether the browser has shown no cookie that the ring can follow.
func (v *Visitor) IsNew() bool { return v.home == nobody && v.Backend == "" }

func (p *Pool) indexCookies(departed map[pin.Member]*Departed) map[string]pin.Member {
	if p.Browser == nil {
		return nil
	}
	names := map[string]pin.Member{}
	for name, d := range departed {
		names[p.Browser.BackendField(name.String())] = name
		names[p.Browser.CaddysValue(d.Upstream.String())] = name
	}
	for name := range p.ByName {
		names[p.Browser.BackendField(name.String())] = name
	}
	for _, dial := range p.Table.Dials {
		member, _ := p.Table.MemberAt(dial)
		names[p.Browser.CaddysValue(dial)] = p.Names[member]
	}
	return names
}

// Identify chooses among a request's cookies, which are in the order that Browser.Read gives. host is the Host header.
func (p *Pool) Identify(cookies []cookie.Cookie, host string, now time.Time) Visitor {
	others := slices.IndexFunc(cookies, func(c cookie.Cookie) bool { return !c.Own })
	if others < 0 {
		others = len(cookies)
	}
	own := cookies[:others]
	v := p.recognise(own, now)
	if v.Own && p.byCookie(v.Backend) != nobody {
		v.current = true
		return p.followRenamed(v, cookies[others:])
	}
	if v.IsNew() {
		v = p.recognise(cookies[others:], now)
	}
	name := p.freeName(own, host, now)
	if v.IsNew() && len(own) > 0 && !own[0].Date.IsZero() {
		// Its backend has gone, or else the cookie is that of a Caddy on another port.
		v = Visitor{Cookie: own[0], returning: name == own[0].Name}
	}
	v.Name = name
	return v
}

// followRenamed is for a user who has moved while the cookie had another name, as when a change of the config is undone.
func (p *Pool) followRenamed(v Visitor, others []cookie.Cookie) Visitor {
	for _, c := range others {
		home := p.byCookie(c.Backend)
		// The table tells that from a move in another ring, which has the same backends.
		if c.ID == v.ID && c.Date.After(v.Date) && home != nobody && home != v.home && p.pinOf(p.DigestOf(c.ID)).Member == home {
			v.home, v.current = home, false
			break
		}
	}
	return v
}

// recognise goes by the first cookie that names a backend of the pool, and else by the table.
func (p *Pool) recognise(cookies []cookie.Cookie, now time.Time) Visitor {
	for _, c := range cookies {
		home := p.byCookie(c.Backend)
		if home != nobody && c.ShowsFleet() && c.Date.UnixMilli() > p.Counters.otherCaddy.Load() {
			p.Counters.otherCaddy.Store(c.Date.UnixMilli())
		}
		if home != nobody || c.Own && p.mayBeJoining(c, now) {
			return Visitor{Cookie: c, home: home, returning: c.ID != ""}
		}
	}
	for _, c := range cookies {
		if c.ID == "" {
			continue
		}
		p.Pins.AwaitLoad()
		if home := p.pinOf(p.DigestOf(c.ID)).Member; home != nobody {
			return Visitor{Cookie: c, home: home, returning: true}
		}
	}
	return Visitor{}
}

// freeName returns the name to set for a browser that has no cookie which is this ring's beyond doubt.
func (p *Pool) freeName(own []cookie.Cookie, host string, now time.Time) string {
	b := p.Browser
	name := b.Name
	for _, c := range own {
		if len(c.Name) > len(name) {
			name = c.Name
		}
	}
	switch {
	case name != b.Name:
		return name
	case now.Sub(time.UnixMilli(p.Counters.nameTaken.Load())) < p.Pin.Idle:
		return b.InFront(name)
	case len(own) > 0:
		return b.OnPort(host)
	}
	return name
}

// NameBeside returns the name for the browser's cookie, in a response with the app's own Set-Cookie lines.
func (a *Attempt) NameBeside(lines []string, now time.Time) string {
	b, name := a.Pool.Browser, a.Visitor.Name
	if cookie.Sets(lines, b.Name) {
		a.Pool.Counters.nameTaken.Store(now.UnixMilli())
	}
	for b.DefaultName && cookie.Sets(lines, name) {
		name = b.InFront(name)
	}
	return name
}

// mayBeJoining reports whether the unknown backend of a cookie is worth waiting for. A fleet is reloaded one Caddy at a time.
func (p *Pool) mayBeJoining(c cookie.Cookie, now time.Time) bool {
	return c.Foreign && now.Sub(c.Date) < p.Pin.Hold && p.OtherCaddysSetCookies(now)
}

// OtherCaddysSetCookies reports whether browsers have shown that this Caddy is one of several.
func (p *Pool) OtherCaddysSetCookies(now time.Time) bool {
	return now.Sub(time.UnixMilli(p.Counters.otherCaddy.Load())) < p.Pin.Idle
}

// followCookie routes by the browser source. The table counts the users whose cookie has come back, and knows their streams.
func (a *Attempt) followCookie() wait {
	p, v := a.Pool, &a.Visitor
	if v.home == nobody {
		v.home = p.byCookie(v.Backend)
	}
	a.home = v.home
	if a.home == nobody && v.Backend != "" {
		now := time.Now()
		until := earlier(v.Date, a.Arrival()).Add(p.Pin.Hold)
		if p.mayBeJoining(v.Cookie, now) && now.Before(until) {
			return wait{until: until}
		}
	}
	if a.home == nobody && !v.returning {
		a.placeNewcomer()
		return wait{}
	}
	if v.returning {
		a.digest, a.pinned = p.DigestOf(v.ID), true
	}
	var w wait
	member, listed := p.ByName[a.home]
	if !listed {
		member = ring.None
	}
	if !a.moveIfIdle(member) {
		w = a.goHome()
	}
	a.moves = a.moves && v.returning
	if a.moves {
		a.openPin()
		a.followHeir()
	}
	return w
}

// moveIfIdle moves a user who no longer counts, if home is on its way out or has no share. Elsewhere they may still be logged in.
func (a *Attempt) moveIfIdle(home int) bool {
	p, v := a.Pool, &a.Visitor
	age := a.Arrival().Sub(v.Date)
	if !v.returning || age < p.Pin.Idle || home == ring.None && p.departed(a.home) == nil {
		return false
	}
	if !p.isOutgoing(home) && p.Table.TakesNewKeys(home) {
		return false
	}
	_, left := p.Pins.Lookup(a.digest)
	// The user's last request may have come some time after the cookie's last renewal.
	mayHaveBeenSeen := age < p.Pin.Idle+p.Pin.Idle/cookie.Renewals && p.Pins.Earlier(a.digest).Cause != pin.Lapsed
	return left == 0 && !mayHaveBeenSeen && a.moveIfBetter(home, pin.Lapsed)
}

// countBrowser reports whether the table has changed.
func (a *Attempt) countBrowser(on pin.Member) (changed bool) {
	pins, known := a.Pool.Pins, a.use.Member != nobody
	use, changed := pins.Swap(pin.Record{Digest: a.digest, Member: on, From: pin.AnyMember, Flags: pin.Returning | pin.Firm})
	a.replaceUse(use)
	if changed && !known {
		a.noteReturn()
	}
	if changed && !known && !a.moves {
		pins.Made.Add(1)
	}
	return changed
}

// NeedsCookie reports whether the browser is to get a cookie with this response. Call it once the attempt is answered.
//
// A backend that has failed a newcomer is not its home. But an app that errs may still have begun a session, as it has if it sets a cookie.
func (a *Attempt) NeedsCookie(appSetsCookie bool) bool {
	v := &a.Visitor
	atHome := a.isOn(v.home)
	switch {
	case a.Basis != ByCookie && !v.IsNew() && !atHome:
		return false
	case a.result != backend.Answered && a.Outcome != balance.Pinned && (a.result != backend.ServerError || !appSetsCookie || a.MovesPin):
		return false
	}
	return appSetsCookie || !atHome || !v.current || a.Pool.Browser.Due(v.Cookie, a.Arrival())
}

// GiveCookie returns the name of the backend that the cookie is to have.
func (a *Attempt) GiveCookie() string {
	a.gaveCookie = true
	if !a.Visitor.returning && a.backend != nil {
		a.noteUncounted()
	}
	return a.to.String()
}
