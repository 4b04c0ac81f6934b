package backend

import "time"

// Checks describes the health checks of one config.
type Checks struct {
	// Window is how long a new config's active checks may need to judge a backend. It is 0 without active checks.
	Window time.Duration
	// FailDuration is how long passive checks remember a failure, and MaxFails how many make a verdict. Both are 0 without them.
	FailDuration time.Duration
	MaxFails     int
}

// Finding is what Caddy says about a backend at one moment.
type Finding uint8

// Caddy does not say which checks hold a backend unhealthy, so Poll infers that.
const (
	Healthy Finding = iota
	FailsActiveChecks
	FailsPassiveChecks
)

// Poll may call another module's circuit breaker, so the caller holds no lock.
func (c *Checks) Poll(u Upstream) Finding {
	// A failure may lapse or come between the readings.
	fails := u.Fails()
	switch {
	case u.Healthy():
		return Healthy
	case c.MaxFails > 0 && max(fails, u.Fails()) >= c.MaxFails:
		return FailsPassiveChecks
	}
	return FailsActiveChecks
}

// Reloads in quick succession give no config the time for a verdict. They
// prolong a suspicion by this much at most, so that a recovered backend returns.
const maxRenewal = time.Minute

// verdict is what Caddy's checks have found. Caddy forgets that at a reload, and this does not.
type verdict struct {
	// finding is the latest that was against the backend. It has held from since, and was last seen at seen.
	finding     Finding
	since, seen time.Time
	// suspectUntil is when a new config's checks will have judged the backend.
	suspectUntil time.Time
}

func (v *verdict) note(f Finding, now time.Time) {
	if v.finding == Healthy || v.finding == FailsPassiveChecks && f == FailsActiveChecks {
		v.finding, v.since = f, now
	}
	v.seen = now
}

// Observe takes in a finding of the running config. It reports whether the backend is back from failing active checks.
func (b *Backend) Observe(f Finding, now time.Time) (recovered bool) {
	if f == Healthy && !b.Troubled() {
		return false
	}
	b.mu.Lock()
	defer b.unlock()
	b.prober.needUntil(now)
	if f == FailsActiveChecks || now.After(b.verdict.suspectUntil) {
		b.Set(Suspect, false)
	}
	switch {
	case f != Healthy:
		b.verdict.note(f, now)
	case !b.Has(Suspect) && b.verdict.finding != Healthy:
		recovered = b.verdict.finding == FailsActiveChecks
		b.verdict = verdict{}
		b.wakeWaiters()
	}
	return recovered
}

// Reload keeps a backend that is unhealthy now off the ring until the next config's checks can have judged it.
func (b *Backend) Reload(f Finding, next *Checks, now time.Time) {
	if f == Healthy && !b.Has(Suspect) {
		return
	}
	b.mu.Lock()
	defer b.unlock()
	if f != Healthy {
		b.verdict.note(f, now)
	}
	age := now.Sub(b.verdict.seen)
	var left time.Duration
	if next.Window > 0 {
		left = next.Window + min(0, maxRenewal-age)
	}
	if b.verdict.finding == FailsPassiveChecks {
		left = max(left, next.FailDuration-age)
	}
	b.verdict.suspectUntil = now.Add(left)
	b.Set(Suspect, left > 0)
}
