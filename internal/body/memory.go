package body

import "sync/atomic"

// Memory is the most that all requests of the process together hold for reading bodies: their bytes, the scanners and the keys.
const Memory = 128 << 20

var memoryUsed atomic.Int64

// ceiling is how full the memory may be for a request that holds so much. The
// last of it is kept for small bodies, which a few large uploads would otherwise starve.
func ceiling(held int) int64 {
	switch {
	case held <= 160<<10:
		return Memory
	case held <= 2<<20:
		return Memory - 16<<20
	}
	return Memory - 32<<20
}

// waitingCeiling is for bytes that are only nice to have in memory. They leave room for the keys of other requests.
// The ceilings of small bodies lie above all that large ones can take, so a few stalled uploads cost them nothing.
func waitingCeiling(held int) int64 {
	switch {
	case held <= 160<<10:
		return Memory - 8<<20
	case held <= 2<<20:
		return Memory - 20<<20
	}
	return Memory / 2
}

// account is one request's part of Memory.
type account struct {
	held           int
	opened, closed bool
}

func (a *account) take(size int, most int64) bool {
	for !a.closed {
		used := memoryUsed.Load()
		if used+int64(size) > min(ceiling(a.held+size), most) {
			break
		}
		if memoryUsed.CompareAndSwap(used, used+int64(size)) {
			a.held += size
			return true
		}
	}
	return false
}

func (a *account) giveBack(size int) {
	a.held -= size
	memoryUsed.Add(-int64(size))
}

func (a *account) close() {
	a.giveBack(a.held)
	a.closed = true
}

// MemoryUsed is how much of Memory requests hold now.
func MemoryUsed() int64 { return memoryUsed.Load() }
