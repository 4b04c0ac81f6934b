package session

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// All that is in this file needs the mutex of the pool's ring.

// Update implements cluster.Users.
func (f *Feature) Update(p *cluster.Snapshot, settled bool, now time.Time) {
	f.holdBack(p, now)
	if settled {
		f.keepSightings(p, now)
		// By then the cookies from before count as idle in any case.
		f.store.ledger.Drains.ForgetEmptied(now.Add(-2 * f.Idle))
	}
}

// catchUp has a pool looked up if another Caddy has a backend that it lacks. That one gets no new users until all have it.
func (f *Feature) catchUp(p *cluster.Snapshot, drainsChanged bool, now time.Time) {
	if p.Directory == nil || p.ID != "" {
		return
	}
	isBehind := drainsChanged
	f.store.withPeers(func(peers *fleet.Peers) {
		isBehind = isBehind || peers.ListsOther(p.ID, func(name string) bool { return Of(p.Pool).Has(pin.Named(name)) })
	})
	if isBehind {
		p.Directory.LookUpSince(now.Add(-discovery.Gap))
	}
}

// holdBack marks the members that a pin could not be followed to on every Caddy.
func (f *Feature) holdBack(p *cluster.Snapshot, now time.Time) {
	names := Of(p.Pool).Names
	f.store.withPeers(func(peers *fleet.Peers) {
		for member, b := range p.Backends {
			lacking := !peers.AllCanUse(p.ID, names[member].String(), hasJustJoined(b, now)) || f.awaitsOthersDNS(b, now)
			if !lacking {
				b.LackingSince = time.Time{}
			} else if b.LackingSince.IsZero() {
				b.LackingSince = now
			}
			b.Set(backend.NotInFleet, lacking)
			b.Set(backend.HeldBack, lacking && now.Sub(b.LackingSince) < fleet.HoldBackLimit)
		}
	})
}

func hasJustJoined(b *backend.Backend, now time.Time) bool {
	return now.Sub(b.Joined) < fleet.ReportTime
}

// dnsCacheTime is how long a cluster's DNS commonly repeats an answer.
const dnsCacheTime = 30 * time.Second

// awaitsOthersDNS reports whether Caddys that share users but no store may not know a new backend yet.
// They have it once their own answer from DNS, and their resolver's, has lapsed.
func (f *Feature) awaitsOthersDNS(b *backend.Backend, now time.Time) bool {
	r := f.revision
	return f.SharesUsers != nil && r.Static == nil && now.Sub(b.Joined) < r.Refresh+dnsCacheTime && f.SharesUsers(now)
}

// awaited names the Caddys that a member is held back for.
func (f *Feature) awaited(p *Pool, member int, now time.Time) (names []string) {
	b := p.Backends[member]
	if f.awaitsOthersDNS(b, now) {
		return []string{"the other Caddys' next DNS answer"}
	}
	f.store.withPeers(func(peers *fleet.Peers) {
		names = peers.Lacking(p.ID, p.Names[member].String(), hasJustJoined(b, now))
	})
	return names
}

// presence returns what this Caddy tells its fleet of a ring.
func presence(pools []*cluster.Snapshot, drains *fleet.Drains, now time.Time) fleet.Peer {
	own := fleet.Peer{Name: fleet.ProcessName, Pools: map[string]fleet.Listing{}, Draining: map[string]int{}}
	for _, p := range pools {
		// A Caddy whose answer has lapsed asks DNS again before it routes, and so holds nobody back.
		if now.Sub(p.ListedAt(now)) > p.Revision.Refresh {
			continue
		}
		var listing fleet.Listing
		for member, b := range p.Backends {
			if b.Sick {
				listing.Unhealthy = append(listing.Unhealthy, p.Table.PinNames(member)...)
			} else {
				listing.Usable = append(listing.Usable, p.Table.PinNames(member)...)
			}
		}
		own.Pools[p.ID] = listing
	}
	for address, d := range drains.All() {
		own.Draining[address] = 0
		if d.Load != nil {
			own.Draining[address] = d.Load.NumRequests()
		}
		if drain, active := drains.Of(address); active && drain.Cleared == 0 {
			own.Keeping = append(own.Keeping, address)
		}
	}
	// The fleet takes any other order for a change.
	slices.Sort(own.Keeping)
	return own
}
