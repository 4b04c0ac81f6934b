package state

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
)

const complaintInterval = 30 * time.Second

func (r *Ring) tick(now time.Time) {
	r.watchMu.Lock()
	defer r.watchMu.Unlock()
	r.forgetDrains(r.observe(now), now)
	r.reportReassignments(now, false)
}

// observe brings members up to date with Caddy's health, which has to be
// polled, and reports what changed. The caller holds watchMu.
func (r *Ring) observe(now time.Time) []*pool {
	pools := r.currentPools(now)
	for _, p := range pools {
		v := p.view.Load()
		upstreams, drains := *v.upstreams.Load(), *r.drains.Load()
		for i, m := range v.members {
			m.Set(balance.Draining, drains[v.Table.Canonicals[i]])
			// Fails first: the last config's failures may be on their way out.
			noFails, healthy := upstreams[i].Fails() == 0, upstreams[i].Healthy()
			if r.Retired() {
				return pools
			}
			if verdict := noFails && !healthy; verdict || now.After(m.until) {
				m.Set(balance.Suspect, false)
			}
			if r.update(m, healthy, now) {
				v.shares = nil
			}
		}
		switch flickering := p.switches.Swap(0) > 1; {
		case v.Table.Err != nil && len(v.members) > 0:
			r.complain(p, v.Table.Err, now)
		case !flickering:
			r.reportChanges(p, v, now)
		}
	}
	return pools
}

// update reports whether the member's standing changed.
func (r *Ring) update(m *member, healthy bool, now time.Time) bool {
	standing := balance.Owner
	if m.Has(balance.Draining) {
		standing = balance.Drained
	} else if !healthy || m.Has(balance.Suspect) {
		standing = balance.Unhealthy
	}
	switch start, running := m.Ramp(); {
	case standing != balance.Owner:
		// Requests see a recovery before the watcher does, and must not flood the member meanwhile.
		m.Set(balance.Cold, r.Rule.SlowStart > 0)
	case m.Has(balance.Cold):
		m.StartRamp(now)
	case running && now.Sub(start) >= r.Rule.SlowStart:
		m.EndRamp()
	}
	if standing == m.standing {
		return false
	}
	m.standing, m.since = standing, now
	return true
}

func (r *Ring) complain(p *pool, err error, now time.Time) {
	if now.Sub(r.lastComplaint) >= complaintInterval {
		r.lastComplaint = now
		r.Reporter.Refused(r.Name, p.id, err)
	}
}
