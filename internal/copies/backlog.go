package copies

import (
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

const (
	// A ring keeps this much at most. A broadcast counts once, however many caches have missed it.
	maxKept      = 10_000
	maxKeptBytes = 16 << 20
	// A cache that has left its pool is remembered for unlistedLife, since one that is down often leaves DNS too.
	unlistedLife = time.Hour
	maxUnlisted  = 256
)

// keptBroadcast is one that some cache has yet to get.
type keptBroadcast struct {
	// request has no body.
	request *http.Request
	body    []byte
	origin  proxy.Origin
	// proxyName is that of the reverse proxy which it came through.
	proxyName string
	size      int
	// isProven is set if some cache has taken it. Any other may be a request that no cache can take.
	isProven bool

	// number gives the order of a ring's broadcasts, and holders counts the backlogs that have this one. The mutex of the backlogs guards both.
	number  uint64
	holders int
}

// cacheID names a cache through reloads, and through answers of DNS that lack it.
type cacheID struct{ pool, address string }

// listing is a cache's place in a ring that broadcasts, through which it is sent what it has missed.
type listing struct {
	feature *Feature
	pool    *route.Pool
	member  int
}

func (l *listing) backend() *backend.Backend { return l.pool.Backends[l.member] }

// backlog has the broadcasts of one ring that one cache has missed. It is empty for most.
type backlog struct {
	cacheID
	// owner has the mutex that guards the rest.
	owner *backlogs
	cache *cache
	// listing is the cache's place in the latest pool, and nil while no pool has it. listedAt is when one last had.
	listing  *listing
	listedAt time.Time
	// source names the dynamic source of that pool, or is empty.
	source string

	// kept has the oldest first.
	kept []*keptBroadcast
	// isIncomplete is set if the cache has missed more than could be kept. Nothing is kept for it then.
	isIncomplete bool
	// since is when the cache fell behind.
	since time.Time
	replayState
	// logged is what the log has last said of the cache.
	logged condition
}

func (b *backlog) isBehind() bool { return len(b.kept) > 0 || b.isIncomplete }

func (b *backlog) isListed() bool { return b.listing != nil }

// publish tells all rings whether the cache is behind. It needs the owner's mutex.
func (b *backlog) publish() { b.cache.setMark(mark{b, b.isListed(), b.source}, b.isBehind()) }

// needsEmptying reports whether the cache will not catch up without an operator.
func (b *backlog) needsEmptying() bool { return b.isIncomplete || b.rejections >= maxRejections }

// backlogs has the backlog of each of a ring's caches. Requests other than broadcasts take its mutex only for a cache that is behind.
type backlogs struct {
	caches *caches

	mu sync.Mutex
	// all is nil once no config has the backlogs any more.
	all map[cacheID]*backlog
	// count and size are those of the kept broadcasts, and lastNumber is that of the latest.
	count, size int
	lastNumber  uint64
}

// of returns the backlog of a pool's member, or nil. It needs mu.
func (s *backlogs) of(p *route.Pool, member int) *backlog {
	return s.all[cacheID{p.ID, p.Table.Addresses[member]}]
}

// follow marks the caches of a new snapshot that are behind, before any request sees it.
func (s *backlogs) follow(f *Feature, p *route.Pool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.noteListed(f, p, time.Now())
}

// noteListed gives each of a pool's caches its listing there, and a backlog if it has none. It needs mu.
func (s *backlogs) noteListed(f *Feature, p *route.Pool, now time.Time) {
	if s.all == nil {
		return
	}
	for member, address := range p.Table.Addresses {
		id := cacheID{p.ID, address}
		b := s.all[id]
		if b == nil {
			if p.VariesByRequest(address) {
				// Such an address is no one cache, and a client can make it fail.
				continue
			}
			b = &backlog{cacheID: id, owner: s, cache: s.caches.at(address)}
			s.all[id] = b
		}
		b.listing = &listing{f, p, member}
		b.listedAt = now
		b.source = f.revision.Source
		b.publish()
	}
}

// update notes which caches the ring's pools have, and forgets those that have been gone for long.
func (s *backlogs) update(f *Feature, snapshots []*cluster.Snapshot, now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range s.all {
		// The next config takes requests before it has rounds of its own, so its listings stay.
		if b.isListed() && (b.listing.feature == f || b.listing.feature.revision.Retired()) {
			b.listing = nil
		}
	}
	for _, p := range snapshots {
		s.noteListed(f, p.Pool, now)
	}
	var unlisted []*backlog
	for _, b := range s.all {
		if !b.isListed() {
			b.publish()
			unlisted = append(unlisted, b)
		}
	}
	slices.SortFunc(unlisted, func(a, b *backlog) int { return b.listedAt.Compare(a.listedAt) })
	for i, b := range unlisted {
		if i >= maxUnlisted || now.Sub(b.listedAt) > unlistedLife {
			s.reset(b)
			delete(s.all, b.cacheID)
		}
	}
}

// close forgets all caches, for good.
func (s *backlogs) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range s.all {
		s.reset(b)
	}
	s.all = nil
}

// unlisted returns the addresses of the caches that belong to a pool, and that a snapshot of it lacks.
func (s *backlogs) unlisted(p *route.Pool) (addresses []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id := range s.all {
		if _, isListed := p.Table.MemberAt(id.address); id.pool == p.ID && !isListed {
			addresses = append(addresses, id.address)
		}
	}
	return addresses
}

// hasKept reports whether broadcasts are kept for a member.
func (s *backlogs) hasKept(p *route.Pool, member int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	b := s.of(p, member)
	return b != nil && len(b.kept) > 0
}

// add takes the caches with the given addresses off all rings, and keeps a broadcast for them. k is nil for one that is too large.
func (s *backlogs) add(p *route.Pool, addresses []string, k *keptBroadcast) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, address := range addresses {
		b := s.all[cacheID{p.ID, address}]
		if b == nil || b.isIncomplete {
			continue
		}
		if !b.isBehind() {
			b.since = time.Now()
		}
		if k == nil || k.size > maxKeptBytes {
			s.abandon(b)
		} else {
			s.push(b, k)
		}
		b.publish()
	}
	for s.count > maxKept || s.size > maxKeptBytes {
		s.abandon(s.furthestBehind())
	}
}

// readmit puts a cache back that an operator was told to empty. One that can still catch up has to do that first.
func (b *backlog) readmit() {
	b.owner.mu.Lock()
	defer b.owner.mu.Unlock()
	if b.needsEmptying() {
		b.owner.reset(b)
	}
}

// push appends a broadcast to a backlog. It needs mu, as does the rest of this file.
func (s *backlogs) push(b *backlog, k *keptBroadcast) {
	if k.holders == 0 {
		s.lastNumber++
		k.number = s.lastNumber
		s.count++
		s.size += k.size
	}
	k.holders++
	b.kept = append(b.kept, k)
}

// drop removes so many of the oldest broadcasts from a backlog. A cache that is then up to date is back on the ring.
func (s *backlogs) drop(b *backlog, count int) {
	for _, k := range b.kept[:count] {
		k.holders--
		if k.holders == 0 {
			s.count--
			s.size -= k.size
		}
	}
	clear(b.kept[:count])
	b.kept = b.kept[count:]
	if len(b.kept) == 0 {
		b.kept = nil
	}
	b.rejections = 0
	b.failedAt = time.Time{}
	b.publish()
}

// reset forgets what a cache has missed.
func (s *backlogs) reset(b *backlog) {
	b.isIncomplete = false
	s.drop(b, len(b.kept))
}

// abandon stops keeping broadcasts for a cache, which then stays behind.
func (s *backlogs) abandon(b *backlog) {
	b.isIncomplete = true
	s.drop(b, len(b.kept))
}

// furthestBehind returns a backlog that has the oldest of all kept broadcasts.
func (s *backlogs) furthestBehind() (found *backlog) {
	for _, b := range s.all {
		if len(b.kept) > 0 && (found == nil || b.kept[0].number < found.kept[0].number) {
			found = b
		}
	}
	return found
}
