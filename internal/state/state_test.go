package state

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

type fakeUpstream struct {
	dial string
	sick atomic.Bool
}

func (u *fakeUpstream) String() string { return u.dial }
func (u *fakeUpstream) Healthy() bool  { return !u.sick.Load() }
func (*fakeUpstream) Full() bool       { return false }
func (*fakeUpstream) NumRequests() int { return 0 }
func (*fakeUpstream) Fails() int       { return 0 }

func fakes(dials ...string) (upstreams []*fakeUpstream) {
	for _, dial := range dials {
		upstreams = append(upstreams, &fakeUpstream{dial: dial})
	}
	return upstreams
}

type recorder struct {
	mu    sync.Mutex
	lines []string
}

func (r *recorder) add(line string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lines = append(r.lines, line)
}

func (r *recorder) Transition(_ string, t Transition) { r.add(t.Upstream + " " + t.Reason) }
func (r *recorder) Reassigned(string, Reassignment)   { r.add("reassigned") }
func (r *recorder) Refused(string, string, error)     { r.add("refused") }
func (*recorder) Changed(string, Change)              {}
func (*recorder) Unchecked(string)                    {}

// after lets time pass and returns what was reported since the last call.
func (r *recorder) after(d time.Duration) (lines []string) {
	time.Sleep(d)
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	lines, r.lines = r.lines, nil
	return lines
}

func (r *recorder) want(t *testing.T, d time.Duration, lines ...string) {
	t.Helper()
	if got := r.after(d); !slices.Equal(got, lines) {
		t.Fatalf("reported %q, want %q", got, lines)
	}
}

const verdict = 10 * time.Second

// start begins a config of one ring, which is dynamic if it has no upstreams.
func (r *recorder) start(t *testing.T, upstreams []*fakeUpstream) (*Config, *Ring) {
	t.Helper()
	d := Definition{
		Placement: placement.Spec{Layout: "native", VNodes: 64, Replicas: 1}, Rule: balance.Rule{Replicas: 1},
		ActiveVerdict: verdict, Retired: func() bool { return false }, Reporter: r,
	}
	var dials []string
	for _, u := range upstreams {
		dials, d.Upstreams = append(dials, u.dial), append(d.Upstreams, u)
	}
	if dials != nil {
		d.Static = d.Placement.Listed(dials)
	}
	c := new(Config)
	added, _, err := c.Add(d)
	if err != nil {
		t.Fatal(err)
	}
	c.Start()
	return c, added
}

func TestSuspicionEndsDespiteConstantReloads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, upstreams := new(recorder), fakes("a:1", "b:1")
		config, _ := log.start(t, upstreams)
		defer func() { config.Close() }()
		upstreams[0].sick.Store(true)
		log.want(t, time.Second, "a:1 unhealthy")
		for start := time.Now(); ; {
			old := config
			config, _ = log.start(t, fakes("a:1", "b:1"))
			old.Close()
			lines, passed := log.after(verdict/2), time.Since(start)
			if slices.Equal(lines, []string{"a:1 recovered"}) && passed > maxRenewal {
				return
			}
			if lines != nil || passed > maxRenewal+2*verdict {
				t.Fatalf("reported %q after %s", lines, passed)
			}
		}
	})
}

func TestConfigThatFailsAfterStartingChangesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, upstreams := new(recorder), fakes("a:1", "b:1")
		config, running := log.start(t, upstreams)
		defer config.Close()
		failed, _ := log.start(t, fakes("c:1"))
		log.want(t, time.Second)
		failed.Close()
		upstreams[1].sick.Store(true)
		if log.want(t, time.Second, "b:1 unhealthy"); !slices.Equal(Live(), []*Ring{running}) {
			t.Error("the running ring is no longer live")
		}
	})
}

func TestWaitingRequestsShareOneBuild(t *testing.T) {
	config, r := new(recorder).start(t, nil)
	defer config.Close()
	for _, dials := range [][]string{{"a:1", "b:1"}, {"a:1", "b:1", "c:1"}} {
		views := make([]*View, 64)
		var requests sync.WaitGroup
		for i := range views {
			requests.Go(func() { views[i] = Seat(r, "", fakes(append(slices.Clone(dials[i%2:]), dials...)...)).View })
		}
		if requests.Wait(); len(slices.Compact(views)) != 1 || len(views[0].members) != len(dials) {
			t.Errorf("several views of %v", dials)
		}
	}
}

func TestDrainOutlastsAGapInDNSButNotTheMember(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config, r := new(recorder).start(t, nil)
		defer config.Close()
		Seat(r, "", fakes("a:1", "b:1"))
		if _, err := r.SetDrained("a:1", true); err != nil {
			t.Fatal(err)
		}
		for _, gap := range []time.Duration{absentDrainLife / 2, absentDrainLife * 2} {
			Seat(r, "", fakes("b:1"))
			time.Sleep(gap)
			if drained := Seat(r, "", fakes("a:1", "b:1")).View.Has("a:1", balance.Draining); drained != (gap < absentDrainLife) {
				t.Errorf("after a gap of %s, drained is %v", gap, drained)
			}
			time.Sleep(time.Second)
		}
	})
}

func TestPoolsAreCappedAndIdleOnesFreed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := new(recorder)
		config, r := log.start(t, nil)
		defer config.Close()
		for i := range 2 * maxCached {
			Seat(r, fmt.Sprint("tenant ", i), fakes(fmt.Sprint("a:", i))).Release()
		}
		if pools := len(r.currentPools(time.Now())); pools != maxCached {
			t.Errorf("%d pools", pools)
		}
		log.want(t, time.Second)
		later := time.Now().Add(2 * idlePoolLife)
		r.currentPools(later)
		if pools := r.currentPools(later.Add(2 * spareTableLife)); len(pools) > 0 || r.cached(fmt.Sprint("a:", 2*maxCached-1)) != nil {
			t.Errorf("%d pools, or their tables, are left", len(pools))
		}
	})
}

func TestReportsAreRateLimited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := new(recorder)
		config, r := log.start(t, nil)
		defer config.Close()
		v := Seat(r, "", fakes("a:1", "b:1")).View
		for range 10_000 {
			r.Count(v, &balance.Request{Key: ring.NewKey("k")}, balance.Choice{Member: 1, Outcome: balance.Unhealthy})
			time.Sleep(time.Millisecond)
		}
		if lines := len(log.after(0)); lines < 10 || lines > 10+logBurst {
			t.Errorf("%d lines in ten seconds", lines)
		}
		log.after(time.Minute)

		tooMany := make([]string, ring.MaxMembers+1)
		for i := range tooMany {
			tooMany[i] = fmt.Sprint("a:", i)
		}
		Seat(r, "", fakes(tooMany...))
		log.want(t, complaintInterval*3/2, "refused", "refused")
	})
}
