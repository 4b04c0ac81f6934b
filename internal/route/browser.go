package route

import (
	"net/http"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

func (p *Pool) indexCookies() {
	p.byCookie = map[string]pin.Member{}
	for name, d := range p.departed {
		p.byCookie[p.Browser.BackendField(name.String())] = name
		p.byCookie[p.Browser.CaddysValue(d.Upstream.String())] = name
	}
	for name := range p.ByName {
		p.byCookie[p.Browser.BackendField(name.String())] = name
	}
	for _, dial := range p.Table.Dials {
		member, _ := p.Table.MemberAt(dial)
		p.byCookie[p.Browser.CaddysValue(dial)] = p.Names[member]
	}
}

// followCookie routes by the browser source. The table decides nothing: it counts the users whose cookie has come back, and knows their streams.
func (a *Attempt) followCookie() wait {
	p, c := a.Pool, a.Cookie
	returning := !c.Date.IsZero()
	a.home = p.byCookie[c.Backend]
	if a.home == nobody && !returning {
		a.madePin = true
		a.take(a.place())
		return wait{}
	}
	if c.ShowsFleet() && c.Date.UnixMilli() > p.Counters.otherCaddy.Load() {
		p.Counters.otherCaddy.Store(c.Date.UnixMilli())
	}
	// A fleet is reloaded one Caddy at a time, so the backend may be about to join this one too.
	if a.home == nobody && c.Foreign && time.Since(c.Date) < p.Pin.Hold && time.Since(a.arrival()) < p.Pin.Hold {
		return wait{until: time.Now().Add(p.Pin.Hold - max(time.Since(c.Date), time.Since(a.arrival())))}
	}
	if returning {
		a.digest, a.pinned = pin.DigestOf(p.ID, c.ID), true
	}
	var w wait
	if member, listed := p.ByName[a.home]; listed && p.Backends[member].Has(backend.Cleared) {
		a.leave(member, pin.Cleared)
	} else {
		w = a.goHome()
	}
	a.moves = a.moves && returning
	if a.moves {
		a.openPin()
		a.followHeir()
	}
	return w
}

// countBrowser reports whether the table has changed.
func (a *Attempt) countBrowser(on pin.Member) (changed bool) {
	pins, known := a.Pool.Pins, a.use.Member != nobody
	use, changed := pins.Swap(pin.Record{Digest: a.digest, Member: on, From: pin.AnyMember, Flags: pin.Returning | pin.Firm})
	a.replaceUse(use)
	if changed && !known && !a.moves {
		pins.Made.Add(1)
	}
	return changed
}

// MakesHome reports whether the response lets a cookie name the attempt's backend. A backend that has failed a
// newcomer is not its home. But an app that errs may still have begun a session, as it has if it sets a cookie.
func (a *Attempt) MakesHome(appSetsCookie bool) bool {
	return a.result == backend.Answered || a.Outcome == balance.Pinned || a.result == backend.Erred && appSetsCookie && !a.MovesPin
}

// SetCookie gives a browser its cookie if it has none, has moved, or has one that is due to be renewed.
// Call it once the attempt is answered, so that a cookie never names a backend that has not.
func (a *Attempt) SetCookie(response http.Header, secure bool) {
	b, now := a.Pool.Browser, time.Now()
	if !a.isOn(a.Pool.byCookie[a.Cookie.Backend]) || b.Due(a.Cookie, now) {
		b.Set(response, a.Cookie.ID, a.to.String(), secure, now)
	}
}

// OtherCaddysSetCookies reports whether browsers have shown that this Caddy is one of several.
func (p *Pool) OtherCaddysSetCookies(now time.Time) bool {
	return now.Sub(time.UnixMilli(p.Counters.otherCaddy.Load())) < p.Pin.Idle
}

// lookUpCookie gives no id if the value is not a cookie's.
func (p *Pool) lookUpCookie(value string) (id string, member pin.Member, left time.Duration) {
	c, valid := p.Browser.Parse(value, time.Now())
	if !valid {
		return "", nobody, 0
	}
	return c.ID, p.byCookie[c.Backend], p.Pin.Idle - time.Since(c.Date)
}
