package integration

import (
	"fmt"
	"math"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/workload"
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
	for range 20 {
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

// This test does not run beside the others: a starved Caddy would see bursts that the workloads do not have.
func TestOrdinaryRequestsStayOnTheirOwner(t *testing.T) {
	if raceDetector {
		t.Skip("the race detector slows Caddy below the workloads' rate")
	}
	limits := map[workload.Kind]float64{workload.Uniform: 0.005, workload.Browser: 0.03, workload.HotKey: 0.005, workload.SlowBackend: 0.005}
	for _, kind := range workload.Kinds {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			w := workload.Standard(kind)
			farm, err := rig.StartWorkloadFarm(w)
			must(t, err)
			defer farm.Kill()
			identities := ""
			for i, address := range farm.Addresses() {
				identities += fmt.Sprintf("identity %s backend-%d\n", address, i)
			}
			p := startProxy(t, ringOf(farm.Addresses(), identities, ""))
			score, err := rig.RunWorkload(w, p.Site, w.Schedule(1, 6*time.Second), 2)
			must(t, err)
			if t.Logf("%.2f%% off their owner", 100*score.OffOwner()); score.OffOwner() > limits[kind] {
				t.Errorf("want at most %v%%", 100*limits[kind])
			}
		})
	}
}
