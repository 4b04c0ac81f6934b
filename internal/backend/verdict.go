package backend

import "time"

// Checks describes the health checks of one config.
type Checks struct {
	// Window is how long a new config's active checks may need to judge a backend. It is 0 without active checks.
	Window time.Duration
	// Relapse is how long they need to find it unhealthy again, if each of them fails at once.
	Relapse time.Duration
	// OneCheck is the longest that a single failed check keeps a backend unhealthy.
	OneCheck time.Duration
	// Recheck is how long they may need to fail twice, once a backend is back from an outage.
	Recheck time.Duration
	// FailDuration is how long passive checks remember a failure, and MaxFails how many make a verdict. Both are 0 without them.
	FailDuration time.Duration
	MaxFails     int
	// Tripped reports whether a circuit breaker is open. It may be nil.
	Tripped func() bool
}

// Finding is what Caddy says about a backend at one moment.
type Finding uint8

// Caddy does not say which checks hold a backend unhealthy, so Poll infers that.
const (
	Healthy Finding = iota
	FailsActiveChecks
	// FailsPassiveChecks stands for any verdict that clients can cause, so also for a circuit breaker's.
	FailsPassiveChecks
)

// Poll may call another module's circuit breaker, so the caller holds no lock.
func (c *Checks) Poll(u Upstream) Finding {
	// A failure may lapse or come between the readings.
	fails := u.Fails()
	switch {
	case u.Healthy():
		return Healthy
	case c.Window == 0, c.MaxFails > 0 && max(fails, u.Fails()) >= c.MaxFails, c.Tripped != nil && c.Tripped():
		return FailsPassiveChecks
	}
	return FailsActiveChecks
}

// Reloads in quick succession give no config the time for a verdict. They
// prolong a suspicion by this much at most, so that a recovered backend returns.
const maxRenewal = time.Minute

// verdict is what Caddy's checks have found. Caddy forgets that at a reload, and this does not.
type verdict struct {
	// finding is the last that was against the backend, and seen when Caddy last had it.
	finding Finding
	seen    time.Time
	// suspectUntil is when a new config's checks will have judged the backend.
	suspectUntil time.Time
	// failingSince is zero unless it fails active checks. confirmed is set once more than one of them has failed.
	failingSince, recoveredAt time.Time
	confirmed                 bool
	// fromOutage is set while an outage may be all that those checks have met. That has its own clock, and may be over long before the next check.
	fromOutage bool
}

func (v *verdict) isAgainst() bool { return v.finding != Healthy }

// Observe takes in a finding of the running config, and lets lapse what is out of date. The watcher calls it in every round.
func (b *Backend) Observe(f Finding, checks *Checks, now time.Time) {
	if f == Healthy && !b.Troubled() && !b.HasCase() {
		return
	}
	b.mu.Lock()
	defer b.unlock()
	b.portCheck.neededAt = now
	b.errors.lapse(now, b.trialPause)
	b.lapseCase(now)
	if now.Sub(b.outage.refusedAt) > outageLife {
		b.endOutage(now)
	}

	v := &b.verdict
	if f == FailsActiveChecks || now.After(v.suspectUntil) {
		b.Set(Suspect, false)
	}
	// A new config takes every backend for healthy. If its first checks do not say otherwise, the backend has recovered.
	mayRelapse := f == Healthy && b.Has(Suspect) && now.Sub(v.seen) <= checks.Relapse
	v.confirmed = false
	v.fromOutage = !b.outage.since.IsZero() || v.failingSince.Before(b.outage.endedAt) && now.Sub(b.outage.endedAt) < checks.Recheck && !v.failingSince.IsZero()
	switch {
	case f == FailsActiveChecks:
		if v.failingSince.IsZero() {
			v.failingSince = now
		}
		v.confirmed = now.Sub(v.failingSince) >= checks.OneCheck && !v.fromOutage
	case !mayRelapse && !v.failingSince.IsZero():
		v.failingSince, v.recoveredAt = time.Time{}, now
		b.wakeWaiters()
	}
	if f != Healthy {
		v.finding, v.seen = f, now
	} else if !b.Has(Suspect) {
		v.finding = Healthy
	}
}

// Reload keeps a backend that is unhealthy now off the ring until the next config's checks can have judged it.
func (b *Backend) Reload(f Finding, next *Checks, now time.Time) {
	if f == Healthy && !b.Has(Suspect) {
		return
	}
	b.mu.Lock()
	defer b.unlock()
	v := &b.verdict
	if f != Healthy {
		v.finding, v.seen = f, now
	}
	age := now.Sub(v.seen)
	var left time.Duration
	if next.Window > 0 {
		left = next.Window + min(0, maxRenewal-age)
	}
	if v.finding == FailsPassiveChecks {
		left = max(left, next.FailDuration-age)
	}
	v.suspectUntil, v.confirmed = now.Add(left), false
	b.Set(Suspect, left > 0)
}
