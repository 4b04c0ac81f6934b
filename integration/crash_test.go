package integration

import (
	"sync"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func TestEveryLoginThatWasAnsweredOutlastsAKill(t *testing.T) {
	t.Parallel()
	site := sessionRing("cookie connect.sid", startSessionApps(t, 3).addresses, "", "")
	p := startProxy(t, site)
	var mu sync.Mutex
	var visitors []visitor
	atOnce(8, func(int) {
		for range 100 {
			v, err := rig.LogIn(p.client, p.Site)
			if err != nil {
				return
			}
			mu.Lock()
			visitors = append(visitors, v)
			last := len(visitors) == 100
			mu.Unlock()
			if last {
				p.Kill()
			}
		}
	})
	if len(visitors) < 100 {
		t.Fatalf("only %d users have logged in", len(visitors))
	}
	p.client.CloseIdleConnections()
	p.start(site).wantLoggedIn(visitors)
}
