package ring

import (
	"crypto/sha256"
	"encoding/binary"
	"math"
	"strconv"
)

// Varnish is the layout of Varnish's shard director, with its number of
// replicas. An identity is a backend's name. As in Varnish, a positive weight
// below 1 counts as 1.
func Varnish(replicas int) Layout { return varnish{replicas} }

type varnish struct{ replicas int }

func (varnish) String() string { return "varnish" }

func (l varnish) measure(m Member) (weight, points float64, err error) {
	if m.Weight > 0 {
		weight = max(m.Weight, 1)
	}
	return weight, math.Floor(float64(l.replicas) * weight), requireVNodes(l.replicas)
}

func (varnish) arrange(members []Member, counts []int) order {
	points := make([]point, 0, sum(counts))
	for member, m := range members {
		input := []byte(m.Identity)
		for i := range counts[member] {
			input = strconv.AppendInt(input[:len(m.Identity)], int64(i), 10)
			points = append(points, newPoint(shardPosition(input), member))
		}
	}
	return &shardOrder{circle: newCircle(points, step32), beyond: len(points) - 1}
}

func shardPosition(input []byte) uint64 {
	digest := sha256.Sum256(input)
	return uint64(binary.LittleEndian.Uint32(digest[sha256.Size-4:])) * step32
}

type shardOrder struct {
	circle
	// beyond is the point for keys above the largest: that point itself, since
	// a lookup does not wrap, or the smallest once its member is away.
	beyond int
}

func (o *shardOrder) locate(key Key) int {
	if i := o.search(shardPosition(readOnlyBytes(key.text))); i < len(o.points) {
		return i
	}
	return o.beyond
}

func (o *shardOrder) owner(key Key) int { return o.points[o.locate(key)].member() }

func (o *shardOrder) preferred(dst []int, key Key, n int, admit func(int) bool) []int {
	return o.clockwise(dst, o.locate(key), n, admit)
}

func (o *shardOrder) keeping(points []int) order {
	rest := &shardOrder{circle: newCircle(o.pointsOf(points), step32)}
	if o.beyond > 0 && points[o.points[o.beyond].member()] > 0 {
		rest.beyond = len(rest.points) - 1
	}
	return rest
}

func (o *shardOrder) arc(i int) (end uint64, member int) {
	if i == len(o.points) {
		return fullCircle, o.points[o.beyond].member()
	}
	return o.circle.arc(i)
}
