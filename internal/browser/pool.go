package browser

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// pool is a snapshot of a ring's backends, with the names that cookies know them by.
type pool struct {
	*session.Pool
	feature *Feature
	// uncounted is in the table's order.
	uncounted []*uncounted
	index     atomic.Pointer[cookieIndex]
}

// cookieIndex finds the backend that a cookie names. It is immutable, and holds for one set of departures.
type cookieIndex struct {
	departures *session.Departures
	backends   map[string]pin.Member
}

func poolOf(p *route.Pool) *pool { return route.PartOf[*pool](p) }

// Follow implements route.Feature.
func (f *Feature) Follow(next *route.Pool, _ []*route.Pool) route.Part {
	p := &pool{Pool: session.Of(next), feature: f}
	for _, name := range p.Names {
		p.uncounted = append(p.uncounted, p.uncountedOf(name))
	}
	return p
}

// Round implements route.Part.
func (*pool) Round(time.Time) (busy bool) { return false }

// backendNamedBy returns the backend that a cookie's field names, or session.Nobody.
func (p *pool) backendNamedBy(field string) pin.Member {
	index := p.index.Load()
	if index == nil || index.departures != p.Departures() {
		index = p.newIndex()
		p.index.Store(index)
	}
	return index.backends[field]
}

func (p *pool) newIndex() *cookieIndex {
	c := p.feature.cookie
	index := &cookieIndex{departures: p.Departures(), backends: map[string]pin.Member{}}
	for name, d := range *index.departures {
		index.backends[c.BackendField(name.String())] = name
		index.backends[c.CaddysValue(d.Upstream.String())] = name
	}
	for name := range p.ByName {
		index.backends[c.BackendField(name.String())] = name
	}
	for _, dial := range p.Table.Dials {
		member, _ := p.Table.MemberAt(dial)
		index.backends[c.CaddysValue(dial)] = p.Names[member]
	}
	return index
}

// LookUp implements cluster.Users. It takes a browser's cookie, alone or among others, as well as a key.
func (f *Feature) LookUp(snapshot *route.Pool, text string, found *report.Lookup) (ring.Key, *route.Try) {
	p := poolOf(snapshot)
	var c cookie.Cookie
	header := http.Header{"Cookie": {text, f.cookie.Name + "=" + text}}
	if cookies := f.cookie.Read(nil, header, "", time.Now()); len(cookies) > 0 {
		namesBackend := func(c cookie.Cookie) bool { return p.backendNamedBy(c.Backend) != session.Nobody }
		c = cookies[max(slices.IndexFunc(cookies, namesBackend), 0)]
	}
	id := cmp.Or(c.ID, text)
	home, left := f.sessions.Pins.Lookup(p.DigestOf(id))
	if named := p.backendNamedBy(c.Backend); named != session.Nobody {
		home = named
		left = max(left, f.sessions.Idle-time.Since(c.Date))
	}
	key, preview := p.DescribePin(id, home, left, found)
	switch {
	case found.Pin != "" || found.Earlier != nil:
		return key, preview
	case !f.isOnlySource:
		return f.sessions.LookUp(snapshot, id, found)
	case id == text:
		found.Unknown = fmt.Sprintf("that is no cookie of the ring; give the value of %s, or a key_hash from the log", f.cookie.Name)
	default:
		found.Unknown = "the cookie names no backend of this ring, or has another secret, and this Caddy does not know its user"
	}
	return key, nil
}
