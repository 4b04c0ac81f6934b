// Package cluster keeps the state of each ring for as long as configs name it.
// A config only revises that state. docs/architecture.md says who may lock what.
package cluster

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Cluster is the state of one ring.
type Cluster struct {
	registry *Registry
	counters route.Counters
	sockets  sockets
	// occurrences counts, by the index of each warning, how often it was noted.
	occurrences []atomic.Uint64
	// states has what features keep through reloads, by type.
	states sync.Map
	// hasDeadline is set while a drain has one ahead.
	hasDeadline atomic.Bool

	// These are guarded by the registry's watchMu.
	moveLog                                                 moveLog
	awakeUntil, lastRound, socketsChecked, deadlinesChecked time.Time
	// unsettled is set while a backend is in a state that ends by itself.
	unsettled bool

	// current is the running config's revision, or the only one that there has been.
	current atomic.Pointer[Revision]
	// pools maps ids to *pool. It is written under mu.
	pools sync.Map
	// builders bounds the rings that are built at once, and so their memory.
	builders chan struct{}

	// mu guards the rest, and what is marked so in pools and members.
	mu sync.Mutex
	// staged is a revision that may serve requests already and is not committed yet.
	staged *Revision
	// ledger is that of the current revision.
	ledger *Ledger
	// bySource lets counts run on through reloads.
	bySource map[string]*atomic.Uint64
	history  history
	moves    []report.Move
	warnings warnings
}

func newCluster(registry *Registry) *Cluster {
	return &Cluster{
		registry:    registry,
		builders:    make(chan struct{}, 2),
		occurrences: make([]atomic.Uint64, len(allWarnings)),
		warnings:    warnings{states: map[*Warning]*warningState{}},
	}
}

// Name returns the ring's name in the running config.
func (c *Cluster) Name() string { return c.current.Load().Name }

// Sources returns the ring's key sources as the Caddyfile spells them.
func (c *Cluster) Sources() []string { return c.current.Load().Placement.Key }

// attach makes a revision one of this cluster's.
func (c *Cluster) attach(r *Revision) {
	r.cluster = c
	r.Counters = &c.counters
	r.log = r.Logger.With(zap.String("ring", r.Name))
	for _, feature := range r.features {
		feature.Bind(r)
	}
}

// stage lets a revision serve requests beside the current one. It builds nothing and logs nothing.
func (c *Cluster) stage(r *Revision) {
	if !c.current.CompareAndSwap(nil, r) {
		c.mu.Lock()
		c.staged = r
		c.mu.Unlock()
		c.rememberHealth(r)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ledger = cmp.Or(c.ledger, r.Group.Ledger)
	counts := map[string]*atomic.Uint64{}
	for _, source := range r.Placement.Key {
		counts[source] = cmp.Or(c.bySource[source], new(atomic.Uint64))
		r.bySource = append(r.bySource, counts[source])
	}
	c.bySource = counts
	if r.Static != nil {
		r.static = &View{Snapshot: c.publish(r, c.poolFor(""), r.Static, r.Upstreams), Upstreams: r.Upstreams, isShared: true}
	}
}

// neverAsked is a time since which a name has been looked up if it ever has.
var neverAsked = time.Time{}.Add(1)

// commit makes a staged revision the current one.
func (c *Cluster) commit(r *Revision) {
	old := c.current.Load()
	if old != r {
		// Active checks may have reached a verdict since the revision was staged.
		c.rememberHealth(r)
	}
	if !slices.Equal(old.Placement.Key, r.Placement.Key) {
		// That backends have issued the old key says nothing of the new one.
		r.NoteTotal(KeysIssued, 0)
	}
	var outdated []*Snapshot
	c.mu.Lock()
	c.current.Store(r)
	c.staged = nil
	c.ledger = r.Group.Ledger
	if r.static != nil {
		c.poolFor("").staged.Store(r.static.Snapshot)
	}
	for _, p := range c.allPools() {
		switch snapshot := p.snapshotOf(r); {
		case snapshot != nil:
			p.replace(snapshot)
		case old.Scope != r.Scope || r.Static != nil:
			c.pools.Delete(p.id)
		case r.DNS != nil && (p.id == "" || p.expand != nil):
			// Its directory follows below.
		case p.snapshot.Load() == nil:
			c.pools.Delete(p.id)
		default:
			outdated = append(outdated, p.snapshot.Load())
		}
		p.staged.Store(nil)
	}
	c.ledger.noteChange()
	c.applyDrains()
	c.takeOverDirectories(r)
	directories := c.directories()
	c.mu.Unlock()

	for _, d := range directories {
		d.LookUpSince(neverAsked)
		d.update()
	}
	// Until a request brings a fresh answer, a dynamic pool has the members that it had.
	for _, earlier := range outdated {
		table := r.build(earlier.Table.Dials)
		v := new(View)
		c.mu.Lock()
		if arrange(v, table, earlier.Upstreams()) && earlier.pool.snapshot.Load() == earlier {
			c.publish(r, earlier.pool, table, v.Upstreams)
		}
		c.mu.Unlock()
	}
	for _, caution := range r.Cautions {
		if old == r || !slices.Contains(old.Cautions, caution) {
			r.log.Warn(caution)
		}
	}
	c.observe()
	c.closeOrphanedSockets(time.Now())
}

// drop forgets a revision whose config has failed.
func (c *Cluster) drop(r *Revision) {
	if c.current.Load() == r {
		c.close()
		return
	}
	c.mu.Lock()
	if c.staged == r {
		c.staged = nil
	}
	for _, p := range c.allPools() {
		p.staged.Store(nil)
		delete(p.directories, r)
		if p.snapshot.Load() == nil && len(p.directories) == 0 {
			c.pools.Delete(p.id)
		}
	}
	c.mu.Unlock()
}

// close ends a ring that no config has any more. It can still route the requests that outlive their config.
func (c *Cluster) close() {
	c.reportReassignments(c.current.Load(), time.Now(), true)
	c.sockets.closeIf(func(*socket) bool { return true })
}

// CountSource notes which key source has decided a request.
func (r *Revision) CountSource(source int) { r.bySource[source].Add(1) }

func (r *Revision) build(dials []string) *placement.Table {
	if r.Ordered {
		return r.Placement.Listed(dials)
	}
	return r.Placement.Dynamic(dials)
}
