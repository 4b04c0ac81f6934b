package cluster

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
)

// countPins gives each backend its number of pins, here or in the whole fleet.
func (p *Picker) countPins(byName map[string]int) {
	counts := p.PinsOf(byName)
	for member, inFleet := range p.FleetPins() {
		counts[member] = max(counts[member], inFleet)
	}
	for member, b := range p.Backends {
		b.Pins.Store(int64(counts[member]))
	}
}

// judgeFleet, and all that follows, needs mu.
func (c *Cluster) judgeFleet(now time.Time) {
	for _, p := range c.pickers() {
		c.holdBack(p, now)
	}
}

// holdBack marks the members that a pin could not be followed to on every Caddy.
func (c *Cluster) holdBack(p *Picker, now time.Time) {
	for i, m := range p.Backends {
		lacking := p.Pin != nil && (!c.peers.AllCanUse(p.ID, p.Names[i].String(), justJoined(m, now)) || p.awaitsOthersDNS(i, now))
		if !lacking {
			m.LackingSince = time.Time{}
		} else if m.LackingSince.IsZero() {
			m.LackingSince = now
		}
		m.Set(backend.NotInFleet, lacking)
		m.Set(backend.HeldBack, lacking && now.Sub(m.LackingSince) < fleet.HoldBackLimit)
	}
}

func justJoined(b *backend.Backend, now time.Time) bool { return now.Sub(b.Joined) < fleet.ReportTime }

// dnsCacheTime is how long a cluster's DNS commonly repeats an answer.
const dnsCacheTime = 30 * time.Second

// awaitsOthersDNS is for Caddys that share browsers' cookies. The others have a new member once their own answer, and their resolver's, has lapsed.
func (p *Picker) awaitsOthersDNS(member int, now time.Time) bool {
	r := p.revision
	return r.Static == nil && now.Sub(p.Backends[member].Joined) < r.Refresh+dnsCacheTime && p.OtherCaddysSetCookies(now)
}

// awaited names the Caddys that a member is held back for.
func (c *Cluster) awaited(p *Picker, member int, now time.Time) []string {
	if p.awaitsOthersDNS(member, now) {
		return []string{"the other Caddys' next DNS answer"}
	}
	return c.peers.Lacking(p.ID, p.Names[member].String(), justJoined(p.Backends[member], now))
}

// presence is what this Caddy tells its fleet.
func (c *Cluster) presence(now time.Time) fleet.Peer {
	own := fleet.Peer{Name: fleet.ProcessName, Pools: map[string]fleet.Listing{}, Draining: map[string]int{}}
	for _, p := range c.pickers() {
		// A Caddy whose answer has lapsed asks DNS again before it routes, and so holds nobody back.
		if r := p.revision; r.Static == nil && !p.pool.touched.Load() && now.Sub(p.pool.lastUsed) > r.Refresh {
			continue
		}
		var listing fleet.Listing
		for i, m := range p.Backends {
			if m.Sick {
				listing.Unhealthy = append(listing.Unhealthy, p.Table.PinNames(i)...)
			} else {
				listing.Usable = append(listing.Usable, p.Table.PinNames(i)...)
			}
		}
		own.Pools[p.ID] = listing
	}
	for address, d := range c.ledger.drains.All() {
		own.Draining[address] = 0
		if d.Load != nil {
			own.Draining[address] = d.Load.NumRequests()
		}
		if drain, active := c.ledger.drains.Of(address); active && drain.Cleared == 0 {
			own.Keeping = append(own.Keeping, address)
		}
	}
	// The fleet takes any other order for a change.
	slices.Sort(own.Keeping)
	return own
}
