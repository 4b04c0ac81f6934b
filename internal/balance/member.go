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

// Absent stands in for a member that is missing from the pool in hand.
type Absent string

func (a Absent) String() string { return string(a) }

// Healthy implements Upstream.
func (Absent) Healthy() bool { return false }

// Full implements Upstream.
func (Absent) Full() bool { return false }

// NumRequests implements Upstream.
func (Absent) NumRequests() int { return 0 }

// Fails implements Upstream.
func (Absent) Fails() int { return 0 }

// Flag is something that the ring knows about a backend and Caddy does not.
type Flag uint32

const (
	// Draining marks a member that an operator has drained.
	Draining Flag = 1 << iota
	// Cleared marks a drained member whose users are to move now.
	Cleared
	// Refusing marks a member whose port is known to take no connection.
	Refusing
	// Suspect marks a member that was unhealthy before a reload and has not been judged since.
	Suspect
	// HeldBack marks a member that another Caddy of the fleet cannot use yet. It gets no new key.
	HeldBack
	// NotInFleet marks a member that another Caddy of the fleet cannot use. No pin moves to it.
	NotInFleet
	// Slow marks a member whose requests take several times as long as the others'.
	Slow
	// Cold marks a member whose slow start will begin once its return is noticed.
	Cold
	warming
)

// Streams counts the open streams of one backend, for all rings that use it.
type Streams struct {
	open atomic.Int64
	// Go packs smaller objects together, and would then never report this one as unused.
	_ [8]byte
}

// Member is the changing state of one backend.
type Member struct {
	Streams *Streams

	flags     atomic.Uint32
	rampStart atomic.Pointer[time.Time]
	delays    delays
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

// OpenStreams returns the number of the backend's streams.
func (m *Member) OpenStreams() int { return int(m.Streams.open.Load()) }

// load is the member's open streams, or else its other requests in flight.
func (m *Member) load(u Upstream, streams bool) int {
	if streams {
		return m.OpenStreams()
	}
	// A stream is counted here a moment before Caddy counts it.
	return max(u.NumRequests()-m.OpenStreams(), 0)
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
