package pin

import (
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

var a, b, none = Named("a:1"), Named("b:1"), Member{}

func digest(n int) Digest { return DigestOf("", strconv.Itoa(n)) }

// use is one whole request, which the ring would place on the given member.
func use(t *Table, n int, placed Member) Member {
	h, found := t.Open(digest(n))
	if !found {
		h, _ = t.Swap(digest(n), none, placed)
	}
	h.Release()
	return h.Member
}

func has(t *Table, n int) bool {
	member, _ := t.Peek(digest(n))
	return member != none
}

func inMemory(most int) *Table {
	return NewTable(Options{Idle: time.Minute, Max: most, Store: "memory"})
}

func TestAPinLivesWhileOpenAndThenForTheIdleTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := inMemory(10)
		after := func(d time.Duration) bool {
			time.Sleep(d)
			table.Sweep()
			return has(table, 1)
		}
		socket, _ := table.Swap(digest(1), none, a)
		if use(table, 1, b) != a || !after(time.Hour) {
			t.Fatal("the pin did not last while a request was open")
		}
		socket.Release()
		if alive := after(59 * time.Second); !alive {
			t.Fatal("the pin expired early")
		} else if _, left := table.Peek(digest(1)); left != time.Second {
			t.Errorf("%v left", left)
		}
		if after(time.Second) || table.Expired.Load() != 1 || len(table.ByMember()) > 0 {
			t.Error("the pin did not expire")
		}
	})
}

func TestEvictionTakesOneOffKeysFirstAndNeverAnOpenOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := inMemory(5)
		socket, _ := table.Swap(digest(0), none, a)
		for _, n := range []int{1, 2, 2, 1, 3, 4} {
			time.Sleep(time.Second)
			use(table, n, a)
		}
		for i, victim := range []int{3, 4, 2, 1} {
			if time.Sleep(time.Second); !has(table, victim) {
				t.Fatalf("key %d went too early", victim)
			}
			if table.Swap(digest(10+i), none, a); has(table, victim) {
				t.Fatalf("key %d was not the next to go", victim)
			}
		}
		if table.Swap(digest(20), none, a); !has(table, 0) || table.Dropped.Load() != 4 {
			t.Error("an open pin was dropped")
		}
		socket.Release()
	})
}

func heap() uint64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc
}

func TestAFloodLeavesMemoryFlatAndReturningUsersInPlace(t *testing.T) {
	const most, users = 30_000, 10_000
	empty, table := heap(), NewTable(Options{Idle: time.Hour, Max: most, Store: "memory"})
	flood := func(from, to int) uint64 {
		for n := from; n < to; n++ {
			use(table, n, b)
		}
		return heap() - empty
	}
	for n := range 2 * users {
		use(table, n%users, a)
	}
	full, flooded := flood(users, 2*most), flood(2*most, 12*most)
	if counts := table.ByMember(); counts["a:1"] != users || counts["b:1"] != most-users || flooded > full*5/4 {
		t.Errorf("%v pins in %d bytes, which were %d", counts, flooded, full)
	}
}

func TestFirstRequestsAtOnceAllGetOneMember(t *testing.T) {
	table := inMemory(1000)
	var requests sync.WaitGroup
	var got [16][500]Member
	for i := range got {
		requests.Go(func() {
			for n := range got[i] {
				got[i][n] = use(table, n, Named(strconv.Itoa(i)))
			}
		})
	}
	requests.Wait()
	for i := range got {
		if got[i] != got[0] || table.Made.Load() != 500 {
			t.Fatalf("requests disagree, with %d pins made", table.Made.Load())
		}
	}
}

func TestRequestsLeftOnTheOldMemberDoNotHoldAMovedPin(t *testing.T) {
	table := inMemory(10)
	stray, _ := table.Swap(digest(1), none, a)
	moved, _ := table.Swap(digest(1), a, b)
	if !moved.Alone() {
		t.Error("a request on the old member counts for the new one")
	}
	stray.Release()
	if table.Open(digest(1)); moved.Alone() {
		t.Error("another request on the member does not count")
	}
}

func TestTheTableAgreesWithAMap(t *testing.T) {
	table, model, random := inMemory(1000), map[int]Member{}, rand.New(rand.NewPCG(1, 1))
	var holds []Hold
	for range 50_000 {
		n, member := random.IntN(200), []Member{a, b}[random.IntN(2)]
		switch op := random.IntN(100); {
		case op < 30:
			from := []Member{none, a, b}[random.IntN(3)]
			h, _ := table.Swap(digest(n), from, member)
			if holds = append(holds, h); model[n] == none || model[n] == from {
				model[n] = member
			}
		case op < 40:
			holds, model[n] = append(holds, table.Learn(digest(n), member)), member
		case op < 50:
			table.End(digest(n))
			delete(model, n)
		case op == 50:
			table.EndAll([]string{"a:1"})
			maps.DeleteFunc(model, func(_ int, m Member) bool { return m == a })
		case len(holds) > 0:
			i := random.IntN(len(holds))
			holds[i].Release()
			holds = slices.Delete(holds, i, i+1)
		}
		counts := table.ByMember()
		if got, _ := table.Peek(digest(n)); got != model[n] || counts["a:1"]+counts["b:1"] != len(model) {
			t.Fatalf("key %d is on %q and should be on %q; %v of %d", n, got, model[n], counts, len(model))
		}
	}
	for _, h := range holds {
		h.Release()
	}
	if size := table.size.Load(); int(size) != len(model) {
		t.Errorf("%d entries for %d pins", size, len(model))
	}
}
