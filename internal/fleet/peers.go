// Package fleet has what the Caddys that share a store agree on: who they are, which members they have, and the drains.
// Nothing here is safe for several goroutines.
package fleet

import (
	"os"
	"slices"
	"strconv"
	"time"
)

const (
	// HoldBackLimit is the longest that other Caddys keep new keys from a member, and the longest that their last word counts.
	HoldBackLimit = 10 * time.Minute
	// ReportTime is how long it may take until this Caddy hears of another's members: a heartbeat of that one, and then one of this.
	ReportTime = time.Second
)

// ProcessName tells the Caddys of a fleet apart in status.
var ProcessName = func() string {
	host, _ := os.Hostname()
	return host + "/" + strconv.Itoa(os.Getpid())
}()

// Peer is what a Caddy tells its fleet about itself. It is a stored format.
type Peer struct {
	Name string `json:"name"`
	// Pools has the pools that it would not look up again for its next request.
	Pools map[string]Listing `json:"pools,omitempty"`
	// Draining has the requests in flight on each address that it knows to be drained.
	Draining map[string]int `json:"draining,omitempty"`
	// Keeping lists those of them that it still sends their users to.
	Keeping []string `json:"keeping,omitempty"`
	// PinLife is the longest that it needs a pin kept, in milliseconds.
	PinLife int64 `json:"pin_life,omitempty"`
	// Recovered names the store's last recovery for which it has written its pins.
	Recovered string `json:"recovered,omitempty"`
}

// Listing has the members of one pool, by the name that pins know them by.
type Listing struct {
	Usable    []string `json:"usable"`
	Unhealthy []string `json:"unhealthy,omitempty"`
}

// Peers is what the other Caddys have said. The zero value is a Caddy on its own.
type Peers struct {
	all   []Peer
	heard time.Time
	// caddys counts the peers that have each pool, and usable those that can use each of its members.
	caddys map[string]int
	usable map[[2]string]int
}

// Hear takes in a store's list of peers. While the store does not answer, the last list stands for a while.
func (p *Peers) Hear(peers []Peer, answered bool, now time.Time) {
	switch {
	case answered:
		p.heard = now
	case now.Sub(p.heard) > HoldBackLimit:
		peers = nil
	default:
		return
	}
	// A store gives the same slice until something changes.
	if len(peers) == len(p.all) && (len(peers) == 0 || &peers[0] == &p.all[0]) {
		return
	}
	p.all, p.caddys, p.usable = peers, map[string]int{}, map[[2]string]int{}
	for _, peer := range peers {
		for id, listing := range peer.Pools {
			p.caddys[id]++
			for _, name := range listing.Usable {
				p.usable[[2]string{id, name}]++
			}
		}
	}
}

// Names lists the peers.
func (p *Peers) Names() (names []string) {
	for _, peer := range p.all {
		names = append(names, peer.Name)
	}
	return names
}

// AllCanUse reports whether a pin to a member could be followed on every Caddy. A peer that lists no such pool will
// ask DNS before it routes, and so does not count. For a member that has just joined it does, as it may have asked a moment before.
func (p *Peers) AllCanUse(pool, member string, justJoined bool) bool {
	if justJoined {
		return p.usable[[2]string{pool, member}] >= len(p.all)
	}
	return p.usable[[2]string{pool, member}] >= p.caddys[pool]
}

// Lacking names the peers for which AllCanUse does not hold.
func (p *Peers) Lacking(pool, member string, justJoined bool) (names []string) {
	for _, peer := range p.all {
		if listing, has := peer.Pools[pool]; (has || justJoined) && !slices.Contains(listing.Usable, member) {
			names = append(names, peer.Name)
		}
	}
	return names
}

// List reports whether any peer has a member by one of these names.
func (p *Peers) List(names []string) bool {
	for _, peer := range p.all {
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

// ListsOther reports whether a peer can use a member of a pool for which isKnown does not hold.
func (p *Peers) ListsOther(pool string, isKnown func(member string) bool) bool {
	for key := range p.usable {
		if key[0] == pool && !isKnown(key[1]) {
			return true
		}
	}
	return false
}

// Draining counts the peers' requests on a drained address, and names the peers that have not heard of the drain.
// If its users are to have moved, so are the peers that have not heard of that.
func (p *Peers) Draining(address string, usersMoved bool) (inFlight int, unaware []string) {
	for _, peer := range p.all {
		requests, knows := peer.Draining[address]
		inFlight += requests
		if !knows || usersMoved && slices.Contains(peer.Keeping, address) {
			unaware = append(unaware, peer.Name)
		}
	}
	return inFlight, unaware
}
