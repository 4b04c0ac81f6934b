package backend

import (
	"sync"
	"time"
)

// Uncounted stands for the browsers that were given a cookie for a backend and have not come back, in constant memory.
type Uncounted struct {
	mu sync.Mutex
	// sum adds the hashes of their ids. It is 0 once all have come back, and all but never otherwise.
	sum     uint64
	renewed time.Time
}

// Add notes a browser. renew is called unless that was done just now. Those that are idle for long enough are forgotten.
func (u *Uncounted) Add(hash uint64, idle time.Duration, renew func()) {
	u.mu.Lock()
	defer u.mu.Unlock()
	since := time.Since(u.renewed)
	if since > idle {
		u.sum = 0
	}
	if u.sum == 0 || since >= min(idle/16, time.Second) {
		u.renewed = time.Now()
		renew()
	}
	u.sum += hash
}

// Remove notes that a browser has come back. none is called if it was the last.
func (u *Uncounted) Remove(hash uint64, none func()) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.sum == 0 {
		return
	}
	u.sum -= hash
	if u.sum == 0 {
		none()
	}
}
