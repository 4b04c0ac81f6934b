package ring

import (
	"fmt"
	"strconv"
)

// HAProxy is the layout of HAProxy's "hash-type consistent" with its default
// hash. An identity is a server id, and a weight is a whole number up to 256.
func HAProxy() Layout { return haproxy{} }

type haproxy struct{}

func (haproxy) String() string { return "haproxy" }

func (l haproxy) measure(m Member) (weight, points float64, err error) {
	if _, ok := serverID(m.Identity); !ok {
		return 0, 0, fmt.Errorf("layout haproxy cannot honour the identity %q; use the server's id, a number from 1 without leading zeros", m.Identity)
	}
	if m.Weight > 256 {
		return 0, 0, fmt.Errorf("layout haproxy cannot honour the weight %v; use 0 to 256", m.Weight)
	}
	return m.Weight, 16 * m.Weight, requireWholeWeight(l, m)
}

func serverID(identity string) (id uint32, ok bool) {
	n, err := strconv.ParseUint(identity, 10, 31)
	return uint32(n), err == nil && identity[0] != '0'
}

func (haproxy) arrange(members []Member, counts []int) order {
	points := make([]point, 0, sum(counts))
	for member, m := range members {
		id, _ := serverID(m.Identity)
		for i := range uint32(counts[member]) {
			points = append(points, newPoint(uint64(avalanche(4096*id+i))*step32, member))
		}
	}
	return &nearestOrder{newCircle(points, step32)}
}

// avalanche is Bob Jenkins' 32-bit integer hash, followed by a multiplication.
func avalanche(a uint32) uint32 {
	a = 4097*a + 0x7ED55D16
	a ^= a>>19 ^ 0xC761C23C
	a = 33*a + 0x165667B1
	a = (a + 0xD3A2646C) ^ 512*a
	a = 9*a + 0xFD7046C5
	a ^= a>>16 ^ 0xB55A4F09
	return 3221225473 * a
}

// nearestOrder prefers the nearest point on either side; a tie goes to the lower one.
type nearestOrder struct{ circle }

// outward walks away from a position in both directions at once.
type outward struct {
	position     uint64
	below, above int
}

func (o *nearestOrder) locate(key Key) outward {
	var sdbm uint32
	for i := range len(key.text) {
		sdbm = 65599*sdbm + uint32(key.text[i])
	}
	position := uint64(avalanche(sdbm)) * step32
	above := o.successor(position)
	return outward{position, o.before(above), above}
}

func (o *nearestOrder) before(i int) int {
	if i == 0 {
		i = len(o.points)
	}
	return i - 1
}

func (o *nearestOrder) next(w *outward) (member int) {
	below, above := o.points[w.below], o.points[w.above]
	if (w.position-below.position())%fullCircle <= (above.position()-w.position)%fullCircle {
		w.below = o.before(w.below)
		return below.member()
	}
	w.above = o.wrap(w.above + 1)
	return above.member()
}

func (o *nearestOrder) owner(key Key) int {
	walk := o.locate(key)
	return o.next(&walk)
}

func (o *nearestOrder) preferred(dst []int, key Key, n int, admit func(int) bool) []int {
	var seen memberSet
	walk := o.locate(key)
	for unseen := o.members; unseen > 0 && n > 0; {
		if member := o.next(&walk); seen.add(member) {
			unseen--
			if admit == nil || admit(member) {
				dst = append(dst, member)
				n--
			}
		}
	}
	return dst
}

func (o *nearestOrder) keeping(points []int) order {
	return &nearestOrder{newCircle(o.pointsOf(points), step32)}
}

// The last point may reach round past zero, or the first back before it: one more arc at each end.
func (o *nearestOrder) arcCount() int { return len(o.points) + 2 }

func (o *nearestOrder) arc(i int) (end uint64, member int) {
	here, member := o.unrolled(i - 1)
	next, _ := o.unrolled(i)
	midpoint := (here + next) >> 1
	return uint64(min(max(midpoint+1, 0), 1<<32)) * step32, member
}

// unrolled returns point i of the circle repeated along a line, as a 32-bit hash value.
func (o *nearestOrder) unrolled(i int) (value int64, member int) {
	n := len(o.points)
	p, lap := o.points[(i+n)%n], (i+n)/n-1
	return int64(p.position()/step32) + int64(lap)<<32, p.member()
}
