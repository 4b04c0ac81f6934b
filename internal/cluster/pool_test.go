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
			if requests.Wait(); len(slices.Compact(snapshots)) != 1 || len(snapshots[0].Backends) != len(dials) {
				t.Errorf("several snapshots for %v", dials)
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
			if address == "a:1" || address == "d:1" || (address != before[i]) != (before[i] == "a:1") {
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
		if send(ViewOf(r, "", fakes("b:1"), false), "k") != "b:1" || len(p.status().Members) != 2 {
			t.Errorf("%+v", p.status().Members)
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
		if pools := p.status().Pools; len(pools) != maxPools || pools[maxPools-1] != "tenant 50" {
			t.Errorf("%d pools, the idlest %s", len(pools), pools[len(pools)-1])
		}
		p.want(time.Second, "pools in use are dropped")
		r.cluster.mu.Lock()
		for _, snapshot := range r.cluster.snapshots()[1:] {
			snapshot.pool.lastUsed = time.Now().Add(-idlePoolLife)
		}
		r.cluster.mu.Unlock()
		if p.want(2 * signalLife); len(p.status().Pools) != 1 || len(p.status().Warnings) > 0 {
			t.Errorf("%d pools are left, with %q", len(p.status().Pools), p.status().Warnings)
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

func TestOnlyAPoolThatAlwaysChangesIsWarnedOf(t *testing.T) {
	for every, warned := range map[int]bool{1: true, 3: false} {
		inBubble(t, func(t *testing.T, p *process) {
			p.edit = func(d *Definition) { d.Refresh = time.Second }
			r := p.load()
			for step := range 200 {
				ViewOf(r, "", fakes("a:1", fmt.Sprint("b:", step/10/every)), true)
				time.Sleep(100 * time.Millisecond)
			}
			if warnings := p.status().Warnings; (len(warnings) > 0) != warned {
				t.Errorf("with a change at one refresh in %d: %q", every, warnings)
			}
		})
	}
}

func TestOneKeyForAllIsToldOnceAndShownWhileItLasts(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		v := p.load(fakes("a:1", "b:1")...).Listed()
		for round, keys := range []int{50, 1, 2, 1} {
			for i := range 300 {
				send(v, fmt.Sprint(i%keys))
			}
			if lines := p.after(2 * signalLife); (len(lines) == 1) != (round == 1) || (len(p.status().Warnings) == 1) != (keys == 1) {
				t.Errorf("with %d keys: logged %q, shown %q", keys, lines, p.status().Warnings)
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

func TestAnEmptyAnswerIsRiddenOutForTheGracePeriodAlone(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		p.edit = func(d *Definition) { d.Grace = time.Minute }
		r := p.load()
		ViewOf(r, "", fakes("a:1", "b:1"), true)
		for _, want := range []int{2, 2, 0} {
			if known := r.LastKnown(""); len(known) != want {
				t.Errorf("got %v, want %d members", known, want)
			}
			time.Sleep(time.Minute)
		}
	})
}
