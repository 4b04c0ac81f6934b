// Package copies serves a tier of caches. It sends a purge to all of them and a write to a key's
// replicas, finds an entry on another replica, and names the cache that had a key before a change.
// A cache that has missed a purge is kept off all rings until it has had it.
package copies

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Feature is the copies of one ring in one config.
type Feature struct {
	methods Methods
	// namesPrevious is set if the config has the placeholder of a key's previous backend.
	namesPrevious bool
	// proxies has the reverse proxies that use the ring. It is filled while the config is loaded.
	proxies []proxy.Resender
	// These two are set when the config is bound to the running state.
	revision *cluster.Revision
	state    *state
	// backlogs is set by the steward, and nil in a ring that broadcasts nothing.
	backlogs *backlogs
}

// state lives on through reloads.
type state struct {
	copies, failedCopies atomic.Uint64
	// lastFill is when a backend was last told of a key's previous one, in Unix seconds.
	lastFill atomic.Int64
	// fills has a channel for each such request that has no response yet, and maps that to the request's backend.
	fills sync.Map
	// recorded counts the bytes that are held of the bodies of broadcasts in flight.
	recorded atomic.Int64
}

// New adds the feature to a ring's definition. namesPrevious says whether the config has PreviousPlaceholder.
func New(methods Methods, namesPrevious bool, d *cluster.Definition) *Feature {
	f := &Feature{methods: methods, namesPrevious: namesPrevious}
	d.AddFeature(f)
	if methods.anyIsBroadcast() {
		d.Stewards = append(d.Stewards, steward{})
	}
	return f
}

// AddProxy is called for each reverse proxy that uses the ring, while the config is loaded. p is nil for a policy outside one.
func (f *Feature) AddProxy(p proxy.Resender) {
	if p != nil {
		f.proxies = append(f.proxies, p)
	}
}

// Bind implements cluster.Feature.
func (f *Feature) Bind(r *cluster.Revision) {
	f.revision = r
	f.state = cluster.StateOf[state](r)
}

// Follow implements route.Feature.
func (f *Feature) Follow(next *route.Pool, earlier []*route.Pool) route.Part {
	if f.backlogs != nil {
		f.backlogs.follow(f, next)
	}
	return f.followHistory(next, earlier)
}

// Round implements cluster.Feature.
func (f *Feature) Round(snapshots []*cluster.Snapshot, now time.Time) {
	if f.backlogs == nil {
		return
	}
	f.backlogs.update(f, snapshots, now)
	f.reportBacklogs()
	f.backlogs.startDueReplays(now)
}

// Describe implements cluster.Feature.
func (f *Feature) Describe(d *cluster.Description) {
	d.Status.Requests.Copies = f.state.copies.Load()
	d.Status.Requests.FailedCopies = f.state.failedCopies.Load()
}
