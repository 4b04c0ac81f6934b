package browser

import (
	"sync"
	"time"
	"weak"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/intern"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// A browser is counted only once its cookie has come back, so that clients that keep none take no memory. But it may
// have logged in with its first request. So one pin stands in for all such browsers of a backend, and holds up a drain.

func (p *pool) standIn(home pin.Member) pin.Record {
	name := pin.StandIn(home.String())
	return pin.Record{Digest: pin.DigestOf(p.ID, cookie.Process()+name), Member: pin.Named(name), Flags: pin.Learned | pin.Returning | pin.Firm}
}

// noteUncounted is called when a browser with an id gets its first cookie for a backend.
func (p *pool) noteUncounted(id string, home pin.Member) {
	var record *uncounted
	if member, listed := p.ByName[home]; listed {
		record = p.uncounted[member]
	} else {
		record = p.uncountedOf(home)
	}
	record.add(ring.NewKey(id).Hash(), p.Sessions.Idle, func() {
		use, _ := p.Sessions.Pins.Swap(p.standIn(home))
		use.Release()
	})
}

// allUncounted has one record for each stand-in pin, whichever rings share that.
var allUncounted intern.Table[standInKey, uncounted]

type standInKey struct {
	// pins is weak, since the keeper leads back to the record, which would then never be collected.
	pins    weak.Pointer[keeper.Keeper]
	pool    string
	backend pin.Member
}

func (p *pool) uncountedOf(backend pin.Member) *uncounted {
	return allUncounted.Share(standInKey{weak.Make(p.Sessions.Pins.Keeper), p.ID, backend}, new(uncounted))
}

// uncounted stands for the browsers that were given a cookie for a backend and have not come back, in constant memory.
type uncounted struct {
	mu sync.Mutex
	// sum adds the hashes of their ids. It is 0 once all have come back, and all but never otherwise.
	sum     uint64
	renewed time.Time
}

// add notes a browser, and calls renew unless that was done just now. Those that are idle for long enough are forgotten.
func (u *uncounted) add(hash uint64, idle time.Duration, renew func()) {
	u.mu.Lock()
	defer u.mu.Unlock()
	since := time.Since(u.renewed)
	if since > idle {
		u.sum = 0
	}
	if u.sum == 0 || since >= min(idle/16, time.Second) {
		u.renewed = time.Now()
		renew()
	}
	u.sum += hash
}

// remove notes that a browser has come back, and calls allBack if it was the last.
func (u *uncounted) remove(hash uint64, allBack func()) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.sum == 0 {
		return
	}
	u.sum -= hash
	if u.sum == 0 {
		allBack()
	}
}
