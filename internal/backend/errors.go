package backend

import (
	"maps"
	"slices"
	"time"
)

const (
	// A backend errs for many keys if it has failed the last failedInARow keys, or half of the last recentKeys.
	failedInARow, recentKeys = 3, 10
	// That verdict lapses errorLife after the next trial was due.
	errorLife = 30 * time.Second

	// A user's clock lapses clockLife after their last failure. A backend keeps maxClocks of them.
	clockLife = 10 * time.Minute
	maxClocks = 100_000

	// A backend that is avoided gets a trial each trialInterval. With each that ends in an error, that time doubles up to maxTrialInterval.
	maxTrialInterval = 30 * time.Second
	// A trial that cannot be sent again costs its client an error, so it waits for a better one for riskyTrialDelay.
	trialInterval, riskyTrialDelay = time.Second, 4 * time.Second
)

// UserClock is one user's own trouble with a backend. What a client can cause counts against that client alone.
type UserClock struct {
	Since, last time.Time
	Failures    int
	// Leaving is set if the user's next request is to go elsewhere first.
	Leaving bool
}

type keyResult struct {
	key    uint64
	failed bool
}

// errorLog has the cuts and errors. They move no user but the one who has met them.
type errorLog struct {
	// recent has the last result of each of the latest keys. It is nil while none of them has failed.
	recent    []keyResult
	lastError time.Time
	users     map[uint64]UserClock
	lastUser  uint64
	sweptAt   time.Time
	// doubtedAt is when several of its own users had last failed with no good answer in between.
	doubtedAt time.Time
}

func (e *errorLog) add(key uint64, failed bool) {
	e.recent = slices.DeleteFunc(e.recent, func(r keyResult) bool { return r.key == key })
	e.recent = append(e.recent, keyResult{key, failed})
	e.recent = slices.Delete(e.recent, 0, max(len(e.recent)-recentKeys, 0))
	if failures(e.recent) == 0 {
		e.recent = nil
	}
}

func failures(results []keyResult) (n int) {
	for _, r := range results {
		if r.failed {
			n++
		}
	}
	return n
}

func (e *errorLog) forManyKeys() bool {
	last := e.recent[max(len(e.recent)-failedInARow, 0):]
	return failures(last) == failedInARow || failures(e.recent) >= recentKeys/2
}

func (e *errorLog) lapse(now time.Time, trialPause time.Duration) {
	if now.Sub(e.lastError) > errorLife+trialPause {
		e.recent = nil
	}
	if now.Sub(e.sweptAt) < clockLife/10 {
		return
	}
	e.sweptAt = now
	maps.DeleteFunc(e.users, func(_ uint64, c UserClock) bool { return now.Sub(c.last) > clockLife })
	if len(e.users) == 0 {
		e.users = nil
	}
}

// Answered notes a good answer to a request that began at the given time. It resets the clocks of all users.
func (b *Backend) Answered(key uint64, began time.Time) {
	if !b.Troubled() {
		return
	}
	b.mu.Lock()
	defer b.unlock()
	b.errors.add(key, false)
	b.errors.users = nil
	b.trialPause = 0
	b.isOnTrial = false
	if b.reached(began) {
		b.nextTrial = time.Now().Add(-riskyTrialDelay)
	}
}

// ServedFile notes an answer that a web server may have given by itself, with the app behind it dead.
func (b *Backend) ServedFile(began time.Time) {
	b.mu.Lock()
	defer b.unlock()
	b.reached(began)
}

// reached ends an outage, unless the request is older. A backend that is shutting down still finishes those. It needs mu.
func (b *Backend) reached(began time.Time) bool {
	if began.Before(b.outage.since) {
		return false
	}
	b.endOutage(time.Now())
	return true
}

// Ready is for a backend that says that it has finished starting, and so has put its errors behind it.
func (b *Backend) Ready() {
	b.mu.Lock()
	defer b.unlock()
	b.errors.recent = nil
}

// Failed notes a cut or an error.
func (b *Backend) Failed(key uint64) {
	b.mu.Lock()
	defer b.unlock()
	now := time.Now()
	if b.errors.recent == nil {
		b.trialPause = 0
	}
	b.errors.add(key, true)
	b.errors.lastError = now
	b.nextTrial = Later(b.nextTrial, now)
	if b.isOnTrial {
		b.isOnTrial = false
		b.trialPause = min(max(2*b.trialPause, trialInterval), maxTrialInterval)
		b.nextTrial = now.Add(b.trialPause)
	}
}

// RunClock counts a failed request against the user who has a session on the backend.
func (b *Backend) RunClock(key uint64) {
	b.editClock(key, func(c *UserClock) { c.Failures++ })
}

// SendAway has the user's next request go elsewhere first, unless the backend answers somebody before that.
func (b *Backend) SendAway(key uint64) {
	b.editClock(key, func(c *UserClock) { c.Leaving = true })
}

func (b *Backend) editClock(key uint64, edit func(*UserClock)) {
	b.mu.Lock()
	defer b.unlock()
	e, now := &b.errors, time.Now()
	if e.users == nil {
		e.users = map[uint64]UserClock{}
	}
	clock, known := e.users[key]
	if !known {
		clock.Since = now
	}
	if !known && len(e.users) >= maxClocks {
		// Users who move make room.
		return
	}
	edit(&clock)
	clock.last = now
	e.users[key] = clock
	if len(e.users) > 1 && key != e.lastUser {
		e.doubtedAt = now
	}
	e.lastUser = key
}

// ResetClock is for a user who has moved, or whom another backend has failed too.
func (b *Backend) ResetClock(key uint64) {
	b.mu.Lock()
	defer b.unlock()
	delete(b.errors.users, key)
}

// TakeTrial reports whether a request may go to the backend although that is avoided. risky is set if it cannot be sent again.
func (b *Backend) TakeTrial(risky bool) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	now, due := time.Now(), b.nextTrial
	if risky {
		due = due.Add(riskyTrialDelay)
	}
	if now.Before(due) {
		return false
	}
	b.isOnTrial = b.outage.since.IsZero()
	b.nextTrial = now.Add(trialInterval)
	return true
}

// ReturnTrial leaves a trial to the next request, if the one that has taken it goes to another backend after all.
func (b *Backend) ReturnTrial() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.isOnTrial = false
	b.nextTrial = time.Now().Add(-riskyTrialDelay)
}
