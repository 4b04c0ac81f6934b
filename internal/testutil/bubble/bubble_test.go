package bubble_test

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

// With plain synctest.Test, this crashes the race detector.
func TestTimersMayFireOnSeveralGoroutinesAtOnce(t *testing.T) {
	const goroutines, timers = 8, 50_000
	bubble.Test(t, func(t *testing.T) {
		var group sync.WaitGroup
		var finished atomic.Int32
		for range goroutines {
			group.Go(func() {
				for range timers {
					<-time.After(0)
				}
				finished.Add(1)
			})
		}
		group.Wait()
		if finished.Load() != goroutines {
			t.Errorf("%d goroutines have had all their timers, want %d", finished.Load(), goroutines)
		}
	})
}
