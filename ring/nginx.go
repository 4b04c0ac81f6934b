package ring

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
	"strings"
	"unsafe"
)

// Nginx is the layout of nginx's "hash ... consistent". An identity is the
// address as typed on the server line, and a weight is a whole number.
func Nginx() Layout { return nginx{} }

type nginx struct{}

func (nginx) String() string { return "nginx" }

func (l nginx) measure(m Member) (weight, points float64, err error) {
	return m.Weight, 160 * m.Weight, requireWholeWeight(l, m)
}

func (nginx) arrange(members []Member, counts []int) order {
	points := make([]point, 0, sum(counts))
	for member, m := range members {
		host, port := splitNginxAddress(m.Identity)
		input := []byte(host + "\x00" + port + "\x00\x00\x00\x00")
		for range counts[member] {
			value := crc32.ChecksumIEEE(input)
			binary.LittleEndian.PutUint32(input[len(input)-4:], value)
			points = append(points, newPoint(uint64(value)*step32, member))
		}
	}
	// Of equal points only that of the server listed first survives.
	points = slices.CompactFunc(newCircle(points, step32).points, func(a, b point) bool { return a.position() == b.position() })
	return &nginxOrder{newCircle(points, step32)}
}

func splitNginxAddress(address string) (host, port string) {
	const unix = "unix:"
	if len(address) >= len(unix) && strings.EqualFold(address[:len(unix)], unix) {
		return address[len(unix):], ""
	}
	if host, found := strings.CutSuffix(strings.TrimRight(address, "0123456789"), ":"); found {
		return host, address[len(host)+1:]
	}
	return address, ""
}

type nginxOrder struct{ circle }

func (o *nginxOrder) locate(key Key) int {
	return o.successor(uint64(crc32.ChecksumIEEE(readOnlyBytes(key.text))) * step32)
}

func (o *nginxOrder) owner(key Key) int { return o.points[o.locate(key)].member() }

func (o *nginxOrder) preferred(dst []int, key Key, n int, admit func(int) bool) []int {
	return o.clockwise(dst, o.locate(key), n, admit)
}

func (o *nginxOrder) keeping(points []int) order {
	return &nginxOrder{newCircle(o.pointsOf(points), step32)}
}

// readOnlyBytes spares a lookup the copy that crc32 and sha256 would force.
func readOnlyBytes(s string) []byte { return unsafe.Slice(unsafe.StringData(s), len(s)) }
