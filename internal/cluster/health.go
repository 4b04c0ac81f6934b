package cluster

import (
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// poll is done without the mutex, since a circuit breaker is another module's code.
func (p *Picker) poll() []backend.Finding {
	findings := make([]backend.Finding, len(p.Backends))
	for i, u := range p.Upstreams() {
		findings[i] = p.Checks.Poll(u)
	}
	return findings
}

// rememberHealth keeps the backends that are unhealthy now off the ring until the next revision's checks can have judged them.
func (c *Cluster) rememberHealth(next *Revision) {
	for _, picker := range c.lockedPickers() {
		for i, finding := range picker.poll() {
			picker.Backends[i].Reload(finding, &next.Checks, time.Now())
		}
	}
}

// round is the watcher's work on one cluster. The caller has the registry's turn, as for all that follows.
func (c *Cluster) round(now time.Time) {
	r := c.current.Load()
	for _, picker := range c.lockedPickers() {
		p := picker.pool
		p.usualDelay = picker.Balancer.Judge(picker.Upstreams(), p.usualDelay)
		if r.Exiting() {
			picker.ReplaceWith(nil)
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
	c.checkDeadlines(r, now)
	c.reportReassignments(r, now, false)
	c.checkWarnings(r, now)
	if now.Sub(c.socketsChecked) >= socketInterval {
		c.closeOrphanedSockets(now)
	}
}

// A ring falls asleep once it has had no request for awakeTime, and then gets a round only every napTime.
const awakeTime, napTime = 10 * time.Second, 5 * time.Second

// needsRound spares a process with many idle sites their rounds. Without requests, only active checks and probes change anything quickly.
func (c *Cluster) needsRound(now time.Time) bool {
	r := c.current.Load()
	if c.counters.TakeActivity() || r.Checks.Window > 0 || c.unsettled || c.hasDeadline.Load() || r.Exiting() {
		c.awakeUntil = now.Add(awakeTime)
	}
	if now.After(c.awakeUntil) && now.Sub(c.lastRound) < napTime {
		return false
	}
	c.lastRound = now
	return true
}

// observe brings members up to date with Caddy's health, which has to be polled, and reports what changed.
func (c *Cluster) observe() {
	r, now := c.current.Load(), time.Now()
	c.unsettled = false
	for _, picker := range c.lockedPickers() {
		findings, p := picker.poll(), picker.pool
		retired := r.Retired()
		c.mu.Lock()
		var slowed []int
		// While configs change over, the outgoing one's findings say nothing about the next.
		settled := c.staged == nil && !retired
		if settled {
			picker.Observe(findings, now)
		}
		if picker.Pin != nil {
			// The keeper does this too, but not for a ledger that rings share.
			c.holdBack(picker, now)
		}
		if settled {
			c.keepSightings(picker, now)
		}
		for i, m := range picker.Backends {
			if settled {
				picker.judge(i, findings[i])
			}
			m.Update(r.Rule.SlowStart, now)
			c.unsettled = c.unsettled || m.Troubled() || m.Ramping() || m.Waiting() > 0
			if slow := m.Has(backend.Slow); slow != m.LoggedSlow {
				m.LoggedSlow, slowed = slow, append(slowed, i)
			}
		}
		c.unsettled = c.unsettled || len(picker.Lingering(now)) > 0
		last, next := p.reported, picker.standings()
		flickers, refused := p.switches > 1, picker.Table.Err != nil && len(picker.Backends) > 0
		p.switches = 0
		if !flickers && !refused {
			p.reported = next
		}
		c.mu.Unlock()

		if picker.Queue != nil {
			picker.Queue.Serve()
			c.unsettled = c.unsettled || picker.Queue.Reading().Waiting > 0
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
	if !r.group.isShared() {
		r.group.ledger.expireDrains(now)
	}
}

func (p *Picker) judge(member int, finding backend.Finding) {
	b := p.Backends[member]
	wasSick := b.Sick
	b.Sick = finding != backend.Healthy || b.Has(backend.Suspect|backend.Refusing)
	if b.Sick && !wasSick && p.Servers != nil {
		p.Servers[member].Forget()
	}
}

func reportSpeed(r *Revision, p *Picker, member int) {
	m := p.Backends[member]
	fields := []zap.Field{
		optional("pool", p.ID), optional("upstream", p.Table.Addresses[member]), optional("identity", p.Table.Alias(member)),
		zap.Duration("delay", m.Delay()), zap.Duration("usual_delay", p.pool.usualDelay),
	}
	if m.Has(backend.Slow) {
		r.log.Warn("upstream is slow", fields...)
	} else {
		r.log.Info("upstream is no longer slow", fields...)
	}
}
