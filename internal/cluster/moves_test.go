package cluster

import (
	"fmt"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

func TestEveryMovedPinIsLoggedOrCounted(t *testing.T) {
	for _, users := range []int{326, route.MaxMovedPins + 500} {
		inBubble(t, func(t *testing.T, p *process) {
			p.edit = func(d *Definition) { pinned(d); d.Pin.Max = users }
			for _, dial := range []string{"a:1", "b:1"} {
				v := p.load(fakes(dial)...).Listed()
				for i := range users {
					send(v, fmt.Sprint("user-", i))
				}
			}
			count := func() (logged, suppressed int) {
				for _, entry := range p.logs.FilterMessage("request reassigned").All() {
					logged, suppressed = logged+1, suppressed+int(entry.ContextMap()["suppressed"].(uint64))
				}
				return logged, suppressed
			}
			time.Sleep(time.Second + time.Millisecond)
			if logged, _ := count(); logged != min(users, 1000) {
				t.Errorf("%d of %d moves are logged in a second", logged, users)
			}
			p.running.stage.Close()
			if logged, suppressed := count(); logged != min(users, route.MaxMovedPins) || logged+suppressed != users {
				t.Errorf("of %d moves, %d are logged and %d counted", users, logged, suppressed)
			}
		})
	}
}

func TestPinsThatFollowTheWeightsAreNoCauseForAWarning(t *testing.T) {
	inBubble(t, func(t *testing.T, p *process) {
		var dials []string
		for i := range 100 {
			dials = append(dials, fmt.Sprint("a:", 1+i))
		}
		p.edit = func(d *Definition) {
			pinned(d)
			d.Pin.Max, d.Placement.Weight, d.Placement.Backup = 10_000, map[string]float64{"a:1": 10}, []string{"a:2"}
		}
		v := p.load(fakes(dials...)...).Listed()
		for i := range 5000 {
			if send(v, fmt.Sprint("user-", i)); i%100 == 0 {
				p.want(time.Second)
			}
		}
	})
}
