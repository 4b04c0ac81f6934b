package pin

import (
	"math"
	"sync"
	"sync/atomic"
)

// Every entry is on one circular list, whose head is among a shard's first entries. An entry with
// no open request is on the list of its class, in the order of last use, so expiry and eviction take from the front.
const (
	retired int32 = iota
	guessedOnce
	guessedReturning
	learnedOnce
	learnedReturning
	restingOnce
	restingReturning
	inUse
	lists

	classes = inUse
)

type entry struct {
	digest Digest
	// member is none for a pin that has ended while requests are open, and in a free entry.
	member Member
	// used is the last use, and leased the last use that the store was told of, which may lie ahead.
	used, leased int64
	// until is the end of the pin's own life in Unix seconds, or 0.
	until      uint32
	prev, next int32
	// open counts requests, and strays those of them that went to a member that the pin has since left.
	open   int32
	strays uint16
	Flags
	// origin names the reading of a file that the member came from, or is 0.
	origin Origin
}

func (e *entry) live() bool { return e.member != Member{} && !e.Has(Retired) }

func (e *entry) class() int32 {
	class := guessedOnce
	switch {
	case !e.live():
		return retired
	case e.Has(Resting):
		class = restingOnce
	case e.Has(Learned):
		class = learnedOnce
	}
	if e.Has(Returning) {
		class++
	}
	return class
}

// traffic is what only some pins with open requests have.
type traffic struct {
	// heir is where requests go while the pin waits for an answer to move it.
	heir    Member
	streams map[*stream]struct{}
	// settledBy is the party that last said where the user is.
	settledBy *Party
}

type stream struct {
	member Member
	// party is nil unless several rings share the pin.
	party *Party
	close func()
}

// shard is the part of a table behind one lock.
type shard struct {
	// oldest has the last use of the front of each class's list, for eviction to compare without the lock.
	oldest [classes]atomic.Int64
	// sizes is the table's count of the entries in each class.
	sizes *[classes]atomic.Int64

	mu      sync.Mutex
	index   map[Digest]int32
	entries []entry
	// free is the first unused entry, or 0. Each names the following in next.
	free int32
	// swept is the entry that sweepResting has come to.
	swept    int32
	byMember map[Member]int
	traffic  map[int32]*traffic
	// dropped has the last use among each member's returning keys that went for want of room.
	dropped map[Member]int64
	// unsaved has the pins that the store has yet to hear of, each with the member that the store holds.
	unsaved map[Digest]Member
	// Pins end all the time, and must not push out the memory of the few that move.
	moves, ends history
}

func newShard(sizes *[classes]atomic.Int64) *shard {
	s := &shard{sizes: sizes, byMember: map[Member]int{}, traffic: map[int32]*traffic{}, unsaved: map[Digest]Member{}}
	s.reset()
	return s
}

// reset gives back the memory of a shard that has no pins.
func (s *shard) reset() {
	s.index = map[Digest]int32{}
	s.entries = make([]entry, 0, lists+2)
	s.free = 0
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
	e, list := &s.entries[i], inUse
	if e.open == 0 {
		list = e.class()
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

func (s *shard) relink(i int32) {
	s.unlink(i)
	s.link(i)
}

// findOrAdd returns an entry that has no member if it is new.
func (s *shard) findOrAdd(d Digest, used int64) int32 {
	i, exists := s.index[d]
	if exists {
		return i
	}
	i = s.free
	if i == 0 {
		i = int32(len(s.entries))
		s.entries = append(s.entries, entry{})
	}
	s.free = s.entries[i].next
	s.entries[i], s.index[d] = entry{digest: d, used: used}, i
	s.link(i)
	s.count(i, 1)
	return i
}

func (s *shard) remove(i int32) {
	s.count(i, -1)
	s.unlink(i)
	delete(s.index, s.entries[i].digest)
	s.entries[i], s.free = entry{next: s.free}, i
}

func (s *shard) count(i int32, change int) {
	e := &s.entries[i]
	s.sizes[e.class()].Add(int64(change))
	if e.live() && !e.Has(Resting) {
		s.byMember[e.member] += change
		if s.byMember[e.member] == 0 {
			delete(s.byMember, e.member)
		}
	}
}

// set is the one way to change an entry's member or class.
func (s *shard) set(i int32, to Member, flags Flags) {
	e := &s.entries[i]
	if e.member == to && e.Flags == flags {
		return
	}
	before := e.class()
	s.count(i, -1)
	if e.member != to {
		e.member, e.origin, e.strays = to, 0, uint16(min(e.open, math.MaxUint16))
		if t := s.traffic[i]; t != nil {
			t.heir = Member{}
		}
		s.closeStrayStreams(i, nil)
	}
	e.Flags = flags
	s.count(i, 1)
	if e.open == 0 && e.class() != before {
		s.relink(i)
	}
}

// end leaves the entry of a pin with open requests for the last of them to remove.
func (s *shard) end(i int32) {
	if s.entries[i].open > 0 {
		s.set(i, Member{}, 0)
	} else {
		s.remove(i)
	}
}

func (s *shard) trafficOf(i int32) *traffic {
	if s.traffic[i] == nil {
		s.traffic[i] = &traffic{streams: map[*stream]struct{}{}}
	}
	return s.traffic[i]
}

// closeStrayStreams keeps a room from being in two places. It closes a party's streams that are not on the pin's member.
func (s *shard) closeStrayStreams(i int32, party *Party) {
	t, member := s.traffic[i], s.entries[i].member
	if t == nil {
		return
	}
	for open := range t.streams {
		if open.member != member && (open.party == party || member == Member{}) {
			delete(t.streams, open)
			go open.close()
		}
	}
}

// find does not return a pin that has ended.
func (s *shard) find(d Digest) (i int32, found bool) {
	i, found = s.index[d]
	return i, found && s.entries[i].member != Member{}
}
