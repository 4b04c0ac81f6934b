package state

import (
	"slices"
	"sync"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// Seats is the pool of one attempt, put in the order of its view's members.
type Seats struct {
	// View is nil for an empty pool that never had members.
	View      *View
	Upstreams []balance.Upstream
	// hints has the member last seen at each position of a pool. Between DNS
	// refreshes the order repeats, which saves hashing each address.
	hints []int
}

// After maxMisses wrong hints the order is taken to be new, and the rest are not tried.
const maxMisses = 4

var spareSeats = sync.Pool{New: func() any { return new(Seats) }}

// Seat finds the view for a pool that may come in any order and with
// duplicates. An unchanged membership takes one pass and no lock.
func Seat[U balance.Upstream](r *Ring, poolID string, upstreams []U) *Seats {
	s := spareSeats.Get().(*Seats)
	p := r.pool(poolID)
	switch {
	case p != nil:
		if s.View = p.view.Load(); seat(s, s.View.Table, upstreams) {
			if r.Static == nil && !p.touched.Load() {
				p.touched.Store(true)
				s.View.upstreams.Store(new(slices.Clone(s.Upstreams)))
			}
			return s
		}
	case len(upstreams) == 0:
		return s
	}
	if r.Static != nil {
		// Another policy has filtered the pool; that is no change of membership.
		for i, u := range s.Upstreams {
			if u == nil {
				s.Upstreams[i] = absent(r.Static.Addresses[i])
			}
		}
		return s
	}
	dials := make([]string, len(upstreams))
	for i, u := range upstreams {
		dials[i] = u.String()
	}
	s.View = r.switchView(poolID, dials, func(table *placement.Table) []balance.Upstream {
		seat(s, table, upstreams)
		return s.Upstreams
	})
	return s
}

// seat reports whether upstreams are exactly the table's members.
func seat[U balance.Upstream](s *Seats, table *placement.Table, upstreams []U) bool {
	addresses := table.Addresses
	seats := slices.Grow(s.Upstreams[:0], len(addresses))[:len(addresses)]
	hints := slices.Grow(s.hints[:0], len(upstreams))[:len(upstreams)]
	s.Upstreams, s.hints = seats, hints
	clear(seats)
	seated, allKnown, misses := 0, true, 0
	for position, u := range upstreams {
		dial, member := u.String(), hints[position]
		if misses > maxMisses || member >= len(addresses) || addresses[member] != dial {
			var known bool
			if member, known = table.MemberAt(dial); !known {
				allKnown = false
				continue
			}
			hints[position] = member
			misses++
		}
		if seats[member] == nil {
			seats[member] = u
			seated++
		}
	}
	return allKnown && seated == len(addresses)
}

// Release hands the seats back for another attempt.
func (s *Seats) Release() {
	s.View = nil
	spareSeats.Put(s)
}

// absent stands in for a member that is missing from the pool in hand.
type absent string

func (a absent) String() string { return string(a) }
func (absent) Healthy() bool    { return false }
func (absent) Full() bool       { return false }
func (absent) NumRequests() int { return 0 }
func (absent) Fails() int       { return 0 }
