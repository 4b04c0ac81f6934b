package affinity

import (
	"net/http"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

func (p *Pool) indexCookies() {
	p.byCookie = map[string]pin.Member{}
	for name, d := range p.departed {
		p.byCookie[p.Browser.memberField(name.String())], p.byCookie[p.Browser.caddysValue(d.Upstream.String())] = name, name
	}
	for name := range p.ByName {
		p.byCookie[p.Browser.memberField(name.String())] = name
	}
	for _, dial := range p.Table.Dials {
		member, _ := p.Table.MemberAt(dial)
		p.byCookie[p.Browser.caddysValue(dial)] = p.Names[member]
	}
}

// DecideByCookie is Decide for the browser source. The table decides nothing: it counts the users whose cookie has come back, and knows their streams.
func (s *Stay) DecideByCookie(p *Pool, c Cookie, r *balance.Request) Decision {
	home, returning := p.byCookie[c.member], !c.set.IsZero()
	if home == nobody && !returning {
		return s.take(p, Decision{Choice: p.Place(r)})
	}
	if c.foreign && c.set.After(processStart) {
		p.Pins.noteOtherCaddy(c.set)
	}
	// A fleet is reloaded one Caddy at a time, so the member may be about to join this one too.
	if home == nobody && c.foreign {
		if until := earliest(c.set, s.start()).Add(p.Hold); time.Now().Before(until) {
			return waiting(Wait{Until: until})
		}
	}
	var d Decision
	if member, listed := p.ByName[home]; listed && p.Balancer.Members[member].Has(balance.Cleared) {
		d = p.leave(member, pin.Cleared, r)
	} else {
		d = p.decide(session{home: home, failedAt: s.FailedAt}, r)
	}
	s.pool, s.home = p, home
	if d.Waits() || d.Member == ring.None && d.Departed == nil || !returning {
		d.Moves = false
		return s.take(p, d)
	}
	s.byCookie, s.digest = true, pin.DigestOf(p.ID, c.ID)
	found := s.reopen(p)
	if earlier := s.use; !d.Moves && earlier.Member != home {
		s.count(home)
		earlier.Release()
	}
	if found {
		d = s.followHeir(p, d, r)
	}
	return s.take(p, d)
}

// count takes a new use, and leaves the earlier one for the caller to release. It reports whether the table has changed.
func (s *Stay) count(member pin.Member) (changed bool) {
	pins := s.pool.Pins
	known := s.use.Member != nobody
	s.use, changed = pins.Swap(pin.Record{Digest: s.digest, Member: member, From: pin.AnyMember, Flags: pin.Returning | pin.Firm})
	if changed && !known && !s.moves {
		pins.Made.Add(1)
	}
	return changed
}

// SetCookie gives a browser its cookie if it has none, has moved, or has one that is due to be renewed.
// Call it once the attempt is answered, so that a cookie never names a member that has not.
func (s *Stay) SetCookie(answer http.Header, c Cookie, secure bool) {
	b, now := s.pool.Browser, time.Now()
	if !s.isOn(s.pool.byCookie[c.member]) || now.Sub(c.set) >= b.idle/renewals {
		b.set(answer, c.ID, s.to.String(), secure, now)
	}
}

func (c *Counts) noteOtherCaddy(at time.Time) {
	if at.UnixMilli() > c.otherCaddy.Load() {
		c.otherCaddy.Store(at.UnixMilli())
	}
}

// OtherCaddysSetCookies reports whether browsers have shown that this Caddy is one of several.
func (p *Pool) OtherCaddysSetCookies(now time.Time) bool {
	return now.Sub(time.UnixMilli(p.Pins.otherCaddy.Load())) < p.Idle
}
