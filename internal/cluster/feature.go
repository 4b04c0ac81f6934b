package cluster

import (
	"iter"
	"reflect"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// This file has the interfaces through which features take part in a ring's life. The package imports none of them.

// Feature is one feature of one ring in one config.
type Feature interface {
	route.Feature
	// Bind is called once the revision is tied to its ring's running state, and before it routes any request.
	Bind(*Revision)
	// Round does the feature's background work on the whole ring. The watcher calls it.
	Round(pools []*Snapshot, now time.Time)
	// Describe adds to the ring's status. The features are asked in the order in which they were added.
	Describe(*Description)
}

// Readmitter is a Feature that may keep a backend off the ring until an operator undrains it.
type Readmitter interface {
	// Readmit is called with the ring's mutex and the dial address of a backend that is undrained, whether it was drained or not.
	Readmit(address string)
}

func (c *Cluster) readmit(address string) {
	for _, feature := range c.current.Load().features {
		if r, is := feature.(Readmitter); is {
			r.Readmit(address)
		}
	}
}

// Description is a ring's status in the making.
type Description struct {
	Status *report.Status
	// Pools has the status of each pool that is described.
	Pools map[*route.Pool]*report.Pool
	// IsForMetrics is set if the figures will be summed over rings, and no store may be asked for them.
	IsForMetrics bool
}

// AddFeature gives the ring a feature.
func (d *Definition) AddFeature(f Feature) {
	d.features = append(d.features, f)
	d.Features = append(d.Features, f)
}

// FeatureOf returns a ring's feature of a given type, or the zero value.
func FeatureOf[F Feature](r *Revision) (feature F) {
	for _, candidate := range r.features {
		if found, is := candidate.(F); is {
			return found
		}
	}
	return feature
}

// StateOf returns the ring's one value of a type, which a feature keeps through reloads. It is zero at first.
func StateOf[T any](r *Revision) *T {
	state, _ := r.cluster.states.LoadOrStore(reflect.TypeFor[T](), new(T))
	return state.(*T)
}

// Users is the feature that keeps a ring's keys where they are. Drains and lookups have to ask it.
type Users interface {
	// AwaitLoad returns once what is stored has been read, as far as a request, or else an operator, needs that.
	AwaitLoad(forOperator bool)
	// Update is called with the ring's mutex, for a new snapshot and in each round. settled is false while configs change over.
	Update(p *Snapshot, settled bool, now time.Time)
	// DescribeDrain adds the users who hold a drain up.
	DescribeDrain(Draining, *report.Drain)
	// LookUp adds what is known of the user with a key, and returns where they would go now. That is nil if there is no telling.
	LookUp(p *route.Pool, text string, found *report.Lookup) (ring.Key, *route.Try)
}

// Draining is a backend that an operator asks about, with its drain.
type Draining struct {
	fleet.Drain
	Address string
	// Names are those that its users know it by.
	Names []string
	// IsActive is set if it is drained, and IsListed unless it is known only by its drain.
	IsActive, IsListed bool
}

// Roster is the part of a snapshot that knows its backends by the names that users have for them, also after they have left.
type Roster interface {
	route.Part
	Has(name pin.Member) bool
	AllNames() iter.Seq[pin.Member]
}

// Store keeps a ledger beyond this process.
type Store interface {
	// Start opens it, and Loaded reports whether it has been read since.
	Start()
	Loaded() bool
	// Commit gives it the rings of a config that is now running.
	Commit(*Group)
	// DrainsChanged has the change saved. cleared has the names of the backends whose users are to move now.
	DrainsChanged(cleared []string)
	// ListedElsewhere reports whether another Caddy has a backend with one of the names.
	ListedElsewhere(names []string) bool
	// Close returns a wait for the last save. replaced is set if another config goes on running, which has taken what it needs.
	Close(replaced bool) (saved func())
}

// Steward does a feature's work on all rings of a config at once. Equal stewards are called once.
type Steward interface {
	// Bind is called when the rings have their names and ledgers, and before any of them routes a request.
	// The config may still be refused. running has no rings if there is no such config.
	Bind(next, running *Stage)
	// Prepare is called just before the config takes over, and Committed just after that if it has replaced another.
	Prepare(next *Stage)
	Committed(next, before *Stage)
}

// Log returns the ring's logger.
func (r *Revision) Log() *zap.Logger { return r.log }

// IsCurrent reports whether the revision is that of the running config.
func (r *Revision) IsCurrent() bool { return r.cluster.current.Load() == r }

// IsSameRing reports whether two revisions are of one ring.
func (r *Revision) IsSameRing(other *Revision) bool { return r.cluster == other.cluster }

// HasBackend reports whether one of the ring's pools has a backend that users know by a name. It takes no lock.
func (r *Revision) HasBackend(name pin.Member) bool { return r.cluster.has(name) }

// ListedAt returns when the pool was last known to be as the snapshot has it. It needs the ring's mutex.
func (p *Snapshot) ListedAt(now time.Time) time.Time {
	if p.Revision.Static != nil || p.directory != nil && p.ID == "" || p.pool.touched.Load() {
		return now
	}
	return p.pool.lastUsed
}

// NoteLingering is called when further backends have begun to linger in a snapshot. It needs the ring's mutex.
func (p *Snapshot) NoteLingering() {
	c := p.Revision.cluster
	c.ledger.noteChange()
	c.markDrained(p)
}
