// Package backend has all that a ring knows of one backend: Caddy's verdict, its outages and errors, its delay and its slow start.
package backend

import (
	"sync"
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

// Absent stands in for a backend that is missing from the pool in hand.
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
	// Draining marks a backend that an operator has drained.
	Draining Flag = 1 << iota
	// Cleared marks a drained backend whose users are to move now.
	Cleared
	// Renewed marks a drained backend that has joined or refused since its drain, and so may run a new build.
	Renewed
	// Kept marks a backend that is only in the last answer of a DNS name which gives no address now.
	Kept
	// Refusing marks a backend whose port is known to take no connection.
	Refusing
	// Erring marks a backend that cuts or errs for many keys.
	Erring
	// Suspect marks a backend that was unhealthy before a reload and has not been judged since.
	Suspect
	// FailsProbe marks a backend that is silent or failing by the ring's own probe.
	FailsProbe
	// Unproven marks a backend that has joined, and has yet to pass the health check that the ring runs for the operator.
	Unproven
	// SharesStall marks a backend whose probe is late while no other does better. Its load then says nothing about it.
	SharesStall
	// HeldBack marks a backend that another Caddy of the fleet cannot use yet. It gets no new key.
	HeldBack
	// NotInFleet marks a backend that another Caddy of the fleet cannot use. No pin moves to it.
	NotInFleet
	// Slow marks a backend whose requests take several times as long as the others'.
	Slow
	// Cold marks a backend whose slow start will begin once its return is noticed.
	Cold
	warming
)

// Streams counts the open streams of one backend, for all rings that use it.
type Streams struct {
	atomic.Int64
	// Go packs smaller objects together, and would then never report this one as unused.
	_ [8]byte
}

// Backend is the changing state of one backend of a pool. It lives on from one snapshot of the pool to the next.
type Backend struct {
	Streams *Streams
	// Pins is the count that "place fewest" goes by.
	Pins   atomic.Int64
	Counts Counts
	// LastUser is when it last had a request, in Unix seconds. Only a ring with versions keeps that.
	LastUser atomic.Int64
	// EmptiedAt is when a drain has last moved its users, in Unix milliseconds, or 0.
	EmptiedAt atomic.Int64
	// Tryouts counts the requests in flight that have asked for its version although that is drained.
	Tryouts atomic.Int32
	Record

	flags     atomic.Uint32
	content   atomic.Pointer[Content]
	rampStart atomic.Pointer[time.Time]
	delays    delays
	waiting   atomic.Int32
	// troubled is clear while nothing is known against the backend, which spares a request the lock.
	troubled atomic.Bool
	// hasCase is set while the backend is examined, or the probes have a finding on it.
	hasCase   atomic.Bool
	suspicion suspicion
	sites     sites

	mu        sync.Mutex
	verdict   verdict
	outage    outage
	errors    errorLog
	portCheck portCheck
	probeCase probeCase
	// nextTrial is when a request may next go to it although it is avoided.
	nextTrial time.Time
	// trialPause is how long a backend that errs waits for its next trial, or 0 before its first.
	trialPause time.Duration
	// isOnTrial is set from the trial of a backend that errs until its next result.
	isOnTrial bool
	// changed is closed when waiting requests should look again. It is nil while none waits.
	changed chan struct{}
}

// Standing says whether a backend is on the ring.
type Standing uint8

// The standings.
const (
	OnRing Standing = iota
	Unhealthy
	Drained
)

func (s Standing) String() string { return [...]string{"up", "unhealthy", "drained"}[s] }

// Record is what the watcher has noted of a backend. The mutex of the watcher's ring guards it.
type Record struct {
	Standing Standing
	Since    time.Time
	// Sick is set while it is unhealthy, drained or not, and LoggedSlow once the log has said that it is slow.
	Sick, LoggedSlow bool
	// Joined is zero for the backends of a pool's first answer, among which nothing tells a newcomer.
	Joined time.Time
	// LackingSince is when another Caddy of the fleet was found unable to use it.
	LackingSince time.Time
}

// Has reports whether any of the flags is set.
func (b *Backend) Has(flags Flag) bool { return Flag(b.flags.Load())&flags != 0 }

// HasNewBuild reports whether the backend is drained and may run a new build, which requests for its version can try out.
func (b *Backend) HasNewBuild() bool { return b.Has(Draining) && b.Has(Renewed) }

// Set raises or clears flags.
func (b *Backend) Set(flags Flag, on bool) {
	switch {
	case on:
		b.flags.Or(uint32(flags))
	case b.Has(flags):
		b.flags.And(^uint32(flags))
	}
}

// OpenStreams returns the number of the backend's streams.
func (b *Backend) OpenStreams() int { return int(b.Streams.Load()) }

// Load is the backend's open streams, or else its other requests in flight.
func (b *Backend) Load(u Upstream, streams bool) int {
	if streams {
		return b.OpenStreams()
	}
	// A stream is counted here a moment before Caddy counts it.
	return max(u.NumRequests()-b.OpenStreams(), 0)
}

// StartRamp begins a slow start.
func (b *Backend) StartRamp(now time.Time) {
	b.rampStart.Store(&now)
	b.Set(warming, true)
	b.Set(Cold, false)
}

// Ramp returns the start of a slow start that has not been ended.
func (b *Backend) Ramp() (start time.Time, running bool) {
	if !b.Has(warming) {
		return time.Time{}, false
	}
	return *b.rampStart.Load(), true
}

// Ramping reports whether a slow start is running, or will begin once the backend's return is noticed.
func (b *Backend) Ramping() bool { return b.Has(Cold | warming) }

// Plain reports whether no flag is set, and the backend is not outdated.
func (b *Backend) Plain() bool { return b.flags.Load() == 0 && !b.IsOutdated() }

// Update brings the standing and the slow start up to date with Sick and the drain.
func (b *Backend) Update(slowStart time.Duration, now time.Time) {
	standing := OnRing
	if b.Has(Draining) {
		standing = Drained
	} else if b.Sick {
		standing = Unhealthy
	}
	start, running := b.Ramp()
	switch {
	case standing != OnRing:
		// Requests see a recovery before the watcher does, and must not flood the backend meanwhile.
		b.Set(Cold, slowStart > 0)
	case b.Has(Cold):
		b.StartRamp(now)
	case running && now.Sub(start) >= slowStart:
		b.Set(warming, false)
	}
	if standing != b.Standing {
		b.Standing, b.Since = standing, now
	}
}

// CountWaiting adds to the requests that wait for the backend.
func (b *Backend) CountWaiting(change int) { b.waiting.Add(int32(change)) }

// Waiting counts the requests that wait for the backend.
func (b *Backend) Waiting() int { return int(b.waiting.Load()) }

// HasCase reports whether the backend is being examined, or the probes have a finding on it.
func (b *Backend) HasCase() bool { return b.hasCase.Load() }

// Troubled reports whether anything is known against the backend.
func (b *Backend) Troubled() bool { return b.troubled.Load() }

func (b *Backend) wakeWaiters() {
	if b.changed != nil {
		close(b.changed)
		b.changed = nil
	}
}

// IsAway reports whether the backend, which Caddy knows as u, is not worth a request of the ring's own.
func (b *Backend) IsAway(u Upstream) bool { return !u.Healthy() || b.Has(Refusing|FailsProbe|Unproven) }
