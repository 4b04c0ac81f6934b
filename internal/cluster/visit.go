package cluster

import (
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/affinity"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Visit is all that an attempt holds until it fails or its request ends. A client
// that hangs up ends it on another goroutine, after which its methods do nothing.
type Visit struct {
	mu    sync.Mutex
	ended bool
	load  balance.Load
	// stay is in use if pinned is set.
	stay   affinity.Stay
	pinned bool
	server *prompt.Server
	queued prompt.Queued
	// logMove is nil unless an answer will move the pin.
	logMove func(affinity.Move)
}

// Begin notes that a request goes by a route. Without withLoad, another ring has counted its load already.
func (route *Route) Begin(r *Request, withLoad bool) {
	p := route.Picker
	if route.Upstream == nil || route.Outcome == balance.Unavailable {
		return
	}
	var load balance.Load
	if route.Member != ring.None && withLoad {
		load = p.Balancer.Begin(&r.Request, route.Choice)
		if route.Outcome != balance.Pinned && p.members[route.Member].Has(balance.Draining) {
			p.revision.Note(LastResort)
		}
	}
	queues := r.Prompt != nil && route.Member != ring.None && p.servers != nil
	if r.Visit == nil {
		if load == (balance.Load{}) && p.pins == nil && !queues {
			return
		}
		if r.Visit = new(Visit); p.pins != nil {
			r.Visit.stay.Go(p.pins, route.Choice)
		}
	}
	v := r.Visit
	v.load, v.pinned = load, p.pins != nil
	if queues {
		v.server = p.servers[route.Member]
		v.queued = v.server.Enqueue(r.Prompt)
	}
	if route.Pin == affinity.Moved {
		entry := p.describeMove(&r.Request, route)
		v.logMove = func(move affinity.Move) { p.offerMovedPin(entry, move) }
	}
}

func (v *Visit) locked(do func()) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if !v.ended {
		do()
	}
}

// WithPins runs a function, unless the ring has no pins or the visit is over.
func (v *Visit) WithPins(do func(*affinity.Stay)) {
	v.locked(func() {
		if v.pinned {
			do(&v.stay)
		}
	})
}

// Answered notes that the member has sent an answer's header. It reports whether the request is still in a queue of prompts.
func (v *Visit) Answered(successful bool) (queued bool) {
	v.WithPins(func(stay *affinity.Stay) {
		if move, moved := stay.Answered(); moved {
			v.logMove(move)
		}
	})
	v.locked(func() {
		if queued = v.server != nil && successful; !queued {
			v.queued.Fail()
		}
	})
	return queued
}

// BodyBegun notes that the member has read the prompt.
func (v *Visit) BodyBegun() { v.locked(v.queued.Done) }

// Failed notes that the attempt got no answer, and with refused no connection.
func (v *Visit) Failed(refused bool, dial func() affinity.Dialer) {
	v.WithPins(func(stay *affinity.Stay) { stay.Failed(refused, dial) })
	if refused && v.server != nil {
		v.server.Forget()
	}
	v.End(true)
}

// End may be called again.
func (v *Visit) End(failed bool) {
	v.locked(func() {
		v.ended = true
		v.load.End(time.Now, failed)
		v.stay.End()
		if failed {
			v.queued.Fail()
		}
		v.queued.Done()
	})
}
