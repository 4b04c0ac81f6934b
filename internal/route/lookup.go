package route

import (
	"time"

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

// Lookup finds a key's pin, also in a shared store, and changes nothing. It takes the value of a browser's cookie as well.
func (p *Pool) Lookup(text string) (key string, member pin.Member, left time.Duration) {
	if p.Browser != nil {
		if key, member, left = p.lookUpCookie(text); key != "" {
			return key, member, left
		}
	}
	member, left = p.Pins.Lookup(pin.DigestOf(p.ID, text))
	return text, member, left
}
