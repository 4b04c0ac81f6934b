package affinity

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

const (
	// A member has failed every attempt only once there were leastFailures. That verdict
	// lapses verdictLife after the last of them, so that a request finds out whether it still holds.
	leastFailures = 3
	verdictLife   = 2 * time.Second
	// Failures that are further apart than this, and than hold, are not one outage.
	failureMemory = time.Minute
	// A member that is back within hastyWithin of losing a pin need not have lost it.
	hastyWithin = 30 * time.Second
)

// Backend is what pins know of a member's outages. It lives as long as the member.
type Backend struct {
	Member *balance.Member

	// troubled is clear while nothing that mu guards is set, which spares a request the lock.
	troubled atomic.Bool
	// pins is what "place fewest" goes by.
	pins    atomic.Int64
	waiting atomic.Int32

	mu sync.Mutex
	// unhealthySince is when Caddy's checks turned against it, and passive is set if only the passive ones have.
	unhealthySince time.Time
	passive        bool
	// failures counts the attempts that reached it and failed since its last answer.
	failures                  int
	failingSince, lastFailure time.Time
	refusingSince             time.Time
	lostPinAt                 time.Time
	prober
	// changed is closed when waiting requests should look again. It is nil while none waits.
	changed chan struct{}
}

// Wait says what a request waits for. The zero value is no wait.
type Wait struct {
	Until time.Time
	// Changed may be nil.
	Changed <-chan struct{}
	backend *Backend
}

// Block waits, but no longer than the request lasts, or than until the pool is replaced.
func (w Wait) Block(ctx context.Context, replaced <-chan struct{}) {
	if w.backend != nil {
		w.backend.waiting.Add(1)
		defer w.backend.waiting.Add(-1)
	}
	select {
	case <-time.After(time.Until(w.Until)):
	case <-w.Changed:
	case <-replaced:
	case <-ctx.Done():
	}
}

// Waiting counts the requests that wait for the member.
func (b *Backend) Waiting() int { return int(b.waiting.Load()) }

// unlock publishes what was changed under mu.
func (b *Backend) unlock() {
	b.Member.Set(balance.Refusing, !b.refusingSince.IsZero())
	b.troubled.Store(b.failures > 0 || !b.unhealthySince.IsZero() || !b.refusingSince.IsZero() || !b.lostPinAt.IsZero())
	b.mu.Unlock()
}

func (b *Backend) wakeWaiters() {
	if b.changed != nil {
		close(b.changed)
		b.changed = nil
	}
}

func (b *Backend) waitUntil(until time.Time) Wait {
	b.needUntil(until)
	if b.changed == nil {
		b.changed = make(chan struct{})
	}
	return Wait{until, b.changed, b}
}

// Health is what Caddy's checks say of a member.
type Health uint8

// Unknown is for a member that was unhealthy before a reload and has not been judged since.
const (
	Healthy Health = iota
	FailsActiveChecks
	FailsPassiveChecks
	Unknown
)

// health has to infer which checks hold a member unhealthy, as Caddy does not say.
func (p *Pool) health(member int, u balance.Upstream) Health {
	// A failure may lapse or come between the readings.
	fails := u.Fails()
	switch healthy := u.Healthy(); {
	case healthy && p.Balancer.Members[member].Has(balance.Suspect):
		return Unknown
	case healthy:
		return Healthy
	case p.MaxFails > 0 && max(fails, u.Fails()) >= p.MaxFails:
		return FailsPassiveChecks
	}
	return FailsActiveChecks
}

// noteHealth reports whether the member is back from failing active checks. The caller holds mu.
func (b *Backend) noteHealth(h Health, now time.Time) (recovered bool) {
	switch known := !b.unhealthySince.IsZero(); {
	case h == Healthy && known:
		b.unhealthySince = time.Time{}
		b.wakeWaiters()
		return !b.passive
	case h == Healthy:
	case !known, b.passive && h == FailsActiveChecks:
		b.unhealthySince, b.passive = now, h == FailsPassiveChecks
	}
	return false
}

// isBack reports whether the member has just lost a pin that it need not have. The caller holds mu.
func (b *Backend) isBack(now time.Time) (hasty bool) {
	hasty = !b.lostPinAt.IsZero() && now.Sub(b.lostPinAt) < hastyWithin
	b.lostPinAt = time.Time{}
	return hasty
}

func (b *Backend) answered() (hasty bool) {
	if !b.troubled.Load() {
		return false
	}
	b.mu.Lock()
	defer b.unlock()
	b.failures, b.refusingSince = 0, time.Time{}
	b.wakeWaiters()
	return b.isBack(time.Now())
}

func (b *Backend) lostPin() {
	b.mu.Lock()
	defer b.unlock()
	b.lostPinAt = time.Now()
}

// Failure is an attempt that got no answer.
type Failure struct {
	// Refused is set if no connection was made.
	Refused bool
	// Dial connects as the attempt did. It is nil if the backend cannot be probed.
	Dial Dialer
}

func (b *Backend) failed(f Failure, hold time.Duration) {
	b.mu.Lock()
	defer b.unlock()
	now := time.Now()
	if f.Refused && f.Dial != nil {
		b.refusingSince = earliest(b.refusingSince, now)
	} else {
		if b.failures == 0 || now.Sub(b.lastFailure) > max(hold, failureMemory) {
			b.failures, b.failingSince = 0, now
		}
		b.failures++
	}
	b.lastFailure = now
	if f.Dial != nil {
		b.startProbing(f.Dial, hold, now)
	}
}

// verdict is what becomes of a request that is pinned to a member.
type verdict struct {
	// lost is why the member has lost the session, or "".
	lost pin.Cause
	wait Wait
}

// away returns the start of the outage that hold counts from, or the zero time. The caller holds mu.
func (b *Backend) away(p *Pool, now time.Time) (since time.Time, cause pin.Cause) {
	since, cause = b.refusingSince, Refused
	if !b.unhealthySince.IsZero() && !b.passive && now.Sub(b.unhealthySince) >= p.Linger {
		if since.IsZero() {
			cause = ActiveChecks
		}
		since = earliest(since, b.unhealthySince)
	}
	return since, cause
}

// WaitedFor reports whether the member's users would wait for it now.
func (b *Backend) WaitedFor(p *Pool, now time.Time) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	since, _ := b.away(p, now)
	return !since.IsZero() && now.Sub(since) < p.Hold
}

// judge applies hold and linger. failedAt is when the request's own attempt on the member failed, if it did.
func (b *Backend) judge(p *Pool, h Health, failedAt time.Time) verdict {
	b.mu.Lock()
	defer b.unlock()
	now := time.Now()
	b.noteHealth(h, now)
	switch awaySince, cause := b.away(p, now); {
	case !awaySince.IsZero() && now.Sub(awaySince) < p.Hold:
		return verdict{wait: b.waitUntil(awaySince.Add(p.Hold))}
	case !awaySince.IsZero():
		return verdict{lost: cause}
	case !b.unhealthySince.IsZero() && b.passive && (p.Hold == 0 || now.Sub(b.unhealthySince) >= p.FailDuration+p.Hold):
		return verdict{lost: PassiveChecks}
	case p.Hold > 0 && b.failures >= leastFailures && b.lastFailure.Sub(b.failingSince) >= p.Hold && now.Sub(b.lastFailure) < verdictLife:
		return verdict{lost: Failing}
	case failedAt.IsZero():
	case p.Hold == 0 && !p.Strict:
		return verdict{lost: FailedAttempt}
	case b.probing && b.probedAt.Before(failedAt) && now.Sub(failedAt) < p.Hold:
		// The retry may be the request's last, and is not spent on a port that is just closing.
		return verdict{wait: b.waitUntil(failedAt.Add(p.Hold))}
	}
	return verdict{}
}

// refusedFor reports whether the member has taken no connection for so long.
func (b *Backend) refusedFor(d time.Duration, now time.Time) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return !b.refusingSince.IsZero() && now.Sub(b.refusingSince) >= d
}
