package pin

import (
	"math"
	"sync"
	"sync/atomic"
)

// Every entry is on one of three circular lists, whose heads are a shard's first entries.
// The two idle lists are in the order of last use, so expiry and eviction take from the front.
const (
	seenOnce int32 = iota
	cameBack
	inUse
	lists
)

type entry struct {
	digest Digest
	// member is none for a pin that has ended while requests are open, and in a free entry.
	member Member
	// used is the last use, and leased the last use that the store was told of, which may lie ahead.
	used, leased int64
	prev, next   int32
	// open counts requests, and strays those of them that went to a member that the pin has since left.
	open   int32
	strays uint16
	// firm is set once the pin is more than this process's guess: it was learned, or a shared store has held it.
	returning, firm bool
}

// shard is the part of a table behind one lock.
type shard struct {
	// oldest has the last use of the front of each idle list, for eviction to compare without the lock.
	oldest [2]atomic.Int64

	mu      sync.Mutex
	index   map[Digest]int32
	entries []entry
	// free is the first unused entry, or 0. Each names the following in next.
	free     int32
	byMember map[Member]int
	// unsaved has the pins that the store has yet to hear of, each with the member that the store holds.
	unsaved map[Digest]Member
}

func (s *shard) init() {
	s.index, s.byMember, s.unsaved = map[Digest]int32{}, map[Member]int{}, map[Digest]Member{}
	for list := range lists {
		s.entries = append(s.entries, entry{prev: list, next: list})
		s.noteFront(list)
	}
}

func (s *shard) noteFront(list int32) {
	switch front := s.entries[list].next; {
	case list == inUse:
	case front == list:
		s.oldest[list].Store(math.MaxInt64)
	default:
		s.oldest[list].Store(s.entries[front].used)
	}
}

// link puts an entry at the back of the list that it belongs on.
func (s *shard) link(i int32) {
	e, list := &s.entries[i], seenOnce
	if e.open > 0 {
		list = inUse
	} else if e.returning {
		list = cameBack
	}
	e.prev, e.next = s.entries[list].prev, list
	s.entries[e.prev].next, s.entries[list].prev = i, i
	if e.prev == list {
		s.noteFront(list)
	}
}

func (s *shard) unlink(i int32) {
	e := &s.entries[i]
	s.entries[e.prev].next, s.entries[e.next].prev = e.next, e.prev
	if e.prev < lists {
		s.noteFront(e.prev)
	}
}

func (s *shard) add(d Digest, used int64) int32 {
	i := s.free
	if i == 0 {
		i, s.entries = int32(len(s.entries)), append(s.entries, entry{})
	}
	s.free = s.entries[i].next
	s.entries[i], s.index[d] = entry{digest: d, used: used}, i
	s.link(i)
	return i
}

func (s *shard) remove(i int32) {
	s.assign(i, Member{})
	s.unlink(i)
	delete(s.index, s.entries[i].digest)
	s.entries[i], s.free = entry{next: s.free}, i
}

func (s *shard) assign(i int32, to Member) {
	e := &s.entries[i]
	if e.member != (Member{}) {
		if s.byMember[e.member]--; s.byMember[e.member] == 0 {
			delete(s.byMember, e.member)
		}
	}
	if e.member, e.strays = to, uint16(min(e.open, math.MaxUint16)); to != (Member{}) {
		s.byMember[to]++
	}
}

// find does not return a pin that has ended.
func (s *shard) find(d Digest) (i int32, found bool) {
	i, found = s.index[d]
	return i, found && s.entries[i].member != Member{}
}
