package cluster

import (
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

func TestSuspicionEndsDespiteConstantReloads(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		upstreams := fakes("a:1", "b:1")
		p.load(upstreams...)
		upstreams[0].sick.Store(true)
		p.want(time.Second, "a:1 unhealthy")
		for start := time.Now(); ; {
			p.load(fakes("a:1", "b:1")...)
			lines, passed := p.after(verdict/2), time.Since(start)
			if slices.Equal(lines, []string{"a:1 recovered"}) && passed > time.Minute {
				return
			}
			if lines != nil {
				t.Fatalf("reported %q after %s", lines, passed)
			}
			if passed > time.Minute+2*verdict {
				t.Fatalf("no recovery is reported after %s", passed)
			}
		}
	})
}

func TestASickMemberGetsNothingFromAConfigThatOverlaps(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		upstreams := fakes("a:1", "b:1")
		p.load(upstreams...)
		upstreams[0].sick.Store(true)
		next := p.provision(fakes("a:1", "b:1")...)
		for range 3 {
			if time.Sleep(time.Second); slices.Contains(place(next.Listed()), "a:1") {
				t.Fatal("the sick member got a request")
			}
		}
		next.Stage.Close()
	})
}

func TestConfigThatFailsAfterStartingChangesNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		upstreams := fakes("a:1", "b:1")
		p.load(upstreams...)
		p.drain("a:1")
		p.want(0, "a:1 drained")
		failed := p.provision(fakes("c:1")...)
		failed.Stage.Start()
		p.want(time.Second)
		failed.Stage.Close()
		upstreams[1].sick.Store(true)
		if p.want(time.Second, "b:1 unhealthy"); !slices.Equal(p.status().Drains, []string{"a:1"}) {
			t.Errorf("drains %v", p.status().Drains)
		}
	})
}

func TestAReloadAppliesToADynamicPoolBeforeAnyRequest(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		ViewOf(p.load(), "", fakes("a:1", "b:1"), true)
		p.edit = func(d *Definition) { d.Placement.Weight = map[string]float64{"a:1": 0} }
		if p.load(); p.status().Members[1].Share != 1 {
			t.Errorf("%+v", p.status().Members)
		}
	})
}

// In a bubble, a request's buildWait with a build cannot run out on a busy machine.
func TestRequestsAndReadsDoNotWaitForTheLog(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		entered, release := make(chan struct{}), make(chan struct{})
		var blocking atomic.Bool
		p.logger = p.logger.WithOptions(zap.Hooks(func(zapcore.Entry) error {
			if blocking.Swap(false) {
				close(entered)
				<-release
			}
			return nil
		}))
		old := p.load()
		ViewOf(old, "", fakes("a:1", "b:1"), true)
		p.edit = func(d *Definition) { d.Placement.VNodes = 65 }
		next := p.provision()
		blocking.Store(true)
		var reloading sync.WaitGroup
		reloading.Go(func() { p.finish(next) })
		<-entered
		// Any wait here is for ever.
		for _, r := range []*Revision{old, next} {
			place(ViewOf(r, "", fakes("a:1", "b:1", "c:1"), true))
		}
		if members := p.status().Members; len(members) != 3 {
			t.Errorf("%+v", members)
		}
		close(release)
		reloading.Wait()
	})
}

// The race detector is this test's other assertion.
func TestReloadsPoolChangesDrainsAndReadsAtOnce(t *testing.T) {
	p := newProcess(t)
	var running atomic.Pointer[Revision]
	var stopped atomic.Bool
	var others sync.WaitGroup
	running.Store(p.load())
	ViewOf(running.Load(), "", fakes("a:1", "b:1"), true)
	for _, work := range []func(i int){
		func(i int) {
			if send(ViewOf(running.Load(), "", fakes("a:1", "b:1", fmt.Sprint("c:", i%3)), true), "k") == "" {
				t.Error("a request found no member")
			}
		},
		func(int) { p.status() },
		func(int) { p.registry.Live()[0].Readings() },
		func(int) { _, _ = p.registry.Live()[0].Lookup("", "k") },
		func(int) { _, _ = p.registry.Undrain(orderFor("a:1")) },
		func(int) { _, _ = p.registry.Drain(Order{Names: []string{"a:1"}, Now: true}) },
	} {
		others.Go(func() {
			for i := 0; !stopped.Load(); i++ {
				work(i)
				runtime.Gosched()
			}
		})
	}
	for range 200 {
		next := p.provision()
		running.Store(next)
		p.finish(next)
	}
	stopped.Store(true)
	others.Wait()
}

func TestMatch(t *testing.T) {
	static := func(signature string, dials ...string) Traits { return Traits{Signature: signature, Dials: dials} }
	named := func(name string, t Traits) Traits {
		t.Name, t.Named = name, true
		return t
	}
	x, y, sessions := static("x", "a:1"), static("y", "b:1"), Traits{Name: "sessions", Pinned: true, Signature: "s"}
	for name, c := range map[string]struct {
		olds, news []Traits
		want       []int
	}{
		"a name outranks all else": {[]Traits{named("n", x), y}, []Traits{x, named("n", y)}, []int{-1, 0}},
		"another name":             {[]Traits{named("n", x)}, []Traits{named("m", x)}, []int{-1}},
		"a name is given":          {[]Traits{x, y}, []Traits{named("n", y), named("m", x)}, []int{1, 0}},
		"the only ring":            {[]Traits{x}, []Traits{y}, []int{0}},
		"a shared upstream":        {[]Traits{x, y}, []Traits{static("z", "c:1", "B:1"), static("w", "d:1")}, []int{1, -1}},
		"the same list wins":       {[]Traits{x, y}, []Traits{static("z", "a:1", "c:1"), static("w", "a:1")}, []int{-1, 0}},
		"two could be it":          {[]Traits{x, y}, []Traits{static("z", "a:1", "c:1"), static("w", "a:1", "d:1")}, []int{-1, -1}},
		"a dynamic source":         {[]Traits{x, {Signature: "d", Source: "dns"}}, []Traits{{Signature: "e", Source: "dns"}, y}, []int{1, -1}},
		"pins":                     {[]Traits{x, sessions}, []Traits{{Name: "sessions", Pinned: true, Signature: "t"}, y}, []int{1, -1}},
		"a generated name":         {[]Traits{{Name: "ring-1", Signature: "x"}, y}, []Traits{{Name: "ring-1", Signature: "z"}, static("w")}, []int{-1, -1}},
	} {
		if got := Match(c.olds, c.news); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestNamesDoNotDependOnTheOrderOfProvisioning(t *testing.T) {
	definitions := []Definition{
		{Signature: "z", Server: "srv0"}, {Signature: "shared", Server: "srv0"}, {Signature: "shared", Server: "srv1"},
		{Signature: "b", Server: "srv1", InNamedRoute: true}, {Signature: "a", Server: "srv1", InNamedRoute: true},
		{Signature: "n", Server: "srv2", Name: "ring-2"}, {Signature: "p", Server: "srv2", DefaultName: "sessions"},
	}
	for _, order := range [][]int{{0, 1, 2, 3, 4, 5, 6}, {5, 6, 2, 4, 3, 0, 1}} {
		stage, got := new(Registry).NewStage(), ""
		for _, i := range order {
			if _, err := stage.Add(definitions[i]); err != nil {
				t.Fatal(err)
			}
		}
		for _, clash := range []Definition{{Signature: "q", DefaultName: "sessions"}, {Signature: "m", Name: "ring-2"}} {
			if _, err := stage.Add(clash); err == nil {
				t.Errorf("%+v was accepted", clash)
			}
		}
		for _, r := range stage.Named() {
			got += r.Signature + "=" + r.Name + " "
		}
		if got != "z=ring-1 shared=ring-3 a=ring-4 b=ring-5 n=ring-2 p=sessions " {
			t.Error(got)
		}
	}
}
