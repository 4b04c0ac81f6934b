// Package session keeps each key on the backend that it first went to, by a pin.
//
// It routes by pins, decides when a user waits and when a user moves, learns the ids
// that backends issue, and keeps pins and drains in a store. docs/sessions.md has the rules.
package session

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/filestore"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// DefaultName is that of an unnamed ring with pins. They belong to a name, so that must not depend on other rings.
const DefaultName = "sessions"

// Config is what a config says about a ring's sessions.
type Config struct {
	keeper.Options
	// MoveOnPageLoad is "move page_load".
	MoveOnPageLoad bool
	// CountsOnly is set if clients carry the name of their backend, so that the pins only count them.
	CountsOnly bool
}

// Describe tells a ring's definition what follows from its having pins. It needs no store, and so also serves a plan.
func (c *Config) Describe(d *cluster.Definition) {
	d.KeepsKeys = true
	d.DefaultName = DefaultName
	d.NamedBySite = c.CountsOnly
	d.Linger = c.Linger
	// The signature is shown, and so leaves the secret out.
	d.HiddenOptions = fmt.Sprintf("%#v", c.Options)
	// Beside another source the table routes, and so no other site may see or move its pins.
	if c.CountsOnly && c.Store == "file" && len(d.Placement.Key) == 1 {
		d.Share = cluster.Share{Place: c.Folder, Name: c.groupName()}
	}
}

// groupName stands for the options. It names a file, and so is a stored format.
func (c *Config) groupName() string {
	options := fmt.Sprintln(c.Idle.Milliseconds(), c.IdleOnly, c.Max, c.Hold.Milliseconds(), c.Linger.Milliseconds(), c.Strict, c.Fewest, c.MoveOnPageLoad)
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(options)))
}

// MemoryWait returns how long a request may wait for the memory to read its session from its body. Those that use the memory
// up mostly wait for a backend, which ends after hold. The random part keeps bodies that are all half read from giving up at once.
func (c *Config) MemoryWait() time.Duration { return c.Hold + rand.N(5*time.Second) }

// Feature is the sessions of one ring in one config.
type Feature struct {
	Config
	// Pins is set when the config is bound to the running state.
	Pins *keeper.Handle
	// SharesUsers, if it is not nil, reports whether other Caddys without a common store serve the same users.
	SharesUsers func(now time.Time) bool

	revision *cluster.Revision
	store    *store
	// file is set in the first ring of a group, if its store is a file.
	file    *filestore.Group
	learner *source.Learner
	// newUpstream is for a backend that lingers and that only the store knows.
	newUpstream func(dial string) backend.Upstream
	// backupsChecked belongs to the watcher.
	backupsChecked time.Time
}

// New adds sessions to a ring's definition. sources are the ring's key sources.
func New(c Config, sources []source.Source, newUpstream func(dial string) backend.Upstream, d *cluster.Definition) *Feature {
	f := &Feature{Config: c, newUpstream: newUpstream}
	f.learner = source.NewLearner(sources, func(finding source.Finding) { f.revision.Note(warningsOfLearning[finding]) })
	c.Describe(d)
	d.AddFeature(f)
	d.Users = f
	d.Stewards = append(d.Stewards, steward{})
	return f
}

// hasFileBySite reports whether the ring's file is found by its sites and backends, since its name depends on the other rings.
func (f *Feature) hasFileBySite() bool { return f.Store == "file" && f.revision.Label != "" }

// featureOf returns nil for a ring without pins.
func featureOf(r *cluster.Revision) *Feature { return cluster.FeatureOf[*Feature](r) }

// Bind implements cluster.Feature.
func (f *Feature) Bind(r *cluster.Revision) { f.revision = r }

// Revision returns the ring that the sessions belong to.
func (f *Feature) Revision() *cluster.Revision { return f.revision }

// AwaitLoad implements cluster.Users. No key can be placed safely before the store has been read.
func (f *Feature) AwaitLoad(bool) { f.Pins.AwaitLoad() }
