package backend

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"time"
)

const (
	// In an outage a backend is probed every probeInterval. After busyProbing that is slowProbeInterval, unless requests wait for it.
	probeInterval, slowProbeInterval = 100 * time.Millisecond, time.Second
	busyProbing                      = 10 * time.Second
	// leastPause bounds the probes that requests can ask for.
	leastPause = 20 * time.Millisecond
	// ProbeLimit is the longest that a probe takes, and Caddy's default dial_timeout.
	ProbeLimit = 3 * time.Second
	// A port proxy, as Docker's, accepts a connection for a backend that is down, and then closes it within closeTime.
	closeTime = 50 * time.Millisecond
	// Probes end once no pool has listed the backend, and no request has waited for it, for this long.
	unneededLimit = 5 * time.Second
)

// Dialer connects to one backend.
type Dialer func(context.Context) (net.Conn, error)

// try returns nil if the backend takes a connection and keeps it open.
func (dial Dialer) try() error {
	ctx, cancel := context.WithTimeout(context.Background(), ProbeLimit)
	defer cancel()
	conn, err := dial(ctx)
	if err != nil {
		return err
	}
	// With read_timeout, Caddy's connections set a deadline of their own at every Read. So a timer ends the wait.
	closer := time.AfterFunc(closeTime, func() { _ = conn.Close() })
	_, err = conn.Read(make([]byte, 1))
	if !closer.Stop() {
		return nil
	}
	_ = conn.Close()
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil
	}
	return err
}

// TakesConnection tries one now. If the backend cannot be probed, dial is nil, and what is known of it counts.
func (b *Backend) TakesConnection(dial Dialer) bool {
	if dial == nil {
		return !b.Has(Refusing)
	}
	return dial.try() == nil
}

// prober is the one probe that all requests for a backend share. The backend's mutex guards it.
type prober struct {
	dial Dialer
	// wanted holds a wish for a probe that has yet to begin. It is nil while no goroutine probes.
	wanted chan struct{}
	// probedAt is when the last finished probe began, and neededAt when the backend was last listed or asked about.
	probedAt, neededAt time.Time
}

// Probe has a probe begin soon. dial is nil if the backend cannot be probed.
func (b *Backend) Probe(dial Dialer) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.probeSoon(dial)
}

// ProbeIsDue reports whether a backend that vouches for the others' trouble should be probed again.
// The pauses vary, or a backend in a crash loop could seem up at each probe.
func (b *Backend) ProbeIsDue(now time.Time) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.prober.wanted == nil && now.Sub(b.prober.probedAt) >= slowProbeInterval-rand.N(slowProbeInterval*3/4)
}

// IsBeingProbed reports whether a probe is under way.
func (b *Backend) IsBeingProbed() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.prober.wanted != nil
}

func (b *Backend) probeSoon(dial Dialer) {
	p := &b.prober
	if dial == nil {
		return
	}
	p.dial, p.neededAt = dial, time.Now()
	if p.wanted == nil {
		p.wanted = make(chan struct{}, 1)
		go b.keepProbing(p.wanted)
		return
	}
	select {
	case p.wanted <- struct{}{}:
	default:
	}
}

func (b *Backend) keepProbing(wanted <-chan struct{}) {
	for {
		pause, again := b.probe()
		if !again {
			return
		}
		time.Sleep(leastPause)
		select {
		case <-time.After(pause - leastPause):
		case <-wanted:
		}
	}
}

func (b *Backend) probe() (pause time.Duration, again bool) {
	p, o := &b.prober, &b.outage
	b.mu.Lock()
	dial, began := p.dial, time.Now()
	b.mu.Unlock()
	err := dial.try()
	accepts := err == nil

	b.mu.Lock()
	defer b.unlock()
	p.probedAt = began
	if accepts {
		b.foundOpen(began)
	} else if !IsShortage(err) {
		b.refused(began)
	}
	b.wakeWaiters()
	if time.Since(p.neededAt) > unneededLimit && b.Waiting() == 0 {
		b.endOutage(time.Now())
	}
	switch {
	case o.since.IsZero() && len(p.wanted) == 0:
		p.wanted = nil
		return 0, false
	case accepts || b.Waiting() > 0 || time.Since(o.since) < busyProbing:
		return probeInterval, true
	}
	return slowProbeInterval, true
}
