package cluster

import (
	"maps"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// sharedDrain is a drain that all rings with the backend have.
type sharedDrain struct {
	fleet.Drained
	// source is the dynamic source of one of them, or "".
	source string
}

// sharedDrains returns them by address. A ring that a reload adds begins with these,
// because it may serve a site that has so far shared the ring of another.
func sharedDrains(rings []*Cluster) map[string]sharedDrain {
	shared := map[string]sharedDrain{}
	for _, c := range rings {
		c.mu.Lock()
		for address, d := range c.drains.All() {
			if c.isDrained(address) {
				shared[address] = sharedDrain{*d, c.current.Load().Source}
			}
		}
		c.mu.Unlock()
	}
	for _, c := range rings {
		c.mu.Lock()
		maps.DeleteFunc(shared, func(address string, _ sharedDrain) bool {
			return !c.isDrained(address) && slices.ContainsFunc(c.find(address), func(s subject) bool { return s.listed })
		})
		c.mu.Unlock()
	}
	return shared
}

// inherit is for a cluster that nothing else can reach yet.
func (c *Cluster) inherit(r *Revision, shared map[string]sharedDrain) {
	// A ring with only drained backends is meant to reach them, as when a site is added to try them out.
	if r.Static != nil && !slices.ContainsFunc(r.Static.Canonicals, func(address string) bool { return shared[address].Names == nil }) {
		return
	}
	for address, d := range shared {
		if r.Static != nil {
			member, listed := r.Static.Find(address)
			if !listed {
				continue
			}
			d.Names = r.Static.PinNames(member)
		} else if r.Source == "" || r.Source != d.source {
			continue
		}
		c.drains.Adopt(address, d.Drain, d.Load)
	}
	c.applyDrains()
}

// handOnUsers is for the users of a backend that their ring has lost, or who have lost their ring. Any other
// ring with the backend may serve them next, and counts them only once they come back. Its drain has to wait for that.
func handOnUsers(olds, news []*Revision) {
	orphans := map[pin.Member]bool{}
	for _, old := range olds {
		if old.Browser == nil {
			continue
		}
		next := old.cluster.current.Load()
		for name, pins := range old.Pins.ByMember() {
			member := pin.Named(pin.StoodFor(name))
			if pins > 0 && (next == old || old.cluster.poolWith(member) == nil) {
				orphans[member] = true
			}
		}
	}
	for _, r := range news {
		for member := range orphans {
			if p := r.cluster.poolWith(member); p != nil && p.Browser != nil {
				p.ExpectUsers(member)
			}
		}
	}
}

// poolWith returns nil if no pool has the member.
func (c *Cluster) poolWith(member pin.Member) *Picker {
	for _, p := range c.lockedPickers() {
		if _, listed := p.ByName[member]; listed {
			return p
		}
	}
	return nil
}
