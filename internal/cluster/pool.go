package cluster

import (
	"cmp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// What one ring may hold for dynamic pools. The pool in hand is kept whatever its size.
const (
	maxPoolBytes = 128 << 20
	maxPools     = 1024
	idlePoolLife = time.Hour
)

// pool is the changing membership behind one name.
type pool struct {
	id string
	// picker is the current revision's, and guest that of a revision which overlaps with it. Either may be nil.
	picker, guest atomic.Pointer[Picker]
	// touched is raised by a request and lowered by the watcher.
	touched atomic.Bool
	// emptySince is when answers turned empty in a grace period, else nil.
	emptySince atomic.Pointer[time.Time]

	// Guarded by the cluster's mutex.
	building *build
	lastUsed time.Time
	// switches counts new memberships since the last round.
	switches int
	reported *standings

	// Guarded by the registry's turn.
	usualDelay time.Duration
	churn      churn
}

// replace makes a picker the current one. The caller holds the cluster's mutex.
func (p *pool) replace(next *Picker) {
	if earlier := p.picker.Swap(next); earlier != nil && earlier != next {
		earlier.ReplaceWith(next.Pool)
	}
}

func (p *pool) pickerOf(r *Revision) *Picker {
	for _, slot := range [...]*atomic.Pointer[Picker]{&p.picker, &p.guest} {
		if picker := slot.Load(); picker != nil && picker.revision == r {
			return picker
		}
	}
	return nil
}

// Picker is a snapshot of a pool, with the revision and the pool that it belongs to.
type Picker struct {
	*route.Pool
	revision *Revision
	pool     *pool
	// shares saves each report a pass over all points.
	shares atomic.Pointer[shares]
}

func (c *Cluster) findPool(id string) *pool {
	found, _ := c.pools.Load(id)
	p, _ := found.(*pool)
	return p
}

// poolFor creates the pool if need be. The caller holds mu.
func (c *Cluster) poolFor(id string) *pool {
	p := c.findPool(id)
	if p == nil {
		p = &pool{id: strings.Clone(id), lastUsed: time.Now()}
		c.pools.Store(p.id, p)
	}
	return p
}

func (c *Cluster) allPools() (pools []*pool) {
	for _, p := range c.pools.Range {
		pools = append(pools, p.(*pool))
	}
	return pools
}

// pickers returns the current picker of each pool, the most recently used first. The caller holds mu.
func (c *Cluster) pickers() (pickers []*Picker) {
	var used []*Picker
	for _, p := range c.allPools() {
		if picker := p.picker.Load(); picker != nil && p.touched.Load() {
			used = append(used, picker)
		} else if picker != nil {
			pickers = append(pickers, picker)
		}
	}
	for _, group := range [...][]*Picker{used, pickers} {
		slices.SortFunc(group, func(a, b *Picker) int { return b.pool.lastUsed.Compare(a.pool.lastUsed) })
	}
	return append(used, pickers...)
}

func (c *Cluster) lockedPickers() []*Picker {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.pickers()
}

// publish makes a table the pool's membership under a revision. The caller holds mu.
func (c *Cluster) publish(r *Revision, p *pool, table *placement.Table, upstreams []backend.Upstream) *Picker {
	earlier := cmp.Or(p.pickerOf(r), p.picker.Load())
	var sources []*route.Pool
	// A request with an older answer can switch back for a moment; the reported picker still has those backends.
	if p.reported != nil {
		sources = append(sources, p.reported.picker.Pool)
	}
	if earlier != nil {
		sources = append(sources, earlier.Pool)
	}
	next := &Picker{Pool: route.NewPool(&r.Ring, p.id, table, upstreams, r.Static == nil, sources...), revision: r, pool: p}
	if r.Pin != nil {
		c.holdBack(next, time.Now())
	}
	c.markDrained(next)

	if c.current.Load() != r {
		p.guest.Store(next)
		return next
	}
	c.keepSightings(next, time.Now())
	p.replace(next)
	c.ledger.noteChange()
	if earlier != nil && earlier.revision == r {
		p.switches++
	}
	return next
}

// trim drops the pools that have been idle longest until the rest are within the limits. The caller holds mu.
func (c *Cluster) trim(keep *pool) {
	pickers, bytes, counted := c.pickers(), 0, map[*ring.Ring]bool{}
	for kept, picker := range pickers {
		// The sizes are upper estimates.
		bytes += 8192 + 2560*len(picker.Backends)
		for _, r := range [...]*ring.Ring{picker.Table.Ring, picker.Table.Backups} {
			if r != nil && !counted[r] {
				counted[r], bytes = true, bytes+10*r.Points()
			}
		}
		if p := picker.pool; (bytes > maxPoolBytes || kept >= maxPools) && p != keep && p.id != "" {
			c.pools.Delete(p.id)
			if time.Since(p.lastUsed) < signalLife {
				c.signs[crowdedOut].Add(1)
			}
		}
	}
}
