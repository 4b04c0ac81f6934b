package key

import "sync/atomic"

// BodyMemory is the most that all requests of the process together hold for reading bodies: their bytes, the scanners and the keys.
const BodyMemory = 128 << 20

var bodyMemoryUsed atomic.Int64

// ceiling is how full the memory may be for a request that holds so much. The
// last of it is kept for small bodies, which a few large uploads would otherwise starve.
func ceiling(held int) int64 {
	switch {
	case held <= 160<<10:
		return BodyMemory
	case held <= 2<<20:
		return BodyMemory - 16<<20
	}
	return BodyMemory - 32<<20
}

// account is one request's part of BodyMemory.
type account struct {
	held   int
	closed bool
}

func (a *account) take(size int) bool {
	for !a.closed {
		used := bodyMemoryUsed.Load()
		if used+int64(size) > ceiling(a.held+size) {
			break
		}
		if bodyMemoryUsed.CompareAndSwap(used, used+int64(size)) {
			a.held += size
			return true
		}
	}
	return false
}

func (a *account) giveBack(size int) {
	a.held -= size
	bodyMemoryUsed.Add(-int64(size))
}

func (a *account) close() {
	a.giveBack(a.held)
	a.closed = true
}
