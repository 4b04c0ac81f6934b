package pin

import (
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

// leaseShare is the part of the idle time that a store is told of in advance.
// A pin in steady use is thus written that many times in each idle time, however many requests it has.
const leaseShare = 8

// Shards is the number of parts in which a store takes a table's changes.
const Shards = 32

// Table holds a ring's pins. Requests wait only for others in the same shard, and for one batch of upkeep.
type Table struct {
	// Expired counts the pins that lapsed, and Dropped the live ones that went for want of room.
	Expired, Dropped atomic.Uint64

	start           time.Time
	startMilli      int64
	idle, max       atomic.Int64
	saved, idleOnly atomic.Bool
	origins         atomic.Uint32
	sizes           [classes]atomic.Int64
	// Each shard is made when a key first needs it.
	shards [Shards]atomic.Pointer[shard]
}

// NewTable returns an empty table.
func NewTable(l Limits) *Table {
	t := &Table{start: time.Now()}
	t.startMilli = t.start.UnixMilli()
	t.Configure(l)
	return t
}

// Configure applies new limits to the pins that there are.
func (t *Table) Configure(l Limits) {
	t.idle.Store(max(l.Idle.Milliseconds(), 1))
	t.max.Store(int64(l.Max))
	t.saved.Store(l.Saved)
	t.idleOnly.Store(l.IdleOnly)
}

// Now is in Unix milliseconds, and does not jump when the clock is set.
func (t *Table) Now() int64 { return t.startMilli + time.Since(t.start).Milliseconds() }

// Idle is in milliseconds.
func (t *Table) Idle() int64 { return t.idle.Load() }

// Life is the longest that a store need keep a pin with no life of its own, in milliseconds.
func (t *Table) Life() int64 { return t.idle.Load() + t.lease() }

func (t *Table) lease() int64 { return t.idle.Load() / leaseShare }

// Size counts the entries, retired ones included.
func (t *Table) Size() (size int64) {
	for class := range classes {
		size += t.sizes[class].Load()
	}
	return size
}

func (t *Table) lock(d Digest) *shard {
	slot := &t.shards[d[0]%Shards]
	if slot.Load() == nil {
		slot.CompareAndSwap(nil, newShard(&t.sizes))
	}
	s := slot.Load()
	s.mu.Lock()
	return s
}

// eachShard yields the shards that have been made.
func (t *Table) eachShard(yield func(*shard) bool) {
	for i := range t.shards {
		s := t.shards[i].Load()
		if s != nil && !yield(s) {
			return
		}
	}
}

// Find returns a key's pin if this process knows it, and notes that the key has come back. That revives a retired pin.
func (t *Table) Find(d Digest) (member Member, flags Flags) {
	s := t.lock(d)
	defer s.mu.Unlock()
	i, found := s.find(d)
	if !found {
		return member, flags
	}
	e := &s.entries[i]
	flags = e.Flags
	if revived := flags&^Retired | Returning; revived != flags {
		s.set(i, e.member, revived)
		t.noteChange(s, d, e.member)
	}
	return e.member, flags
}

// Open keeps a key's pin in use, if this process knows it.
func (t *Table) Open(d Digest) (u Use, found bool) {
	s := t.lock(d)
	defer s.mu.Unlock()
	i, found := s.find(d)
	if !found {
		return u, false
	}
	return t.use(s, i), true
}

// Swap pins a key to the record's Member if it has no pin or is pinned to From, and uses whatever
// pin it has then. So the first of several requests at once decides for all. The record's flags are added.
func (t *Table) Swap(r Record) (u Use, changed bool) { return t.put(r, false) }

// Accept takes in a pin that a shared store has just given or taken.
func (t *Table) Accept(r Record) Use {
	r.From = AnyMember
	u, _ := t.put(r, true)
	return u
}

func (t *Table) put(r Record, stored bool) (u Use, changed bool) {
	now, s := t.Now(), t.lock(r.Digest)
	i := s.findOrAdd(r.Digest, now)
	e := &s.entries[i]
	was, before := e.member, e.Flags
	if was == (Member{}) || was == r.From || r.From == AnyMember {
		changed = was != r.Member
		flags := before&^(Retired|Unanswered) | r.Flags
		if changed && r.From == AnyMember {
			delete(s.unsaved, r.Digest)
			t.noteChange(s, r.Digest, AnyMember)
		}
		if changed && was != (Member{}) {
			s.noteMove(e, Overruled, now)
			if !stored {
				flags |= Moved | Firm
			}
		}
		s.set(i, r.Member, flags)
	}
	prolonged := e.member == r.Member && t.prolong(e, r, now)
	if stored {
		delete(s.unsaved, r.Digest)
		e.leased = now + t.lease()
	} else if changed || prolonged || e.Flags != before {
		t.noteChange(s, r.Digest, was)
	}
	u = t.use(s, i)
	s.mu.Unlock()
	// Two for one, so that a table that is over a lowered max shrinks, and no request pays for all of that.
	if t.evict() {
		t.evict()
	}
	return u, changed
}

// Retire marks a key's pin as replaced or deleted.
func (t *Table) Retire(d Digest) {
	s := t.lock(d)
	defer s.mu.Unlock()
	if i, found := s.find(d); found {
		s.set(i, s.entries[i].member, s.entries[i].Flags|Retired)
		t.noteChange(s, d, s.entries[i].member)
	}
}

// EndAll ends the pins of a member that goes by any of the names, and closes their streams. It counts those that were live.
func (t *Table) EndAll(names []string) (ended int) {
	now := t.Now()
	for s := range t.eachShard {
		s.each(func(i int32) {
			e := &s.entries[i]
			name, standsIn := strings.CutSuffix(e.member.String(), standInSuffix)
			if !slices.Contains(names, name) {
				return
			}
			if e.live() && !standsIn {
				s.noteMove(e, Cleared, now)
				ended++
			}
			t.noteChange(s, e.digest, e.member)
			s.end(i)
		})
	}
	return ended
}

// Peek returns a key's pin and the time that it has left, and changes nothing.
func (t *Table) Peek(d Digest) (r Record, left time.Duration) {
	s := t.lock(d)
	defer s.mu.Unlock()
	i, found := s.find(d)
	if !found {
		return r, 0
	}
	e, milliseconds := &s.entries[i], t.idle.Load()
	if e.open == 0 {
		milliseconds = max(milliseconds+e.used-t.Now(), 0)
	}
	milliseconds = max(milliseconds, t.until(e)-t.Now())
	return Record{Digest: d, Member: e.member, Used: e.used, Flags: e.Flags}, time.Duration(milliseconds) * time.Millisecond
}

// ByMember counts the pins that are neither retired nor resting.
func (t *Table) ByMember() map[string]int {
	counts := map[string]int{}
	for s := range t.eachShard {
		s.mu.Lock()
		for member, pins := range s.byMember {
			counts[member.String()] += pins
		}
		s.mu.Unlock()
	}
	return counts
}
