package pin

import (
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

func TestTheHistoryHasTheLatestDepartureAndIsBounded(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		table := inMemory(100)
		want := func(n int, from Member, cause Cause) {
			t.Helper()
			if got := table.Earlier(digest(n)); got.From != from || got.Cause != cause {
				t.Errorf("pin %d has left %q for %q, want %q for %q", n, got.From, got.Cause, from, cause)
			}
		}
		for n := range 3 {
			learn(table, n, a).Release()
		}
		want(0, none, "")
		table.Adopt(Record{Digest: digest(0), Member: b})
		learn(table, 1, b).Release()
		table.ExplainMove(digest(1), a, "refused")
		table.EndAll([]string{"a:1"})
		want(0, a, Overruled)
		want(1, a, "refused")
		want(2, a, Cleared)

		time.Sleep(2 * time.Minute)
		table.Sweep()
		want(1, b, Lapsed)
		const flood = 4 * Shards * historySize
		for n := 3; n < flood; n++ {
			learn(table, n, b).Release()
			time.Sleep(time.Millisecond)
		}
		want(3, none, "")
		want(flood-1000, b, Dropped)
		want(2, a, Cleared)
	})
}
