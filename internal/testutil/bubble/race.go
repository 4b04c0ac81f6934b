//go:build race

package bubble

import (
	"runtime"
	"sync"
)

var processors struct {
	sync.Mutex
	// bubbles counts the tests that need a single processor, and usual is how many the process had before them.
	bubbles, usual int
}

// serializeTimers keeps the process on one processor until undo is called.
//
// Go 1.26 gives all timers of a bubble one context in the race detector. A timer that is due already fires on the
// goroutine that uses it, so two processors can use that context at once, and the process crashes.
// The detector goes by synchronization and not by timing, so it finds races on one processor too.
func serializeTimers() (undo func()) {
	processors.Lock()
	defer processors.Unlock()
	if processors.bubbles == 0 {
		processors.usual = runtime.GOMAXPROCS(1)
	}
	processors.bubbles++
	return func() {
		processors.Lock()
		defer processors.Unlock()
		processors.bubbles--
		if processors.bubbles == 0 {
			runtime.GOMAXPROCS(processors.usual)
		}
	}
}
