package cluster

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Ledger is one set of drains, with the store that keeps them. Most rings have their own, and a group may share one.
// It lives on through reloads, for as long as a config uses it.
type Ledger struct {
	Drains *fleet.Drains
	// Store is nil if the drains are kept only in memory. A steward sets it when the ledger is new.
	Store Store

	// group is the rings that use it in the running config, or in the only one that has had it.
	group atomic.Pointer[Group]
	// configs counts the stages that are bound to it.
	configs atomic.Int32
	// meetingDeadline is set while the other backends are tried for a drain's deadline.
	meetingDeadline atomic.Bool

	// changes counts those of the rings' pools, and so tells whether index is out of date.
	changes atomic.Uint64
	index   atomic.Pointer[backendIndex]
}

func (l *Ledger) rings() []*Revision { return l.group.Load().Rings }

// IsShared reports whether several rings may use the ledger.
func (l *Ledger) IsShared() bool { return l.group.Load().IsShared() }

// backendIndex has the pools that list a backend, or that it has left, under each of its names.
type backendIndex struct {
	changes uint64
	pools   map[pin.Member][]*Snapshot
}

// PoolsWith returns the pools that have a backend, given its address or the name in a pin. It takes no lock.
func (l *Ledger) PoolsWith(name pin.Member) []*Snapshot {
	changes, index := l.changes.Load(), l.index.Load()
	if index == nil || index.changes != changes {
		index = &backendIndex{changes, map[pin.Member][]*Snapshot{}}
		for _, r := range l.rings() {
			for _, p := range r.cluster.allPools() {
				index.add(p.snapshot.Load())
			}
		}
		l.index.Store(index)
	}
	return index.pools[name]
}

func (index *backendIndex) add(p *Snapshot) {
	if p == nil {
		return
	}
	if roster := route.PartOf[Roster](p.Pool); roster != nil {
		for name := range roster.AllNames() {
			index.pools[name] = append(index.pools[name], p)
		}
	}
}

// noteChange is called after a pool of one of the rings has gained or lost a backend.
func (l *Ledger) noteChange() {
	l.changes.Add(1)
	// The index must not keep the pools of an old config alive.
	l.index.Store(nil)
}

// HasBackend reports whether any of the ledger's rings has a backend. It takes no lock.
func (l *Ledger) HasBackend(name pin.Member) bool { return l.PoolsWith(name) != nil }

// eachCluster calls visit with the mutex of each ring in turn.
func (l *Ledger) eachCluster(visit func(*Cluster)) {
	for _, r := range l.rings() {
		r.cluster.mu.Lock()
		// During a reload, a ring may have yet to join the ledger, or have left it.
		if r.cluster.ledger == l {
			visit(r.cluster)
		}
		r.cluster.mu.Unlock()
	}
}

// EachRing calls visit with the pools of each of the ledger's rings, and with that ring's mutex.
func (l *Ledger) EachRing(visit func(pools []*Snapshot)) {
	l.eachCluster(func(c *Cluster) { visit(c.snapshots()) })
}

// ApplyDrains has the rings follow a change of the drains.
func (l *Ledger) ApplyDrains() { l.eachCluster((*Cluster).applyDrains) }

// announceDrains has the rings and the store follow an edit of the drains. cleared has the names of the backends whose users are to move now.
func (l *Ledger) announceDrains(cleared []string) {
	l.ApplyDrains()
	if l.Store != nil {
		l.Store.DrainsChanged(cleared)
	}
}

// expireDrains ends the drains of members that none of the rings lists, on this Caddy or any other of its fleet.
func (l *Ledger) expireDrains(now time.Time) {
	drains := l.Drains.All()
	if len(drains) == 0 || l.configs.Load() > 1 {
		return
	}
	census := fleet.Census{Listed: map[string]fleet.Listed{}, InUse: map[string]bool{}, Configured: true}
	l.eachCluster(func(c *Cluster) { c.addToCensus(&census, drains, now) })
	l.Drains.Expire(census, now)
}

// addToCensus says what the ring knows of the drained backends. It needs mu.
func (c *Cluster) addToCensus(census *fleet.Census, drains map[string]fleet.Drained, now time.Time) {
	r, snapshots := c.current.Load(), c.snapshots()
	census.Configured = census.Configured && r.Static != nil
	// A Caddy that has a stored drain and has had no request yet does not know its pool.
	census.Incomplete = census.Incomplete || len(snapshots) == 0 && c.ledger.Store != nil
	for address, drain := range drains {
		inUse := census.InUse[address] || c.ledger.Store != nil && c.ledger.Store.ListedElsewhere(drain.Names)
		if source := r.DNS.Source(address); source != nil {
			census.Listed[address] = fleet.Listed{Load: c.subjectOfName(source).load, Configured: true}
		} else if version := r.Placement.VersionNamed(drain.Version); version != nil && slices.Contains(version.Upstreams, address) {
			census.Listed[address] = fleet.Listed{Load: drain.Load, Configured: true}
		}
		for _, p := range snapshots {
			if i := slices.Index(p.Table.Canonicals, address); i >= 0 && !p.Backends[i].Has(backend.Kept) {
				isConfigured := r.Static != nil || census.Listed[address].Configured
				census.Listed[address] = fleet.Listed{Load: p.subject(i).load, Configured: isConfigured}
			} else if i >= 0 {
				inUse = true
			}
			inUse = inUse || slices.ContainsFunc(p.Lingering(now), func(d *route.Departed) bool { return slices.Contains(drain.Names, d.Names[0]) })
		}
		census.InUse[address] = inUse
	}
}

// concerns reports whether a drain in the ring's ledger is not just one of the other rings'. It needs mu.
func (c *Cluster) concerns(address string) bool {
	if !c.ledger.IsShared() {
		return true
	}
	name := pin.Named(address)
	hasName := func(r *Revision) bool { return r.DNS.Source(address) != nil }
	isAnothers := c.ledger.HasBackend(name) || slices.ContainsFunc(c.ledger.rings(), hasName)
	return c.has(name) || hasName(c.current.Load()) || !isAnothers
}

// has reports whether one of the ring's pools has a backend. It takes no lock.
func (c *Cluster) has(name pin.Member) bool {
	return slices.ContainsFunc(c.allPools(), func(p *pool) bool {
		snapshot := p.snapshot.Load()
		if snapshot == nil {
			return false
		}
		roster := route.PartOf[Roster](snapshot.Pool)
		return roster != nil && roster.Has(name)
	})
}

// drainedAddresses lists the ring's part of the ledger's drains. It needs mu.
func (c *Cluster) drainedAddresses() (addresses []string) {
	// Only a dynamic pool may get a backend back that nobody lists.
	listedOnly := c.ledger.IsShared() && c.current.Load().Static != nil
	for _, address := range c.ledger.Drains.Addresses() {
		if c.has(pin.Named(address)) || !listedOnly && c.concerns(address) {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

// reach returns what an order about some backends means in each of the ledger's rings that has one of them.
func (l *Ledger) reach(addresses []string) (parts []part) {
	l.eachCluster(func(c *Cluster) {
		p := part{Cluster: c}
		for _, address := range addresses {
			p.add(slices.DeleteFunc(c.findUpstream(address), func(s subject) bool { return !s.listed || s.address != address }))
		}
		if p.subjects != nil {
			parts = append(parts, p)
		}
	})
	return parts
}
