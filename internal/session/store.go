package session

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/filestore"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
)

// store is the pins of a ledger. Its keeper saves them, and the ledger's drains with them. It lives on through reloads.
type store struct {
	ledger *cluster.Ledger
	pins   *keeper.Keeper

	// mu guards peers. No other lock is taken while it is held.
	mu sync.Mutex
	// peers has the other Caddys that use the store.
	peers fleet.Peers
}

// storeOf returns nil for a ledger without pins.
func storeOf(l *cluster.Ledger) *store {
	s, _ := l.Store.(*store)
	return s
}

func (s *store) withPeers(use func(*fleet.Peers)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	use(&s.peers)
}

// keeperConfig describes the store that a group's rings ask for. running is false while their config may still be refused.
func keeperConfig(g *cluster.Group, running bool) keeper.Config {
	first := g.Rings[0]
	f := featureOf(first)
	return keeper.Config{Ring: first.Name, Group: f.file, Options: f.Options, Log: first.Log(), Running: running}
}

// Start implements cluster.Store.
func (s *store) Start() { s.pins.Run() }

// Loaded implements cluster.Store.
func (s *store) Loaded() bool { return s.pins.Loaded() }

// Commit implements cluster.Store.
func (s *store) Commit(g *cluster.Group) {
	if g.IsShared() {
		// A group's store is a file, which has no other Caddys.
		s.withPeers(func(peers *fleet.Peers) { *peers = fleet.Peers{} })
	}
	s.pins.Configure(keeperConfig(g, true))
}

// DrainsChanged implements cluster.Store.
func (s *store) DrainsChanged(cleared []string) {
	s.pins.EndByDrain(cleared)
	s.pins.Wake()
}

// ListedElsewhere implements cluster.Store.
func (s *store) ListedElsewhere(names []string) (listed bool) {
	s.withPeers(func(peers *fleet.Peers) { listed = peers.List(names) })
	return listed
}

// Close implements cluster.Store.
func (s *store) Close(replaced bool) (saved func()) {
	if replaced {
		return s.pins.Discard()
	}
	return s.pins.Stop()
}

// Local implements keeper.Ring.
func (s *store) Local(withPeer bool) (own pin.Local, lastEdit int) {
	drains := s.ledger.Drains
	// In this order, an edit in between is told again in the next round.
	own.Edited, lastEdit = drains.Edits()
	own.Drains = drains.Active()
	if withPeer {
		s.ledger.EachRing(func(pools []*cluster.Snapshot) { own.Peer = presence(pools, drains, time.Now()) })
		own.Undrained = drains.Undrained()
	}
	return own, lastEdit
}

// Hear implements keeper.Ring.
func (s *store) Hear(news pin.News, lastEdit int, answered bool) (cleared, peerNames []string) {
	now := time.Now()
	drainsChanged := false
	if news.Drains != nil {
		cleared, drainsChanged = s.ledger.Drains.Mirror(news.Drains, lastEdit)
	}
	if drainsChanged {
		s.ledger.ApplyDrains()
		s.eachPool(func(f *Feature, p *cluster.Snapshot) { f.keepSightings(p, now) })
	}
	// A group's store is a file, which has no other Caddys.
	if s.ledger.IsShared() {
		return cleared, nil
	}
	s.withPeers(func(peers *fleet.Peers) {
		peers.Hear(news.Peers, answered, now)
		peerNames = peers.Names()
	})
	s.eachPool(func(f *Feature, p *cluster.Snapshot) {
		f.holdBack(p, now)
		f.catchUp(p, drainsChanged, now)
	})
	return cleared, peerNames
}

// eachPool calls visit with the mutex of the pool's ring.
func (s *store) eachPool(visit func(*Feature, *cluster.Snapshot)) {
	s.ledger.EachRing(func(pools []*cluster.Snapshot) {
		for _, p := range pools {
			if part := Of(p.Pool); part != nil {
				visit(part.Sessions, p)
			}
		}
	})
}

// CountPins implements keeper.Ring. It gives each backend its number of pins, here or in the whole fleet.
func (s *store) CountPins(pins *keeper.Keeper) {
	byName := pins.ByMember()
	var pools []*Pool
	s.eachPool(func(_ *Feature, p *cluster.Snapshot) { pools = append(pools, Of(p.Pool)) })
	for _, p := range pools {
		counts := p.pinsByMember(byName)
		for member, inFleet := range p.fleetPins() {
			counts[member] = max(counts[member], inFleet)
		}
		for member, b := range p.Backends {
			b.Pins.Store(int64(counts[member]))
		}
	}
}

// describeFile tells the file store which rings a group has.
func describeFile(g *cluster.Group) *filestore.Group {
	first := g.Rings[0]
	file := new(filestore.Group)
	switch {
	case g.IsShared():
		file.Kind = g.Share.Name
	case featureOf(first).hasFileBySite():
		file.Kind = "keyed"
	default:
		file.Name = first.Name
	}
	for _, r := range g.Rings {
		ring := &filestore.Ring{Label: cmp.Or(r.Label, r.Site()), Sites: r.Sites}
		if r.Static == nil {
			ring.Source = fmt.Sprintf("%.8x", sha256.Sum256([]byte(r.Source)))
		} else {
			ring.Backends = slices.Sorted(maps.Keys(r.Static.ByPinName()))
		}
		file.Rings = append(file.Rings, ring)
	}
	return file
}
