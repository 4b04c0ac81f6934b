package integration

import (
	"fmt"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// The series is the one that the alert RingMemberUnhealthy reads.
func TestABackendThatFailsTheProbeShowsInStatusAndMetrics(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 2)
	front := startPeer(t, rig.Nginx, "upstream app { server "+backends.addresses[0]+"; }")
	p := startProxy(t, ringOf([]string{front, backends.addresses[1]}, "", ""))
	key := p.place(50).keyOf(backends.addresses[0])
	backends.backends[0].Kill()
	eventually(t, "the probe finds it failing", func() bool {
		p.get("/", "X-Key", key)
		return p.verdictOn(front) == failing
	})

	text := p.ring("status", "--html", "status.html")
	for _, output := range []string{text, p.read("status.html")} {
		wantIn(t, output, "1 of 2 backends failing: "+front, "unhealthy, failing", "the probe has got status 502 since")
	}
	wantIn(t, p.metrics(), fmt.Sprintf(`state="unhealthy",upstream=%q} 1`, front))
}
