package ring

import (
	"cmp"
	"iter"
	"slices"
	"strconv"
)

// Arc is a stretch of the keyspace, which runs from 0 to 1, and its owner.
type Arc struct {
	Start, End float64
	Member     int
}

// Arcs yields the keyspace in order. The Caddy layout has no arcs.
func (r *Ring) Arcs() iter.Seq[Arc] {
	return func(yield func(Arc) bool) {
		space, ok := r.peekOrder().(keyspace)
		if !ok {
			return
		}
		var start uint64
		for i := range space.arcCount() {
			end, member := space.arc(i)
			if end > start && !yield(Arc{fraction(start), fraction(end), member}) {
				return
			}
			start = end
		}
	}
}

// fraction is exact, and so are sums of its results: positions have 52 bits.
func fraction(length uint64) float64 { return float64(int64(length)) / fullCircle }

// Shares returns each member's exact share of the keyspace.
func (r *Ring) Shares() []float64 {
	shares := make([]float64, len(r.members))
	if contenders, ok := r.peekOrder().(rendezvous); ok {
		for _, c := range contenders {
			shares[c.member] = 1 / float64(len(contenders))
		}
	}
	for arc := range r.Arcs() {
		shares[arc.Member] += arc.End - arc.Start
	}
	return shares
}

// Flow is the share of keys that one member owns in the first ring and one in
// the second. A side is None if its ring has no member left.
type Flow struct {
	From, To int
	Share    float64
}

// Difference says what becomes of the keys when one ring replaces another.
type Difference struct {
	// Moved is the share of keys whose owner has another identity afterwards.
	Moved float64
	// Flows accounts for all keys, moved or not, ordered by From and To.
	Flows []Flow
	// Samples is 0 if the figures are exact, else the number of keys they are estimated from.
	Samples int
}

// Diff compares two rings. It is exact, except with the Caddy layout and
// between two layouts, where there are no common arcs to compare.
func Diff(from, to *Ring) Difference {
	t := newFlowTally(from, to)
	fromSpace, fromHasArcs := from.peekOrder().(keyspace)
	toSpace, toHasArcs := to.peekOrder().(keyspace)
	switch {
	case from.Points() == 0:
		for member, share := range to.Shares() {
			t.add(None, member, share)
		}
	case to.Points() == 0:
		for member, share := range from.Shares() {
			t.add(member, None, share)
		}
	case fromHasArcs && toHasArcs && from.layout.String() == to.layout.String():
		t.overlay(fromSpace, toSpace)
	default:
		return t.sample(from, to)
	}
	return t.difference(0)
}

// flowTally keeps the keys that stay, which are most of them, out of the map.
type flowTally struct {
	counterpart []int
	stayed      []float64
	moved       map[[2]int]float64
}

func newFlowTally(from, to *Ring) *flowTally {
	byIdentity := make(map[string]int, len(to.members))
	for i, m := range to.members {
		byIdentity[m.Identity] = i
	}
	t := &flowTally{make([]int, len(from.members)), make([]float64, len(from.members)), map[[2]int]float64{}}
	for i, m := range from.members {
		var found bool
		t.counterpart[i], found = byIdentity[m.Identity]
		if !found {
			t.counterpart[i] = None
		}
	}
	return t
}

func (t *flowTally) add(from, to int, share float64) {
	if from != None && to != None && t.counterpart[from] == to {
		t.stayed[from] += share
	} else if share > 0 {
		t.moved[[2]int{from, to}] += share
	}
}

func (t *flowTally) overlay(from, to keyspace) {
	i, j := 0, 0
	fromEnd, fromMember := from.arc(i)
	toEnd, toMember := to.arc(j)
	for start := uint64(0); start < fullCircle; {
		for fromEnd <= start {
			i++
			fromEnd, fromMember = from.arc(i)
		}
		for toEnd <= start {
			j++
			toEnd, toMember = to.arc(j)
		}
		end := min(fromEnd, toEnd)
		t.add(fromMember, toMember, fraction(end-start))
		start = end
	}
}

func (t *flowTally) sample(from, to *Ring) Difference {
	samples := 1 << 17
	// A rendezvous lookup costs a hash per member, so large pools get fewer samples.
	for _, r := range []*Ring{from, to} {
		contenders, _ := r.order().(rendezvous)
		for samples*len(contenders) > 1<<24 {
			samples /= 2
		}
	}
	for i := range samples {
		key := NewKey(strconv.FormatUint(combine(0, uint64(i)), 36))
		t.add(from.Owner(key), to.Owner(key), 1/float64(samples))
	}
	return t.difference(samples)
}

func (t *flowTally) difference(samples int) Difference {
	d := Difference{Samples: samples}
	for pair, share := range t.moved {
		d.Moved += share
		d.Flows = append(d.Flows, Flow{pair[0], pair[1], share})
	}
	for member, share := range t.stayed {
		if share > 0 {
			d.Flows = append(d.Flows, Flow{member, t.counterpart[member], share})
		}
	}
	slices.SortFunc(d.Flows, func(a, b Flow) int { return cmp.Or(a.From-b.From, a.To-b.To) })
	return d
}

// DiffWithout is Diff(r.Without(before...), r.Without(after...)). In the native
// and nginx layouts it takes one pass over the points and builds neither ring.
func (r *Ring) DiffWithout(before, after []int) Difference {
	presentBefore, presentAfter := r.present(before), r.present(after)
	if slices.Contains(presentBefore, true) && slices.Contains(presentAfter, true) {
		switch o := r.order().(type) {
		case *nativeOrder:
			return newFlowTally(r, r).sweep(&o.circle, presentBefore, presentAfter)
		case *nginxOrder:
			return newFlowTally(r, r).sweep(&o.circle, presentBefore, presentAfter)
		}
	}
	return Diff(r.Without(before...), r.Without(after...))
}

func (r *Ring) present(away []int) []bool {
	present := make([]bool, len(r.members))
	for member, points := range r.points {
		present[member] = points > 0
	}
	for _, member := range away {
		present[member] = false
	}
	return present
}

// sweep goes anticlockwise, so that the last present member met is the owner of each arc.
func (t *flowTally) sweep(c *circle, before, after []bool) Difference {
	first := func(present []bool) int {
		return c.points[max(slices.IndexFunc(c.points, func(p point) bool { return present[p.member()] }), 0)].member()
	}
	from, to, end := first(before), first(after), uint64(fullCircle)
	for _, p := range slices.Backward(c.points) {
		start := p.position() + c.step
		if share := fraction(end - start); from == to {
			t.stayed[from] += share
		} else {
			t.add(from, to, share)
		}
		end = start
		if before[p.member()] {
			from = p.member()
		}
		if after[p.member()] {
			to = p.member()
		}
	}
	t.add(from, to, fraction(end))
	return t.difference(0)
}
