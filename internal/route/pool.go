package route

import (
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/intern"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Config is what one config says about a ring, as far as routing needs it.
type Config struct {
	Rule    balance.Rule
	LogKeys bool
	Checks  backend.Checks
	// KeepsKeys is set if a key stays where it was first placed, so that every placement is a newcomer's.
	KeepsKeys bool
	// SharesKeys is set if the ring's keys stand for no user, so that every new conversation is a free choice.
	SharesKeys bool
	Features   []Feature
	// KnowsContent is set if one of the features gives the backends their backend.Content.
	KnowsContent bool

	// Probes is nil for a ring that sends no HTTP probes.
	Probes *Probes

	Counters *Counters
	// Dialer returns nil for an address whose port cannot be checked.
	Dialer func(address string) backend.Dialer
	// VariesByRequest holds for an address with a request's placeholder, which has no outages.
	VariesByRequest func(address string) bool
	// Exiting reports whether the process is stopping.
	Exiting func() bool
}

// FailsOver reports whether the ring moves requests of its own accord. One with no bound that keeps no keys does not.
func (c *Config) FailsOver() bool { return c.Rule.Factor != 0 || c.KeepsKeys }

// Pool is a snapshot of a ring's backends under one config. Requests read it without a lock.
type Pool struct {
	*Config
	ID       string
	Table    *placement.Table
	Balancer *balance.Balancer
	// Backends is in the table's order.
	Backends []*backend.Backend
	// Parts has the state of the config's features.
	Parts []Part

	// Directory is nil unless the ring looks the pool up in DNS itself. Appeared then has
	// when each member came into the answers, or zero if it was in its name's first.
	Directory Directory
	Appeared  []time.Time

	// A feature may set these two while the snapshot is being made.
	// GroupCounts has for each member a further place to count its results in.
	GroupCounts []*backend.Counts
	// FindLingering returns the backends that have left the pool and still serve their users.
	FindLingering func(now time.Time) []*Departed

	// dialers is made when it is first needed.
	dialers   func() []backend.Dialer
	upstreams atomic.Pointer[[]backend.Upstream]
	// replaced is closed, and isReplaced set, once requests that wait should go on with the newest snapshot.
	replaced   chan struct{}
	isReplaced atomic.Bool
	// newest is shared by all snapshots of a pool. So an old one, which a socket may
	// hold for days, keeps only the newest alive, and none of those in between.
	newest *atomic.Pointer[Pool]
}

// Departed is a backend that has left its pool.
type Departed struct {
	*backend.Backend
	Upstream backend.Upstream
	// Names are those that its users know it by.
	Names []string
	// Sources has the canonical DNS names that have listed it, since Appeared.
	Sources  []string
	Appeared time.Time
	Left     time.Time
	// Gone is set once it has refused connections for too long. It stays set, because another program may take the address.
	Gone atomic.Bool
}

// streams has the count of each backend, which Caddy keeps apart for static and dynamic upstreams.
var streams intern.Table[streamsKey, backend.Streams]

type streamsKey struct {
	dial    string
	dynamic bool
}

// NewPool makes a snapshot, which takes over the state of the backends that the earlier ones have.
// The last of those is the one that it replaces. upstreams is in the table's order.
func NewPool(c *Config, id string, table *placement.Table, upstreams []backend.Upstream, dynamic bool, earlier ...*Pool) *Pool {
	p := &Pool{
		Config:   c,
		ID:       id,
		Table:    table,
		Backends: make([]*backend.Backend, len(table.Members)),
		replaced: make(chan struct{}),
		newest:   new(atomic.Pointer[Pool]),
	}
	p.SetUpstreams(upstreams)
	p.dialers = sync.OnceValue(func() (dialers []backend.Dialer) {
		for _, address := range table.Addresses {
			dialers = append(dialers, c.Dialer(address))
		}
		return dialers
	})
	for _, from := range earlier {
		CarryOver(p.Backends, p, from.Backends, from)
	}
	previous := Previous(earlier)
	if previous != nil {
		p.newest = previous.newest
	}
	p.addNewBackends(previous, dynamic, time.Now())
	p.markUnproven()
	p.Balancer = p.newBalancer(previous)
	for _, feature := range c.Features {
		p.Parts = append(p.Parts, feature.Follow(p, earlier))
	}
	return p
}

// CarryOver copies what is kept for each member of an earlier snapshot to the members of the next that are the same backend.
func CarryOver[T any](into []*T, next *Pool, from []*T, earlier *Pool) {
	for member, before := range next.Table.Stayers(earlier.Table) {
		if before != ring.None {
			into[member] = from[before]
		}
	}
}

func (p *Pool) newBalancer(previous *Pool) *balance.Balancer {
	b := &balance.Balancer{
		Rule:      p.Rule,
		Ring:      p.Table.Ring,
		Backups:   p.Table.Backups,
		Backup:    p.Table.Backup,
		VersionOf: p.Table.VersionOf,
		Members:   p.Backends,
		Clock:     time.Now,
	}
	for _, m := range p.Table.Members {
		b.Weights = append(b.Weights, m.Weight)
	}
	for _, v := range p.Table.Versions {
		b.IdleVersion = append(b.IdleVersion, v.Idle)
	}
	if previous == nil {
		b.Hot = balance.NewHotKeys(len(p.Backends), p.LogKeys)
	} else {
		b.Hot = previous.Balancer.Hot.Resized(len(p.Backends), p.LogKeys)
	}
	return b
}

// addNewBackends creates the backends that no earlier snapshot has. With slow_start, one that had no keys
// begins its ramp, and one that takes over an identity goes on where its predecessor was.
func (p *Pool) addNewBackends(earlier *Pool, dynamic bool, now time.Time) {
	var predecessors []int
	if earlier != nil && p.Rule.SlowStart > 0 {
		predecessors = p.Table.Predecessors(earlier.Table)
	}
	for i, b := range p.Backends {
		isNew := b == nil
		if isNew {
			b = &backend.Backend{Streams: streams.Share(streamsKey{p.Table.Addresses[i], dynamic}, new(backend.Streams))}
			b.Since = now
			if earlier != nil {
				b.Joined = now
			}
			p.Backends[i] = b
		}
		switch {
		case predecessors == nil:
		case predecessors[i] == ring.None:
			if isNew {
				b.StartRamp(now)
			}
		case earlier.Table.Members[predecessors[i]].Weight == 0 && p.Table.Members[i].Weight > 0,
			earlier.Table.Backup[predecessors[i]] && !p.Table.Backup[i]:
			b.StartRamp(now)
		case isNew:
			before := earlier.Backends[predecessors[i]]
			if start, running := before.Ramp(); running {
				b.StartRamp(start)
			}
			b.Set(backend.Cold, before.Has(backend.Cold))
		}
	}
}

// DialerOf returns nil for a member whose port cannot be checked.
func (p *Pool) DialerOf(member int) backend.Dialer { return p.dialers()[member] }

// Upstreams returns those that the watcher and reports read health and load from, in the table's order.
func (p *Pool) Upstreams() []backend.Upstream { return *p.upstreams.Load() }

// SetUpstreams is for a dynamic pool, whose upstreams are new objects at every request.
func (p *Pool) SetUpstreams(upstreams []backend.Upstream) { p.upstreams.Store(&upstreams) }

// Lingering returns the backends that have left the pool and still serve their users.
func (p *Pool) Lingering(now time.Time) []*Departed {
	if p.FindLingering == nil {
		return nil
	}
	return p.FindLingering(now)
}

// ReplaceWith wakes the requests that wait, and has them go on with a later snapshot, which may be nil.
func (p *Pool) ReplaceWith(next *Pool) {
	if next != nil {
		p.newest.Store(next)
	}
	if !p.isReplaced.Swap(true) {
		close(p.replaced)
	}
}

// Latest returns the newest snapshot if a request that began on this one can go on with it, and else this one.
func (p *Pool) Latest() *Pool {
	next := p.newest.Load()
	if !p.isReplaced.Load() || next == nil || next.Table.Ring == nil || next.KeepsKeys != p.KeepsKeys {
		return p
	}
	// The request's routers need their parts.
	for _, part := range p.Parts {
		isSameKind := func(other Part) bool { return reflect.TypeOf(other) == reflect.TypeOf(part) }
		if _, isOptional := part.(OptionalPart); !isOptional && !slices.ContainsFunc(next.Parts, isSameKind) {
			return p
		}
	}
	return next
}

// newestOfAnyKind returns the newest snapshot, whatever a reload has made of the ring.
func (p *Pool) newestOfAnyKind() *Pool {
	if next := p.newest.Load(); next != nil && p.isReplaced.Load() {
		return next
	}
	return p
}

// OptionalPart is a part that a request can do without, if a reload removes the feature while the request waits.
type OptionalPart interface {
	Part
	IsOptional()
}

// Replaced returns a channel that is closed when a request that waits should ask Latest again. It is nil if that will not come.
func (p *Pool) Replaced() <-chan struct{} {
	if p.isReplaced.Load() && p.Latest() == p {
		return nil
	}
	return p.replaced
}

// count notes the result of a request. member is ring.None for a backend that lingers.
func (p *Pool) count(b *backend.Backend, member int, result backend.Result) {
	b.Counts.Count(result)
	if p.GroupCounts != nil && member != ring.None {
		p.GroupCounts[member].Count(result)
	}
}

// startsOutage reports whether a result shows that the backend at an address takes no connections.
func (p *Pool) startsOutage(result backend.Result, address string) bool {
	return result == backend.Refused && p.FailsOver() && !p.VariesByRequest(address)
}

// ReportSubrequest notes the result of a request that the ring has sent beside a client's.
func (p *Pool) ReportSubrequest(u backend.Upstream, result backend.Result, began time.Time) {
	member, listed := p.Table.MemberAt(u.String())
	if !listed || !result.IsAboutBackend() {
		return
	}
	b := p.Backends[member]
	p.count(b, member, result)
	if p.startsOutage(result, u.String()) {
		b.Refused(began, p.DialerOf(member))
	} else if result != backend.Answered && p.Probes != nil {
		b.Suspect()
	}
}
