package state

import (
	"reflect"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// Reloads in quick succession give no config the time for a verdict. They
// prolong a suspicion by this much at most, so that a recovered backend returns.
const maxRenewal = time.Minute

// suspicion is the memory of an illness that Caddy forgot at a reload.
type suspicion struct {
	// confirmed is when Caddy itself last held the member unhealthy.
	confirmed, until time.Time
	passive          bool
}

// inherit copies what the predecessor knows, and alters nothing of it.
func (r *Ring) inherit(now time.Time) {
	if old := r.predecessor; old != nil {
		r.lineage = old.lineage
		old.watchMu.Lock()
		defer old.watchMu.Unlock()
		// The idlest first, so that they are the first to go if the new tables are larger.
		for _, p := range slices.Backward(old.currentPools(now)) {
			if old.Scope == r.Scope {
				r.inheritPool(p.id, p.view.Load(), now)
			}
		}
	}
	if r.Static != nil && r.mainPool.Load() == nil {
		r.cacheMu.Lock()
		defer r.cacheMu.Unlock()
		r.install(&pool{}, &cachedTable{Table: r.Static}, r.newView(r.Static, r.Upstreams, make([]*member, len(r.Upstreams)), nil, now), now)
	}
}

func (r *Ring) inheritPool(id string, earlier *View, now time.Time) {
	table, upstreams := &cachedTable{Table: r.Static}, r.Upstreams
	if r.Static == nil {
		// Until a request brings a fresh answer, a dynamic pool has the members that it had.
		table = r.inheritTable(earlier.Table)
		seats := new(Seats)
		seat(seats, table.Table, *earlier.upstreams.Load())
		if upstreams = seats.Upstreams; slices.Contains(upstreams, nil) {
			return
		}
	}
	r.cacheMu.Lock()
	defer r.cacheMu.Unlock()
	v := r.newView(table.Table, upstreams, make([]*member, len(upstreams)), earlier, now)
	for i, before := range table.Stayers(earlier.Table) {
		if before >= 0 {
			r.remember(v.members[i], earlier.members[before], (*earlier.upstreams.Load())[before], now)
		}
	}
	r.install(&pool{id: id}, table, v, now)
}

func (r *Ring) inheritTable(earlier *placement.Table) *cachedTable {
	dials := earlier.Dials
	membership := membershipOf(dials)
	if table := r.cached(membership); table != nil {
		return table
	}
	if r.predecessor.Static != nil || !reflect.DeepEqual(r.Placement, r.predecessor.Placement) {
		earlier = r.build(dials)
	}
	return &cachedTable{Table: earlier, membership: membership}
}

// remember keeps a member that was unhealthy off the ring until this config's checks can have judged it.
func (r *Ring) remember(m, old *member, oldUpstream balance.Upstream, now time.Time) {
	m.standing, m.since = old.standing, old.since
	switch {
	case !oldUpstream.Healthy():
		m.suspicion = suspicion{confirmed: now, passive: oldUpstream.Fails() > 0}
	case old.Has(balance.Suspect):
		m.suspicion = old.suspicion
	default:
		return
	}
	var left time.Duration
	if r.ActiveVerdict > 0 {
		left = r.ActiveVerdict + min(0, maxRenewal-now.Sub(m.confirmed))
	}
	if m.passive {
		left = max(left, r.FailDuration-now.Sub(m.confirmed))
	}
	m.until = now.Add(left)
	m.Set(balance.Suspect, left > 0)
}

// takeOver goes on reporting where the predecessor stopped.
func (r *Ring) takeOver(now time.Time) {
	if r.IgnoresActiveChecks && (r.predecessor == nil || !r.predecessor.IgnoresActiveChecks) {
		r.Reporter.Unchecked(r.Name)
	}
	if old := r.predecessor; old != nil {
		// An admin request may still be at work on the old ring.
		old.watchMu.Lock()
		for _, p := range r.currentPools(now) {
			if earlier := old.pool(p.id); earlier != nil {
				p.reported.Store(earlier.reported.Load())
			}
		}
		old.watchMu.Unlock()
		r.predecessor = nil
	}
	r.tick(now)
}
