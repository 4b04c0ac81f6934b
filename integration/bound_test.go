package integration

import (
	"fmt"
	"math"
	"net/http"
	"sync"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func TestHeldRequestsOfOneKeyStayUnderTheCap(t *testing.T) {
	t.Parallel()
	for _, headroom := range []int{0, 8} {
		backends := startPool(t, 5)
		p := startProxy(t, ringOf(backends.addresses, fmt.Sprint("headroom ", headroom), ""))
		for total := 1; total <= 80; total++ {
			p.hold(backends, "one")
			limit := max(int(math.Ceil(1.25*float64(total)/5)), headroom) + headroom
			for _, b := range backends.backends {
				if held := int(b.held.Load()); held > limit {
					t.Fatalf("headroom %d: %d of %d requests on one member, whose cap is %d", headroom, held, total, limit)
				}
			}
		}
		backends.release()
	}
}

func TestBalanceFactorOffNeverSpills(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	p := startProxy(t, ringOf(backends.addresses, "balance_factor off", ""))
	for range 60 {
		p.hold(backends, "room")
	}
	if owner := memberOf(p.status(), p.where("/", "X-Key", "room")); owner.InFlight < 60 || owner.Cap != 0 {
		t.Errorf("the owner is %+v", owner)
	}
}

func TestHotKeyOverflowsAndItsNeighboursStay(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 5)
	p := startProxy(t, ringOf(backends.addresses, "", ""))
	before := p.place(300)
	for range 300 {
		p.where("/", "X-Key", "celebrity")
	}
	for range 8 {
		p.hold(backends, "celebrity")
	}
	eventually(t, "the key has kept its requests in flight for long enough", func() bool { return p.status().HotKeys[0].OverflowsFirst })
	for range 12 {
		p.hold(backends, "celebrity")
	}
	p.awaitLog(reassigned, "hot_key")
	wantSame(t, before, p.place(300))
}

func TestOneUsersParallelRequestsReachOneBackend(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 10)
	p := startProxy(t, ringOf(backends.addresses, "", ""))
	var requests sync.WaitGroup
	served := make(placement, 6)
	for i := range served {
		requests.Go(func() {
			if reply, err := rig.Get(p.client, "http://"+p.Site+"/hold", "X-Key", "browser"); err == nil && reply.Status == http.StatusOK {
				served[i] = reply.Body
			}
		})
	}
	eventually(t, "all six are held", func() bool { return backends.held() == 6 })
	backends.release()
	if requests.Wait(); served.counts()[p.where("/", "X-Key", "browser")] != 6 {
		t.Errorf("served by %v", served)
	}
}
