package pin

import (
	"maps"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

const day = 24 * time.Hour

func learnFor(t *Table, n int, member Member, life time.Duration) {
	use, _ := t.Swap(Record{Digest: digest(n), Member: member, From: AnyMember, Flags: Learned, Life: life})
	use.Release()
}

func TestALearnedPinLastsAsLongAsItsCookie(t *testing.T) {
	for _, c := range []struct {
		life, want time.Duration
		idleOnly   bool
	}{
		{14 * day, 14 * day, false}, {0, time.Hour, false}, {time.Minute, time.Hour, false}, {-day, time.Hour, false},
		{9000 * day, 400 * day, false}, {14 * day, time.Hour, true},
	} {
		bubble.Test(t, func(t *testing.T) {
			table := NewTable(Limits{Idle: time.Hour, Max: 1000, IdleOnly: c.idleOnly})
			// Pins with a longer life must not keep those behind them.
			for n := range 200 {
				learnFor(table, 1+n, b, 400*day)
			}
			learnFor(table, 0, a, c.life)
			time.Sleep(c.want - time.Second)
			table.Sweep()
			if !has(table, 0) {
				t.Errorf("%+v: the pin has lapsed early", c)
			}
			time.Sleep(10 * time.Minute)
			table.Sweep()
			if has(table, 0) {
				t.Errorf("%+v: the pin has not lapsed", c)
			}
		})
	}
}

func TestARestingPinCountsOnlyOnceItIsUsedAgain(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		table := inMemory(10)
		learnFor(table, 0, a, day)
		learnFor(table, 1, a, day)
		time.Sleep(time.Hour)
		table.Sweep()
		if _, flags := table.Find(digest(0)); !flags.Has(Resting) || len(table.ByMember()) > 0 {
			t.Errorf("the flags are %b, and the counts %v", flags, table.ByMember())
		}
		if use(table, 0, b) != a || table.ByMember()["a:1"] != 1 {
			t.Errorf("after a request the counts are %v", table.ByMember())
		}
		table.Configure(Limits{Idle: time.Minute, Max: 10, IdleOnly: true})
		table.Sweep()
		if !has(table, 0) || has(table, 1) {
			t.Error("an idle time that is written later does not end the resting pin alone")
		}
	})
}

func TestRestingPinsMakeRoomInOrder(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		table := inMemory(100)
		for n := range 100 {
			learnFor(table, n, a, day)
			if n < 80 {
				use(table, n, a)
			}
		}
		time.Sleep(time.Hour)
		table.Sweep()
		for _, step := range []struct {
			flood func(n int)
			users int
		}{
			{func(n int) { use(table, 1000+n, b) }, 80},
			{func(n int) { learnFor(table, 5000+n, b, day) }, 50},
		} {
			for n := range 1000 {
				step.flood(n)
			}
			left := map[bool]int{}
			for n := range 100 {
				if has(table, n) {
					left[n < 80]++
				}
			}
			if !maps.Equal(left, map[bool]int{true: step.users}) || table.Size() != 100 {
				t.Errorf("%d users and %d one-off ids are left, want %d users", left[true], left[false], step.users)
			}
		}
	})
}

func TestACookieThatIsSetWithEveryResponseIsWrittenOncePerLease(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		table, writes := NewTable(Limits{Idle: 80 * time.Second, Max: 10, Saved: true}), 0
		for range 80 {
			learnFor(table, 1, a, day)
			for shard := range Shards {
				writes += len(table.Changes(shard, false))
			}
			if _, left := table.Peek(digest(1)); left < day {
				t.Fatalf("the pin has %v left", left)
			}
			time.Sleep(time.Second)
		}
		if writes > 16 {
			t.Errorf("%d writes", writes)
		}
	})
}
