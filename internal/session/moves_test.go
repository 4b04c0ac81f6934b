package session

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

// countMoves returns how many moves the log has, and how many more it says that it has left out.
func countMoves(p *fakeproxy.Process) (logged, suppressed int) {
	for _, entry := range p.Logs.FilterMessage("request reassigned").All() {
		logged++
		suppressed += int(entry.ContextMap()["suppressed"].(uint64))
	}
	return logged, suppressed
}

func TestEveryMovedPinIsLoggedOrCounted(t *testing.T) {
	for _, users := range []int{326, route.MaxMoves + 500} {
		fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
			p.Configure = func(c *fakeproxy.Config) { addPins(c).Max = users }
			for _, address := range []string{"a:1", "b:1"} {
				ring := p.Load(fakeproxy.Backends(address)...)
				for i := range users {
					ring.Send(fmt.Sprint("user-", i))
				}
			}
			p.Sleep(time.Second + time.Millisecond)
			if logged, _ := countMoves(p); logged != min(users, 1000) {
				t.Errorf("%d of %d moves are logged in a second", logged, users)
			}

			p.Stop()
			logged, suppressed := countMoves(p)
			if logged != min(users, route.MaxMoves) {
				t.Errorf("%d of %d moves are logged in the end", logged, users)
			}
			if logged+suppressed != users {
				t.Errorf("of %d moves, %d are logged and %d counted", users, logged, suppressed)
			}
		})
	}
}

func TestPinsThatFollowTheWeightsAreNoCauseForAWarning(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		var addresses []string
		for i := range 100 {
			addresses = append(addresses, fmt.Sprint("a:", 1+i))
		}
		p.Configure = func(c *fakeproxy.Config) {
			addPins(c).Max = 10_000
			c.Placement.Weight = map[string]float64{"a:1": 10}
			c.Placement.Backup = []string{"a:2"}
			c.NoKeyCause = "check the key"
			c.OneKeyCause = "check the key"
		}
		ring := p.Load(fakeproxy.Backends(addresses...)...)
		for i := range 5000 {
			ring.Send(fmt.Sprint("user-", i))
			if i%100 == 0 {
				p.Sleep(time.Second)
			}
		}
		for _, entry := range p.Logs.All() {
			// Those lines only give the ring's fingerprint.
			if !strings.HasPrefix(entry.Message, "ring ") {
				t.Errorf("the log has %q", entry.Message)
			}
		}
	})
}
