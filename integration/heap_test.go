package integration

import (
	"net/http"
	"strings"
	"testing"
)

func TestRealCaddysHeapIsLevelThroughReloads(t *testing.T) {
	t.Parallel()
	// A config that stays in memory takes over 200 kB, so the smaller number shows that too.
	reloads := 60
	if *withApps {
		reloads = 600
	}
	// This is the README's config.
	site := "reverse_proxy " + strings.Join(startPool(t, 3).addresses, " ") + " {\nlb_policy consistent_ring browser\n}\n"
	p := startProxy(t, site)
	p.where("/")
	before := p.heapMiB()
	for range reloads {
		p.reload(site)
	}
	p.where("/")
	after := p.heapMiB()
	t.Logf("the heap went from %.1f to %.1f MiB in %d reloads", before, after, reloads)
	if grown := (after - before) * (1 << 20); grown > 5e6 {
		profile := p.ask(http.MethodGet, "/debug/pprof/heap?debug=1", "", "").Body
		t.Errorf("it has grown by more than 5 MB:\n%.6000s", profile)
	}
}
