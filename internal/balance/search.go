package balance

import (
	"slices"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// search is the state of one pick that cannot simply take the owner. Whatever
// costs a pass over the pool or a look at the clock is worked out at most once.
type search struct {
	*Balancer
	Request
	trustSuspects bool

	hot         bool
	now         time.Time
	leadingRamp float64
	// loadPerWeight is T over the usable members' weight, or 0 until it is needed.
	loadPerWeight float64

	scratch
}

// scratch outlives a search, so that the next one allocates nothing.
type scratch struct {
	found           []int
	isHome, hasRoom func(member int) bool
}

var searches = sync.Pool{New: func() any {
	s := new(search)
	s.isHome = func(member int) bool { return s.offRing(member) == Owner && s.warmedUp(member) }
	s.hasRoom = func(member int) bool { return s.obstacle(member) == Owner && s.underLimit(member) }
	return s
}}

func newSearch(b *Balancer, r *Request) *search {
	s := searches.Get().(*search)
	s.Balancer, s.Request, s.hot = b, *r, b.Hot.IsHot(r.Key.Hash())
	return s
}

func (s *search) release() {
	*s = search{scratch: s.scratch}
	searches.Put(s)
}

func (s *search) choose(owner int) Choice {
	member := s.find(owner)
	if member == ring.None && slices.ContainsFunc(s.Members, func(m *Member) bool { return m.Has(Suspect) }) {
		s.trustSuspects, s.leadingRamp, s.loadPerWeight = true, 0, 0
		member = s.find(owner)
	}
	return Choice{member, owner, s.explain(member, owner)}
}

func (s *search) find(owner int) int {
	if s.Replicas == 1 && s.isHome(owner) {
		s.found = append(s.found[:0], owner)
	} else if s.found = s.Ring.Preferred(s.found[:0], s.Key, s.Replicas, s.isHome); len(s.found) == 0 {
		return ring.None
	}
	if home := s.leastLoaded(s.found); home != ring.None {
		hadRoom := s.underLimit(home)
		if !s.hot && !s.DryRun && s.Headroom > 0 {
			s.Members[home].recordArrival(s.Key.Hash(), hadRoom)
		}
		if hadRoom {
			return home
		}
	}
	if s.found = s.Ring.Preferred(s.found[:0], s.Key, 1, s.hasRoom); len(s.found) > 0 {
		return s.found[0]
	}
	// The bound never causes an error.
	s.found = s.found[:0]
	for member, weight := range s.Weights {
		if weight > 0 {
			s.found = append(s.found, member)
		}
	}
	return s.leastLoaded(s.found)
}

// leastLoaded starts at a random place, so that an idle pool shares a key too.
func (s *search) leastLoaded(members []int) int {
	best, bestLoad := ring.None, 0.0
	next := int(s.Dice >> 32 * uint64(len(members)) >> 32)
	for range members {
		member := members[next]
		if next++; next == len(members) {
			next = 0
		}
		if s.obstacle(member) != Owner {
			continue
		}
		if load := float64(s.Upstreams[member].NumRequests()) / s.Weights[member]; best == ring.None || load < bestLoad {
			best, bestLoad = member, load
		}
	}
	return best
}

func (s *search) explain(member, owner int) Outcome {
	switch {
	case member == ring.None:
		return Unavailable
	case len(s.Tried) > 0:
		return Retry
	case member == owner:
		return Owner
	}
	s.found = append(s.found[:0], owner)
	if s.Replicas > 1 {
		s.found = s.Ring.Preferred(s.found[:0], s.Key, s.Replicas, nil)
	}
	if slices.Contains(s.found, member) {
		return Replica
	}
	for _, passedOver := range s.found {
		if reason := s.obstacle(passedOver); reason != Owner {
			return reason
		}
	}
	if s.hot {
		return HotKey
	}
	return Overloaded
}

// offRing, unavailable and obstacle each add to the one before. They return Owner if nothing is in the way.
func (s *search) offRing(member int) Outcome {
	switch m := s.Members[member]; {
	case m.Has(Draining):
		return Drained
	case m.Has(Suspect) && !s.trustSuspects, !s.Upstreams[member].Healthy():
		return Unhealthy
	}
	return Owner
}

func (s *search) unavailable(member int) Outcome {
	switch reason := s.offRing(member); {
	case reason != Owner:
		return reason
	case s.Upstreams[member].Full():
		return Full
	case len(s.Tried) > 0 && slices.Contains(s.Tried, s.Upstreams[member].String()):
		return Retry
	}
	return Owner
}

func (s *search) obstacle(member int) Outcome {
	reason := s.unavailable(member)
	if reason == Owner && !s.warmedUp(member) {
		return SlowStart
	}
	return reason
}

// warmedUp gives each key one turn in every slow start, so that it moves once
// even when several members start together. Progress is measured against the
// most advanced member, so that somebody takes every key.
func (s *search) warmedUp(member int) bool {
	progress := s.progress(member)
	if progress == 1 {
		return true
	}
	if s.leadingRamp == 0 {
		for i := 0; i < len(s.Members) && s.leadingRamp < 1; i++ {
			if s.Weights[i] > 0 && s.unavailable(i) == Owner {
				s.leadingRamp = max(s.leadingRamp, s.progress(i))
			}
		}
	}
	// The low half of the hash has no bearing on the key's place on the ring.
	turn := float64(uint32(s.Key.Hash())) / (1 << 32)
	return progress >= turn*s.leadingRamp
}

func (s *search) progress(member int) float64 {
	if !s.Members[member].Has(Cold | warming) {
		return 1
	}
	if s.now.IsZero() {
		s.now = time.Now()
	}
	// Above zero, so that members that are all just starting can be compared.
	return max(s.Progress(member, s.now), 1e-9)
}

func (s *search) underLimit(member int) bool {
	load := s.Upstreams[member].NumRequests()
	// The least that the limit can be is often enough to know.
	return s.Factor == 0 || load < s.limit(member, 1, s.hot) || load < s.limit(member, s.fairLoad(member), s.hot)
}

// fairLoad is ceil(balance_factor × T × s).
func (s *search) fairLoad(member int) int {
	if s.loadPerWeight == 0 {
		load, weight := 1, 0.0
		for i, u := range s.Upstreams {
			if s.Weights[i] > 0 && s.unavailable(i) == Owner {
				load += u.NumRequests()
				weight += s.effectiveWeight(i)
			}
		}
		s.loadPerWeight = float64(load) / weight
	}
	return max(roundUp(min(s.Factor*s.loadPerWeight*s.effectiveWeight(member), 1e9)), 1)
}

// effectiveWeight counts a member in slow start for the keys that it has so far.
func (s *search) effectiveWeight(member int) float64 { return s.Weights[member] * s.progress(member) }
