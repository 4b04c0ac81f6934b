package backend

import "time"

const (
	// An outage ends once the port has stayed open for settleTime, which a backend in a crash loop does not manage.
	settleTime = 2 * time.Second
	// An outage that no connection has confirmed for outageLife is forgotten.
	outageLife = 30 * time.Second
	// A port check that finds the port open vouches for proofReach before it and proofLife after it.
	proofReach, proofLife = time.Second, 4 * time.Second
)

// outage is a time in which the backend takes no connections. No client can cause one.
type outage struct {
	// since is zero between outages.
	since, refusedAt, endedAt time.Time
	// openSince and openAt are the first and the last of an unbroken run of port checks that found the port open.
	openSince, openAt time.Time
}

// Refused begins an outage. began is when the connection was tried, and dial is nil if the port cannot be checked.
func (b *Backend) Refused(began time.Time, dial Dialer) {
	b.mu.Lock()
	defer b.unlock()
	starts := b.outage.since.IsZero()
	b.refused(began)
	if starts {
		b.nextTrial = time.Now().Add(trialInterval)
		b.checkPortSoon(dial)
	}
}

// refused, and the rest of this file, needs mu.
func (b *Backend) refused(began time.Time) {
	o, now := &b.outage, time.Now()
	if began.Before(o.endedAt) {
		return
	}
	if o.since.IsZero() {
		o.since = now
	}
	o.refusedAt, o.openSince, o.openAt = now, time.Time{}, time.Time{}
}

func (b *Backend) foundOpen(at time.Time) {
	o := &b.outage
	if at.Before(o.refusedAt) {
		return
	}
	if at.Sub(o.openAt) > proofLife {
		o.openSince = at
	}
	o.openAt = at
	if at.Sub(o.openSince) >= settleTime {
		b.endOutage(o.openSince)
	}
}

func (b *Backend) endOutage(at time.Time) {
	if b.outage.since.IsZero() {
		return
	}
	b.outage.since, b.outage.endedAt = time.Time{}, at
	// What users have met belongs to the outage that is over.
	b.errors.users = nil
	b.wakeWaiters()
}
