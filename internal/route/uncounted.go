package route

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// A browser is counted only once its cookie has come back, so that clients that keep none take no memory. But it may
// have logged in with its first request. So one pin stands in for all such browsers of a backend, and holds up a drain.

func (p *Pool) standIn(home pin.Member) pin.Record {
	name := pin.StandIn(home.String())
	return pin.Record{Digest: pin.DigestOf(p.ID, cookie.Process()+name), Member: pin.Named(name), Flags: pin.Learned | pin.Returning | pin.Firm}
}

func (a *Attempt) noteUncounted() {
	p := a.Pool
	uncounted := &a.backend.Uncounted
	if member, listed := p.ByName[a.to]; listed {
		uncounted = p.uncounted[member]
	}
	uncounted.Add(ring.NewKey(a.Visitor.ID).Hash(), p.Pin.Idle, func() {
		use, _ := p.Pins.Swap(p.standIn(a.to))
		use.Release()
	})
}

// noteReturn is called when the table counts a browser that it did not know.
func (a *Attempt) noteReturn() {
	p, v := a.Pool, &a.Visitor
	if time.Since(v.Date) > p.Pin.Idle || v.Foreign {
		return
	}
	a.noteGroupsReturn()
	if member, listed := p.ByName[v.home]; listed {
		p.uncounted[member].Remove(a.Key.Hash(), func() { p.Pins.Retire(p.standIn(v.home).Digest) })
	}
}
