package ring

import (
	"bytes"
	"encoding/binary"
	"math"

	"github.com/cespare/xxhash/v2"
)

// Native is this package's own layout, with vnodes points per unit of weight.
// A member's points follow from its identity alone, and list order plays no part.
func Native(vnodes int) Layout { return native{vnodes} }

type native struct{ vnodes int }

func (native) String() string { return "native" }

func (l native) measure(m Member) (weight, points float64, err error) {
	if m.Weight > 0 {
		points = max(math.Round(float64(l.vnodes)*m.Weight), 1)
	}
	return m.Weight, points, requireVNodes(l.vnodes)
}

func (native) arrange(members []Member, counts []int) order {
	// Inputs are written a batch ahead, since the CPU stalls on hashing bytes that it has just stored.
	const batch = 64
	points := make([]point, 0, sum(counts))
	for member, m := range members {
		size := len(m.Identity) + 4
		inputs := bytes.Repeat(append([]byte(m.Identity), 0, 0, 0, 0), min(batch, counts[member]))
		for first := 0; first < counts[member]; first += batch {
			n := min(batch, counts[member]-first)
			for i := range n {
				binary.LittleEndian.PutUint32(inputs[(i+1)*size-4:], uint32(first+i))
			}
			for i := range n {
				points = append(points, newPoint(xxhash.Sum64(inputs[i*size:][:size])>>memberBits, member))
			}
		}
	}
	return newNativeOrder(points, members)
}

type nativeOrder struct {
	circle
	roster []Member
}

// newNativeOrder orders equal points by identity, where a circle would use list order.
func newNativeOrder(unsorted []point, members []Member) *nativeOrder {
	o := &nativeOrder{newCircle(unsorted, 1), members}
	for i, p := range o.points {
		for ; i > 0 && o.points[i-1].position() == p.position() &&
			members[o.points[i-1].member()].Identity > members[p.member()].Identity; i-- {
			o.points[i-1], o.points[i] = p, o.points[i-1]
		}
	}
	return o
}

func (o *nativeOrder) owner(key Key) int {
	return o.points[o.successor(key.hash>>memberBits)].member()
}

func (o *nativeOrder) preferred(dst []int, key Key, n int, admit func(int) bool) []int {
	return o.clockwise(dst, o.successor(key.hash>>memberBits), n, admit)
}

func (o *nativeOrder) keeping(points []int) order {
	return newNativeOrder(o.pointsOf(points), o.roster)
}
