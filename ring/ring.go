// Package ring places keys on a weighted set of members, so that a change to
// one member moves only the keys that it gains or loses.
//
// A Ring is immutable and safe for concurrent use. Its methods name a member
// by its index in the list given to New. Placement is a stored format: it is
// the same on every machine and in every release.
package ring

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"
)

// The limits of one ring.
const (
	MaxMembers = 1 << memberBits
	MaxPoints  = 16_000_000
)

// None is the index returned when a ring has no member left.
const None = -1

// Member is something that takes keys.
type Member struct {
	// Identity is the text that is hashed. It must be unique in a ring.
	Identity string
	// Weight scales the member's share of the keys. Zero takes none.
	Weight float64
}

// Key is a key with its hash, so that several lookups hash it once.
type Key struct {
	text string
	hash uint64
}

// NewKey prepares text for lookups.
func NewKey(text string) Key { return Key{text, xxhash.Sum64String(text)} }

// Text returns the key as it was given.
func (k Key) Text() string { return k.text }

// Hash returns the key's 64-bit xxHash.
func (k Key) Hash() uint64 { return k.hash }

// Ring gives every key an order of preference among its members.
type Ring struct {
	layout  Layout
	members []Member
	points  []int
	// arranged is nil in a small ring until that places its first key.
	arranged atomic.Pointer[order]
}

// maxLazyPoints is the size up to which a ring arranges its points only for its first key. That takes
// a fraction of a millisecond, and spares a process with many idle rings their memory.
const maxLazyPoints = 1 << 14

// order returns the arranged points, and keeps them.
func (r *Ring) order() order {
	if kept := r.arranged.Load(); kept != nil {
		return *kept
	}
	return r.keepOrder(r.peekOrder())
}

func (r *Ring) keepOrder(o order) order {
	r.arranged.Store(&o)
	return o
}

// peekOrder is order for a report, after which a ring that has placed no key stays small.
func (r *Ring) peekOrder() order {
	if kept := r.arranged.Load(); kept != nil {
		return *kept
	}
	return r.layout.arrange(r.members, r.points)
}

// New builds a ring. It refuses bad members before allocating any point.
func New(layout Layout, members []Member) (*Ring, error) {
	r, err := measure(layout, members)
	if err != nil {
		return nil, err
	}
	if r.Points() > maxLazyPoints {
		r.order()
	}
	return r, nil
}

// Check returns the error that New would, without building anything.
func Check(layout Layout, members []Member) error {
	_, err := measure(layout, members)
	return err
}

func measure(layout Layout, members []Member) (*Ring, error) {
	if len(members) > MaxMembers {
		return nil, fmt.Errorf("%d members are past the limit of %d a ring; split the pool", len(members), MaxMembers)
	}
	r := &Ring{layout: layout, members: slices.Clone(members), points: make([]int, len(members))}
	identities := make(map[string]bool, len(members))
	total := 0.0
	for i, m := range members {
		if identities[m.Identity] {
			return nil, fmt.Errorf("two members have the identity %q; give each its own", m.Identity)
		}
		identities[m.Identity] = true
		if !(m.Weight >= 0) || math.IsInf(m.Weight, 0) {
			return nil, fmt.Errorf("weight %v of %q is not a finite number of 0 or more", m.Weight, m.Identity)
		}
		weight, points, err := layout.measure(m)
		if err != nil {
			return nil, err
		}
		total += points
		r.members[i].Weight, r.points[i] = weight, int(min(points, MaxPoints))
	}
	switch {
	case total > MaxPoints:
		return nil, fmt.Errorf("%.9g points are past the limit of %d a ring; lower vnodes or the weights", total, MaxPoints)
	case total == 0:
		return nil, errors.New("no member has a weight above 0; give at least one a positive weight")
	}
	return r, nil
}

// Members returns the members, with their weights as the layout counts them.
func (r *Ring) Members() []Member { return slices.Clone(r.members) }

// Points returns the number of points. Each takes at most 10 bytes.
func (r *Ring) Points() int { return sum(r.points) }

// Owner returns the first member in the key's order of preference. After a ring's first
// key it does not allocate, and takes constant time in every layout but Caddy.
func (r *Ring) Owner(key Key) int { return r.order().owner(key) }

// Preferred appends to dst the key's first n distinct members that admit
// accepts, best first. A nil admit accepts all. The members are offered to
// admit in no particular order.
func (r *Ring) Preferred(dst []int, key Key, n int, admit func(member int) bool) []int {
	if n <= 0 {
		return dst
	}
	return r.order().preferred(dst, key, n, admit)
}

// Without returns the ring as it stands while the given members are away.
// They keep their indexes, with a weight of zero.
func (r *Ring) Without(away ...int) *Ring {
	if len(away) == 0 {
		return r
	}
	rest := &Ring{layout: r.layout, members: slices.Clone(r.members), points: slices.Clone(r.points)}
	for _, member := range away {
		rest.members[member].Weight, rest.points[member] = 0, 0
	}
	if rest.Points() == 0 {
		rest.keepOrder(rendezvous{})
	} else {
		rest.keepOrder(r.peekOrder().keeping(rest.points))
	}
	return rest
}

// Fingerprint is equal for rings that give every key the same order of identities.
func (r *Ring) Fingerprint() uint64 {
	identities := make([]uint64, len(r.members))
	var members uint64
	for i, m := range r.members {
		identities[i] = xxhash.Sum64String(m.Identity)
		if r.points[i] > 0 {
			members += combine(identities[i], uint64(r.points[i]))
		}
	}
	fingerprint := combine(xxhash.Sum64String(r.layout.String()), members)
	// Other proxies break ties between equal points by list order, which shows only in the arcs.
	if _, tiesByIdentity := r.layout.(native); !tiesByIdentity {
		for arc := range r.Arcs() {
			fingerprint = combine(fingerprint, identities[arc.Member])
		}
	}
	return fingerprint
}

func combine(a, b uint64) uint64 {
	var pair [16]byte
	binary.LittleEndian.PutUint64(pair[:], a)
	binary.LittleEndian.PutUint64(pair[8:], b)
	return xxhash.Sum64(pair[:])
}

func sum(values []int) (total int) {
	for _, v := range values {
		total += v
	}
	return total
}
