package integration

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"
)

func TestChaosFailsNoRequestAndEndsWhereItBegan(t *testing.T) {
	t.Parallel()
	backends, names := startPool(t, 6), startResolver(t)
	a := backends.addresses
	names.set("app.test", a...)
	site := func(edit int) string {
		return names.ringOf(names.srv("app.test"), fmt.Sprint("slow_start 300ms\nheadroom ", 8+edit%2), "lb_retries 8\nfail_duration 300ms")
	}
	p := startProxy(t, site(0))
	first := p.place(300)

	stop, random, listed := p.traffic(300, nil), rand.New(rand.NewPCG(7, 7)), slices.Clone(a)
	for step := range 100 {
		// The first backend is spared, so that there is always somewhere to go.
		b := backends.backends[1+random.IntN(5)]
		switch random.IntN(8) {
		case 0:
			b.Kill()
		case 1, 2:
			must(t, b.Start())
		case 3, 4:
			if at := slices.Index(listed, b.Address); at >= 0 {
				listed = slices.Delete(listed, at, at+1)
			} else {
				listed = append(listed, b.Address)
			}
			names.set("app.test", listed...)
		case 5:
			p.reload(site(step))
		case 6, 7:
			// A member that DNS has left out is unknown, and refused.
			p.steer([]string{"drain", "undrain"}[random.IntN(2)], target(b.Address))
		}
		time.Sleep(time.Duration(random.IntN(120)) * time.Millisecond)
	}
	for _, b := range backends.backends {
		must(t, b.Start())
	}
	names.set("app.test", a...)
	p.awaitMembers(a...)
	for _, address := range a {
		p.ring("undrain", target(address))
	}
	stop()
	eventually(t, "the placement is the first again", func() bool { return slices.Equal(first, p.place(300)) })
	if outcomes := p.status().Requests.Outcomes; outcomes["retry"] == 0 || outcomes["unhealthy"] == 0 || outcomes["slow_start"] == 0 || outcomes["drained"] == 0 {
		t.Errorf("the run was too calm: %v", outcomes)
	}
}

func (p *proxy) profiled(profile, pattern string) int {
	p.t.Helper()
	n, err := strconv.Atoi(regexp.MustCompile(pattern).FindStringSubmatch(p.ask(http.MethodGet, "/debug/pprof/"+profile, "", "").Body)[1])
	must(p.t, err)
	return n
}

func (p *proxy) goroutines() int { return p.profiled("goroutine?debug=1", `total (\d+)`) }

func (p *proxy) heapMiB() float64 {
	// What sits in a sync.Pool goes only at the second collection.
	p.profiled("heap?gc=1&debug=1", `# HeapAlloc = (\d+)`)
	return float64(p.profiled("heap?gc=1&debug=1", `# HeapAlloc = (\d+)`)) / (1 << 20)
}

func TestReloadsLeakNothing(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 10).addresses, startResolver(t)
	names.set("app.test", a...)
	site := func(i int) string {
		// Caddy closes an old config's idle connections only if its transport has an option.
		return route("/dynamic", names.ringOf(names.srv("app.test"), "name dynamic", "")) + route("/", ringOf(a[i%2:], "name static", "transport http {\ndial_timeout 5s\n}"))
	}
	p := startProxy(t, site(0))
	reload := func(times int) {
		for i := range times {
			p.reload(site(i))
			p.place(1)
			p.placeAt("/dynamic", 1)
		}
	}
	reload(10)
	goroutines, heap := p.goroutines(), p.heapMiB()
	reload(200)
	eventually(t, "goroutines are level", func() bool { return p.goroutines() <= goroutines+5 })
	// One ring kept from each config would be 36 MiB.
	if after := p.heapMiB(); after > heap+4 {
		t.Errorf("the heap grew from %.1f to %.1f MiB", heap, after)
	}
}

func TestThousandsOfPoolsStayUnderTheCap(t *testing.T) {
	t.Parallel()
	// Even that is more than the cap holds.
	pools := 1500
	if *withApps {
		pools = 10_000
	}
	a, names := startPool(t, 14).addresses, startResolver(t)
	p := startProxy(t, names.ringOf(names.srv("{header.X-Tenant}.test"), "", ""))
	goroutines, heap := p.goroutines(), p.heapMiB()
	for tenant := 1; tenant <= pools; tenant++ {
		var members []string
		for i, address := range a {
			if tenant>>i&1 == 0 {
				members = append(members, address)
			}
		}
		names.set(fmt.Sprintf("t%d.test", tenant), members...)
		if served := p.where("/", "X-Tenant", fmt.Sprint("t", tenant), "X-Key", "k"); !slices.Contains(members, served) {
			t.Fatalf("tenant %d was served by %s, which is not in its pool", tenant, served)
		}
	}
	grown := p.heapMiB() - heap
	if t.Logf("the heap grew by %.0f MiB", grown); grown > 128 || len(p.logged(left, joined)) > 0 {
		t.Errorf("want 128 MiB at most and no transition, and got %d transitions", len(p.logged(left, joined)))
	}
	// Each backend's idle connection has two goroutines. Those of look-ups and probes come and go.
	eventually(t, "goroutines are level", func() bool { return p.goroutines() <= goroutines+2*len(a)+10 })
}
