package balance

import (
	"sync/atomic"
	"time"
)

// Upstream is what Caddy knows about a backend.
type Upstream interface {
	// String returns the dial address.
	String() string
	Healthy() bool
	Full() bool
	NumRequests() int
	Fails() int
}

// Flag is something that the ring knows about a backend and Caddy does not.
type Flag uint32

const (
	// Draining keeps a member off the ring on an operator's word.
	Draining Flag = 1 << iota
	// Suspect keeps a member off the ring that was unhealthy before a reload, unless no other is left.
	Suspect
	// Cold marks a member whose slow start will begin once its return is noticed.
	Cold
	warming
	strained
)

// A member loses its headroom when the keys that it turned away outnumber
// those that it took by strainLimit, and has it back when they are even again.
const strainLimit = 16

// Member is the changing state of one backend.
type Member struct {
	flags     atomic.Uint32
	strain    atomic.Int32
	lastKey   atomic.Uint64
	rampStart atomic.Pointer[time.Time]
}

// Has reports whether any of the flags is set.
func (m *Member) Has(flags Flag) bool { return Flag(m.flags.Load())&flags != 0 }

// Set raises or clears flags.
func (m *Member) Set(flags Flag, on bool) {
	switch {
	case on:
		m.flags.Or(uint32(flags))
	case m.Has(flags):
		m.flags.And(^uint32(flags))
	}
}

// StartRamp begins a slow start.
func (m *Member) StartRamp(now time.Time) {
	m.rampStart.Store(&now)
	m.Set(warming, true)
	m.Set(Cold, false)
}

// Ramp returns the start of a slow start that has not been ended.
func (m *Member) Ramp() (start time.Time, running bool) {
	if !m.Has(warming) {
		return time.Time{}, false
	}
	return *m.rampStart.Load(), true
}

// EndRamp puts a member whose slow start is over back on the path that reads no clock.
func (m *Member) EndRamp() { m.Set(warming, false) }

// recordArrival notes whether the member had room for an ordinary key of its
// own. A run of one key counts once, so that no single user can strain it.
func (m *Member) recordArrival(hash uint64, hadRoom bool) {
	strain := m.strain.Load()
	if hadRoom && strain == 0 && !m.Has(strained) || m.lastKey.Swap(hash) == hash {
		return
	}
	if hadRoom {
		strain = max(strain-1, 0)
	} else {
		strain = min(strain+1, strainLimit)
	}
	// A lost update only delays the verdict by one request.
	m.strain.Store(strain)
	if strain == 0 || strain == strainLimit {
		m.Set(strained, strain > 0)
	}
}
