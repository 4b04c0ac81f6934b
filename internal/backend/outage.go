package backend

import "time"

// Result is the one name for how an attempt has ended.
type Result uint8

// The results.
const (
	Answered Result = iota
	// Erred is a response with a status of 500 or more.
	Erred
	// Cut is a request that may have arrived, and got no response.
	Cut
	// Refused is a request for which no connection was made.
	Refused
	// ClientsFault is a request whose client has gone.
	ClientsFault
)

const (
	// Failures that are further apart than this, and than hold, are not one outage.
	failureMemory = time.Minute
	// A backend that is back within hastyWithin of losing a pin need not have lost it.
	hastyWithin = 30 * time.Second
)

type outage struct {
	// failures counts the attempts that reached the backend and failed since its last response.
	failures                  int
	failingSince, lastFailure time.Time
	refusingSince, lostPinAt  time.Time
}

// unlock publishes what was changed under mu.
func (b *Backend) unlock() {
	o := &b.outage
	b.Set(Refusing, !o.refusingSince.IsZero())
	b.troubled.Store(o.failures > 0 || b.verdict.finding != Healthy || !o.refusingSince.IsZero() || !o.lostPinAt.IsZero())
	b.mu.Unlock()
}

// Responded ends an outage.
func (b *Backend) Responded() {
	if !b.Troubled() {
		return
	}
	b.mu.Lock()
	defer b.unlock()
	b.outage.failures, b.outage.refusingSince = 0, time.Time{}
	b.wakeWaiters()
}

// LostPin notes that a pin has left the backend.
func (b *Backend) LostPin() {
	b.mu.Lock()
	defer b.unlock()
	b.outage.lostPinAt = time.Now()
}

// IsBack reports whether the backend has just lost a pin that it need not have.
func (b *Backend) IsBack() bool {
	if !b.Troubled() {
		return false
	}
	b.mu.Lock()
	defer b.unlock()
	hasty := time.Since(b.outage.lostPinAt) < hastyWithin
	b.outage.lostPinAt = time.Time{}
	return hasty
}

// Failed notes an attempt that got no response. dial is nil if the backend cannot be probed.
func (b *Backend) Failed(result Result, dial Dialer, hold time.Duration) {
	b.mu.Lock()
	defer b.unlock()
	o, now := &b.outage, time.Now()
	switch {
	case result == Refused && dial != nil:
		if o.refusingSince.IsZero() {
			o.refusingSince = now
		}
	case o.failures == 0 || now.Sub(o.lastFailure) > max(hold, failureMemory):
		o.failures, o.failingSince = 1, now
	default:
		o.failures++
	}
	o.lastFailure = now
	if dial != nil {
		b.startProbing(dial, hold, now)
	}
}

// Trouble is what is known against a backend at one moment.
type Trouble struct {
	Finding                       Finding
	UnhealthySince, RefusingSince time.Time
	Failures                      int
	FailingSince, LastFailure     time.Time
	// ProbedAt is when the last finished probe began. Probing is set while more are to come.
	ProbedAt time.Time
	Probing  bool
	// Changed is closed when it is worth looking again.
	Changed <-chan struct{}
}

// Trouble takes a snapshot. The backend is probed at least until the given time.
func (b *Backend) Trouble(neededUntil time.Time) Trouble {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.prober.needUntil(neededUntil)
	if b.changed == nil {
		b.changed = make(chan struct{})
	}
	o := &b.outage
	return Trouble{
		b.verdict.finding, b.verdict.since, o.refusingSince, o.failures, o.failingSince, o.lastFailure,
		b.prober.probedAt, b.prober.probing, b.changed,
	}
}
