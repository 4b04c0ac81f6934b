package cluster

import (
	"maps"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// This file has what a reload carries from one ledger to another. Rings that stay with one ledger need none of it.

// formerLedger returns the ledger that the ring leaves in this reload, or nil.
func (r *Revision) formerLedger() *ledger {
	if r.predecessor == nil || r.predecessor.group.ledger == r.group.ledger {
		return nil
	}
	return r.predecessor.group.ledger
}

// bringPins copies the pins of a ring that joins or leaves a group, as when it gets a name or other pin options.
func (r *Revision) bringPins() {
	former := r.formerLedger()
	if former == nil || former.pins == nil || r.Pins == nil {
		return
	}
	// A backend that no ring has may be in a pool that has yet to be discovered.
	r.Pins.CopyFrom(former.pins.Table, func(backend pin.Member) bool { return r.cluster.has(backend) || !former.hasBackend(backend) })
}

// bringDrains does the same for its drains and sightings. The ring is not committed yet.
func (r *Revision) bringDrains() {
	former, drains := r.formerLedger(), r.group.ledger.drains
	if former == nil {
		return
	}
	c := r.cluster
	c.mu.Lock()
	defer c.mu.Unlock()
	all := former.drains.All()
	for _, address := range c.drainedAddresses() {
		drains.Adopt(address, all[address].Drain, all[address].Load)
	}
	for _, s := range former.drains.Sightings() {
		if r.Pin != nil && s.Site == r.predecessor.sightingSite() {
			drains.See(s)
		}
	}
}

// commonDrain is a drain that all rings with the backend have.
type commonDrain struct {
	fleet.Drained
	// source is the dynamic source of one of them, or "".
	source string
}

// commonDrains returns by address those of the rings that a config goes on with.
func commonDrains(revisions []*Revision) map[string]commonDrain {
	common := map[string]commonDrain{}
	eachKeptRing := func(visit func(*Cluster)) {
		for _, r := range revisions {
			if r.predecessor != nil {
				r.cluster.mu.Lock()
				visit(r.cluster)
				r.cluster.mu.Unlock()
			}
		}
	}
	eachKeptRing(func(c *Cluster) {
		all := c.ledger.drains.All()
		for _, address := range c.drainedAddresses() {
			common[address] = commonDrain{all[address], c.current.Load().Source}
		}
	})
	eachKeptRing(func(c *Cluster) {
		maps.DeleteFunc(common, func(address string, _ commonDrain) bool {
			return !c.isDrained(address) && slices.ContainsFunc(c.find(address), func(s subject) bool { return s.listed })
		})
	})
	return common
}

// inheritDrains gives a ring that a reload adds the common drains, because it may serve a site that has so far used another ring.
func (r *Revision) inheritDrains() {
	common, drains := r.stage.inherited, r.group.ledger.drains
	isInService := func(address string) bool { return common[address].Names == nil }
	// A ring with only drained backends is meant to reach them, as when a site is added to try them out.
	if r.predecessor != nil || r.Static != nil && !slices.ContainsFunc(r.Static.Canonicals, isInService) {
		return
	}
	for address, d := range common {
		if r.Static != nil {
			member, listed := r.Static.Find(address)
			if !listed {
				continue
			}
			d.Names = r.Static.PinNames(member)
		} else if r.Source == "" || r.Source != d.source {
			continue
		}
		if !drains.Knows(address) {
			drains.Adopt(address, d.Drain, d.Load)
		}
	}
}

// adoptOrphans is called once the stage's rings are committed, and takes on what the config before it would otherwise lose.
func (s *Stage) adoptOrphans(before *Stage) {
	for _, g := range before.groups {
		if g.rings[0].Browser != nil {
			s.adoptUsers(g)
		}
	}
	for _, old := range before.revisions {
		if old.Pin != nil && old.cluster.current.Load() == old {
			old.cluster.sockets.handOn(func(address string) *Picker { return s.heirOf(old, address) })
		}
	}
}

// adoptUsers copies the pins to the backends that a ledger's rings no longer have. Any other
// browser ring with such a backend may serve those users next, so its drain has to wait for them.
func (s *Stage) adoptUsers(old *group) {
	goesOn, orphans := old.ledger.group.Load() != old, map[pin.Member]bool{}
	for name := range old.ledger.pins.ByMember() {
		if member := pin.Named(pin.StoodFor(name)); !goesOn || !old.ledger.hasBackend(member) {
			orphans[member] = true
		}
	}
	for i := 0; i < len(s.groups) && len(orphans) > 0; i++ {
		g := s.groups[i]
		adopts := func(member pin.Member) bool { return orphans[member] && g.ledger.hasBackend(member) }
		if g.rings[0].Browser != nil && slices.ContainsFunc(slices.Collect(maps.Keys(orphans)), adopts) {
			g.ledger.pins.CopyFrom(old.ledger.pins.Table, adopts)
		}
	}
}

// heirOf returns the pool that keeps a socket of a ring that has merged into another, or nil.
// That other has the socket's backend, and the same pins or one of the same sites.
func (s *Stage) heirOf(old *Revision, address string) *Picker {
	for _, g := range s.groups {
		if g.ledger.pins == nil {
			continue
		}
		for _, p := range g.ledger.poolsWith(pin.Named(address)) {
			servesSite := slices.ContainsFunc(old.Sites, func(site string) bool { return slices.Contains(p.revision.Sites, site) })
			if g.ledger == old.group.ledger || servesSite {
				return p
			}
		}
	}
	return nil
}
