package cluster

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

func TestWaitingRequestsShareOneBuild(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		r := p.load()
		for _, dials := range [][]string{{"a:1", "b:1"}, {"a:1", "b:1", "c:1"}} {
			snapshots := make([]*Snapshot, 64)
			var requests sync.WaitGroup
			for i := range snapshots {
				requests.Go(func() {
					snapshots[i] = ViewOf(r, "", fakes(append(slices.Clone(dials[i%2:]), dials...)...), true).Snapshot
				})
			}
			requests.Wait()
			if distinct := len(slices.Compact(snapshots)); distinct != 1 {
				t.Errorf("%d snapshots for %v", distinct, dials)
			}
			if got := len(snapshots[0].Backends); got != len(dials) {
				t.Errorf("%d backends for %v", got, dials)
			}
		}
	})
}

func TestRequestsGoOnDuringASlowBuild(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		r := p.load()
		before := place(ViewOf(r, "", fakes("a:1", "b:1", "c:1"), true))
		for range cap(r.cluster.builders) {
			r.cluster.builders <- struct{}{}
		}
		for i, address := range place(ViewOf(r, "", fakes("b:1", "c:1", "d:1"), true)) {
			if address == "a:1" {
				t.Fatalf("key %d went to the member that has left", i)
			}
			if address == "d:1" {
				t.Fatalf("key %d went to the newcomer before the build had ended", i)
			}
			if before[i] != "a:1" && address != before[i] {
				t.Fatalf("key %d went from %s to %s", i, before[i], address)
			}
		}
		<-r.cluster.builders
		if time.Sleep(time.Second); !slices.Contains(place(ViewOf(r, "", fakes("b:1", "c:1", "d:1"), true)), "d:1") {
			t.Error("the newcomer has no key")
		}
	})
}

func TestAnUntrustedPoolIsNoChange(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		r := p.load()
		ViewOf(r, "", fakes("a:1", "b:1"), true)
		p.want(time.Second)
		if got := send(ViewOf(r, "", fakes("b:1"), false), "k"); got != "b:1" {
			t.Errorf("the request went to %q, want b:1", got)
		}
		if members := p.status().Members; len(members) != 2 {
			t.Errorf("the members have become %+v", members)
		}
	})
}

func TestPoolsAreCappedAndIdleOnesFreed(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		r := p.load()
		for i := range maxPools + 50 {
			ViewOf(r, fmt.Sprint("tenant ", i), fakes(fmt.Sprint("a:", i)), true).Release()
			time.Sleep(time.Microsecond)
		}
		pools := p.status().Pools
		if len(pools) != maxPools {
			t.Fatalf("%d pools, want %d", len(pools), maxPools)
		}
		if idlest := pools[maxPools-1]; idlest != "tenant 50" {
			t.Errorf("the idlest pool is %q, want tenant 50", idlest)
		}
		p.want(time.Second, "pools in use are dropped")
		r.cluster.mu.Lock()
		for _, snapshot := range r.cluster.snapshots()[1:] {
			snapshot.pool.lastUsed = time.Now().Add(-idlePoolLife)
		}
		r.cluster.mu.Unlock()
		p.want(2 * signalLife)
		if left := len(p.status().Pools); left != 1 {
			t.Errorf("%d pools are left, want 1", left)
		}
		if warnings := p.status().Warnings; len(warnings) > 0 {
			t.Errorf("status still warns: %q", warnings)
		}
	})
}

func TestReportsAreRateLimited(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		r := p.load()
		v := ViewOf(r, "", fakes("a:1", "b:1"), true)
		for i := range 10_000 {
			send(v, fmt.Sprint(i), "a:1")
			time.Sleep(time.Millisecond)
		}
		if lines := len(p.after(0)); lines < 10 || lines > 10+logBurst {
			t.Errorf("%d lines in ten seconds", lines)
		}
		p.after(time.Minute)

		tooMany := make([]string, ring.MaxMembers+1)
		for i := range tooMany {
			tooMany[i] = fmt.Sprint("a:", i)
		}
		ViewOf(r, "", fakes(tooMany...), true)
		p.want(complaintInterval*3/2, "pool cannot form", "pool cannot form")
	})
}

func TestOneKeyForAllIsToldOnceAndShownWhileItLasts(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		v := p.load(fakes("a:1", "b:1")...).Listed()
		for round, keys := range []int{50, 1, 2, 1} {
			for i := range 300 {
				send(v, fmt.Sprint(i%keys))
			}
			if lines := p.after(2 * signalLife); (len(lines) == 1) != (round == 1) {
				t.Errorf("with %d keys in round %d, the log has %q", keys, round, lines)
			}
			if warnings := p.status().Warnings; (len(warnings) == 1) != (keys == 1) {
				t.Errorf("with %d keys in round %d, status shows %q", keys, round, warnings)
			}
		}
	})
}

func TestAMemberKeepsItsStateThroughChangesBetweenTwoRounds(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		r := p.load()
		ViewOf(r, "", fakes("a:1"), true)
		p.after(time.Second)
		joined := ViewOf(r, "", fakes("a:1", "b:1"), true).Backends[1]
		if ViewOf(r, "", fakes("a:1", "b:1", "c:1"), true).Backends[1] != joined {
			t.Error("b is taken for new a second time")
		}
	})
}
