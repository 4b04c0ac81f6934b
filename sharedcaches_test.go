package consistentring_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// readOptions are those of a second proxy for the same caches, which takes the GETs.
var readOptions = map[string]string{
	"no broadcast":   "lb_policy consistent_ring path",
	"no bound":       "lb_policy consistent_ring path {\nbalance_factor off\n}",
	"replicas":       strings.Replace(purging, "}", "replicas 2\n}", 1),
	"passive checks": purging + "\nfail_duration 2s",
	"active checks":  purging + "\n" + quickChecks,
}

func (s *site) readThrough(lines string) {
	s.readConfig = "reverse_proxy APP0 APP1 APP2 {\n" + lines + "\n}"
	s.reload()
}

func inSplitSites(t *testing.T, test func(*testing.T, *site)) {
	for name, lines := range readOptions {
		t.Run(name, func(t *testing.T) {
			inSite(t, purging, func(t *testing.T, s *site) {
				s.readThrough(lines)
				// With replicas, a page may come from either.
				for range 10 {
					s.wantFresh()
				}
				test(t, s)
			})
		})
	}
}

// wantBehindInBothRings checks what each ring's status says of the first cache.
func (s *site) wantBehindInBothRings(broadcasts int, needsEmptying bool) {
	s.t.Helper()
	rings := cluster.Process.Live()
	if len(rings) != 2 {
		s.t.Fatalf("there are %d rings", len(rings))
	}
	for _, ring := range rings {
		status, _ := ring.Status("")
		m := status.Members[0]
		if m.State != "unhealthy" || m.Behind == nil || m.Behind.Broadcasts != broadcasts || m.Behind.NeedsEmptying != needsEmptying {
			s.t.Errorf("%s shows the cache as %q, with %+v", status.Name, report.State(m), m.Behind)
		}
	}
}

func TestACacheThatIsBehindIsKeptOffEveryRing(t *testing.T) {
	inSplitSites(t, func(_ *testing.T, s *site) {
		s.apps[0].set(refusing)
		s.publish(http.StatusBadGateway)
		s.wantBehindInBothRings(pageCount, false)
		s.apps[0].set(none)
		s.wantFreshReturn()
	})
}

func TestTheLastCacheCatchesUpForARequestOfAnotherRing(t *testing.T) {
	inSplitSites(t, func(_ *testing.T, s *site) {
		for _, a := range s.apps {
			a.set(refusing)
		}
		s.publish(http.StatusBadGateway)
		for _, a := range s.apps {
			a.set(none)
		}
		s.wantFresh()
	})
}

func TestAnUndrainInEitherRingPutsAnEmptiedCacheBack(t *testing.T) {
	for ring := range 2 {
		inSite(t, purging, func(t *testing.T, s *site) {
			s.readThrough(readOptions["no broadcast"])
			s.fallTooFarBehind()
			s.wantBehindInBothRings(0, true)
			if served := s.wantFresh(); served > 0 {
				t.Errorf("the cache has served %d pages", served)
			}
			order := cluster.Order{Ring: cluster.Process.Live()[ring].Name(), Names: []string{s.apps[0].address}}
			if _, err := cluster.Process.Undrain(order); err != nil {
				t.Fatal(err)
			}
			s.wantFreshReturn()
		})
	}
}

func TestAReloadThatSplitsARingLosesNoBroadcast(t *testing.T) {
	named := strings.Replace(purging, "}", "name pages\n}", 1)
	inSite(t, named, func(_ *testing.T, s *site) {
		s.apps[0].set(refusing)
		s.publish(http.StatusBadGateway)
		// The name goes to the ring that only reads.
		s.config = strings.Replace(s.config, "name pages", "name purges", 1)
		s.readThrough(strings.Replace(named, "broadcast PURGE\n", "", 1))
		s.wantBehindInBothRings(pageCount, false)
		s.apps[0].set(none)
		s.wantFreshReturn()
	})
}

func TestABackendThatHasLeftTheCachesIsNotKeptOffAnotherRing(t *testing.T) {
	inSite(t, purging, func(t *testing.T, s *site) {
		s.config = strings.Replace(s.config, "APP0 ", "", 1)
		s.readThrough(readOptions["no broadcast"])
		time.Sleep(time.Second)
		s.purge("/uncached")
		if s.wantFresh() == 0 {
			t.Error("it is kept off for a broadcast that will never be sent")
		}
	})
}
