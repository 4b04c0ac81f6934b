package pin

import (
	"math"
	"sync/atomic"
	"time"
)

// leaseShare is the part of the idle time that a store is told of in advance.
// A pin in steady use is thus written that many times in each idle time, however many requests it has.
const leaseShare = 8

// batch is the most entries that upkeep handles before it lets requests have a shard's lock.
const batch = 512

// Counts says what has become of a table's pins.
type Counts struct{ Made, Learned, Moved, Expired, Dropped atomic.Uint64 }

// Table holds a ring's pins. Requests wait only for others in the same shard, and for one batch of upkeep.
type Table struct {
	Counts
	// Late counts the answers of a shared store that came after their requests had gone on.
	Late atomic.Uint64

	start     time.Time
	idle, max atomic.Int64
	// saved is set if a store takes the changes, and shared holds that store if a fleet uses it.
	saved  atomic.Bool
	shared atomic.Pointer[redisStore]
	size   atomic.Int64
	shards [32]shard
}

// NewTable returns an empty table.
func NewTable(o Options) *Table {
	t := &Table{start: time.Now()}
	for i := range t.shards {
		t.shards[i].init()
	}
	t.Configure(o)
	return t
}

// Configure applies new limits to the pins that there are.
func (t *Table) Configure(o Options) {
	t.idle.Store(max(o.Idle.Milliseconds(), 1))
	t.max.Store(int64(o.Max))
	t.saved.Store(o.Store != "memory")
}

// now is in Unix milliseconds, and does not jump when the clock is set.
func (t *Table) now() int64 { return t.start.UnixMilli() + time.Since(t.start).Milliseconds() }

func (t *Table) lease() int64 { return t.idle.Load() / leaseShare }

func (t *Table) lock(d Digest) *shard {
	s := &t.shards[int(d[0])%len(t.shards)]
	s.mu.Lock()
	return s
}

// Hold keeps a pin alive for one open request. The zero value holds nothing.
type Hold struct {
	Member Member
	table  *Table
	shard  *shard
	entry  int32
}

func (t *Table) hold(s *shard, i int32) Hold {
	e := &s.entries[i]
	if e.open++; e.open == 1 {
		s.unlink(i)
		s.link(i)
	}
	return Hold{e.member, t, s, i}
}

// Open holds a key's pin if this process knows it.
func (t *Table) Open(d Digest) (h Hold, found bool) {
	s := t.lock(d)
	defer s.mu.Unlock()
	i, found := s.find(d)
	if !found {
		return h, false
	}
	if e := &s.entries[i]; !e.returning {
		e.returning = true
		t.noteChange(s, d, e.member)
	}
	return t.hold(s, i), true
}

// Release is called once for each Hold.
func (h Hold) Release() {
	if h.table == nil {
		return
	}
	t, s, now := h.table, h.shard, h.table.now()
	s.mu.Lock()
	defer s.mu.Unlock()
	e := &s.entries[h.entry]
	if e.open--; e.member != h.Member && e.strays > 0 {
		e.strays--
	}
	switch {
	case e.open > 0:
	case e.member == Member{}:
		t.remove(s, h.entry)
	default:
		if e.used, e.strays = now, 0; now > e.leased {
			t.noteChange(s, e.digest, e.member)
		}
		s.unlink(h.entry)
		s.link(h.entry)
	}
}

// Alone reports whether the key has no other request open on the held member.
func (h Hold) Alone() bool {
	h.shard.mu.Lock()
	defer h.shard.mu.Unlock()
	e := &h.shard.entries[h.entry]
	return e.member != h.Member || e.open-int32(e.strays) <= 1
}

// Swap pins a key to a member if it has no pin or is pinned to from, and holds
// whatever pin it has then. So the first of several requests at once decides for all.
func (t *Table) Swap(d Digest, from, to Member) (h Hold, changed bool) {
	if stored, err := t.shared.Load().swap(d, from.String(), to); err == nil {
		h, _ = t.put(record{digest: d, member: stored.member, firm: true, returning: !stored.changed}, true, true)
		changed = stored.changed
	} else {
		h, changed = t.put(record{digest: d, member: to, from: from}, false, false)
	}
	if changed && from == (Member{}) {
		t.Made.Add(1)
	} else if changed {
		t.Moved.Add(1)
	}
	return h, changed
}

// Learn pins a key to the member that issued it, whatever pin it had.
func (t *Table) Learn(d Digest, member Member) Hold {
	if known, _ := t.Peek(d); known == member {
		h, _ := t.put(record{digest: d, member: member}, true, false)
		return h
	}
	_, err := t.shared.Load().swap(d, anyMember, member)
	h, _ := t.put(record{digest: d, member: member, firm: true}, true, err == nil)
	t.Learned.Add(1)
	return h
}

// put sets a pin if it is absent, is r.from, or is overruled. stored says that the store has it already.
func (t *Table) put(r record, overrule, stored bool) (h Hold, changed bool) {
	now, s := t.now(), t.lock(r.digest)
	i, exists := s.index[r.digest]
	if !exists {
		i = s.add(r.digest, now)
		t.size.Add(1)
	}
	e := &s.entries[i]
	if was := e.member; was != r.member && (overrule || was == r.from || was == Member{}) {
		s.assign(i, r.member)
		t.noteChange(s, r.digest, was)
		changed = true
	}
	if stored {
		delete(s.unsaved, r.digest)
		e.leased = now + t.lease()
	}
	e.firm, e.returning = e.firm || r.firm, e.returning || r.returning
	h = t.hold(s, i)
	s.mu.Unlock()
	// Two for one, so that a table that is over a lowered max shrinks, and no request pays for all of that.
	for evicted := 0; evicted < 2 && t.evict(); {
		evicted++
	}
	return h, changed
}

// End drops a key's pin.
func (t *Table) End(d Digest) {
	s := t.lock(d)
	defer s.mu.Unlock()
	if i, found := s.find(d); found {
		t.noteChange(s, d, s.entries[i].member)
		t.end(s, i)
	}
}

func (t *Table) end(s *shard, i int32) {
	if s.entries[i].open > 0 {
		s.assign(i, Member{})
	} else {
		t.remove(s, i)
	}
}

func (t *Table) remove(s *shard, i int32) {
	s.remove(i)
	t.size.Add(-1)
}

// Peek returns a key's member and the time that the pin has left, and changes nothing.
func (t *Table) Peek(d Digest) (member Member, left time.Duration) {
	s := t.lock(d)
	defer s.mu.Unlock()
	i, found := s.find(d)
	if !found {
		return member, 0
	}
	e, milliseconds := &s.entries[i], t.idle.Load()
	if e.open == 0 {
		milliseconds = max(milliseconds+e.used-t.now(), 0)
	}
	return e.member, time.Duration(milliseconds) * time.Millisecond
}

// ByMember counts the pins.
func (t *Table) ByMember() map[string]int {
	counts := map[string]int{}
	for i := range t.shards {
		s := &t.shards[i]
		s.mu.Lock()
		for member, pins := range s.byMember {
			counts[member.String()] += pins
		}
		s.mu.Unlock()
	}
	return counts
}

// evict drops one pin if the table is over its max: the longest idle of those
// seen only once, or else of all. It reports whether there was one to drop.
func (t *Table) evict() bool {
	for list := seenOnce; list < inUse && t.size.Load() > t.max.Load(); {
		var s *shard
		oldest := int64(math.MaxInt64)
		for i := range t.shards {
			if used := t.shards[i].oldest[list].Load(); used < oldest {
				s, oldest = &t.shards[i], used
			}
		}
		if s == nil {
			list++
			continue
		}
		s.mu.Lock()
		front := s.entries[list].next
		if front != list {
			t.forget(s, front)
			t.Dropped.Add(1)
		}
		if s.mu.Unlock(); front != list {
			return true
		}
	}
	return false
}

// forget removes a pin without telling the store, where it lapses by itself.
func (t *Table) forget(s *shard, i int32) {
	delete(s.unsaved, s.entries[i].digest)
	t.remove(s, i)
}
