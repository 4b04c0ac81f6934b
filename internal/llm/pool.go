package llm

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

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
