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

	// needsListing is set for an IP address from DNS, which may belong to another program when it opens again.
	needsListing bool
	// listedAt is when the last look-up began that has listed it. isUnlisted is set if a later one has not.
	listedAt   time.Time
	isUnlisted bool
}

// isOpen reports whether the last port check has found the backend itself, and no other program at its address.
func (o *outage) isOpen() bool {
	awaitsListing := o.needsListing && !o.since.IsZero() && o.listedAt.Before(o.openSince)
	return !o.openAt.IsZero() && !awaitsListing
}

// NoteListing says when the last look-up began that has listed the backend, and when the last began at all.
// With isNeeded, an outage ends only once a look-up that began after the port opened has listed the backend.
func (b *Backend) NoteListing(isNeeded bool, listedAt, askedAt time.Time) {
	b.mu.Lock()
	defer b.unlock()
	o := &b.outage
	o.needsListing = isNeeded
	o.listedAt = Later(o.listedAt, listedAt)
	o.isUnlisted = isNeeded && o.listedAt.Before(askedAt)
	if o.since.IsZero() || o.openAt.IsZero() {
		return
	}
	if !o.isOpen() && !askedAt.Before(o.openSince) {
		// Whoever has the port now, the backend itself is still away.
		b.refused(askedAt)
	}
	b.wakeWaiters()
}

// AwaitsListing reports whether the backend has refused, and nothing may be sent to its address before DNS has listed it again.
// opened is since when its port has been open, or zero.
func (b *Backend) AwaitsListing() (awaits bool, opened time.Time) {
	if !b.Has(Refusing) {
		return false, time.Time{}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	o := &b.outage
	return o.needsListing && !o.since.IsZero() && !o.isOpen(), o.openSince
}

// EndOutage forgets that the backend has refused.
func (b *Backend) EndOutage() {
	b.mu.Lock()
	defer b.unlock()
	b.endOutage(time.Now())
}

// RefusedAt returns when a connection has last failed, or the zero time.
func (b *Backend) RefusedAt() time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.outage.refusedAt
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
	if at.Sub(o.openSince) >= settleTime && o.isOpen() {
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
