package cluster

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// This file says when a ring looks up its names with no request asking for that.

const (
	// hurryTime is how long look-ups stay frequent after a backend has last refused. It may have left DNS, and be about to return.
	hurryTime = 30 * time.Second
	// registerInterval is well within the hour after which Caddy forgets the counts of a dynamic upstream that it has not been handed.
	registerInterval = 10 * time.Minute
)

// directories returns those of the running config. It needs mu.
func (c *Cluster) directories() (all []*directory) {
	r := c.current.Load()
	for _, p := range c.allPools() {
		if d := p.directories[r]; d != nil {
			all = append(all, d)
		}
	}
	return all
}

func (c *Cluster) lockedDirectories() []*directory {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.directories()
}

// takeOverDirectories gives a revision that has become the current one a directory for each pool, and ends all others. It needs mu.
func (c *Cluster) takeOverDirectories(r *Revision) {
	if r.DNS != nil && r.Scope == "" {
		c.poolFor("")
	}
	for _, p := range c.allPools() {
		if r.DNS != nil && (r.Scope == "") == (p.id == "") && (p.id == "" || p.expand != nil) {
			c.directoryOf(r, p, nil)
		}
		maps.DeleteFunc(p.directories, func(of *Revision, _ *directory) bool { return of != r })
	}
}

// tendNames is called at each tick of the watcher, also while the ring sleeps.
func (c *Cluster) tendNames(now time.Time) {
	r := c.current.Load()
	if r.DNS == nil || r.Exiting() {
		return
	}
	for _, d := range c.lockedDirectories() {
		d.tend(now)
	}
}

func (d *directory) tend(now time.Time) {
	if d.pool.id == "" {
		d.refresh(now)
	}
	snapshot := d.pool.snapshotOf(d.revision)
	if snapshot == nil {
		return
	}
	if slices.ContainsFunc(snapshot.Backends, func(b *backend.Backend) bool { return b.Has(backend.Refusing) }) {
		d.hurriedUntil = now.Add(hurryTime)
	}
	isMissed := d.isMissed.Swap(false)
	isHurried := now.Before(d.hurriedUntil)
	hasChanged := false
	for _, n := range d.names {
		answer := n.Answer()
		if isHurried || isMissed && answer.Err != nil {
			n.LookUpSince(now.Add(-discovery.Gap))
		}
		hasChanged = hasChanged || isHurried && n.IsOverdue(now) || answer.HasLapsed(now) && snapshot.keeps(n.Key)
	}
	if hasChanged {
		d.update()
	}
	d.registerAgain(snapshot, now)
	if now.Sub(d.portsTestedAt) >= portTestInterval {
		d.portsTestedAt = now
		d.endDrainsOfGone(snapshot)
	}
}

// keeps reports whether a snapshot has a backend from the kept answer of a name.
func (p *Snapshot) keeps(source string) bool {
	for member, b := range p.Backends {
		if b.Has(backend.Kept) && slices.Contains(p.Table.SourcesOf(member), source) {
			return true
		}
	}
	return false
}

func (d *directory) registerAgain(snapshot *Snapshot, now time.Time) {
	// An update that is running registers them too.
	if !d.mu.TryLock() {
		return
	}
	defer d.mu.Unlock()
	if now.Sub(d.registeredAt) >= registerInterval {
		d.registeredAt = now
		d.revision.DNS.Register(snapshot.Table.Addresses)
	}
}

// endDrainsOfGone ends the drain of each IP address whose backend has gone, since the next one there is a new backend.
func (d *directory) endDrainsOfGone(p *Snapshot) {
	r := d.revision
	drains := r.Group.Ledger.Drains
	watched := map[string]*backend.Backend{}
	for address, drain := range drains.All() {
		_, isActive := drains.Of(address)
		if !isActive || drain.Version != "" || !discovery.IsIP(address) {
			continue
		}
		b := d.drained[address]
		member := slices.Index(p.Table.Canonicals, address)
		switch {
		case member >= 0 && p.Table.SourcesOf(member) != nil:
			b = p.Backends[member]
		case b == nil && member < 0 && d.pool.id == "" && r.DNS.Source(drain.Source) != nil:
			// It has left while Caddy was stopped.
			b = new(backend.Backend)
		case b == nil:
			continue
		}
		hasGone := b.Has(backend.Refusing) && (member < 0 || b.Has(backend.Kept))
		if !hasGone && (member < 0 || !p.isOfOtherName(member, drain.Drain)) {
			b.CheckPort(p.Dialer(address))
			watched[address] = b
			continue
		}
		drains.End(address)
		if _, isCovered := drains.Of(drain.Source); !isCovered {
			r.log.Info("drain ended, since its upstream has left DNS and refuses connections", zap.String("upstream", address))
		}
		r.Group.Ledger.announceDrains(nil)
	}
	d.drained = watched
}

// lookUpForOperator brings the ring's pools up to date before a command acts on them. Each look-up began at most maxAge before.
func (c *Cluster) lookUpForOperator(maxAge time.Duration) {
	since := time.Now().Add(-maxAge)
	ctx, cancel := context.WithTimeout(context.Background(), operatorsLookUp)
	defer cancel()
	for _, d := range c.lockedDirectories() {
		if d.pool.id == "" {
			route.AwaitLookUp(ctx, d, since)
		}
	}
}

// operatorsLookUp is how long a command waits for DNS.
const operatorsLookUp = 3 * time.Second

// RefreshPools has the DNS names of some rings looked up, so that their status is that of this moment.
func RefreshPools(rings []*Cluster) { lookUpRings(rings, discovery.Gap) }

// lookUpRings calls lookUpForOperator for several rings at once.
func lookUpRings(rings []*Cluster, maxAge time.Duration) {
	var all sync.WaitGroup
	for _, c := range rings {
		all.Go(func() {
			c.current.Load().readyForOperator()
			c.lookUpForOperator(maxAge)
		})
	}
	all.Wait()
}
