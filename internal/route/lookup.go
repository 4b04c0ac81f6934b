package route

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Preview says where a key with a pin, or with none, would go now. It changes nothing.
func (p *Pool) Preview(key ring.Key, pinned pin.Member) *Attempt {
	a := p.preview(key)
	a.home = pinned
	if pinned == nobody {
		a.take(a.place())
	} else {
		a.goHome()
	}
	return a
}

// preview stands for a request that has met whatever the last one has.
func (p *Pool) preview(key ring.Key) *Attempt {
	a := new(Attempt)
	a.Pool, a.Upstreams, a.Key, a.DryRun = p, p.Upstreams(), key, true
	a.arrived = time.Now().Add(-returnTime)
	return a
}

// Lookup finds a key's pin, also in a shared store, and changes nothing. It takes a browser's cookie as well, alone or among others.
func (p *Pool) Lookup(text string) (key string, member pin.Member, left time.Duration) {
	var c cookie.Cookie
	if p.Browser != nil {
		cookies := p.Browser.Read(nil, http.Header{"Cookie": {text, p.Browser.Name + "=" + text}}, "", time.Now())
		if len(cookies) > 0 {
			c = cookies[max(slices.IndexFunc(cookies, func(c cookie.Cookie) bool { return p.byCookie(c.Backend) != nobody }), 0)]
		}
	}
	key = cmp.Or(c.ID, text)
	member, left = p.Pins.Lookup(p.DigestOf(key))
	if named := p.byCookie(c.Backend); named != nobody {
		return key, named, max(left, p.Pin.Idle-time.Since(c.Date))
	}
	return key, member, left
}
