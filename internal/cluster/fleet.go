package cluster

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

const (
	// awaitLimit is the longest that other Caddys keep new keys from a member, and the longest that their last word counts.
	awaitLimit = 10 * time.Minute
	// wordTime is ample for a heartbeat of another Caddy and then one of this.
	wordTime = time.Second
)

// fleet is what the other Caddys that share a store have said. The cluster's mutex guards it.
type fleet struct {
	peers []pin.Peer
	heard time.Time
	// caddys counts the peers that have each pool, and usable those that can use each of its members.
	caddys map[string]int
	usable map[[2]string]int
}

func (f *fleet) hear(peers []pin.Peer, answered bool, now time.Time) {
	if answered {
		f.heard = now
	} else if peers = f.peers; now.Sub(f.heard) > awaitLimit {
		peers = nil
	}
	// A store gives the same slice until something changes.
	if len(peers) == len(f.peers) && (len(peers) == 0 || &peers[0] == &f.peers[0]) {
		return
	}
	f.peers, f.caddys, f.usable = peers, map[string]int{}, map[[2]string]int{}
	for _, peer := range peers {
		for id, listing := range peer.Pools {
			f.caddys[id]++
			for _, name := range listing.Usable {
				f.usable[[2]string{id, name}]++
			}
		}
	}
}

// justJoined holds while a Caddy that seems idle may have an answer without the member, and has had no time to say so.
func (m *member) justJoined(now time.Time) bool { return now.Sub(m.joined) < wordTime }

// judge marks the members that a pin could not be followed to on every Caddy.
func (f *fleet) judge(p *Picker, now time.Time) {
	for i, m := range p.members {
		needed := f.caddys[p.pool.id]
		if m.justJoined(now) {
			needed = len(f.peers)
		}
		disputed := p.Pinned() && f.usable[[2]string{p.pool.id, p.pinNames[i].String()}] < needed
		if !disputed {
			m.disputedSince = time.Time{}
		} else if m.disputedSince.IsZero() {
			m.disputedSince = now
		}
		m.Set(balance.Disputed, disputed)
		m.Set(balance.Awaited, disputed && now.Sub(m.disputedSince) < awaitLimit)
	}
}

// judgeFleet needs mu.
func (c *Cluster) judgeFleet(now time.Time) {
	for _, p := range c.pickers() {
		c.fleet.judge(p, now)
	}
}

// behind names the peers that cannot use a member.
func (f *fleet) behind(p *Picker, member int, now time.Time) (names []string) {
	for _, peer := range f.peers {
		listing, has := peer.Pools[p.pool.id]
		if (has || p.members[member].justJoined(now)) && !slices.Contains(listing.Usable, p.pinNames[member].String()) {
			names = append(names, peer.Name)
		}
	}
	return names
}

// lists reports whether any peer has a member by one of these names.
func (f *fleet) lists(names []string) bool {
	for _, peer := range f.peers {
		for _, listing := range peer.Pools {
			for _, name := range names {
				if slices.Contains(listing.Usable, name) || slices.Contains(listing.Unhealthy, name) {
					return true
				}
			}
		}
	}
	return false
}

// presence is what this Caddy tells its fleet. The caller holds mu.
func (c *Cluster) presence(now time.Time) pin.Peer {
	own := pin.Peer{Name: processName, Pools: map[string]pin.Listing{}, Draining: map[string]int{}}
	for _, p := range c.pickers() {
		// A Caddy whose answer has lapsed asks DNS again before it routes, and so holds nobody back.
		if r := p.revision; r.Static == nil && !p.pool.touched.Load() && now.Sub(p.pool.lastUsed) > r.Refresh {
			continue
		}
		var listing pin.Listing
		for i, m := range p.members {
			if m.sick {
				listing.Unhealthy = append(listing.Unhealthy, p.Table.PinNames(i)...)
			} else {
				listing.Usable = append(listing.Usable, p.Table.PinNames(i)...)
			}
		}
		own.Pools[p.pool.id] = listing
	}
	for address, d := range c.drains {
		if own.Draining[address] = 0; d.upstream != nil {
			own.Draining[address] = d.upstream.NumRequests()
		}
	}
	return own
}
