package state

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// What one ring may hold for dynamic pools. The pool in hand is kept whatever its size.
const (
	maxCacheBytes = 128 << 20
	maxCached     = 1024

	spareTableLife = time.Minute
	idlePoolLife   = time.Hour
)

// cachedTable lets pools with the same members, at one time or in turn, share one build.
type cachedTable struct {
	*placement.Table
	membership string
	users      int
	released   time.Time
}

// The sizes are upper estimates.
func (t *cachedTable) bytes() int {
	size := 1024 + 4*len(t.membership) + 256*len(t.Dials)
	if t.Ring != nil {
		size += 10 * t.Ring.Points()
	}
	return size
}

func (p *pool) bytes() int { return 4096 + 1536*len(p.table.Members) }

// switchView makes dials the pool's membership. seat puts the request's upstreams in a table's order.
func (r *Ring) switchView(id string, dials []string, seat func(*placement.Table) []balance.Upstream) *View {
	membership := membershipOf(dials)
	table := r.cached(membership)
	if table == nil {
		r.buildMu.Lock()
		defer r.buildMu.Unlock()
		if table = r.cached(membership); table == nil {
			table = &cachedTable{Table: r.build(dials), membership: membership}
		}
	}
	upstreams := seat(table.Table)

	r.cacheMu.Lock()
	defer r.cacheMu.Unlock()
	members, now := make([]*member, len(table.Members)), time.Now()
	var earlier *View
	p := r.pools[id]
	if p == nil {
		p = &pool{id: strings.Clone(id)}
	} else if earlier = p.view.Load(); earlier.Table == table.Table {
		return earlier
	} else {
		// A request with an older answer can switch back for a moment; the reported view still has those members.
		if reported := p.reported.Load(); reported != nil {
			adoptMembers(members, table.Table, reported.view)
		}
		adoptMembers(members, table.Table, earlier)
		p.switches.Add(1)
	}
	v := r.newView(table.Table, slices.Clone(upstreams), members, earlier, now)
	r.install(p, table, v, now)
	return v
}

func membershipOf(dials []string) string {
	return strings.Join(slices.Compact(slices.Sorted(slices.Values(dials))), "\n")
}

func (r *Ring) cached(membership string) *cachedTable {
	r.cacheMu.Lock()
	defer r.cacheMu.Unlock()
	return r.tables[membership]
}

func (r *Ring) build(dials []string) *placement.Table {
	if r.Ordered {
		return r.Placement.Listed(dials)
	}
	return r.Placement.Dynamic(dials)
}

func adoptMembers(members []*member, table *placement.Table, from *View) {
	for i, before := range table.Stayers(from.Table) {
		if before >= 0 {
			members[i] = from.members[before]
		}
	}
}

// install publishes a view. The caller holds cacheMu.
func (r *Ring) install(p *pool, table *cachedTable, v *View, now time.Time) {
	if p.table != nil {
		p.table.release(now)
	}
	table.users++
	p.table, p.lastUsed, r.tables[table.membership], r.pools[p.id] = table, now, table, p
	p.view.Store(v)
	if p.id == "" {
		r.mainPool.Store(p)
	} else {
		r.scopedPools.Store(p.id, p)
	}
	for r.overCap() && r.evictOne(p, now) {
	}
}

func (t *cachedTable) release(now time.Time) { t.users, t.released = t.users-1, now }

func (r *Ring) overCap() bool {
	total := 0
	for _, t := range r.tables {
		total += t.bytes()
	}
	for _, p := range r.pools {
		total += p.bytes()
	}
	return total > maxCacheBytes || max(len(r.tables), len(r.pools)) > maxCached
}

// evictOne drops the oldest table that no pool uses, or else the pool that has been idle longest.
func (r *Ring) evictOne(keep *pool, now time.Time) bool {
	var spare *cachedTable
	for _, t := range r.tables {
		if t.users == 0 && (spare == nil || t.released.Before(spare.released)) {
			spare = t
		}
	}
	if spare != nil {
		delete(r.tables, spare.membership)
		return true
	}
	var idlest *pool
	for _, p := range r.pools {
		if p != keep && p.id != "" && (idlest == nil || p.lastUsed.Before(idlest.lastUsed)) {
			idlest = p
		}
	}
	if idlest != nil {
		r.drop(idlest, now)
	}
	return idlest != nil
}

func (r *Ring) drop(p *pool, now time.Time) {
	p.table.release(now)
	delete(r.pools, p.id)
	r.scopedPools.Delete(p.id)
}

// currentPools frees what has gone unused and returns the pools, the most recently used first.
func (r *Ring) currentPools(now time.Time) []*pool {
	r.cacheMu.Lock()
	defer r.cacheMu.Unlock()
	for _, p := range r.pools {
		if p.touched.Swap(false) {
			p.lastUsed = now
		} else if p.id != "" && now.Sub(p.lastUsed) > idlePoolLife {
			r.drop(p, now)
		}
	}
	maps.DeleteFunc(r.tables, func(_ string, t *cachedTable) bool { return t.users == 0 && now.Sub(t.released) > spareTableLife })
	return slices.SortedFunc(maps.Values(r.pools), func(a, b *pool) int { return b.lastUsed.Compare(a.lastUsed) })
}
