package pin

import (
	"math"
	"time"
)

// longestLife is the longest that browsers keep a cookie.
const longestLife = 400 * 24 * time.Hour

// Until returns the end of a record's own life in Unix milliseconds, or 0 if the idle time alone counts.
// A Life gets a lease on top, so that a cookie which is set with every response is not written as often.
func (t *Table) Until(r Record) int64 {
	switch {
	case t.idleOnly.Load():
		return 0
	case r.Has(Learned) && r.Life.Milliseconds() > t.Idle():
		return t.Now() + min(r.Life, longestLife).Milliseconds() + t.lease() + time.Second.Milliseconds()
	}
	return r.Until
}

// prolong gives an entry the record's life unless it lasts that long already, and reports whether it did.
func (t *Table) prolong(e *entry, r Record, now int64) bool {
	if r.Life == 0 && r.Until == 0 || r.Life > 0 && now+min(r.Life, longestLife).Milliseconds() <= t.until(e) {
		return false
	}
	seconds := uint32(min(max(t.Until(r)/1000, 0), math.MaxUint32))
	if seconds <= e.until {
		return false
	}
	e.until = seconds
	return true
}

// until is the end of an entry's own life in Unix milliseconds, or 0.
func (t *Table) until(e *entry) int64 {
	if t.idleOnly.Load() || e.Has(Retired) {
		return 0
	}
	return int64(e.until) * 1000
}

// restingBatch is how many entries of a shard each sweep looks at. A million are gone through in 250 sweeps.
const restingBatch = 128

// sweepResting ends some of the resting pins whose life is over. Their lists are in the order of use, which is not that of their ends.
func (t *Table) sweepResting(s *shard, now int64) {
	if s.oldest[restingOnce].Load() == math.MaxInt64 && s.oldest[restingReturning].Load() == math.MaxInt64 {
		return
	}
	for range min(restingBatch, len(s.entries)) {
		s.swept = (s.swept + 1) % int32(len(s.entries))
		e := &s.entries[s.swept]
		if e.Has(Resting) && t.until(e) <= now {
			s.forget(s.swept, Lapsed, now)
			t.Expired.Add(1)
		}
	}
}
