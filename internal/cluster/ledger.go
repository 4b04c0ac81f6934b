package cluster

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
)

// ledger is one set of drains and pins. Most rings have their own, and a group of unnamed browser rings shares one.
// It lives on through reloads, for as long as a config uses it.
type ledger struct {
	drains *fleet.Drains
	// pins is nil for a ring without pins.
	pins *keeper.Keeper

	// group is the rings that use it in the running config, or in the only one that has had it.
	group atomic.Pointer[group]
	// configs counts the stages that are bound to it.
	configs atomic.Int32
	// meetingDeadline is set while the other backends are tried for a drain's deadline.
	meetingDeadline atomic.Bool

	// changes counts those of the rings' pools, and so tells whether index is out of date.
	changes atomic.Uint64
	index   atomic.Pointer[backendIndex]
}

func (l *ledger) rings() []*Revision { return l.group.Load().rings }

func (l *ledger) isShared() bool { return l.group.Load().isShared() }

// backendIndex has the pools that list a backend, or that it has left, under each of its names.
type backendIndex struct {
	changes uint64
	pools   map[pin.Member][]*Picker
}

// poolsWith returns the pools that have a backend, given its address or the name in a pin. It takes no lock.
func (l *ledger) poolsWith(name pin.Member) []*Picker {
	changes, index := l.changes.Load(), l.index.Load()
	if index == nil || index.changes != changes {
		index = &backendIndex{changes, map[pin.Member][]*Picker{}}
		for _, r := range l.rings() {
			for _, p := range r.cluster.allPools() {
				index.add(p.picker.Load())
			}
		}
		l.index.Store(index)
	}
	return index.pools[name]
}

func (index *backendIndex) add(p *Picker) {
	if p == nil {
		return
	}
	for name := range p.ByName {
		index.pools[name] = append(index.pools[name], p)
	}
	for _, d := range p.Departed() {
		for _, name := range d.Names {
			index.pools[pin.Named(name)] = append(index.pools[pin.Named(name)], p)
		}
	}
}

// noteChange is called after a pool of one of the rings has gained or lost a backend.
func (l *ledger) noteChange() {
	l.changes.Add(1)
	// The index must not keep the pools of an old config alive.
	l.index.Store(nil)
}

func (l *ledger) hasBackend(name pin.Member) bool { return l.poolsWith(name) != nil }

// eachRing calls visit with the mutex of each ring in turn.
func (l *ledger) eachRing(visit func(*Cluster)) {
	for _, r := range l.rings() {
		r.cluster.mu.Lock()
		// During a reload, a ring may have yet to join the ledger, or have left it.
		if r.cluster.ledger == l {
			visit(r.cluster)
		}
		r.cluster.mu.Unlock()
	}
}

// Local implements keeper.Ring.
func (l *ledger) Local(withPeer bool) (own pin.Local, lastEdit int) {
	// In this order, an edit in between is told again in the next round.
	own.Edited, lastEdit = l.drains.Edits()
	own.Drains = l.drains.Active()
	if withPeer {
		l.eachRing(func(c *Cluster) { own.Peer = c.presence(time.Now()) })
		own.Undrained = l.drains.Undrained()
	}
	return own, lastEdit
}

// Hear implements keeper.Ring.
func (l *ledger) Hear(news pin.News, lastEdit int, answered bool) (cleared, peers []string) {
	now, changed := time.Now(), false
	if news.Drains != nil {
		cleared, changed = l.drains.Mirror(news.Drains, lastEdit)
	}
	if changed {
		l.eachRing(func(c *Cluster) {
			c.applyDrains()
			for _, p := range c.pickers() {
				c.keepSightings(p, now)
			}
		})
	}
	// A group's store is a file, which has no other Caddys.
	if !l.isShared() {
		l.eachRing(func(c *Cluster) {
			c.peers.Hear(news.Peers, answered, now)
			c.judgeFleet(now)
			peers = c.peers.Names()
		})
	}
	return cleared, peers
}

// CountPins implements keeper.Ring.
func (l *ledger) CountPins(pins *keeper.Keeper) {
	byName := pins.ByMember()
	for _, r := range l.rings() {
		for _, p := range r.cluster.lockedPickers() {
			p.countPins(byName)
		}
	}
}

// expireDrains ends the drains of members that none of the rings lists, on this Caddy or any other of its fleet.
func (l *ledger) expireDrains(now time.Time) {
	drains := l.drains.All()
	if len(drains) == 0 || l.configs.Load() > 1 {
		return
	}
	census := fleet.Census{Listed: map[string]fleet.Listed{}, InUse: map[string]bool{}, Configured: true}
	l.eachRing(func(c *Cluster) { c.addToCensus(&census, drains, now) })
	l.drains.Expire(census, now)
}

// addToCensus says what the ring knows of the drained backends. It needs mu.
func (c *Cluster) addToCensus(census *fleet.Census, drains map[string]fleet.Drained, now time.Time) {
	r, pickers := c.current.Load(), c.pickers()
	census.Configured = census.Configured && r.Static != nil
	// A Caddy that has a stored drain and has had no request yet does not know its pool.
	census.Incomplete = census.Incomplete || len(pickers) == 0 && r.Pins != nil
	for address, drain := range drains {
		inUse := census.InUse[address] || c.peers.List(drain.Names)
		for _, p := range pickers {
			if i := slices.Index(p.Table.Canonicals, address); i >= 0 {
				census.Listed[address] = fleet.Listed{Load: p.Upstreams()[i], Configured: r.Static != nil}
			}
			inUse = inUse || slices.ContainsFunc(p.Lingering(now), func(d *route.Departed) bool { return slices.Contains(drain.Names, d.Names[0]) })
		}
		census.InUse[address] = inUse
	}
}

// concerns reports whether a drain in the ring's ledger is not just one of the other rings'. It needs mu.
func (c *Cluster) concerns(address string) bool {
	if !c.ledger.isShared() {
		return true
	}
	name := pin.Named(address)
	return c.has(name) || !c.ledger.hasBackend(name)
}

// has reports whether one of the ring's pools has a backend. It takes no lock.
func (c *Cluster) has(name pin.Member) bool {
	return slices.ContainsFunc(c.allPools(), func(p *pool) bool {
		picker := p.picker.Load()
		return picker != nil && picker.Has(name)
	})
}

// drainedAddresses lists the ring's part of the ledger's drains. It needs mu.
func (c *Cluster) drainedAddresses() (addresses []string) {
	// Only a dynamic pool may get a backend back that nobody lists.
	listedOnly := c.ledger.isShared() && c.current.Load().Static != nil
	for _, address := range c.ledger.drains.Addresses() {
		if c.has(pin.Named(address)) || !listedOnly && c.concerns(address) {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

// reach returns what an order about some backends means in each of the ledger's rings that has one of them.
func (l *ledger) reach(addresses []string) (parts []part) {
	l.eachRing(func(c *Cluster) {
		p := part{Cluster: c}
		for _, address := range addresses {
			p.add(slices.DeleteFunc(c.find(address), func(s subject) bool { return !s.listed || s.address != address }))
		}
		if p.subjects != nil {
			parts = append(parts, p)
		}
	})
	return parts
}
