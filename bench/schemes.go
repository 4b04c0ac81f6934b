package main

import (
	"fmt"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// placer gives a key's member by its number.
type placer func(key string) int

// scheme builds placers for members 0 to n-1 of one set of addresses: as they
// are, after member n has joined, and after member n/2 has left.
type scheme struct {
	name  string
	build func(set, n int, change change) placer
}

type change int

const (
	unchanged change = iota
	joined
	left
)

func (c change) members(n int) (numbers []int) {
	for i := range n + 1 {
		if absent := i == n && c != joined || i == n/2 && c == left; !absent {
			numbers = append(numbers, i)
		}
	}
	return numbers
}

var schemes = []scheme{
	{"native, 1 point", ringOf(ring.Native(1))},
	{"native, 160 points", ringOf(ring.Native(160))},
	{"native, 2,048 points", ringOf(ring.Native(2048))},
	{"layout caddy", ringOf(ring.Caddy())},
	{"layout nginx", ringOf(ring.Nginx())},
	{"layout haproxy", ringOf(ring.HAProxy())},
	{"layout varnish", ringOf(ring.Varnish(67))},
	{"hash % N", modulo},
	{"16,384 slots", slots},
	{"ranges", ranges},
}

func newRing(layout ring.Layout, set int, numbers []int) *ring.Ring {
	members := make([]ring.Member, len(numbers))
	for i, number := range numbers {
		members[i] = ring.Member{Identity: fmt.Sprintf("10.%d.%d.%d:8080", set, number/250, 1+number%250), Weight: 1}
		if layout.String() == "haproxy" {
			members[i].Identity = fmt.Sprint(1 + 1000*set + number)
		}
	}
	r, err := ring.New(layout, members)
	if err != nil {
		panic(err)
	}
	return r
}

func ringOf(layout ring.Layout) func(int, int, change) placer {
	return func(set, n int, c change) placer {
		numbers := c.members(n)
		r := newRing(layout, set, numbers)
		return func(key string) int { return numbers[r.Owner(ring.NewKey(key))] }
	}
}

func modulo(_, n int, c change) placer {
	numbers := c.members(n)
	return func(key string) int { return numbers[ring.NewKey(key).Hash()%uint64(len(numbers))] }
}

// slots reassigns as few as it can, which takes a table that all proxies share.
func slots(_, n int, c change) placer {
	owners, rest := make([]uint16, 16384), c.members(n)
	for slot := range owners {
		switch owner, turn := slot%n, slot/n; {
		case c == joined && (turn+owner)%(n+1) == 0:
			owners[slot] = uint16(n)
		case c == left && owner == n/2:
			owners[slot] = uint16(rest[turn%len(rest)])
		default:
			owners[slot] = uint16(owner)
		}
	}
	return func(key string) int { return int(owners[ring.NewKey(key).Hash()%16384]) }
}

// ranges cuts the keys' alphabetical order evenly. A new member takes half of
// the first range, and one that leaves hands its range to a neighbour.
func ranges(_, n int, c change) placer {
	width := ^uint64(0) / uint64(n)
	var starts []string
	var owners []int
	for _, number := range c.members(n) {
		start, at := uint64(number)*width, len(starts)
		if number == n {
			start, at = width/2, 1
		}
		starts, owners = slices.Insert(starts, at, fmt.Sprintf("%016x", start)), slices.Insert(owners, at, number)
	}
	return func(key string) int {
		i, exact := slices.BinarySearch(starts, key)
		if !exact {
			i--
		}
		return owners[i]
	}
}
