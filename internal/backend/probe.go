package backend

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"time"
)

const (
	// While requests may wait for a backend it is probed every probeInterval, and after that every slowProbeInterval.
	probeInterval, slowProbeInterval = 100 * time.Millisecond, time.Second
	probeTimeout                     = time.Second
	// A port proxy, as Docker's, accepts a connection for a backend that is down, and then closes it within closeTime.
	closeTime = 50 * time.Millisecond
	// Probes end once no pool has listed the backend, and no request has waited for it, for this long.
	unneededLimit = 5 * time.Second
)

// Dialer connects to one backend.
type Dialer func(context.Context) (net.Conn, error)

func (dial Dialer) accepts() bool {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	conn, err := dial(ctx)
	if err != nil {
		return false
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetReadDeadline(time.Now().Add(closeTime))
	_, err = io.ReadFull(conn, make([]byte, 1))
	return err == nil || errors.Is(err, os.ErrDeadlineExceeded)
}

// prober is the one probe that all requests for a backend share. The backend's mutex guards it.
type prober struct {
	probing bool
	dial    Dialer
	// probedAt is when the last finished probe began. neededUntil is when a pool last had the backend, or the latest wait for it ends.
	probedAt, neededUntil time.Time
}

func (p *prober) needUntil(t time.Time) {
	if t.After(p.neededUntil) {
		p.neededUntil = t
	}
}

func (b *Backend) startProbing(dial Dialer, hold time.Duration, now time.Time) {
	b.prober.needUntil(now)
	b.prober.dial = dial
	if b.prober.probing {
		return
	}
	b.prober.probing = true
	go func() {
		for pause, again := time.Duration(0), true; again; pause, again = b.probe(hold) {
			time.Sleep(pause)
		}
	}()
}

func (b *Backend) probe(hold time.Duration) (pause time.Duration, again bool) {
	b.mu.Lock()
	dial, start := b.prober.dial, time.Now()
	b.mu.Unlock()
	accepts := dial.accepts()

	b.mu.Lock()
	defer b.unlock()
	o := &b.outage
	refusing, forgotten := !o.refusingSince.IsZero(), time.Since(b.prober.neededUntil) > unneededLimit
	b.prober.probedAt = start
	switch {
	case accepts || forgotten:
		if refusing {
			// The attempts that failed belong to the outage that has now ended.
			o.failures, o.refusingSince = 0, time.Time{}
		}
		b.wakeWaiters()
		b.prober.probing = !forgotten && o.lastFailure.After(start)
		return 0, b.prober.probing
	case !refusing:
		o.refusingSince = start
	case time.Since(o.refusingSince) > hold:
		return slowProbeInterval, true
	}
	return probeInterval, true
}
