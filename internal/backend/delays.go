package backend

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A backend is slow while slowKeys of the last DelayWindow keys that it served
// took slowFactor times as long as is usual in its pool, and slowMargin longer.
const (
	// DelayWindow is how many timed requests a backend is judged by.
	DelayWindow = 12
	slowKeys    = 9
	slowFactor  = 3
	slowMargin  = 20 * time.Millisecond

	// A backend has a say in what is usual once this many of its keys were timed.
	leastSamples = 4
	// samplesPerPool bounds the requests that are timed in a round, since each costs a few microseconds.
	samplesPerPool = 400

	// A verdict lapses this long after the last slow request, or after as long again as that took, if that is more.
	verdictLife = 3 * time.Second
	sampleLife  = 2 * time.Minute
)

// Timer measures the time that one request spends at its backend. A nil Timer measures nothing.
type Timer struct {
	key   uint64
	start time.Time
	// took is 0 while the request is open.
	took atomic.Int64
	// pausedAt is 0 unless the request waits for its client. It and paused are in nanoseconds, from start and in all.
	pausedAt, paused atomic.Int64
	hasResponse      atomic.Bool
}

const discarded = -1

// elapsed is the time that the request took, or has taken so far.
func (s *Timer) elapsed(now time.Time) (d time.Duration, open bool) {
	if took := s.took.Load(); took != 0 {
		return time.Duration(took), false
	}
	end := cmp.Or(time.Duration(s.pausedAt.Load()), now.Sub(s.start))
	return end - time.Duration(s.paused.Load()), true
}

// Pause stops the timer while the request waits for its client.
func (s *Timer) Pause() {
	if s != nil {
		s.pausedAt.CompareAndSwap(0, int64(max(time.Since(s.start), 1)))
	}
}

// Resume undoes Pause.
func (s *Timer) Resume() {
	if s == nil {
		return
	}
	if at := s.pausedAt.Swap(0); at != 0 {
		s.paused.Add(int64(time.Since(s.start)) - at)
	}
}

// Stop ends the measurement. The time that a failed attempt took says nothing about the backend's speed.
func (s *Timer) Stop(clock func() time.Time, failed bool) {
	switch {
	case s == nil:
	case failed:
		s.took.Store(discarded)
	default:
		took, _ := s.elapsed(clock())
		s.took.Store(int64(max(took, 1)))
	}
}

// delays times a sample of one backend's requests, one for each key, so that no single tenant can make it look slow.
type delays struct {
	// timing is the length of pending, for requests to read without the lock.
	timing atomic.Int32
	delay  atomic.Int64
	// turnedAway is set once the load bound has kept a request from the backend.
	turnedAway atomic.Bool

	mu sync.Mutex
	// pending has the samples that are not known yet to be quick or slow, and window the latest that are.
	pending, window []*Timer
}

func (p *delays) start(key uint64, now time.Time) *Timer {
	p.mu.Lock()
	defer p.mu.Unlock()
	if slices.ContainsFunc(p.pending, func(s *Timer) bool { return s.key == key }) {
		return nil
	}
	s := &Timer{key: key, start: now}
	p.pending = append(p.pending, s)
	p.timing.Store(int32(len(p.pending)))
	return s
}

// collect moves samples that have ended, or are open beyond the limit, to the window, and returns how many that holds.
func (p *delays) collect(now time.Time, limit time.Duration) (samples int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pending = slices.DeleteFunc(p.pending, func(s *Timer) bool {
		if took, open := s.elapsed(now); open && took <= min(limit, sampleLife) {
			return false
		} else if took != discarded {
			p.window = append(slices.DeleteFunc(p.window, func(earlier *Timer) bool { return earlier.key == s.key }), s)
		}
		return true
	})
	p.timing.Store(int32(len(p.pending)))
	p.window = slices.DeleteFunc(p.window, func(s *Timer) bool { return s.took.Load() == discarded || now.Sub(s.start) > sampleLife })
	p.window = slices.Delete(p.window, 0, max(len(p.window)-DelayWindow, 0))

	var total time.Duration
	for _, s := range p.window {
		took, _ := s.elapsed(now)
		total += took
	}
	p.delay.Store(int64(total) / int64(max(len(p.window), 1)))
	return len(p.window)
}

// isSlow lets no open request count towards lifting a verdict, since it may yet take any time.
func (p *delays) isSlow(now time.Time, limit time.Duration, wasSlow bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	over, fresh := 0, false
	for _, s := range p.window {
		if took, open := s.elapsed(now); took > limit || open && wasSlow {
			over++
			fresh = fresh || now.Sub(s.start) < took+max(took, verdictLife)
		}
	}
	return over >= slowKeys && fresh
}

// slowBeyond is the longest that a request may take without being slow.
func slowBeyond(usual time.Duration) time.Duration {
	if usual == 0 {
		return sampleLife
	}
	return max(slowFactor*usual, usual+slowMargin)
}

// Delay is the mean time of the backend's last timed requests, or 0 if there are none.
func (b *Backend) Delay() time.Duration { return time.Duration(b.delays.delay.Load()) }

// NoteTurnedAway records that the load bound has kept a request from the backend.
func (b *Backend) NoteTurnedAway() {
	if !b.delays.turnedAway.Load() {
		b.delays.turnedAway.Store(true)
	}
}

// stallTime is how long a request has to wait for its response before it counts as stalled.
const stallTime = time.Second

// HasStalledUnderLoad reports whether the backend is being relieved while requests stall on it. Those
// may be waiting for something that all backends need, as a cache's origin. Calls must not overlap.
func (b *Backend) HasStalledUnderLoad(now time.Time) bool {
	p := &b.delays
	wasRelieved := p.turnedAway.Load() && p.turnedAway.Swap(false)
	if !wasRelieved && !b.Has(Slow) {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	isStalled := func(s *Timer) bool {
		took, open := s.elapsed(now)
		return open && took >= stallTime && !s.hasResponse.Load()
	}
	return slices.ContainsFunc(p.window, isStalled) || slices.ContainsFunc(p.pending, isStalled)
}

// NoteResponse records that the timed request has its response's head.
func (s *Timer) NoteResponse() {
	if s != nil {
		s.hasResponse.Store(true)
	}
}

// Time returns a running timer if the request is to be among the sampled ones. crowded is set if the backend is close to its cap.
func (b *Backend) Time(key uint64, poolSize int, crowded bool, clock func() time.Time) *Timer {
	room := int32(min(max(samplesPerPool/poolSize, 1), DelayWindow))
	if crowded {
		// A backend that stops answering reaches its cap within one round, and must be timed on the way.
		room += DelayWindow
	}
	if b.delays.timing.Load() >= room {
		return nil
	}
	return b.delays.start(key, clock())
}

// JudgeSpeed takes in the requests that were timed, and with mark sets the flag Slow. usual is what it returned in the
// round before: the median delay of the backends that are on the ring, or 0 if that is not known.
func JudgeSpeed(backends []*Backend, onRing func(int) bool, mark bool, usual time.Duration, now time.Time) time.Duration {
	limit := slowBeyond(usual)
	var means []time.Duration
	for i, b := range backends {
		if b.delays.collect(now, limit) >= leastSamples && onRing(i) {
			means = append(means, b.Delay())
		}
	}
	usual = 0
	if len(means) > 0 {
		slices.Sort(means)
		usual = means[(len(means)-1)/2]
	}
	// This round's median counts too, or a pool that slows down as a whole would be slow against its own past.
	limit = max(limit, slowBeyond(usual))
	for _, b := range backends {
		b.Set(Slow, mark && !b.Has(FailsProbe) && b.delays.isSlow(now, limit, b.Has(Slow)))
	}
	return usual
}
