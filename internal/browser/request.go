package browser

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

var cookieLeftOut = cluster.NewWarning("clients send the app's cookie back without the ring's, so they are placed afresh and lose their sessions; " +
	`if a proxy or CDN in front filters cookies, let the ring's through. For clients that keep only the app's, add "key cookie NAME" after browser`)

// request is one request in a ring with the browser source. If that source decides, it is the request's session.Homes.
type request struct {
	*proxy.Exchange
	session *session.Request
	visitor visitor
	// byCookie is set unless another source has given the key.
	byCookie bool
	// record has the attributes of the browser's cookie.
	record string
	// cookieLines has the Set-Cookie lines that the ring has put on the client's header.
	cookieLines []string
}

// Reader returns the Reader of a ring with the browser source. It takes the place of the sessions' own.
func (f *Feature) Reader(next proxy.Reader) proxy.Reader {
	return func(e *proxy.Exchange, given source.Given) {
		// An earlier ring may have hidden a cookie that this one shares.
		earlier := guardedCookiesOf(e.Context)
		earlier.reveal(e.Header)
		defer earlier.removeFrom(e.Header)

		r := &request{Exchange: e}
		now := time.Now()
		cookies := f.cookie.Read(make([]cookie.Cookie, 0, 2), e.Header, e.HostHeader, now)
		r.identify(f, cookies, now)
		if !r.visitor.isNew() {
			given.BrowserID = r.visitor.ID
		}
		r.session = f.sessions.Join(e, given, next)
		if e.Keyless {
			e.SetKey(r.visitor.ID, f.source)
		}
		r.byCookie = e.KeySource == f.source
		if r.byCookie {
			r.session.Homes = r
		}
		if len(cookies) > 0 {
			// A cache behind the ring stores nothing for a request with a cookie.
			r.record = cookie.Remove(e.Header, r.visitor.Name)
		} else if r.byCookie && f.cookie.WasLeftOut(e.Header) {
			e.Ring.Revision.Note(cookieLeftOut)
		}
		hooks := e.EditHooks()
		hooks.Observers = append(hooks.Observers, r)
	}
}

// identify finds the visitor. Which cookie decides depends on the backends that there are.
func (r *request) identify(f *Feature, cookies []cookie.Cookie, now time.Time) {
	r.visitor.Name = f.cookie.Name
	view := r.Host.View()
	if view != nil && poolOf(view.Pool).awaitUnknownBackend(r.Context, cookies, now) {
		view.Release()
		view = r.Host.View()
	}
	if view != nil {
		r.visitor = poolOf(view.Pool).identify(cookies, r.HostHeader, now)
		view.Release()
	}
	if r.visitor.ID == "" {
		r.visitor.ID = cookie.NewID()
	}
}

// Route implements session.Homes.
func (r *request) Route(v *session.Visit) session.Wait {
	p, visitor := poolOf(v.Pool), &r.visitor
	if visitor.home == session.Nobody {
		visitor.home = p.backendNamedBy(visitor.Backend)
	}
	v.Home = visitor.home
	if v.Home == session.Nobody && visitor.Backend != "" {
		now := time.Now()
		until := backend.Earlier(visitor.Date, r.session.Arrival()).Add(p.Sessions.Hold)
		if p.mayBeJoining(visitor.Cookie, now) && now.Before(until) {
			return session.Wait{Until: until}
		}
	}
	if v.TryOut() {
		return session.Wait{}
	}
	if v.Home == session.Nobody && !visitor.returning {
		r.placeNewcomer(v)
		return session.Wait{}
	}
	if visitor.returning {
		v.Digest = p.DigestOf(visitor.ID)
		v.HasPin = true
	}
	var wait session.Wait
	if !r.moveIfIdle(v) {
		wait = v.GoHome()
	}
	v.Moves = v.Moves && visitor.returning
	if v.Moves {
		v.FollowHeir()
	}
	return wait
}

// moveIfIdle moves a user who no longer counts, if their backend is on its way out or has no share.
// On any other they may still be logged in. It reports whether it has moved them.
func (r *request) moveIfIdle(v *session.Visit) bool {
	p := session.Of(v.Pool)
	idle, pins := p.Sessions.Idle, p.Sessions.Pins
	age := r.session.Arrival().Sub(r.visitor.Date)
	if !r.visitor.returning || !p.Has(v.Home) {
		return false
	}
	home := p.MemberNamed(v.Home)
	// A drain that has moved the backend's users has ended the sessions of the idle ones too.
	wasEmptied := home != ring.None && r.visitor.Date.UnixMilli() < p.Backends[home].EmptiedAt.Load() && !p.IsOutgoing(home)
	if age < idle && !wasEmptied {
		return false
	}
	if !p.IsOutgoing(home) && p.Table.TakesNewKeys(home) {
		return false
	}
	_, left := pins.Lookup(v.Digest)
	// The user's last request may have come some time after the cookie's last renewal.
	mayHaveBeenSeen := !wasEmptied && age < idle+idle/cookie.Renewals && pins.Earlier(v.Digest).Cause != pin.Lapsed
	return left == 0 && !mayHaveBeenSeen && v.MoveIfBetter(home, pin.Lapsed)
}

// Begin implements session.Homes. It counts the user on the backend that their cookie names.
func (r *request) Begin(v *session.Visit) {
	switch {
	case v.Moves:
	case v.Pin.Member != v.Home:
		r.countOn(v, v.Home)
	default:
		// Another site may have moved the user, by a cookie that the two share.
		v.Pin.Settle(session.Of(v.Pool).Sessions.Pins.Party)
	}
}

// Move implements session.Homes.
func (r *request) Move(v *session.Visit) bool { return r.countOn(v, v.To()) }

// countOn has the table count the user on a backend, and reports whether that is news to it.
func (r *request) countOn(v *session.Visit, backend pin.Member) (changed bool) {
	pins := session.Of(v.Pool).Sessions.Pins
	wasCounted := v.Pin.Member != session.Nobody
	use, changed := pins.Swap(pin.Record{Digest: v.Digest, Member: backend, From: pin.AnyMember, Flags: pin.Returning | pin.Firm})
	use.Settle(pins.Party)
	v.UsePin(use)
	if !changed || wasCounted {
		return changed
	}
	r.noteReturn(poolOf(v.Pool))
	if !v.Moves {
		pins.Made.Add(1)
	}
	return true
}

// noteReturn is called when the table counts a browser that it did not know.
func (r *request) noteReturn(p *pool) {
	if time.Since(r.visitor.Date) > p.Sessions.Idle || r.visitor.Foreign {
		return
	}
	r.noteGroupsReturn()
	if member := p.MemberNamed(r.visitor.home); member != ring.None {
		p.uncounted[member].remove(r.Key.Hash(), func() { p.Sessions.Pins.Retire(p.standIn(r.visitor.home).Digest) })
	}
}
