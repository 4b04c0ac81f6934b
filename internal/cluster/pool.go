package cluster

import (
	"cmp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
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
	// snapshot is the current revision's, and staged that of a revision which overlaps with it. Either may be nil.
	snapshot, staged atomic.Pointer[Snapshot]
	// touched is raised by a request and lowered by the watcher.
	touched atomic.Bool

	// Guarded by the cluster's mutex.
	building *build
	lastUsed time.Time
	// directories is nil unless the ring looks the pool up itself. expand then fills in the placeholders of its names.
	directories map[*Revision]*directory
	expand      discovery.Expander
	// switches counts new memberships since the last round.
	switches int
	reported *standings

	// Guarded by the registry's watchMu.
	usualDelay    time.Duration
	portsTestedAt time.Time
}

// replace makes a snapshot the current one. The caller holds the cluster's mutex.
func (p *pool) replace(next *Snapshot) {
	if earlier := p.snapshot.Swap(next); earlier != nil && earlier != next {
		earlier.ReplaceWith(next.Pool)
	}
}

func (p *pool) snapshotOf(r *Revision) *Snapshot {
	for _, slot := range [...]*atomic.Pointer[Snapshot]{&p.snapshot, &p.staged} {
		if snapshot := slot.Load(); snapshot != nil && snapshot.Revision == r {
			return snapshot
		}
	}
	return nil
}

// Snapshot is a pool's members at one time, with the revision and the pool that they belong to.
type Snapshot struct {
	*route.Pool
	Revision *Revision
	pool     *pool
	// directory is nil unless the ring looks the pool up itself. All requests then share view.
	// It is the Pool's Directory, with the methods that requests do not need.
	directory *directory
	view      *View
	// isUnanswered is set if such a pool is empty, or the listed upstreams stand in for it.
	isUnanswered bool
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

// snapshots returns the current snapshot of each pool, the most recently used first. The caller holds mu.
func (c *Cluster) snapshots() (snapshots []*Snapshot) {
	var used []*Snapshot
	for _, p := range c.allPools() {
		if snapshot := p.snapshot.Load(); snapshot != nil && p.touched.Load() {
			used = append(used, snapshot)
		} else if snapshot != nil {
			snapshots = append(snapshots, snapshot)
		}
	}
	for _, group := range [...][]*Snapshot{used, snapshots} {
		slices.SortFunc(group, func(a, b *Snapshot) int { return b.pool.lastUsed.Compare(a.pool.lastUsed) })
	}
	return append(used, snapshots...)
}

func (c *Cluster) lockedSnapshots() []*Snapshot {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.snapshots()
}

// publish makes a table the pool's membership under a revision. The caller holds mu.
func (c *Cluster) publish(r *Revision, p *pool, table *placement.Table, upstreams []backend.Upstream) *Snapshot {
	next := c.newSnapshot(r, p, table, upstreams)
	c.install(next)
	return next
}

// newSnapshot returns one that no request sees yet. The caller holds mu.
func (c *Cluster) newSnapshot(r *Revision, p *pool, table *placement.Table, upstreams []backend.Upstream) *Snapshot {
	var sources []*route.Pool
	// A request with an older answer can switch back for a moment; the reported snapshot still has those backends.
	if p.reported != nil {
		sources = append(sources, p.reported.snapshot.Pool)
	}
	if earlier := cmp.Or(p.snapshotOf(r), p.snapshot.Load()); earlier != nil {
		sources = append(sources, earlier.Pool)
	}
	return &Snapshot{Pool: route.NewPool(&r.Config, p.id, table, upstreams, r.Static == nil, sources...), Revision: r, pool: p}
}

// install has requests use a new snapshot. The caller holds mu.
func (c *Cluster) install(next *Snapshot) {
	r, p := next.Revision, next.pool
	if next.directory == nil {
		// A reload may have taken them out of DNS.
		for _, b := range next.Backends {
			b.Set(backend.Kept, false)
			b.NoteListing(false, time.Time{}, time.Time{})
		}
	}
	if r.Users != nil {
		r.Users.Update(next, true, time.Now())
	}
	c.markDrained(next)

	if c.current.Load() != r {
		p.staged.Store(next)
		return
	}
	if p.snapshotOf(r) != nil {
		p.switches++
	}
	p.replace(next)
	c.ledger.noteChange()
	c.counters.NoteActivity()
}

// trim drops the pools that have been idle longest until the rest are within the limits. The caller holds mu.
func (c *Cluster) trim(keep *pool) {
	snapshots, bytes, counted := c.snapshots(), 0, map[*ring.Ring]bool{}
	for kept, snapshot := range snapshots {
		// The sizes are upper estimates.
		bytes += 8192 + 2560*len(snapshot.Backends)
		for _, r := range [...]*ring.Ring{snapshot.Table.Ring, snapshot.Table.Backups} {
			if r != nil && !counted[r] {
				counted[r], bytes = true, bytes+10*r.Points()
			}
		}
		if p := snapshot.pool; (bytes > maxPoolBytes || kept >= maxPools) && p != keep && p.id != "" {
			c.pools.Delete(p.id)
			if time.Since(p.lastUsed) < signalLife {
				c.current.Load().Note(crowdedOut)
			}
		}
	}
}
