package pin

import (
	"maps"
	"math"
	"runtime"
	"slices"
	"time"
)

// batch is the most entries that upkeep handles before it lets requests have a shard's lock.
const batch = 512

// Sweep expires idle pins, and renews the leases of those with an open request.
func (t *Table) Sweep() {
	for s := range t.eachShard {
		for t.sweepBatch(s) {
			// A request that waits for the lock would otherwise lose it to the next batch.
			runtime.Gosched()
		}
	}
	for t.evict() {
	}
}

func (t *Table) sweepBatch(s *shard) (more bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, expired := t.Now(), 0
	for list := range restingOnce {
		for {
			front := s.entries[list].next
			e := &s.entries[front]
			if front == list || e.used+t.idle.Load() > now {
				break
			}
			if t.until(e) > now && e.live() {
				s.set(front, e.member, e.Flags|Resting)
			} else {
				s.forget(front, Lapsed, now)
				t.Expired.Add(1)
			}
			expired++
			if expired == batch {
				return true
			}
		}
	}
	t.sweepResting(s, now)
	maps.DeleteFunc(s.dropped, func(_ Member, used int64) bool { return used+t.idle.Load() <= now })
	for i := s.entries[inUse].next; i != inUse && t.saved.Load(); i = s.entries[i].next {
		if e := &s.entries[i]; e.member != (Member{}) {
			t.renew(s, e, now)
		}
	}
	if len(s.index) == 0 && s.free != 0 {
		s.reset()
	}
	return false
}

// forget removes a pin without telling the store, where it lapses by itself.
func (s *shard) forget(i int32, cause Cause, now int64) {
	s.noteEnd(&s.entries[i], cause, now)
	delete(s.unsaved, s.entries[i].digest)
	s.remove(i)
}

// each visits the pins of a shard, with the lock held for a batch at a time.
func (s *shard) each(visit func(i int32)) {
	for i, done := lists, false; !done; {
		s.mu.Lock()
		for end := min(i+batch, int32(len(s.entries))); i < end; i++ {
			if s.entries[i].member != (Member{}) {
				visit(i)
			}
		}
		done = int(i) >= len(s.entries)
		s.mu.Unlock()
	}
}

// evict drops one pin if the table is over its max, and reports whether it did. Retired pins go first, then resting ones that
// never came back, then guessed ones. Other learned ones go only if they alone are too many, so no guess pushes one out.
func (t *Table) evict() bool {
	for t.Size() > t.max.Load() {
		s, list := t.firstOf(retired, restingOnce)
		if s == nil {
			s, list = t.nextToGo(guessedOnce, guessedReturning)
		}
		learned := t.sizes[learnedOnce].Load() + t.sizes[learnedReturning].Load() + t.sizes[restingReturning].Load()
		if s == nil && learned > t.max.Load() {
			_, users := t.firstOf(restingReturning, learnedReturning)
			s, list = t.nextToGo(learnedOnce, users)
		}
		if s == nil {
			return false
		}
		if t.dropFront(s, list) {
			return true
		}
	}
	return false
}

func (t *Table) dropFront(s *shard, list int32) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	front := s.entries[list].next
	if front == list {
		return false
	}
	if list == guessedReturning {
		if s.dropped == nil {
			s.dropped = map[Member]int64{}
		}
		s.dropped[s.entries[front].member] = s.entries[front].used
	}
	s.forget(front, Dropped, t.Now())
	// Nobody will miss these, so they are no cause for a warning.
	if list == retired || list == restingOnce {
		t.Expired.Add(1)
	} else {
		t.Dropped.Add(1)
	}
	return true
}

// HasDropped reports whether a returning key of a member went for want of room, and would still count otherwise.
func (t *Table) HasDropped(names []string) (dropped bool) {
	for s := range t.eachShard {
		s.mu.Lock()
		dropped = dropped || slices.ContainsFunc(names, func(name string) bool { return s.dropped[Named(name)]+t.idle.Load() > t.Now() })
		s.mu.Unlock()
	}
	return dropped
}

// firstOf is oldest for the first of two classes, or for the second if the first has no idle pin.
func (t *Table) firstOf(first, second int32) (s *shard, class int32) {
	s, _ = t.oldest(first)
	if s != nil {
		return s, first
	}
	s, _ = t.oldest(second)
	return s, second
}

// oldest returns the shard that has the longest idle pin of a class, or nil.
func (t *Table) oldest(class int32) (s *shard, used int64) {
	used = math.MaxInt64
	for other := range t.eachShard {
		front := other.oldest[class].Load()
		if front < used {
			s, used = other, front
		}
	}
	return s, used
}

// A key that was seen only once goes before one that has come back, so that a flood pushes out no user. But a
// new login needs time to come back. So it takes the place of a user who has been away staleFactor
// times as long as it has waited, and at least leastStale, while new keys have less than half the table.
const (
	staleFactor = 64
	leastStale  = time.Minute
)

func (t *Table) nextToGo(once, returning int32) (*shard, int32) {
	newcomer, came := t.oldest(once)
	user, left := t.oldest(returning)
	if newcomer == nil {
		return user, returning
	}
	now := t.Now()
	stale := max(staleFactor*(now-came), min(leastStale.Milliseconds(), t.lease()))
	fewNewcomers := 2*t.sizes[once].Load() <= t.max.Load()+1
	if user != nil && now-left > stale && fewNewcomers {
		return user, returning
	}
	return newcomer, once
}
