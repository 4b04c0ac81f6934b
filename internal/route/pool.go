// Package route chooses a backend for each try of a request: by the load bound, a pin or a prompt.
package route

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/intern"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Ring is what one config says about a ring, as far as requests need it.
type Ring struct {
	Rule    balance.Rule
	LogKeys bool
	// Prompts is set if prompt is among the ring's sources.
	Prompts bool
	// NamesPrevious is set if the config uses the placeholder of a key's previous backend.
	NamesPrevious bool
	// MoveOnPageLoad is "move page_load".
	MoveOnPageLoad bool
	Checks         backend.Checks
	// Pin and Pins are nil for a ring without pins, and Browser for one without that source.
	Pin     *keeper.Options
	Pins    *keeper.Handle
	Browser *cookie.Browser

	Counters *Counters
	// Dialer returns nil for an address that cannot be probed.
	Dialer func(address string) backend.Dialer
	// VariesByRequest holds for an address with a request's placeholder, which has no outages.
	VariesByRequest func(address string) bool
	// RequestLimit returns an upstream's unhealthy_request_count, or 0.
	RequestLimit func(backend.Upstream) int
	// Exiting reports whether the process is stopping.
	Exiting func() bool
}

// FailsOver is false for a ring that moves nothing of its own accord, as one that carries purges.
func (r *Ring) FailsOver() bool { return r.Rule.Factor != 0 || r.Pin != nil }

// Pool is a snapshot of a ring's backends under one config. Requests read it without a lock.
type Pool struct {
	*Ring
	ID       string
	Table    *placement.Table
	Balancer *balance.Balancer
	// Backends, Servers and Names are in the table's order. Servers is nil without the prompt source.
	Backends []*backend.Backend
	Servers  []*prompt.Server
	// Queue is nil without it too.
	Queue *prompt.Queue
	// Names has the names that new pins use, and ByName all that a pin may have. Both are nil without pins.
	Names  []pin.Member
	ByName map[pin.Member]int

	index atomic.Pointer[nameIndex]
	// uncounted is in the table's order, and nil without the browser source.
	uncounted []*backend.Uncounted
	// VersionCounts is in the order of the table's versions.
	VersionCounts []*backend.Counts

	former atomic.Pointer[[]formerRing]
	// dialers is made when it is first needed.
	dialers   func() []backend.Dialer
	upstreams atomic.Pointer[[]backend.Upstream]
	// replaced is closed once requests that wait should go on with the newest snapshot.
	replaced chan struct{}
	// newest is shared by all snapshots of a pool. So an old one, which a socket may
	// hold for days, keeps only the newest alive, and none of those in between.
	newest *atomic.Pointer[Pool]
	isOver atomic.Bool
}

// streams has the count of each backend, which Caddy keeps apart for static and dynamic upstreams.
var streams intern.Table[streamsKey, backend.Streams]

type streamsKey struct {
	dial    string
	dynamic bool
}

// NewPool takes over the state of the backends that the earlier pools have. The last
// of them is the one that this follows. upstreams is in the table's order.
func NewPool(r *Ring, id string, table *placement.Table, upstreams []backend.Upstream, dynamic bool, earlier ...*Pool) *Pool {
	size := len(table.Members)
	p := &Pool{Ring: r, ID: id, Table: table, Backends: make([]*backend.Backend, size), replaced: make(chan struct{})}
	p.SetUpstreams(upstreams)
	p.dialers = sync.OnceValue(func() (dialers []backend.Dialer) {
		for _, address := range table.Addresses {
			dialers = append(dialers, r.Dialer(address))
		}
		return dialers
	})
	if r.Prompts {
		p.Servers, p.Queue = make([]*prompt.Server, size), new(prompt.Queue)
	}
	var last *Pool
	for _, last = range earlier {
		p.adopt(last)
	}
	p.welcome(last, dynamic, time.Now())

	b := &balance.Balancer{Rule: r.Rule, Ring: table.Ring, Backups: table.Backups, Backup: table.Backup, Members: p.Backends, Clock: time.Now}
	for _, m := range table.Members {
		b.Weights = append(b.Weights, m.Weight)
	}
	b.VersionOf = table.VersionOf
	for _, v := range table.Versions {
		b.IdleVersion = append(b.IdleVersion, v.Idle)
		p.VersionCounts = append(p.VersionCounts, last.countsOf(v.Name))
	}
	if last == nil {
		p.newest = new(atomic.Pointer[Pool])
		b.Hot = balance.NewHotKeys(size, r.LogKeys)
	} else {
		p.newest = last.newest
		p.followChange(last)
		b.Hot = last.Balancer.Hot.Resized(size, r.LogKeys)
	}
	p.Balancer = b
	if r.Pin != nil {
		p.indexNames(last)
	}
	return p
}

// countsOf lets a version's counts run on while its backends are replaced. p may be nil.
func (p *Pool) countsOf(version string) *backend.Counts {
	if p == nil || p.Table.Versions == nil || version != "" && p.Table.VersionNamed(version) == placement.Unversioned {
		return new(backend.Counts)
	}
	return p.VersionCounts[p.Table.VersionNamed(version)]
}

func (p *Pool) count(b *backend.Backend, result backend.Result) {
	b.Counts.Count(result)
	if p.VersionCounts == nil {
		return
	}
	if member := slices.Index(p.Backends, b); member >= 0 {
		p.VersionCounts[p.Table.VersionOf[member]].Count(result)
	}
}

func (p *Pool) adopt(from *Pool) {
	if p.Queue != nil && from.Queue != nil {
		p.Queue = from.Queue
	}
	for i, before := range p.Table.Stayers(from.Table) {
		if before == ring.None {
			continue
		}
		p.Backends[i] = from.Backends[before]
		if p.Servers != nil && from.Servers != nil {
			p.Servers[i] = from.Servers[before]
		}
	}
}

// welcome creates the backends that are new. With slow_start, one that had no keys begins
// its ramp, and one that takes over an identity goes on where its predecessor was.
func (p *Pool) welcome(earlier *Pool, dynamic bool, now time.Time) {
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
		if p.Servers != nil && p.Servers[i] == nil {
			p.Servers[i] = new(prompt.Server)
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

func (p *Pool) indexNames(earlier *Pool) {
	p.ByName = map[pin.Member]int{}
	for name, member := range p.Table.ByPinName() {
		p.ByName[pin.Named(name)] = member
	}
	for member := range p.Backends {
		p.Names = append(p.Names, pin.Named(p.Table.PinNames(member)[0]))
	}
	p.uncounted = p.shareUncounted()
	p.setDeparted(p.departedSince(earlier, time.Now()))
}

func (p *Pool) dialerOf(member int) backend.Dialer { return p.dialers()[member] }

// Upstreams returns those that the watcher and reports read health and load from, in the table's order.
func (p *Pool) Upstreams() []backend.Upstream { return *p.upstreams.Load() }

// SetUpstreams is for a dynamic pool, whose upstreams are new objects at every request.
func (p *Pool) SetUpstreams(upstreams []backend.Upstream) { p.upstreams.Store(&upstreams) }

// ReplaceWith wakes the requests that wait, and has them go on with a later snapshot, which may be nil.
func (p *Pool) ReplaceWith(next *Pool) {
	if next != nil {
		p.newest.Store(next)
	}
	if !p.isOver.Swap(true) {
		close(p.replaced)
	}
}

// latest returns the newest snapshot if a waiting request of this one can go on with it, and else this one.
func (p *Pool) latest() *Pool {
	next := p.newest.Load()
	if !p.isOver.Load() || next == nil || next.Table.Ring == nil {
		return p
	}
	sameKind := (next.Pin == nil) == (p.Pin == nil) && (next.Browser == nil) == (p.Browser == nil) && (next.Prompts || !p.Prompts)
	if !sameKind {
		return p
	}
	return next
}

// PinsOf turns counts of pins by name into counts by member.
func (p *Pool) PinsOf(byName map[string]int) []int {
	counts := make([]int, len(p.Backends))
	for name, pins := range byName {
		if member, listed := p.ByName[pin.Named(name)]; listed {
			counts[member] += pins
		}
	}
	return counts
}

// FleetPins returns a shared store's pins for each member, or nil if there is no such store, or no answer.
func (p *Pool) FleetPins() []int {
	if p.Pin == nil || p.Pins.Shared() == nil {
		return nil
	}
	names := make([]string, 0, len(p.ByName))
	for name := range p.ByName {
		names = append(names, name.String())
	}
	byName := p.Pins.CountFleet(names)
	if byName == nil {
		return nil
	}
	return p.PinsOf(byName)
}
