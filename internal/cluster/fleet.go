package cluster

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/affinity"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// storeSide is the cluster as its pins see it.
type storeSide struct{ *Cluster }

func (c storeSide) Local(withPeer bool) (own pin.Local, lastEdit int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	own.Drains = c.drains.Active()
	if own.Edited, lastEdit = c.drains.Edits(); withPeer {
		own.Peer = c.presence(time.Now())
	}
	return own, lastEdit
}

func (c storeSide) Hear(news pin.News, lastEdit int, answered bool) (cleared, peers []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if news.Drains != nil {
		var changed bool
		if cleared, changed = c.drains.Mirror(news.Drains, lastEdit); changed {
			c.applyDrains()
		}
	}
	now := time.Now()
	c.peers.Hear(news.Peers, answered, now)
	c.judgeFleet(now)
	return cleared, c.peers.Names()
}

func (c storeSide) Pools() (pools []*affinity.Pool) {
	for _, p := range c.lockedPickers() {
		if p.pins != nil {
			pools = append(pools, p.pins)
		}
	}
	return pools
}

// judgeFleet, and all that follows, needs mu.
func (c *Cluster) judgeFleet(now time.Time) {
	for _, p := range c.pickers() {
		c.holdBack(p, now)
	}
}

// holdBack marks the members that a pin could not be followed to on every Caddy.
func (c *Cluster) holdBack(p *Picker, now time.Time) {
	for i, m := range p.members {
		lacking := p.pins != nil && (!c.peers.AllCanUse(p.pool.id, p.pins.Names[i].String(), m.justJoined(now)) || p.awaitsOthersDNS(i, now))
		if !lacking {
			m.lackingSince = time.Time{}
		} else if m.lackingSince.IsZero() {
			m.lackingSince = now
		}
		m.Set(balance.NotInFleet, lacking)
		m.Set(balance.HeldBack, lacking && now.Sub(m.lackingSince) < fleet.HoldBackLimit)
	}
}

func (m *member) justJoined(now time.Time) bool { return now.Sub(m.joined) < fleet.ReportTime }

// awaitsOthersDNS is for Caddys that share only browsers' cookies. The others have a new member once their own DNS answer has lapsed.
func (p *Picker) awaitsOthersDNS(member int, now time.Time) bool {
	return p.pins.Pins.Shared() == nil && now.Sub(p.members[member].joined) < p.revision.Refresh && p.pins.OtherCaddysSetCookies(now)
}

// awaited names the Caddys that a member is held back for.
func (c *Cluster) awaited(p *Picker, member int, now time.Time) []string {
	if p.awaitsOthersDNS(member, now) {
		return []string{"the other Caddys' next DNS answer"}
	}
	return c.peers.Lacking(p.pool.id, p.pins.Names[member].String(), p.members[member].justJoined(now))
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
		for i, m := range p.members {
			if m.sick {
				listing.Unhealthy = append(listing.Unhealthy, p.Table.PinNames(i)...)
			} else {
				listing.Usable = append(listing.Usable, p.Table.PinNames(i)...)
			}
		}
		own.Pools[p.pool.id] = listing
	}
	for address, d := range c.drains.All() {
		if own.Draining[address] = 0; d.Load != nil {
			own.Draining[address] = d.Load.NumRequests()
		}
	}
	return own
}
