package cluster

import (
	"cmp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/affinity"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/intern"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// What one ring may hold for dynamic pools. The pool in hand is kept whatever its size.
const (
	maxPoolBytes = 128 << 20
	maxPools     = 1024
	idlePoolLife = time.Hour
)

// pool is the changing membership behind one name.
type pool struct {
	id string
	// picker is the current revision's, and guest that of a revision which overlaps with it. Either may be nil.
	picker, guest atomic.Pointer[Picker]
	// touched is raised by a request and lowered by the watcher.
	touched atomic.Bool
	// emptySince is when answers turned empty in a grace period, else nil.
	emptySince atomic.Pointer[time.Time]

	// Guarded by the cluster's mutex.
	building *build
	lastUsed time.Time
	// switches counts new memberships since the last round.
	switches int
	reported *standings

	// Guarded by the registry's turn.
	usualDelay time.Duration
	churn      churn
}

// replace makes a picker the current one. The caller holds the cluster's mutex.
func (p *pool) replace(next *Picker) {
	if earlier := p.picker.Swap(next); earlier != nil && earlier != next {
		earlier.wakeWaiters()
	}
}

func (p *pool) pickerOf(r *Revision) *Picker {
	for _, slot := range [...]*atomic.Pointer[Picker]{&p.picker, &p.guest} {
		if picker := slot.Load(); picker != nil && picker.revision == r {
			return picker
		}
	}
	return nil
}

// Picker is one membership of a pool under one revision. Requests read it without a lock.
type Picker struct {
	Table    *placement.Table
	Balancer *balance.Balancer

	revision *Revision
	pool     *pool
	members  []*member
	// pins is nil for a ring without pins, and servers for one without the prompt source.
	pins    *affinity.Pool
	servers []*prompt.Server
	// wakeWaiters closes replaced, once the requests that wait should look for a later picker.
	replaced    <-chan struct{}
	wakeWaiters func()
	// upstreams is what the watcher and reports read health and load from, in the table's order.
	upstreams atomic.Pointer[[]balance.Upstream]
	// shares saves each report a pass over all points.
	shares atomic.Pointer[shares]
}

// member is one backend of a pool. It lives on from picker to picker.
type member struct {
	balance.Member
	outages affinity.Backend
	prompts prompt.Server

	// Guarded by the cluster's mutex.
	// standing is NoObstacle while the member is on the ring, else Unhealthy or Drained.
	standing balance.Outcome
	since    time.Time
	// sick is set while it is unhealthy, drained or not, and heldSlow once the log has said that it is slow.
	sick, heldSlow bool
	suspicion      suspicion
	// joined is zero for the members of a pool's first answer, among which nothing tells a newcomer.
	joined, lackingSince time.Time
}

// streams has the count of each backend, which Caddy keeps apart for static and dynamic upstreams.
var streams intern.Table[backend, balance.Streams]

type backend struct {
	dial    string
	dynamic bool
}

func (c *Cluster) findPool(id string) *pool {
	found, _ := c.pools.Load(id)
	p, _ := found.(*pool)
	return p
}

// poolFor creates the pool if need be. The caller holds mu.
func (c *Cluster) poolFor(id string) *pool {
	p := c.findPool(id)
	if p == nil {
		p = &pool{id: strings.Clone(id), lastUsed: time.Now()}
		c.pools.Store(p.id, p)
	}
	return p
}

func (c *Cluster) allPools() (pools []*pool) {
	for _, p := range c.pools.Range {
		pools = append(pools, p.(*pool))
	}
	return pools
}

// pickers returns the current picker of each pool, the most recently used first. The caller holds mu.
func (c *Cluster) pickers() (pickers []*Picker) {
	var used []*Picker
	for _, p := range c.allPools() {
		if picker := p.picker.Load(); picker != nil && p.touched.Load() {
			used = append(used, picker)
		} else if picker != nil {
			pickers = append(pickers, picker)
		}
	}
	for _, group := range [...][]*Picker{used, pickers} {
		slices.SortFunc(group, func(a, b *Picker) int { return b.pool.lastUsed.Compare(a.pool.lastUsed) })
	}
	return append(used, pickers...)
}

func (c *Cluster) lockedPickers() []*Picker {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.pickers()
}

// publish makes a table the pool's membership under a revision. The caller holds mu.
func (c *Cluster) publish(r *Revision, p *pool, table *placement.Table, upstreams []balance.Upstream) *Picker {
	now, earlier := time.Now(), cmp.Or(p.pickerOf(r), p.picker.Load())
	next := &Picker{Table: table, revision: r, pool: p, members: make([]*member, len(table.Members))}
	next.upstreams.Store(&upstreams)
	replaced := make(chan struct{})
	next.replaced, next.wakeWaiters = replaced, sync.OnceFunc(func() { close(replaced) })
	// A request with an older answer can switch back for a moment; the reported picker still has those members.
	if p.reported != nil {
		next.adopt(p.reported.picker)
	}
	next.adopt(earlier)
	next.welcome(earlier, now)

	b := &balance.Balancer{Rule: r.Rule, Ring: table.Ring, Backups: table.Backups, Backup: table.Backup, Clock: time.Now}
	for i, m := range next.members {
		b.Weights, b.Members = append(b.Weights, table.Members[i].Weight), append(b.Members, &m.Member)
		if r.Prompts {
			next.servers = append(next.servers, &m.prompts)
		}
	}
	if next.Balancer = b; earlier == nil {
		b.Hot = balance.NewHotKeys(len(b.Members), r.LogKeys)
	} else {
		b.Hot = earlier.Balancer.Hot.Resized(len(b.Members), r.LogKeys)
	}
	if r.Pin != nil {
		next.indexPins(earlier, now)
		c.holdBack(next, now)
	}
	c.markDrained(next)

	if c.current.Load() != r {
		p.guest.Store(next)
		return next
	}
	p.replace(next)
	if earlier != nil && earlier.revision == r {
		p.switches++
	}
	return next
}

func (p *Picker) adopt(from *Picker) {
	if from == nil {
		return
	}
	for i, before := range p.Table.Stayers(from.Table) {
		if before != ring.None {
			p.members[i] = from.members[before]
		}
	}
}

// welcome creates the members that are new. With slow_start, one that had no keys begins
// its ramp, and one that takes over an identity goes on where its predecessor was.
func (p *Picker) welcome(earlier *Picker, now time.Time) {
	var predecessors []int
	if earlier != nil && p.revision.Rule.SlowStart > 0 {
		predecessors = p.Table.Predecessors(earlier.Table)
	}
	for i, m := range p.members {
		if m == nil {
			p.members[i] = &member{since: now}
			p.members[i].outages.Member = &p.members[i].Member
			p.members[i].Streams = streams.Share(backend{p.Table.Addresses[i], p.revision.Static == nil}, new(balance.Streams))
			if earlier != nil {
				p.members[i].joined = now
			}
		}
		switch {
		case predecessors == nil:
		case predecessors[i] == ring.None:
			if m == nil {
				p.members[i].StartRamp(now)
			}
		case earlier.Table.Members[predecessors[i]].Weight == 0 && p.Table.Members[i].Weight > 0,
			earlier.Table.Backup[predecessors[i]] && !p.Table.Backup[i]:
			p.members[i].StartRamp(now)
		case m == nil:
			before := earlier.members[predecessors[i]]
			if start, running := before.Ramp(); running {
				p.members[i].StartRamp(start)
			}
			p.members[i].Set(balance.Cold, before.Has(balance.Cold))
		}
	}
}

func (p *Picker) indexPins(earlier *Picker, now time.Time) {
	r := p.revision
	p.pins = &affinity.Pool{
		ID: p.pool.id, Options: r.Pin, FailDuration: r.FailDuration, MaxFails: r.MaxFails, Pins: r.pins, Table: p.Table, Balancer: p.Balancer, Browser: r.browser,
	}
	for _, m := range p.members {
		p.pins.Backends = append(p.pins.Backends, &m.outages)
	}
	if earlier == nil {
		p.pins.Index(nil, nil, now)
	} else {
		p.pins.Index(earlier.pins, *earlier.upstreams.Load(), now)
	}
}

// trim drops the pools that have been idle longest until the rest are within the limits. The caller holds mu.
func (c *Cluster) trim(keep *pool) {
	pickers, bytes, counted := c.pickers(), 0, map[*ring.Ring]bool{}
	for kept, picker := range pickers {
		// The sizes are upper estimates.
		bytes += 8192 + 2560*len(picker.members)
		for _, r := range [...]*ring.Ring{picker.Table.Ring, picker.Table.Backups} {
			if r != nil && !counted[r] {
				counted[r], bytes = true, bytes+10*r.Points()
			}
		}
		if p := picker.pool; (bytes > maxPoolBytes || kept >= maxPools) && p != keep && p.id != "" {
			if c.pools.Delete(p.id); time.Since(p.lastUsed) < signalLife {
				c.signs[crowdedOut].Add(1)
			}
		}
	}
}
