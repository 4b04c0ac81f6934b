// Package llm routes requests to LLM servers: to one that has the model, the prompt in its cache and a slot free.
//
// docs/llm.md has the rules. Two packages have the parts that need no request: prompt reads a prompt, and has the cost
// and the queue, and catalog has what servers say of their models and slots.
package llm

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
)

// Config is what a config says about a ring's LLM servers.
type Config struct {
	// Source is the index of the prompt source among the ring's.
	Source int
	Slots  Slots
	// RequestLimit returns an upstream's unhealthy_request_count, or 0.
	RequestLimit func(backend.Upstream) int
	// HeaderEdits visits the values that header_up takes from a request's placeholders. It may be nil.
	HeaderEdits func(r *http.Request, visit func(field, value string))
	// Folder is where the servers' lists of models are remembered.
	Folder string
}

// Feature is the prompt source of one ring in one config.
type Feature struct {
	Config
	// These are set by Bind. The last two are the ring's, and last through reloads.
	revision *cluster.Revision
	memory   *catalog.Memory
	notices  *notices
	// renewedAt belongs to the watcher.
	renewedAt time.Time
}

// New adds the prompt source to a ring's definition.
func New(c Config, d *cluster.Definition) *Feature {
	f := &Feature{Config: c}
	d.SharesKeys = true
	d.AddFeature(f)
	return f
}

// MemoryWait returns how long a request may wait for the memory to read its model.
// It is random, so that bodies which are all half read do not give up at once.
func MemoryWait() time.Duration { return rand.N(5 * time.Second) }

// Bind implements cluster.Feature. The ring's first config reads the lists that were remembered.
func (f *Feature) Bind(r *cluster.Revision) {
	f.revision = r
	f.memory = cluster.StateOf[catalog.Memory](r)
	f.notices = cluster.StateOf[notices](r)
	owner := catalog.Owner{Folder: f.Folder, Name: r.Name, IsNamed: r.Definition.Name != "", Source: r.Source}
	if r.Static != nil {
		owner.Addresses = r.Static.Canonicals
	}
	if err := f.memory.Open(owner); err != nil {
		r.Log().Warn("cannot read the remembered lists of models; they will be learned again", zap.Error(err))
	}
}

var cannotSave = cluster.NewCondition().LoggedOnce()

// renewInterval is how often the remembered lists are compared with the pools.
const renewInterval = 5 * time.Second

// Round implements cluster.Feature.
func (f *Feature) Round(pools []*cluster.Snapshot, now time.Time) {
	f.notices.show(f.revision, now)
	err := f.memory.SaveError()
	f.revision.Warn(cannotSave, err != nil, fmt.Sprintf("the lists of models cannot be saved, so a restart will forget them: %v; "+
		"let Caddy write to its data folder", err))
	if now.Sub(f.renewedAt) < renewInterval {
		return
	}
	f.renewedAt = now
	needsSave := err != nil
	for _, snapshot := range pools {
		if p := poolOf(snapshot.Pool); p != nil && p.renewMemory(now) {
			needsSave = true
		}
	}
	if needsSave {
		// The watcher must not wait for a disk.
		go f.memory.Save()
	}
}
