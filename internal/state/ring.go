package state

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// Definition is what a config says about one ring.
type Definition struct {
	// Name is empty if none was configured.
	Name string
	// Signature is equal for rings with the same options, upstreams and checks.
	Signature string
	// Server orders the rings of a config.
	Server string

	Placement placement.Spec
	Rule      balance.Rule
	LogKeys   bool

	// Static and Upstreams are nil unless the pool is listed in the config.
	Static    *placement.Table
	Upstreams []balance.Upstream
	// Ordered is set if pools that are not static still come in a meaningful order.
	Ordered bool
	// Scope is the placeholders that tell one dynamic pool from another, or "" if there is only one.
	Scope string

	// ActiveVerdict is how long active checks may need to find a backend
	// unhealthy, and FailDuration how long passive ones remember a failure.
	ActiveVerdict, FailDuration time.Duration
	// IgnoresActiveChecks is set for a dynamic pool that has them configured.
	IgnoresActiveChecks bool
	// Retired reports whether the config has been cancelled, which wipes Caddy's passive failures.
	Retired func() bool

	Reporter Reporter
}

// Ring is one configured ring in one config.
type Ring struct {
	Definition
	// Name is the configured name or a generated one.
	Name string

	*lineage
	// predecessor is set from inheriting to taking over.
	predecessor *Ring

	mainPool    atomic.Pointer[pool]
	scopedPools sync.Map

	// buildMu lets one request build a table while the others wait for it.
	buildMu sync.Mutex

	// cacheMu guards these and every switch of view. A request takes it only when its pool has changed.
	cacheMu sync.Mutex
	pools   map[string]*pool
	tables  map[string]*cachedTable

	// watchMu guards these and the bookkeeping in pools, views and members. It is taken before cacheMu.
	watchMu       sync.Mutex
	absentSince   map[string]time.Time
	lastComplaint time.Time
}

// lineage is shared by a ring and the rings that replace it at reloads.
type lineage struct {
	tally
	history
	// drains holds canonical addresses. The map is replaced, never edited.
	drains atomic.Pointer[map[string]bool]
}

func newRing(d Definition) *Ring {
	r := &Ring{
		Definition: d, lineage: new(lineage),
		pools: map[string]*pool{}, tables: map[string]*cachedTable{}, absentSince: map[string]time.Time{},
	}
	r.drains.Store(&map[string]bool{})
	return r
}

// StaticView returns the only view that a static ring has.
func (r *Ring) StaticView() *View { return r.mainPool.Load().view.Load() }

func (r *Ring) pool(id string) *pool {
	if id == "" {
		return r.mainPool.Load()
	}
	found, _ := r.scopedPools.Load(id)
	p, _ := found.(*pool)
	return p
}

// pool is the changing membership behind one name.
type pool struct {
	id   string
	view atomic.Pointer[View]
	// touched is raised by a request and lowered by the watcher, and switches counts new views in between.
	touched  atomic.Bool
	switches atomic.Int32
	reported atomic.Pointer[report]

	// Guarded by cacheMu.
	lastUsed time.Time
	table    *cachedTable
}

// View is one membership of a pool.
type View struct {
	Table *placement.Table
	// Balancer is nil if the table has no ring.
	Balancer *balance.Balancer

	members []*member
	// upstreams is what the watcher reads health and load from, in the table's order.
	upstreams atomic.Pointer[[]balance.Upstream]
	// shares is nil when it has to be worked out again.
	shares []float64
}

// Withholds reports whether any member is kept from requests that Caddy itself would send to it.
func (v *View) Withholds() bool {
	for _, m := range v.members {
		if m.Has(balance.Draining | balance.Suspect) {
			return true
		}
	}
	return false
}

// Has reports whether the member with this dial address has any of the flags.
func (v *View) Has(dial string, flags balance.Flag) bool {
	i, found := v.Table.MemberAt(dial)
	return found && v.members[i].Has(flags)
}

// member adds the watcher's bookkeeping to what the balancer reads.
type member struct {
	balance.Member
	// standing is Owner while the member is on the ring, else Unhealthy or Drained.
	standing balance.Outcome
	since    time.Time
	suspicion
}

// newView completes members, which has nil for each one that is new. earlier may be nil.
func (r *Ring) newView(table *placement.Table, upstreams []balance.Upstream, members []*member, earlier *View, now time.Time) *View {
	v := &View{Table: table, members: members}
	v.upstreams.Store(&upstreams)
	var predecessors []int
	if earlier != nil && r.Rule.SlowStart > 0 {
		predecessors = table.Predecessors(earlier.Table)
	}
	drains, balanced := *r.drains.Load(), make([]*balance.Member, len(members))
	for i := range members {
		if members[i] == nil {
			members[i] = &member{since: now}
			if predecessors != nil {
				members[i].continueRamp(earlier, predecessors[i], now)
			}
		}
		members[i].Set(balance.Draining, drains[table.Canonicals[i]])
		balanced[i] = &members[i].Member
	}
	switch {
	case table.Ring == nil:
	case earlier == nil || earlier.Balancer == nil:
		v.Balancer = balance.New(r.Rule, table.Ring, balanced, balance.NewHotKeys(len(members), r.LogKeys))
	default:
		v.Balancer = balance.New(r.Rule, table.Ring, balanced, earlier.Balancer.Hot.Resized(len(members), r.LogKeys))
	}
	return v
}

// continueRamp starts a slow start for a member that had no keys in the earlier view, and carries on one that is running.
func (m *member) continueRamp(earlier *View, predecessor int, now time.Time) {
	if predecessor < 0 || earlier.Table.Members[predecessor].Weight == 0 {
		m.StartRamp(now)
		return
	}
	if start, running := earlier.members[predecessor].Ramp(); running {
		m.StartRamp(start)
	}
	m.Set(balance.Cold, earlier.members[predecessor].Has(balance.Cold))
}
