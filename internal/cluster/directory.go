package cluster

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// directory keeps one pool in step with its DNS names, under one revision. It is that pool's route.Directory.
type directory struct {
	revision *Revision
	pool     *pool
	names    []*discovery.Name
	// hasEmptyName is set while one of them gives no address. A request then raises isMissed, and the watcher lowers it.
	hasEmptyName, isMissed atomic.Bool

	// mu lets one update run at a time, and guards the rest of this block. It is taken before the cluster's mutex.
	mu sync.Mutex
	// sources has the canonical names of each dial address of the last snapshot.
	sources      map[string][]string
	registeredAt time.Time

	// These belong to the watcher.
	hurriedUntil, portsTestedAt time.Time
	// drained has the backends with a drain of their own IP address, by that address, also after they have left the pool.
	drained map[string]*backend.Backend
}

// Discovered returns the view of a pool that the ring looks up itself. It waits for the first answer, and is nil without one.
// A pool whose names have placeholders has an id. newExpander is called only if that pool is new.
func (r *Revision) Discovered(ctx context.Context, poolID string, newExpander func() discovery.Expander) *View {
	r.Ready()
	snapshot := r.discovered.Load()
	if snapshot == nil {
		snapshot = r.awaitAnswer(ctx, poolID, newExpander)
	} else if r.Refresh < balance.Round {
		// The watcher comes too seldom for so short a refresh.
		snapshot.directory.awaitRefresh(ctx)
		snapshot = r.discovered.Load()
	}
	if snapshot == nil {
		return nil
	}
	if !snapshot.pool.touched.Load() {
		snapshot.pool.touched.Store(true)
	}
	d := snapshot.directory
	if d.hasEmptyName.Load() && !d.isMissed.Load() {
		d.isMissed.Store(true)
	}
	if snapshot.isUnanswered {
		// With nothing from DNS to go on with, a request is worth the moment that a look-up takes.
		route.AwaitLookUp(ctx, d, time.Now().Add(-discovery.Gap))
		snapshot = cmp.Or(snapshot.pool.snapshotOf(r), snapshot)
	}
	return snapshot.view
}

// awaitAnswer is for a pool's first requests, and for all requests of one whose names have placeholders: only they have it refreshed.
func (r *Revision) awaitAnswer(ctx context.Context, poolID string, newExpander func() discovery.Expander) *Snapshot {
	c := r.cluster
	var d *directory
	if p := c.findPool(poolID); p != nil {
		if snapshot := p.snapshotOf(r); snapshot != nil {
			d = snapshot.directory
		}
	}
	if d == nil {
		c.mu.Lock()
		d = c.directoryOf(r, c.poolFor(poolID), newExpander)
		c.mu.Unlock()
	}
	d.awaitRefresh(ctx)
	if d.pool.snapshotOf(r) == nil {
		d.update()
	}
	return d.pool.snapshotOf(r)
}

// directoryOf makes the directory if need be. Its names go on with the answers that an earlier revision has had. It needs mu.
func (c *Cluster) directoryOf(r *Revision, p *pool, newExpander func() discovery.Expander) *directory {
	if d := p.directories[r]; d != nil {
		return d
	}
	if p.id == "" {
		p.expand = r.DNS.Expand
	} else if p.expand == nil {
		p.expand = newExpander()
	}
	known := map[string]*discovery.Name{}
	for _, other := range p.directories {
		for _, n := range other.names {
			known[n.ID] = n
		}
	}
	d := &directory{revision: r, pool: p}
	for _, source := range r.DNS.Sources {
		if known[source.ID] == nil {
			known[source.ID] = discovery.NewName(source, p.expand, func(n *discovery.Name, before *discovery.Answer) { c.takeAnswer(p, n, before) })
		}
		d.names = append(d.names, known[source.ID])
	}
	if p.directories == nil {
		p.directories = map[*Revision]*directory{}
	}
	p.directories[r] = d
	return d
}

// refresh has the names looked up whose refresh is due.
func (d *directory) refresh(now time.Time) (pending []discovery.Pending) {
	for _, n := range d.names {
		if p := n.RefreshIfDue(now); p.Done != nil {
			pending = append(pending, p)
		}
	}
	return pending
}

// awaitRefresh also waits for those look-ups.
func (d *directory) awaitRefresh(ctx context.Context) {
	for _, pending := range d.refresh(time.Now()) {
		route.Sleep(ctx, pending.Until, pending.Done, nil, nil)
	}
}

// LookUpSince implements route.Directory.
func (d *directory) LookUpSince(since time.Time) (pending discovery.Pending) {
	for _, n := range d.names {
		if p := n.LookUpSince(since); pending.Done == nil {
			pending = p
		}
	}
	return pending
}

// UnresolvedSince implements route.Directory.
func (d *directory) UnresolvedSince() (since time.Time) {
	for _, n := range d.names {
		if answer := n.Answer(); answer.Dials == nil {
			since = backend.Later(since, answer.FirstAskedAt)
		}
	}
	return since
}

// takeAnswer is called after each look-up of one of a pool's names.
func (c *Cluster) takeAnswer(p *pool, n *discovery.Name, before *discovery.Answer) {
	c.mu.Lock()
	directories := slices.Collect(maps.Values(p.directories))
	c.mu.Unlock()
	for _, d := range directories {
		d.update()
	}
	r, answer := c.current.Load(), n.Answer()
	fields := []zap.Field{optional("pool", p.id), zap.String("name", n.Name)}
	switch {
	case answer.Err != nil && p.id != "" && answer.Dials == nil:
		// Clients choose these names, and must not choose how much is logged.
		r.Note(unresolved)
	case answer.Err != nil && before.Err == nil:
		r.log.Warn("name does not resolve", append(fields, zap.String("error", report.Printable(answer.Err.Error())))...)
	case answer.Err == nil && before.Err != nil:
		r.log.Info("name resolves", append(fields, zap.Int("addresses", len(answer.Dials)))...)
	}
}

// update brings the pool in step with the names' answers, once each has had its first.
func (d *directory) update() {
	d.mu.Lock()
	defer d.mu.Unlock()
	r, now := d.revision, time.Now()
	empty := 0
	for _, n := range d.names {
		answer := n.Answer()
		if answer.AskedAt.IsZero() {
			return
		}
		if answer.Err != nil {
			empty++
		}
	}
	d.hasEmptyName.Store(empty > 0)
	addresses := discovery.Merge(d.names, now)
	if d.pool.id != "" && addresses == nil && d.pool.snapshot.Load() == nil {
		r.cluster.forgetPool(d.pool)
		return
	}
	if empty == len(d.names) {
		addresses = d.withStandby(addresses)
	}
	sources := make(map[string][]string, len(addresses))
	for _, a := range addresses {
		sources[a.Dial] = a.Sources
	}
	if snapshot := d.pool.snapshotOf(r); snapshot != nil && maps.EqualFunc(sources, d.sources, slices.Equal) {
		snapshot.noteListing(addresses)
		return
	}
	d.registeredAt = now
	d.publish(addresses, sources)
}

// withStandby adds the upstreams that the config lists to the kept addresses of a pool that has no other.
// They are to get the traffic, so the kept ones stay only if they have users.
func (d *directory) withStandby(kept []*discovery.Address) []*discovery.Address {
	r := d.revision
	hasGrace := slices.ContainsFunc(r.DNS.Sources, func(s discovery.Source) bool { return s.Grace > 0 })
	if len(r.DNS.Standby) == 0 || hasGrace && kept != nil {
		return kept
	}
	var addresses []*discovery.Address
	for _, u := range r.DNS.Standby {
		addresses = append(addresses, &discovery.Address{Dial: u.String()})
	}
	for _, a := range kept {
		if r.KeepsKeys && d.standby(a.Dial) == nil {
			addresses = append(addresses, a)
		}
	}
	return addresses
}

// standby returns the upstream that the config lists with a dial address, or nil.
func (d *directory) standby(dial string) backend.Upstream {
	for _, u := range d.revision.DNS.Standby {
		if u.String() == dial {
			return u
		}
	}
	return nil
}

// publish makes some addresses the pool's members. It needs the directory's mutex.
func (d *directory) publish(addresses []*discovery.Address, sources map[string][]string) {
	r, c := d.revision, d.revision.cluster
	before := d.sources
	d.sources = sources
	// The oldest address of a name comes first, and so keeps that name's identity.
	oldestFirst := slices.SortedFunc(slices.Values(addresses), func(a, b *discovery.Address) int {
		return cmp.Or(a.Appeared.Compare(b.Appeared), cmp.Compare(a.Dial, b.Dial))
	})
	c.builders <- struct{}{}
	table := r.Placement.Discovered(dialsOf(oldestFirst), d.sources)
	<-c.builders
	offered := d.upstreamsOf(addresses)
	view := &View{isShared: true}
	arrange(view, table, offered)

	c.mu.Lock()
	defer c.mu.Unlock()
	next := c.newSnapshot(r, d.pool, table, view.Upstreams)
	view.Snapshot = next
	view.Offered = offered
	next.view = view
	next.isUnanswered = addresses == nil || addresses[0].Sources == nil
	next.directory = d
	next.Directory = d
	next.Appeared = appearances(table, addresses)
	next.endOutagesOfPassedOn(before)
	next.noteListing(addresses)
	c.install(next)
	if d.pool.id == "" {
		r.discovered.Store(next)
	} else {
		d.pool.lastUsed = time.Now()
		c.trim(d.pool)
	}
}

func dialsOf(addresses []*discovery.Address) (dials []string) {
	for _, a := range addresses {
		dials = append(dials, a.Dial)
	}
	return dials
}

func (d *directory) upstreamsOf(addresses []*discovery.Address) []backend.Upstream {
	upstreams := d.revision.DNS.Register(dialsOf(addresses))
	for i, a := range addresses {
		if a.Sources == nil {
			upstreams[i] = d.standby(a.Dial)
		}
	}
	return upstreams
}

func appearances(table *placement.Table, addresses []*discovery.Address) []time.Time {
	appeared := make([]time.Time, len(table.Members))
	for _, a := range addresses {
		member, _ := table.MemberAt(a.Dial)
		appeared[member] = a.Appeared
	}
	return appeared
}

// forgetPool drops a pool that has never had a member, so that names which clients make up take no room.
func (c *Cluster) forgetPool(p *pool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pools.CompareAndDelete(p.id, p)
}

// describeNames returns the status of the pool's DNS names.
func (d *directory) describeNames(now time.Time) (names []report.Name) {
	for _, n := range d.names {
		answer := n.Answer()
		name := report.Name{Name: n.Name, AskedAt: answer.AskedAt}
		if !answer.HasLapsed(now) {
			name.Addresses = len(answer.Dials)
		}
		if answer.Err != nil {
			name.Error = answer.Err.Error()
		}
		if answer.Err != nil && !answer.HasLapsed(now) {
			name.KeptUntil = answer.KeptUntil
		}
		names = append(names, name)
	}
	return names
}
