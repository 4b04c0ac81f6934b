package balance

import (
	"sync/atomic"
	"time"
)

// The pool's load takes a pass over every member. A running total cannot replace that pass,
// because Caddy keeps the counts and they include the requests of other handlers.
// So a pool of more than largestExactPool members reuses the result for reuseTime.
const (
	largestExactPool = 64
	reuseTime        = time.Millisecond
)

// poolLoad returns the available members' load, this request included, over their weight.
func (s *search) poolLoad() float64 {
	if !s.canReuseLoad() {
		return s.measureLoad()
	}
	class := s.class()
	if load, found := s.recent.find(class, s.time()); found {
		return load
	}
	load := s.measureLoad()
	s.recent.add(class, s.time(), load)
	return load
}

// measureLoad is poolLoad by a pass over the pool.
func (s *search) measureLoad() float64 {
	load, weight := 1, 0.0
	for member := range s.Upstreams {
		if s.available(member) {
			load += s.load(member)
			weight += s.effectiveWeight(member)
		}
	}
	return float64(load) / weight
}

// canReuseLoad is false for a small pool, for a lookup, and for a request that
// rules single members in or out, since no other request sees the same pool.
func (s *search) canReuseLoad() bool {
	if len(s.Members) <= largestExactPool || s.DryRun {
		return false
	}
	return len(s.Tried) == 0 && len(s.Excluded) == 0 && s.Closed == nil && s.Trial == nil
}

// requestClass holds what else decides which members are available to a request, and which
// of their loads counts. A field of Request that Obstacle reads belongs here or in canReuseLoad.
type requestClass struct {
	rank                                       Rank
	version                                    int
	inVersion, stream, free, hasSlot, movesPin bool
}

func (s *search) class() requestClass {
	return requestClass{
		rank:      s.rank,
		version:   s.Version,
		inVersion: s.InVersion,
		stream:    s.Stream,
		free:      s.Free,
		hasSlot:   s.HasSlot,
		movesPin:  s.MovesPin,
	}
}

// measurement is the pool's load as one class of request saw it.
type measurement struct {
	class         requestClass
	expires       time.Time
	loadPerWeight float64
}

// recentLoads holds at most one measurement for each class. The list is replaced and never
// changed, so it needs no lock. If two requests add at once, one measurement is lost and made again.
type recentLoads struct {
	list atomic.Pointer[[]measurement]
}

func (r *recentLoads) all() []measurement {
	if list := r.list.Load(); list != nil {
		return *list
	}
	return nil
}

func (r *recentLoads) find(class requestClass, now time.Time) (loadPerWeight float64, found bool) {
	for _, m := range r.all() {
		if m.class == class && now.Before(m.expires) {
			return m.loadPerWeight, true
		}
	}
	return 0, false
}

func (r *recentLoads) add(class requestClass, now time.Time, loadPerWeight float64) {
	list := []measurement{{class, now.Add(reuseTime), loadPerWeight}}
	for _, m := range r.all() {
		if m.class != class && now.Before(m.expires) {
			list = append(list, m)
		}
	}
	r.list.Store(&list)
}
