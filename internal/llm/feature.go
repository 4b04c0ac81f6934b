// Package llm routes requests to LLM servers: to one that has the model, the prompt in its cache and a slot free.
//
// docs/llm.md has the rules. Two packages have the parts that need no request: prompt reads a prompt, and has the cost
// and the queue, and catalog has what servers say of their models and slots.
package llm

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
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

// pool is a snapshot of a ring's backends, with what is known of each as an LLM server.
type pool struct {
	*route.Pool
	feature *Feature
	// servers is in the table's order.
	servers []*prompt.Server
	// writtenSlots has the option "slots" in the same order.
	writtenSlots []int
	queue        *prompt.Queue
	// hasHadRound belongs to the watcher.
	hasHadRound bool
}

func poolOf(p *route.Pool) *pool { return route.PartOf[*pool](p) }

// Follow implements route.Feature.
func (f *Feature) Follow(next *route.Pool, earlier []*route.Pool) route.Part {
	p := &pool{Pool: next, feature: f, servers: make([]*prompt.Server, len(next.Backends)), queue: new(prompt.Queue)}
	for _, snapshot := range earlier {
		if before := poolOf(snapshot); before != nil {
			p.queue = before.queue
			route.CarryOver(p.servers, next, before.servers, snapshot)
		}
	}
	for member, server := range p.servers {
		if server == nil {
			p.servers[member] = new(prompt.Server)
		}
		p.writtenSlots = append(p.writtenSlots, f.Slots.of(next.Table, member))
	}
	return p
}

// Round implements route.Part. It looks for slots that have come free unannounced, as when a server is back.
func (p *pool) Round(time.Time) (busy bool) {
	for member, server := range p.servers {
		// A server that is only too busy to answer a probe still has its cache.
		b := p.Backends[member]
		server.NoteHealth(b.Sick && !b.Has(backend.FailsProbe))
	}
	if !p.hasHadRound {
		// With other servers or versions, prompts that have waited for the same slots may no longer do so.
		p.hasHadRound = true
		p.queue.ForgetLines()
	}
	p.queue.Serve()
	return p.queue.Reading().Waiting > 0
}

// shownModels bounds the models of one server in status and metrics.
const shownModels = 100

// Describe implements cluster.Feature.
func (*Feature) Describe(d *cluster.Description) {
	for snapshot, status := range d.Pools {
		if p := poolOf(snapshot); p != nil {
			p.describe(status)
		}
	}
}

func (p *pool) describe(status *report.Pool) {
	for member, server := range p.servers {
		reading, models := server.Reading(), server.Listed()
		status.Members[member].Prompts = &report.Prompts{
			Queued:  reading.Queued,
			Sent:    reading.Sent,
			Cached:  reading.Expected,
			Models:  models[:min(len(models), shownModels)],
			Slots:   cmp.Or(p.configuredSlots(member, p.Upstreams()), server.ShownSlots()),
			Running: server.Running(),
		}
	}
	queue := p.queue.Reading()
	status.Queue = &report.Queue{Waiting: queue.Waiting, Waits: queue.Waits, Waited: queue.Waited.Seconds(), Clients: queue.Clients}
}
