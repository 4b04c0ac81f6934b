package ring

import (
	"fmt"
	"math"
)

// Layout is a rule that gives each key its order of preference.
type Layout interface {
	// String returns the layout's name.
	String() string

	// measure returns the weight that counts for m and its number of points,
	// or says why the layout cannot honour m.
	measure(m Member) (weight, points float64, err error)
	arrange(members []Member, points []int) order
}

// order is a layout applied to one list of members.
type order interface {
	owner(key Key) int
	preferred(dst []int, key Key, n int, admit func(int) bool) []int
	// keeping drops the members whose number of points is now zero.
	keeping(points []int) order
}

// keyspace is an order that cuts the range of its key hash into arcs, which
// makes shares and differences exact.
type keyspace interface {
	arcCount() int
	// arc returns where arc i ends, exclusive, and its member. Ends never
	// decrease, and the last one is fullCircle.
	arc(i int) (end uint64, member int)
}

func requireWholeWeight(layout Layout, m Member) error {
	if m.Weight != math.Trunc(m.Weight) {
		return fmt.Errorf("layout %s cannot honour the fractional weight %v; use a whole number", layout, m.Weight)
	}
	return nil
}

func requireVNodes(vnodes int) error {
	if vnodes < 1 {
		return fmt.Errorf("vnodes %d is out of range; use 1 or more", vnodes)
	}
	return nil
}
