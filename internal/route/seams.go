// Package route chooses a backend for each try of a request, and decides what follows a failure.
//
// By itself it hashes a key onto a pool and fails over. A feature changes that through the interfaces in seams.go.
package route

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
)

// Router chooses the backends of one request. ByHash is the plain one, and a feature may wrap that.
type Router interface {
	// Route gives the try its target, or leaves it with none. It may wait first.
	Route(*Try)
	// Next says where the request goes after a failure, of the ring's own accord.
	Next(*Try, Failure) Step
}

// Constraint limits the backends that one request may be placed on.
type Constraint interface {
	// Narrow closes members to the try.
	Narrow(*Try)
}

// Picker takes the place of the key's hash where a request may go to any backend.
type Picker interface {
	Pick(*Try) balance.Choice
}

// Lease is something that a router holds for one try, such as a pin or a slot.
type Lease interface {
	// Begin is called just before the request is sent. Caddy may give up before that.
	Begin()
	// Report is called with the result of sending it.
	Report(backend.Result)
	// Accept is called with the status of a response that the client will get.
	Accept(status int)
	// End is called exactly once, perhaps on another goroutine. failed is set unless a response was accepted.
	End(failed bool)
}

// Feature keeps state of its own for each snapshot of a ring's pools.
type Feature interface {
	// Follow returns the feature's part of a new snapshot. earlier has the snapshots
	// whose state it may take over, and ends with the one that it replaces.
	Follow(next *Pool, earlier []*Pool) Part
}

// Part is one feature's state in one snapshot.
type Part interface {
	// Round does the part's background work, and reports whether it needs another round soon.
	Round(now time.Time) (busy bool)
}

// PartOf returns the part of a given type, or the zero value if the pool is nil or has none.
func PartOf[P Part](p *Pool) (part P) {
	if p == nil {
		return part
	}
	for _, candidate := range p.Parts {
		if found, is := candidate.(P); is {
			return found
		}
	}
	return part
}

// Previous returns the snapshot that a new one replaces, or nil. It takes the argument of Feature.Follow.
func Previous(earlier []*Pool) *Pool {
	if len(earlier) == 0 {
		return nil
	}
	return earlier[len(earlier)-1]
}
