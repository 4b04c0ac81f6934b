package pin

import (
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

var a, b, none = Named("a:1"), Named("b:1"), Member{}

func digest(n int) Digest { return DigestOf("", strconv.Itoa(n)) }

// use is one whole request, which the ring would place on the given member.
func use(t *Table, n int, placed Member) Member {
	t.Find(digest(n))
	h, found := t.Open(digest(n))
	if !found {
		h, _ = swap(t, n, none, placed)
	}
	h.Release()
	return h.Member
}

func swap(t *Table, n int, from, to Member) (Use, bool) {
	return t.Swap(Record{Digest: digest(n), Member: to, From: from})
}

func learn(t *Table, n int, member Member) Use {
	use, _ := t.Swap(Record{Digest: digest(n), Member: member, From: AnyMember, Flags: Learned})
	return use
}

func has(t *Table, n int) bool {
	known, _ := t.Peek(digest(n))
	return known.Member != none
}

func inMemory(most int) *Table {
	return NewTable(Limits{Idle: time.Minute, Max: most})
}

func TestAPinLivesWhileOpenAndThenForTheIdleTime(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		table := inMemory(10)
		after := func(d time.Duration) bool {
			time.Sleep(d)
			table.Sweep()
			return has(table, 1)
		}
		socket, _ := swap(table, 1, none, a)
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
	bubble.Test(t, func(t *testing.T) {
		table := inMemory(5)
		socket, _ := swap(table, 0, none, a)
		for _, n := range []int{1, 2, 2, 1, 3, 4} {
			time.Sleep(time.Second)
			use(table, n, a)
		}
		for i, victim := range []int{3, 4, 2, 1} {
			if time.Sleep(time.Second); !has(table, victim) {
				t.Fatalf("key %d went too early", victim)
			}
			if swap(table, 10+i, none, a); has(table, victim) {
				t.Fatalf("key %d was not the next to go", victim)
			}
		}
		if swap(table, 20, none, a); !has(table, 0) || table.Dropped.Load() != 4 {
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
	empty, table := heap(), NewTable(Limits{Idle: time.Hour, Max: most})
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
		if got[i] != got[0] || table.Size() != 500 {
			t.Fatalf("requests disagree, with %d pins made", table.Size())
		}
	}
}

func TestRequestsLeftOnTheOldMemberDoNotHoldAMovedPin(t *testing.T) {
	table := inMemory(10)
	stray, _ := swap(table, 1, none, a)
	moved, _ := swap(table, 1, a, b)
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
	var uses []Use
	for range 50_000 {
		n, member := random.IntN(200), []Member{a, b}[random.IntN(2)]
		switch op := random.IntN(100); {
		case op < 30:
			from := []Member{none, a, b}[random.IntN(3)]
			h, _ := swap(table, n, from, member)
			if uses = append(uses, h); model[n] == none || model[n] == from {
				model[n] = member
			}
		case op < 40:
			uses, model[n] = append(uses, learn(table, n, member)), member
		case op < 50:
			table.Retire(digest(n))
			table.Find(digest(n))
			use, _ := table.Open(digest(n))
			use.Release()
		case op == 50:
			table.EndAll([]string{"a:1"})
			maps.DeleteFunc(model, func(_ int, m Member) bool { return m == a })
		case len(uses) > 0:
			i := random.IntN(len(uses))
			uses[i].Release()
			uses = slices.Delete(uses, i, i+1)
		}
		counts := table.ByMember()
		if got, _ := table.Peek(digest(n)); got.Member != model[n] || counts["a:1"]+counts["b:1"] != len(model) {
			t.Fatalf("key %d is on %q and should be on %q; %v of %d", n, got.Member, model[n], counts, len(model))
		}
	}
	for _, h := range uses {
		h.Release()
	}
	if size := table.Size(); int(size) != len(model) {
		t.Errorf("%d entries for %d pins", size, len(model))
	}
}

func TestAKeyThatNobodyIssuedNeverPushesOutALearnedOne(t *testing.T) {
	table := inMemory(100)
	for n := range 100 {
		learn(table, n, a).Release()
	}
	for n := 100; n < 2000; n++ {
		use(table, n, b)
		use(table, n, b)
	}
	if table.Sweep(); !maps.Equal(table.ByMember(), map[string]int{"a:1": 100}) {
		t.Error(table.ByMember())
	}
}

func TestNewLoginsTakeThePlaceOfUsersWhoAreLongGone(t *testing.T) {
	for away, room := range map[time.Duration]int{time.Hour: 100, time.Second: 1} {
		bubble.Test(t, func(t *testing.T) {
			table := NewTable(Limits{Idle: 24 * time.Hour, Max: 1000})
			for n := range 1000 {
				learn(table, n, a).Release()
				use(table, n, a)
			}
			time.Sleep(away)
			for n := range 100 {
				learn(table, 1000+n, b).Release()
				time.Sleep(time.Millisecond)
			}
			if table.ByMember()["b:1"] != room {
				t.Errorf("beside users who were away for %v: %v", away, table.ByMember())
			}
			for n := range 5000 {
				learn(table, 2000+n, b).Release()
			}
			if table.ByMember()["a:1"] < 499 {
				t.Errorf("a flood left %v", table.ByMember())
			}
		})
	}
}

func TestARetiredPinRoutesCountsForNothingAndGoesFirst(t *testing.T) {
	table := inMemory(3)
	use(table, 0, a)
	for n := 1; n < 3; n++ {
		learn(table, n, a).Release()
		table.Retire(digest(n))
	}
	if table.ByMember()["a:1"] != 1 || use(table, 1, b) != a || table.ByMember()["a:1"] != 2 {
		t.Error(table.ByMember())
	}
	if use(table, 3, a); has(table, 2) || !has(table, 0) || table.Dropped.Load() != 0 {
		t.Error("another pin has gone")
	}
}

func TestStreamsAreClosedWhenTheirPinLeaves(t *testing.T) {
	for name, leave := range map[string]func(*Table){
		"moved":           func(table *Table) { swap(table, 1, a, b) },
		"moved elsewhere": func(table *Table) { table.Adopt(Record{Digest: digest(1), Member: b}) },
		"dropped":         func(table *Table) { table.EndAll([]string{"a:1"}) },
	} {
		bubble.Test(t, func(t *testing.T) {
			table := inMemory(10)
			var closed atomic.Int32
			socket, _ := swap(table, 1, none, a)
			socket.Stream(a, nil, func() { closed.Add(1) })
			socket.Stream(a, nil, func() { closed.Add(10) })()
			table.Retire(digest(1))
			if synctest.Wait(); closed.Load() != 0 {
				t.Errorf("%s: closed early", name)
			}
			leave(table)
			socket.Stream(a, nil, func() { closed.Add(100) })
			if synctest.Wait(); closed.Load() != 101 {
				t.Errorf("%s: %d", name, closed.Load())
			}
		})
	}
}

func TestAPartyClosesOnlyItsOwnStreams(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		table, one, two := inMemory(10), new(Party), new(Party)
		var closed atomic.Int32
		want := func(when string, sum int32) {
			t.Helper()
			if synctest.Wait(); closed.Load() != sum {
				t.Fatalf("%s: closed %d, want %d", when, closed.Load(), sum)
			}
		}
		socket, _ := swap(table, 1, none, a)
		socket.Stream(a, one, func() { closed.Add(1) })
		socket.Stream(a, two, func() { closed.Add(10) })
		moved, _ := swap(table, 1, a, b)
		moved.Settle(one)
		want("after the first party's move", 1)
		socket.Stream(a, one, func() { closed.Add(100) })
		socket.Stream(a, two, func() { closed.Add(1000) })
		want("after streams that were late", 101)
		moved.Settle(two)
		want("after the second has followed", 1111)
	})
}

func TestAPinInUseIsWrittenOncePerLease(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		limits := Limits{Idle: 80 * time.Second, Max: 10, Saved: true}
		table := NewTable(limits)
		writes := func(seconds int) (total int) {
			for range seconds {
				use(table, 1, a)
				for shard := range Shards {
					total += len(table.Changes(shard, false))
				}
				time.Sleep(time.Second)
			}
			return total
		}
		if total := writes(80); total < 8 || total > 10 {
			t.Errorf("%d writes", total)
		}
		limits.Idle = 24 * time.Hour
		table.Configure(limits)
		writes(20)
		limits.Idle = 8 * time.Second
		if table.Configure(limits); writes(1) != 1 {
			t.Error("a lease from a longer idle time is still trusted")
		}
	})
}
