package cluster

import (
	"slices"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// View is the pool of one attempt, in the order of a snapshot's members.
type View struct {
	*Snapshot
	// Upstreams hides the method of the same name, which gives those that the watcher reads.
	Upstreams []backend.Upstream
	// guesses has the member that stood at each place of the last pool that this view was used for.
	guesses []int
	// isShared is set for a view that all requests of a snapshot use.
	isShared bool
	// Offered is nil unless the ring has looked the pool up itself. It has the upstreams in the order of the answers.
	Offered []backend.Upstream
}

var spareViews = sync.Pool{New: func() any { return new(View) }}

// Release hands a view back for another attempt.
func (v *View) Release() {
	if !v.isShared {
		v.Snapshot = nil
		spareViews.Put(v)
	}
}

// Ready binds the config, and waits for a store's first load, before which no key can be placed safely.
func (r *Revision) Ready() {
	r.Stage.bind()
	if r.Users != nil {
		r.Users.AwaitLoad(false)
	}
}

// readyForOperator also waits where requests need not, since drains are in the store.
func (r *Revision) readyForOperator() {
	r.Stage.bind()
	if r.Users != nil {
		r.Users.AwaitLoad(true)
	}
}

// Listed returns the view of the pool that the config lists.
func (r *Revision) Listed() *View {
	r.Ready()
	return r.static
}

// ViewOf finds the view for a pool that may come in any order and with duplicates, or nil
// if no member is known. An unchanged membership takes one pass and no lock.
// Without trusted, a pool that differs from the known one is not taken for a change of membership.
func ViewOf[U backend.Upstream](r *Revision, poolID string, upstreams []U, trusted bool) *View {
	r.Ready()
	v, p := spareViews.Get().(*View), r.cluster.findPool(poolID)
	if r.static != nil {
		v.Snapshot, trusted = r.static.Snapshot, false
	} else if p != nil {
		v.Snapshot = p.snapshotOf(r)
	}
	switch exact := v.Snapshot != nil && arrange(v, v.Table, upstreams); {
	case exact && trusted:
		if !p.touched.Load() {
			p.touched.Store(true)
			v.SetUpstreams(slices.Clone(v.Upstreams))
		}
	case v.Snapshot == nil && len(upstreams) == 0:
		return nil
	case trusted || v.Snapshot == nil:
		follow(r, v, poolID, upstreams)
	}
	return v
}

// arrange reports whether upstreams are exactly the table's members. Those that it lacks count as unhealthy.
func arrange[U backend.Upstream](v *View, table *placement.Table, upstreams []U) (exact bool) {
	addresses := table.Addresses
	v.Upstreams = slices.Grow(v.Upstreams[:0], len(addresses))[:len(addresses)]
	clear(v.Upstreams)
	v.guesses = slices.Grow(v.guesses[:0], len(upstreams))[:len(upstreams)]
	placed, allKnown := 0, true
	for i, u := range upstreams {
		// Caddy keeps a pool's order between refreshes, and checking a guess costs a fraction of a lookup.
		member, known := v.guesses[i], true
		if dial := u.String(); member >= len(addresses) || addresses[member] != dial {
			member, known = table.MemberAt(dial)
			v.guesses[i] = member
		}
		if !known {
			allKnown = false
		} else if v.Upstreams[member] == nil {
			v.Upstreams[member] = u
			placed++
		}
	}
	for i := 0; placed < len(addresses) && i < len(addresses); i++ {
		if v.Upstreams[i] == nil {
			v.Upstreams[i] = backend.Absent(addresses[i])
		}
	}
	return allKnown && placed == len(addresses)
}

// buildWait is how long after its start requests wait for a build. Then they go on with the earlier ring and
// pass over the members that have left. That places every key as the new ring will, but for those of new members.
const buildWait = 5 * time.Millisecond

// build is a snapshot in the making, which all requests that need it share.
type build struct {
	start    time.Time
	done     chan struct{}
	snapshot *Snapshot
}

// follow makes upstreams the pool's membership, and arranges the view.
func follow[U backend.Upstream](r *Revision, v *View, poolID string, upstreams []U) {
	// A key that is kept on a new member would be taken for one whose member has gone.
	canGoOn := v.Snapshot != nil && v.Table.Ring != nil && !r.KeepsKeys && slices.ContainsFunc(v.Upstreams, backend.Upstream.Healthy)
	for {
		b, own := r.cluster.startBuild(r, poolID, v.Snapshot, func() []backend.Upstream {
			all := make([]backend.Upstream, len(upstreams))
			for i, u := range upstreams {
				all[i] = u
			}
			return all
		})
		var timeout <-chan time.Time
		if canGoOn {
			timeout = time.After(buildWait - time.Since(b.start))
		}
		select {
		case <-timeout:
			return
		case <-b.done:
		}
		if b.snapshot.Revision == r {
			v.Snapshot, canGoOn = b.snapshot, false
			if arrange(v, v.Table, upstreams) || own {
				return
			}
		}
	}
}

// startBuild returns the pool's running build, or a snapshot newer than the known one, or else starts a build.
func (c *Cluster) startBuild(r *Revision, poolID string, known *Snapshot, given func() []backend.Upstream) (b *build, own bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.poolFor(poolID)
	if p.building != nil {
		return p.building, false
	}
	b = &build{start: time.Now(), done: make(chan struct{})}
	b.snapshot = p.snapshotOf(r)
	if b.snapshot != known && b.snapshot != nil {
		close(b.done)
		return b, false
	}
	p.building = b
	go c.runBuild(r, p, b, given())
	return b, true
}

func (c *Cluster) runBuild(r *Revision, p *pool, b *build, upstreams []backend.Upstream) {
	dials := make([]string, len(upstreams))
	for i, u := range upstreams {
		dials[i] = u.String()
	}
	c.builders <- struct{}{}
	v, table := new(View), r.build(dials)
	<-c.builders
	arrange(v, table, upstreams)

	c.mu.Lock()
	defer c.mu.Unlock()
	b.snapshot, p.building, p.lastUsed = c.publish(r, p, table, v.Upstreams), nil, time.Now()
	p.touched.Store(true)
	c.trim(p)
	close(b.done)
}
