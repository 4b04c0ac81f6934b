// Package llm routes requests to LLM servers: to one that has the model, the prompt in its cache and a slot free.
//
// docs/llm.md has the rules. Package prompt has the parts that need no request: reading a prompt, the cost, and the queue.
package llm

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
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
	// Folder is where the servers' lists of models are remembered.
	Folder string
}

// Feature is the prompt source of one ring in one config.
type Feature struct {
	Config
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

// Bind implements cluster.Feature.
func (*Feature) Bind(*cluster.Revision) {}

// Round implements cluster.Feature.
func (*Feature) Round([]*cluster.Snapshot, time.Time) {}

// pool is a snapshot of a ring's backends, with what is known of each as an LLM server.
type pool struct {
	*route.Pool
	feature *Feature
	// servers is in the table's order.
	servers []*prompt.Server
	// writtenSlots has the option "slots" in the same order.
	writtenSlots []int
	queue        *prompt.Queue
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
	p.queue.Serve()
	return p.queue.Reading().Waiting > 0
}

// lists reports whether any server has a model in its list.
func (p *pool) lists(model string) bool {
	return slices.ContainsFunc(p.servers, func(s *prompt.Server) bool { return s.Lists(model) })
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
		reading, models := server.Reading(), server.Models()
		status.Members[member].Prompts = &report.Prompts{
			Queued:  reading.Queued,
			Sent:    reading.Sent,
			Cached:  reading.Expected,
			Models:  models[:min(len(models), shownModels)],
			Slots:   p.slotsOf(member, p.Upstreams()),
			Running: server.Running(),
		}
	}
	queue := p.queue.Reading()
	status.Queue = &report.Queue{Waiting: queue.Waiting, Waits: queue.Waits, Waited: queue.Waited.Seconds(), Clients: queue.Clients}
}
