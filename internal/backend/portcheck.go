package backend

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"time"
)

// A port check only opens a connection. It decides whether a backend refuses, as a probe decides whether it works.

const (
	// In an outage a backend's port is checked every checkInterval. After busyChecking that is slowCheckInterval, unless requests wait for it.
	checkInterval, slowCheckInterval = 100 * time.Millisecond, time.Second
	busyChecking                     = 10 * time.Second
	// leastPause bounds the checks that requests can ask for.
	leastPause = 20 * time.Millisecond
	// PortCheckLimit is the longest that a check takes, and Caddy's default dial_timeout.
	PortCheckLimit = 3 * time.Second
	// A port proxy, as Docker's, accepts a connection for a backend that is down, and then closes it within closeTime.
	closeTime = 50 * time.Millisecond
	// Checks end once no pool has listed the backend, and no request has waited for it, for this long.
	unneededLimit = 5 * time.Second
)

// Dialer connects to one backend.
type Dialer func(context.Context) (net.Conn, error)

// try returns nil if the backend takes a connection and keeps it open.
func (dial Dialer) try() error {
	ctx, cancel := context.WithTimeout(context.Background(), PortCheckLimit)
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

// TakesConnection tries one now. If the port cannot be checked, dial is nil, and what is known of it counts.
func (b *Backend) TakesConnection(dial Dialer) bool {
	if dial == nil {
		return !b.Has(Refusing)
	}
	return dial.try() == nil
}

// portCheck is the one check that all requests for a backend share. The backend's mutex guards it.
type portCheck struct {
	dial Dialer
	// wanted holds a wish for a check that has yet to begin. It is nil while no goroutine checks.
	wanted chan struct{}
	// checkedAt is when the last finished check began, and neededAt when the backend was last listed or asked about.
	checkedAt, neededAt time.Time
}

// CheckPort has a check begin soon. dial is nil if the port cannot be checked.
func (b *Backend) CheckPort(dial Dialer) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.checkPortSoon(dial)
}

// PortCheckIsDue reports whether a backend that vouches for the others' trouble should be checked again.
// The pauses vary, or a backend in a crash loop could seem up at each check.
func (b *Backend) PortCheckIsDue(now time.Time) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.portCheck.wanted == nil && now.Sub(b.portCheck.checkedAt) >= slowCheckInterval-rand.N(slowCheckInterval*3/4)
}

// IsPortBeingChecked reports whether a check is under way.
func (b *Backend) IsPortBeingChecked() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.portCheck.wanted != nil
}

func (b *Backend) checkPortSoon(dial Dialer) {
	p := &b.portCheck
	if dial == nil {
		return
	}
	p.dial, p.neededAt = dial, time.Now()
	if p.wanted == nil {
		p.wanted = make(chan struct{}, 1)
		go b.keepChecking(p.wanted)
		return
	}
	select {
	case p.wanted <- struct{}{}:
	default:
	}
}

func (b *Backend) keepChecking(wanted <-chan struct{}) {
	for {
		pause, again := b.checkOnce()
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

func (b *Backend) checkOnce() (pause time.Duration, again bool) {
	p, o := &b.portCheck, &b.outage
	b.mu.Lock()
	dial, began := p.dial, time.Now()
	b.mu.Unlock()
	err := dial.try()
	accepts := err == nil

	b.mu.Lock()
	defer b.unlock()
	p.checkedAt = began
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
	case accepts && !o.isUnlisted || b.Waiting() > 0 || time.Since(o.since) < busyChecking:
		return checkInterval, true
	}
	return slowCheckInterval, true
}
