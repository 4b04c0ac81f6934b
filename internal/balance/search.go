package balance

import (
	"slices"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// search is the state of one pick that cannot simply take the owner. Whatever
// costs a pass over the pool or a look at the clock is worked out at most once.
type search struct {
	*Balancer
	Request
	// rank is the highest that may take the request.
	rank Rank
	// busy is nil unless the key is among the busiest.
	busy *busyKey
	hot  bool

	now         time.Time
	leadingRamp float64
	// loadPerWeight is the available members' load, this request included, over their weight. It is 0 until needed.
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
	s.isHome = func(member int) bool { return s.onRing(member) && s.warmedUp(member) }
	s.hasRoom = func(member int) bool { return s.ready(member) && s.underLimit(member) }
	return s
}}

func newSearch(b *Balancer, r *Request) *search {
	s := searches.Get().(*search)
	s.Balancer, s.Request = b, *r
	if !r.Stream {
		s.busy = b.Hot.find(r.Key.Hash())
		s.hot = s.busy != nil && s.busy.isHot()
	}
	return s
}

func (s *search) release() {
	*s = search{scratch: s.scratch}
	searches.Put(s)
}

func (s *search) choose(owner int) Choice {
	member := s.find(s.Ring, owner)
	if member == ring.None {
		s.rank, s.leadingRamp, s.loadPerWeight = s.bestRank(), 0, 0
		if s.rank != Barred {
			member = s.find(s.ringOfRank(), ring.None)
		}
	}
	return Choice{member, owner, s.explain(member, owner), member != ring.None && s.crowded(member)}
}

// crowded reports whether the request takes one of the last places below the member's cap.
func (s *search) crowded(member int) bool {
	if s.Factor == 0 || s.hot || s.load(member) < s.Headroom {
		return false
	}
	fair := s.fairLoad(member)
	return s.load(member) >= max(fair, s.limit(member, fair, false)-backend.DelayWindow)
}

func (s *search) bestRank() Rank {
	best := Barred
	for member, weight := range s.Weights {
		if _, rank := s.Obstacle(member, &s.Request); weight > 0 {
			best = min(best, rank)
		}
	}
	return best
}

// ringOfRank returns the backups' ring if only backups are available.
func (s *search) ringOfRank() *ring.Ring {
	for member, backup := range s.Backup {
		if !backup && s.available(member) || s.Backups == nil {
			return s.Ring
		}
	}
	return s.Backups
}

// find takes the key's owner on the ring, if that is known.
func (s *search) find(r *ring.Ring, owner int) int {
	if s.Replicas == 1 && owner != ring.None && s.isHome(owner) {
		s.found = append(s.found[:0], owner)
	} else {
		s.found = r.Preferred(s.found[:0], s.Key, s.Replicas, s.isHome)
	}
	if len(s.found) == 0 {
		return ring.None
	}
	if home := s.leastLoaded(s.found); home != ring.None {
		if s.underLimit(home) {
			return home
		}
		if s.busy != nil && !s.hot && !s.DryRun && !s.Members[home].Has(backend.Slow) {
			s.busy.metTheCap()
		}
	}
	s.found = r.Preferred(s.found[:0], s.Key, 1, s.hasRoom)
	if len(s.found) > 0 {
		return s.found[0]
	}
	// The bound never causes an error.
	s.found = s.found[:0]
	for member := range s.Weights {
		s.found = append(s.found, member)
	}
	return s.leastLoaded(s.found)
}

// leastLoaded starts at a random place, so that an idle pool shares a key too.
func (s *search) leastLoaded(members []int) int {
	best, bestLoad := ring.None, 0.0
	next := int(s.Random >> 32 * uint64(len(members)) >> 32)
	for range members {
		member := members[next]
		next = (next + 1) % len(members)
		if !s.ready(member) {
			continue
		}
		if load := float64(s.load(member)) / s.Weights[member]; best == ring.None || load < bestLoad {
			best, bestLoad = member, load
		}
	}
	return best
}

func (s *search) explain(member, owner int) Outcome {
	switch {
	case member == ring.None:
		return Unavailable
	case s.Backup[member]:
		return Backup
	case len(s.Tried) > 0:
		return Retry
	case member == owner:
		return Owner
	}
	s.found = append(s.found[:0], owner)
	if s.Replicas > 1 {
		s.found = s.Ring.Preferred(s.found[:0], s.Key, s.Replicas, s.inVersion)
	}
	if slices.Contains(s.found, member) {
		return Replica
	}
	for _, passedOver := range s.found {
		if reason, rank := s.Obstacle(passedOver, &s.Request); rank > s.rank && reason != Unavailable {
			return reason
		} else if !s.warmedUp(passedOver) {
			return SlowStart
		}
	}
	if s.hot {
		return HotKey
	}
	return Overloaded
}

func (s *search) inVersion(member int) bool { return !s.InVersion || s.VersionOf[member] == s.Version }

// onRing also holds for a member that is only full or was tried, which keeps its place among a key's replicas.
func (s *search) onRing(member int) bool {
	reason, rank := s.Obstacle(member, &s.Request)
	return rank <= s.rank || (reason == Full || reason == Retry) && s.inVersion(member)
}

func (s *search) available(member int) bool {
	_, rank := s.Obstacle(member, &s.Request)
	return rank <= s.rank && rank != Barred && s.Weights[member] > 0
}

func (s *search) ready(member int) bool { return s.available(member) && s.warmedUp(member) }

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
			if s.available(i) {
				s.leadingRamp = max(s.leadingRamp, s.progress(i))
			}
		}
	}
	// The low half of the hash has no bearing on the key's place on the ring.
	turn := float64(uint32(s.Key.Hash())) / (1 << 32)
	return progress >= turn*s.leadingRamp
}

func (s *search) progress(member int) float64 {
	if !s.Members[member].Ramping() {
		return 1
	}
	// Above zero, so that members that are all just starting can be compared.
	return max(s.Progress(member, s.time()), 1e-9)
}

// time returns the time of the search. It reads the clock once.
func (s *search) time() time.Time {
	if s.now.IsZero() {
		s.now = s.Clock()
	}
	return s.now
}

func (s *search) load(member int) int { return s.Members[member].Load(s.Upstreams[member], s.Stream) }

func (s *search) underLimit(member int) bool {
	if s.Members[member].Has(backend.SharesStall) {
		// Its requests wait for something that the others lack too, and what it has cached they have not.
		return true
	}
	load := s.load(member)
	// No limit is below that for a fair load of 1, which often spares the pass over the pool.
	return s.Factor == 0 || load < s.limit(member, 1, s.hot) || load < s.limit(member, s.fairLoad(member), s.hot)
}

// fairLoad is balance_factor times the member's share, by weight, of the pool's load, rounded up.
func (s *search) fairLoad(member int) int {
	if s.loadPerWeight == 0 {
		s.loadPerWeight = s.poolLoad()
	}
	return max(roundUp(min(s.Factor*s.loadPerWeight*s.effectiveWeight(member), 1e9)), 1)
}

// effectiveWeight counts a member in slow start for the keys that it has so far.
func (s *search) effectiveWeight(member int) float64 { return s.Weights[member] * s.progress(member) }
