package ring

import (
	"math/bits"
	"slices"
)

const (
	memberBits   = 12
	positionBits = 64 - memberBits
	fullCircle   = 1 << positionBits

	// step32 is the distance between neighbouring values of a 32-bit hash.
	step32 = 1 << (positionBits - 32)
)

// point holds a position above a member's index. It takes 8 bytes, and sorts
// by position and then by list order.
type point uint64

func newPoint(position uint64, member int) point { return point(position<<memberBits | uint64(member)) }
func (p point) position() uint64                 { return uint64(p) >> memberBits }
func (p point) member() int                      { return int(p & (MaxMembers - 1)) }

// circle is a sorted, non-empty list of points with an index on their top bits.
type circle struct {
	points []point
	// index[b] is the first point in bucket b or after it.
	index []uint32
	shift uint8
	// step is the distance between neighbouring values of the key hash.
	step uint64
	// members counts those that have a point, so that a walk knows when to stop.
	members int
}

// newCircle takes over unsorted. The index has a bucket for every 2 to 4 points.
func newCircle(unsorted []point, step uint64) circle {
	indexBits := max(bits.Len(uint(len(unsorted)))-2, 1)
	c := circle{points: sortPoints(unsorted), index: make([]uint32, 1<<indexBits), shift: uint8(64 - indexBits), step: step}
	var present memberSet
	for _, p := range c.points {
		c.index[p>>c.shift]++
		if present.add(p.member()) {
			c.members++
		}
	}
	countsToOffsets(c.index)
	return c
}

// sortPoints sorts by radix on the top three bytes. It splits by the first, so that
// the other passes stay in the cache. Hashes are spread evenly, so that leaves next
// to nothing for the insertion sort.
func sortPoints(points []point) []point {
	sorted, start := make([]point, len(points)), uint32(0)
	for _, end := range distribute(sorted, points, 56) {
		part, scratch := sorted[start:end], points[:end-start]
		start = end
		if len(part) > 1 {
			distribute(scratch, part, 40)
			distribute(part, scratch, 48)
		}
	}
	for i, p := range sorted {
		for ; i > 0 && sorted[i-1] > p; i-- {
			sorted[i-1], sorted[i] = p, sorted[i-1]
		}
	}
	return sorted
}

// distribute copies points in the stable order of one byte, and returns where each of its values ends.
func distribute(dst, src []point, shift uint8) (offsets [256]uint32) {
	for _, p := range src {
		offsets[uint8(p>>shift)]++
	}
	countsToOffsets(offsets[:])
	for _, p := range src {
		offset := &offsets[uint8(p>>shift)]
		dst[*offset] = p
		*offset++
	}
	return offsets
}

func countsToOffsets(counts []uint32) {
	var offset uint32
	for i, count := range counts {
		counts[i] = offset
		offset += count
	}
}

// search returns the first point at or after position, or len(c.points).
func (c *circle) search(position uint64) int {
	target := newPoint(position, 0)
	i := int(c.index[target>>c.shift])
	// Four at a time and without a branch each, which the CPU could not predict.
	for i+4 <= len(c.points) {
		next := c.points[i : i+4]
		passed := below(next[0], target) + below(next[1], target) + below(next[2], target) + below(next[3], target)
		i += passed
		if passed < 4 {
			return i
		}
	}
	for i < len(c.points) && c.points[i] < target {
		i++
	}
	return i
}

// below is 1 if a < b, else 0.
func below(a, b point) int {
	_, borrow := bits.Sub64(uint64(a), uint64(b), 0)
	return int(borrow)
}

func (c *circle) wrap(i int) int {
	if i == len(c.points) {
		return 0
	}
	return i
}

// successor returns the first point clockwise from position.
func (c *circle) successor(position uint64) int { return c.wrap(c.search(position)) }

// clockwise appends the first n distinct, admitted members from point i on.
func (c *circle) clockwise(dst []int, i, n int, admit func(int) bool) []int {
	var seen memberSet
	for unseen := c.members; unseen > 0 && n > 0; i = c.wrap(i + 1) {
		if member := c.points[i].member(); seen.add(member) {
			unseen--
			if admit == nil || admit(member) {
				dst = append(dst, member)
				n--
			}
		}
	}
	return dst
}

// pointsOf returns the points of the members whose count is above zero.
func (c *circle) pointsOf(counts []int) []point {
	return slices.DeleteFunc(slices.Clone(c.points), func(p point) bool { return counts[p.member()] == 0 })
}

func (c *circle) arcCount() int { return len(c.points) + 1 }

func (c *circle) arc(i int) (end uint64, member int) {
	if i == len(c.points) {
		return fullCircle, c.points[0].member()
	}
	return c.points[i].position() + c.step, c.points[i].member()
}

type memberSet [MaxMembers / 64]uint64

// add reports whether member is new to the set.
func (s *memberSet) add(member int) bool {
	word, bit := &s[member/64], uint64(1)<<(member%64)
	isNew := *word&bit == 0
	*word |= bit
	return isNew
}
