package cluster

import (
	"maps"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
)

// poll is done without the mutex, since a circuit breaker is another module's code.
func (p *Snapshot) poll() []backend.Finding {
	findings := make([]backend.Finding, len(p.Backends))
	for i, u := range p.Upstreams() {
		findings[i] = p.Checks.Poll(u)
	}
	return findings
}

// rememberHealth keeps the backends that are unhealthy now off the ring until the next revision's checks can have judged them.
func (c *Cluster) rememberHealth(next *Revision) {
	for _, snapshot := range c.lockedSnapshots() {
		for i, finding := range snapshot.poll() {
			snapshot.Backends[i].Reload(finding, &next.Checks, time.Now())
		}
	}
}

// round is the watcher's work on one cluster. The caller has the registry's watchMu, as for all that follows.
func (c *Cluster) round(now time.Time) {
	r := c.current.Load()
	for _, snapshot := range c.lockedSnapshots() {
		p := snapshot.pool
		p.usualDelay = snapshot.Balancer.Judge(snapshot.Upstreams(), p.usualDelay)
		if r.Exiting() {
			snapshot.ReplaceWith(nil)
		}
		touched := p.touched.Swap(false)
		c.mu.Lock()
		if touched {
			p.lastUsed = now
		} else if p.id != "" && now.Sub(p.lastUsed) > idlePoolLife {
			c.pools.Delete(p.id)
		}
		if staged := p.staged.Load(); staged != nil && staged.Revision != c.staged {
			p.staged.Store(nil)
		}
		// A request that has outlived its config may have made one.
		maps.DeleteFunc(p.directories, func(of *Revision, _ *directory) bool { return of != r && of.Stage.closed.Load() })
		c.mu.Unlock()
	}
	c.observe()
	c.checkDeadlines(r, now)
	c.reportReassignments(r, now, false)
	for _, feature := range r.features {
		feature.Round(c.lockedSnapshots(), now)
	}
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
	for _, snapshot := range c.lockedSnapshots() {
		findings, p := snapshot.poll(), snapshot.pool
		retired := r.Retired()
		c.mu.Lock()
		var slowed []int
		// While configs change over, the outgoing one's findings say nothing about the next.
		settled := c.staged == nil && !retired
		if settled {
			snapshot.observe(findings, now)
			c.markRenewed(snapshot)
		}
		if users := snapshot.Revision.Users; users != nil {
			users.Update(snapshot, settled, now)
		}
		for i, m := range snapshot.Backends {
			m.Update(r.Rule.SlowStart, now)
			c.unsettled = c.unsettled || m.Troubled() || m.HasCase() || m.Has(backend.Unproven) || m.IsOutdated() || m.Ramping() || m.Waiting() > 0
			if slow := m.Has(backend.Slow); slow != m.LoggedSlow {
				m.LoggedSlow, slowed = slow, append(slowed, i)
			}
		}
		last, next := p.reported, snapshot.standings()
		flickers, refused := p.switches > 1, snapshot.Table.Err != nil && len(snapshot.Backends) > 0
		p.switches = 0
		if !flickers && !refused {
			p.reported = next
		}
		c.mu.Unlock()

		c.unsettled = snapshot.testPorts(now) || c.unsettled
		for _, part := range snapshot.Parts {
			c.unsettled = part.Round(now) || c.unsettled
		}
		switch {
		case refused:
			c.complain(r, snapshot, now)
		case !flickers:
			c.reportChanges(r, last, next, now)
		}
		for _, i := range slowed {
			reportSpeed(r, snapshot, i)
		}
	}
	if !r.Group.IsShared() {
		r.Group.Ledger.expireDrains(now)
	}
}

// observe tells each backend what Caddy's checks say of it, and has the suspects probed.
func (p *Snapshot) observe(findings []backend.Finding, now time.Time) {
	p.ExamineSuspects(now)
	for member, b := range p.Backends {
		if !p.KnowsContent {
			// A reload may have taken away the feature that has set it.
			b.SetContent(nil)
		}
		b.Observe(findings[member], &p.Checks, now)
		b.Sick = findings[member] != backend.Healthy || b.Has(backend.Suspect|backend.Refusing|backend.FailsProbe|backend.Unproven) || b.IsOutdated()
		if !p.KeepsKeys {
			// A reload may have taken away the feature that has set these.
			b.Set(backend.HeldBack|backend.NotInFleet, false)
		}
	}
	for _, d := range p.Lingering(now) {
		if !p.KnowsContent {
			d.SetContent(nil)
		}
		// No check covers it any more.
		d.Observe(backend.Healthy, &p.Checks, now)
	}
}

// portTestInterval is how often the port of a backend is tested that may be stopped while no request would notice.
const portTestInterval = time.Second

// testPorts tests those of drained versions, and the IP addresses that DNS no longer lists. It reports whether there are any.
func (p *Snapshot) testPorts(now time.Time) (hasAny bool) {
	isDue := now.Sub(p.pool.portsTestedAt) >= portTestInterval
	if isDue {
		p.pool.portsTestedAt = now
	}
	for member, b := range p.Backends {
		isTested := b.Has(backend.Draining) && p.Table.VersionName(member) != "" || b.Has(backend.Kept) && discovery.IsIP(p.Table.Addresses[member])
		if !isTested || !p.FailsOver() {
			continue
		}
		hasAny = true
		// The port of one that refuses is being checked already.
		if isDue && !b.Has(backend.Refusing) {
			b.CheckPort(p.DialerOf(member))
		}
	}
	return hasAny
}

func reportSpeed(r *Revision, p *Snapshot, member int) {
	m := p.Backends[member]
	fields := []zap.Field{
		optional("pool", p.ID), optional("upstream", p.Table.Addresses[member]), optional("identity", p.Table.Alias(member)),
		zap.Duration("delay", m.Delay()), zap.Duration("usual_delay", p.pool.usualDelay),
	}
	if m.Has(backend.Slow) {
		r.log.Warn("upstream is slow", fields...)
	} else if !m.Has(backend.FailsProbe) {
		r.log.Info("upstream is no longer slow", fields...)
	}
}
