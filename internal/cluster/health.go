package cluster

import (
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
)

// Reloads in quick succession give no config the time for a verdict. They
// prolong a suspicion by this much at most, so that a recovered backend returns.
const maxRenewal = time.Minute

// suspicion is the memory of an illness that Caddy forgets at a reload.
type suspicion struct {
	// confirmed is when Caddy itself last held the member unhealthy.
	confirmed, until time.Time
	passive          bool
}

// finding is what Caddy's checks say about a member.
type finding struct{ healthy, hasFails bool }

// poll is done without the mutex, since a circuit breaker is another module's code.
func (p *Picker) poll() []finding {
	findings := make([]finding, len(p.members))
	for i, u := range *p.upstreams.Load() {
		// Fails first: the last config's failures may be on their way out.
		findings[i].hasFails = u.Fails() > 0
		findings[i].healthy = u.Healthy()
	}
	return findings
}

// rememberHealth keeps the members that are unhealthy now off the ring until the next revision's checks can have judged them.
func (c *Cluster) rememberHealth(next *Revision) {
	for _, picker := range c.lockedPickers() {
		findings, now := picker.poll(), time.Now()
		c.mu.Lock()
		for i, m := range picker.members {
			if !findings[i].healthy {
				m.suspicion = suspicion{confirmed: now, passive: findings[i].hasFails || m.Has(balance.Suspect) && m.suspicion.passive}
			} else if !m.Has(balance.Suspect) {
				continue
			}
			var left time.Duration
			if next.ActiveVerdict > 0 {
				left = next.ActiveVerdict + min(0, maxRenewal-now.Sub(m.suspicion.confirmed))
			}
			if m.suspicion.passive {
				left = max(left, next.FailDuration-now.Sub(m.suspicion.confirmed))
			}
			m.suspicion.until = now.Add(left)
			m.Set(balance.Suspect, left > 0)
		}
		c.mu.Unlock()
	}
}

// round is the watcher's work on one cluster. The caller has the registry's turn, as for all that follows.
func (c *Cluster) round() {
	r, now := c.current.Load(), time.Now()
	for _, picker := range c.lockedPickers() {
		p := picker.pool
		p.usualDelay = picker.Balancer.Judge(*picker.upstreams.Load(), p.usualDelay)
		if r.Exiting() {
			picker.wakeWaiters()
		}
		touched := p.touched.Swap(false)
		c.mu.Lock()
		if touched {
			p.lastUsed = now
		} else if p.id != "" && now.Sub(p.lastUsed) > idlePoolLife {
			c.pools.Delete(p.id)
		}
		if guest := p.guest.Load(); guest != nil && guest.revision != c.staged {
			p.guest.Store(nil)
		}
		p.churn.note(now, r.Refresh, touched, p.switches > 0)
		c.mu.Unlock()
	}
	c.observe()
	c.reportReassignments(r, now, false)
	c.checkWarnings(r, now)
}

// observe brings members up to date with Caddy's health, which has to be polled, and reports what changed.
func (c *Cluster) observe() {
	r, now := c.current.Load(), time.Now()
	for _, picker := range c.lockedPickers() {
		findings, p := picker.poll(), picker.pool
		retired := r.Retired()
		c.mu.Lock()
		var slowed []int
		// While configs change over, the outgoing one's findings say nothing about the next.
		settled := c.staged == nil && !retired
		for i, m := range picker.members {
			if settled {
				m.judge(findings[i], now)
			}
			m.update(r.Rule.SlowStart, now)
			if slow := m.Has(balance.Slow); slow != m.heldSlow {
				m.heldSlow, slowed = slow, append(slowed, i)
			}
		}
		last, next := p.reported, picker.standings()
		flickers, refused := p.switches > 1, picker.Table.Err != nil && len(picker.members) > 0
		if p.switches = 0; !flickers && !refused {
			p.reported = next
		}
		c.mu.Unlock()

		if settled && picker.pins != nil {
			picker.pins.Observe(*picker.upstreams.Load(), now)
		}
		switch {
		case refused:
			c.complain(r, picker, now)
		case !flickers:
			c.reportChanges(r, last, next, now)
		}
		for _, i := range slowed {
			reportSpeed(r, picker, i)
		}
	}
	c.expireDrains(r, now)
}

func (m *member) judge(f finding, now time.Time) {
	if activeVerdict := !f.healthy && !f.hasFails; activeVerdict || now.After(m.suspicion.until) {
		m.Set(balance.Suspect, false)
	}
	wasSick := m.sick
	if m.sick = !f.healthy || m.Has(balance.Suspect|balance.Refusing); m.sick && !wasSick {
		m.prompts.Forget()
	}
}

func (m *member) update(slowStart time.Duration, now time.Time) {
	standing := balance.NoObstacle
	if m.Has(balance.Draining) {
		standing = balance.Drained
	} else if m.sick {
		standing = balance.Unhealthy
	}
	switch start, running := m.Ramp(); {
	case standing != balance.NoObstacle:
		// Requests see a recovery before the watcher does, and must not flood the member meanwhile.
		m.Set(balance.Cold, slowStart > 0)
	case m.Has(balance.Cold):
		m.StartRamp(now)
	case running && now.Sub(start) >= slowStart:
		m.EndRamp()
	}
	if standing != m.standing {
		m.standing, m.since = standing, now
	}
}

func reportSpeed(r *Revision, p *Picker, member int) {
	m := p.members[member]
	fields := []zap.Field{
		optional("pool", p.pool.id), optional("upstream", p.Table.Addresses[member]), optional("identity", p.Table.Alias(member)),
		zap.Duration("delay", m.Delay()), zap.Duration("usual_delay", p.pool.usualDelay),
	}
	if m.Has(balance.Slow) {
		r.log.Warn("upstream is slow", fields...)
	} else {
		r.log.Info("upstream is no longer slow", fields...)
	}
}
