package balance

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Round is how often Judge is to be called.
const Round = 200 * time.Millisecond

// A member is slow while slowKeys of the last delayWindow keys that it served
// took slowFactor times as long as is usual in its pool, and slowMargin longer.
const (
	delayWindow = 12
	slowKeys    = 9
	slowFactor  = 3
	slowMargin  = 20 * time.Millisecond

	// A member has a say in what is usual once this many of its keys were timed.
	leastSamples = 4
	// samplesPerPool bounds the requests that are timed in a round, since each costs a few microseconds.
	samplesPerPool = 400

	// A verdict lapses this long after the last slow request, or after as long again as that took, if that is more.
	verdictLife = 3 * time.Second
	sampleLife  = 2 * time.Minute
)

// sample is one timed request.
type sample struct {
	key   uint64
	start time.Time
	// took is 0 while the request is open.
	took atomic.Int64
}

const discarded = -1

// elapsed is the time that the request took, or has taken so far.
func (s *sample) elapsed(now time.Time) (d time.Duration, open bool) {
	if took := s.took.Load(); took != 0 {
		return time.Duration(took), false
	}
	return now.Sub(s.start), true
}

// delays times a sample of one member's requests, one for each key, so that no single tenant can make it look slow.
type delays struct {
	// timing is the length of pending, for requests to read without the lock.
	timing atomic.Int32
	delay  atomic.Int64

	mu sync.Mutex
	// pending has the samples that are not known yet to be quick or slow, and window the latest that are.
	pending, window []*sample
}

func (p *delays) start(key uint64, now time.Time) *sample {
	p.mu.Lock()
	defer p.mu.Unlock()
	if slices.ContainsFunc(p.pending, func(s *sample) bool { return s.key == key }) {
		return nil
	}
	s := &sample{key: key, start: now}
	p.pending = append(p.pending, s)
	p.timing.Store(int32(len(p.pending)))
	return s
}

// collect moves samples that have ended, or are open beyond the limit, to the window, and returns how many that holds.
func (p *delays) collect(now time.Time, limit time.Duration) (samples int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pending = slices.DeleteFunc(p.pending, func(s *sample) bool {
		if took, open := s.elapsed(now); open && took <= min(limit, sampleLife) {
			return false
		} else if took != discarded {
			p.window = append(slices.DeleteFunc(p.window, func(earlier *sample) bool { return earlier.key == s.key }), s)
		}
		return true
	})
	p.timing.Store(int32(len(p.pending)))
	p.window = slices.DeleteFunc(p.window, func(s *sample) bool { return s.took.Load() == discarded || now.Sub(s.start) > sampleLife })
	p.window = slices.Delete(p.window, 0, max(len(p.window)-delayWindow, 0))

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

// Delay is the mean time of the member's last timed requests, or 0 if there are none.
func (m *Member) Delay() time.Duration { return time.Duration(m.delays.delay.Load()) }

// Judge takes in the requests that were timed, and decides which members are
// slow and which keys are hot. usual is what it returned in the round before:
// the median of the members' delays, or 0 if that is not known.
func (b *Balancer) Judge(upstreams []Upstream, usual time.Duration) time.Duration {
	now, limit := b.Clock(), slowBeyond(usual)
	var means []time.Duration
	for i, m := range b.Members {
		if m.delays.collect(now, limit) >= leastSamples && b.Standing(i, upstreams) == NoObstacle {
			means = append(means, m.Delay())
		}
	}
	if usual = 0; len(means) > 0 {
		slices.Sort(means)
		usual = means[(len(means)-1)/2]
	}
	// This round's median counts too, or a pool that slows down as a whole would be slow against its own past.
	limit = max(limit, slowBeyond(usual))
	for _, m := range b.Members {
		m.Set(Slow, b.Factor != 0 && m.delays.isSlow(now, limit, m.Has(Slow)))
	}
	b.Hot.judge()
	return usual
}
