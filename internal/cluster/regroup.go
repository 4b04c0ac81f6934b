package cluster

import (
	"maps"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// This file has what a reload carries from one ledger to another. Rings that stay with one ledger need none of it.

// FormerLedger returns the ledger that the ring leaves in this reload, or nil.
func (r *Revision) FormerLedger() *Ledger {
	if r.Predecessor == nil || r.Predecessor.Group.Ledger == r.Group.Ledger {
		return nil
	}
	return r.Predecessor.Group.Ledger
}

// bringDrains copies the drains of a ring that joins or leaves a group, as when it gets a name. The ring is not committed yet.
func (r *Revision) bringDrains() {
	former, drains := r.FormerLedger(), r.Group.Ledger.Drains
	if former == nil {
		return
	}
	c := r.cluster
	c.mu.Lock()
	defer c.mu.Unlock()
	all := former.Drains.All()
	for _, address := range c.drainedAddresses() {
		drains.Adopt(address, all[address].Drain, all[address].Load)
	}
}

// extendDrains has the drain of a whole version cover the upstreams that a reload adds to it. The ring is not committed yet.
func (r *Revision) extendDrains() {
	if r.Predecessor == nil {
		return
	}
	drains := r.Group.Ledger.Drains
	for _, version := range r.Placement.Versions {
		drain, isDrained := drainOfVersion(drains, r.Predecessor.Placement.VersionNamed(version.Name))
		for _, address := range version.Upstreams {
			if _, isCovered := drains.Of(address); isCovered || !isDrained {
				continue
			}
			drain.Names = []string{address}
			if r.Static != nil {
				member, _ := r.Static.Find(address)
				address, drain.Names = r.Static.Canonicals[member], r.Static.PinNames(member)
			}
			drains.Adopt(address, drain, nil)
		}
	}
}

// drainOfVersion returns the drain of a version that was drained by its name, and still is as a whole. version may be nil.
func drainOfVersion(drains *fleet.Drains, version *placement.Version) (drain fleet.Drain, isDrained bool) {
	if version == nil {
		return drain, false
	}
	for _, address := range version.Upstreams {
		if drain, isDrained = drains.Of(address); !isDrained || drain.Version != version.Name {
			return drain, false
		}
	}
	drain.Source = ""
	return drain, isDrained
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
			if r.Predecessor != nil {
				r.cluster.mu.Lock()
				visit(r.cluster)
				r.cluster.mu.Unlock()
			}
		}
	}
	eachKeptRing(func(c *Cluster) {
		all := c.ledger.Drains.All()
		for _, address := range c.drainedAddresses() {
			common[address] = commonDrain{all[address], c.current.Load().Source}
		}
	})
	eachKeptRing(func(c *Cluster) {
		maps.DeleteFunc(common, func(address string, _ commonDrain) bool {
			return !c.isDrained(address) && slices.ContainsFunc(c.findUpstream(address), func(s subject) bool { return s.listed })
		})
	})
	return common
}

// inheritDrains gives a ring that a reload adds the common drains, because it may serve a site that has so far used another ring.
func (r *Revision) inheritDrains() {
	common, drains := r.Stage.inherited, r.Group.Ledger.Drains
	isInService := func(address string) bool { return common[address].Names == nil }
	// A ring with only drained backends is meant to reach them, as when a site is added to try them out.
	if r.Predecessor != nil || r.Static != nil && !slices.ContainsFunc(r.Static.Canonicals, isInService) {
		return
	}
	for address, d := range common {
		if r.Static != nil {
			member, listed := r.Static.Find(address)
			if !listed {
				continue
			}
			d.Names = r.Static.PinNames(member)
		} else if r.DNS.Source(address) == nil && (r.Source == "" || r.Source != d.source) {
			continue
		}
		if !drains.Knows(address) {
			drains.Adopt(address, d.Drain, d.Load)
		}
	}
}

// adoptSockets is called once the stage's rings are committed, and takes on the sockets of rings that have merged into them.
func (s *Stage) adoptSockets(before *Stage) {
	for _, old := range before.Revisions {
		if old.KeepsKeys && old.cluster.current.Load() == old {
			old.cluster.sockets.handOn(func(address string) *Snapshot { return s.heirOf(old, address) })
		}
	}
}

// heirOf returns the pool that keeps a socket of a ring that has merged into another, or nil.
// That other has the socket's backend, and the same pins or one of the same sites.
func (s *Stage) heirOf(old *Revision, address string) *Snapshot {
	for _, g := range s.Groups {
		if g.Ledger.Store == nil {
			continue
		}
		for _, p := range g.Ledger.PoolsWith(pin.Named(address)) {
			if g.Ledger == old.Group.Ledger || old.SharesSite(p.Revision) {
				return p
			}
		}
	}
	return nil
}
