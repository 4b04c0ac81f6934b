package placement

import (
	"hash/maphash"
	"math/bits"
)

// dialIndex finds a member by dial address. A pool in a new order looks up
// every upstream, and a Go map takes nearly twice as long. It compares only
// hashes, which are seeded at random and so cannot be made to collide.
type dialIndex struct {
	seed  maphash.Seed
	slots []dialSlot
}

// dialSlot has a hash of 0 while it is free.
type dialSlot struct {
	hash   uint64
	member int
}

func newDialIndex(dials int) dialIndex {
	return dialIndex{maphash.MakeSeed(), make([]dialSlot, 2<<bits.Len(uint(dials)))}
}

// slot returns the dial's slot, or else the free one that it would take.
func (x *dialIndex) slot(dial string) (slot *dialSlot, hash uint64) {
	hash = maphash.String(x.seed, dial) | 1<<63
	for i := hash; ; i++ {
		if slot = &x.slots[i&uint64(len(x.slots)-1)]; slot.hash == hash || slot.hash == 0 {
			return slot, hash
		}
	}
}

func (x *dialIndex) add(dial string, member int) {
	slot, hash := x.slot(dial)
	*slot = dialSlot{hash, member}
}

// MemberAt returns the member with exactly this dial address.
func (t *Table) MemberAt(dial string) (member int, found bool) {
	slot, hash := t.index.slot(dial)
	return slot.member, slot.hash == hash
}
