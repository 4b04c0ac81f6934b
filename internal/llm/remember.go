package llm

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
)

// This file keeps the remembered lists in step with a pool.

// remember records a member's list, and whether all servers have now answered. It reports whether that is news.
func (p *pool) remember(member int) (isNews bool) {
	if names := p.servers[member].Names(); names != nil {
		isNews = p.feature.memory.NoteList(p.ID, p.Table.Canonicals[member], names, p.Table.Canonicals, time.Now())
	}
	return p.noteAllAnswered() || isNews
}

func (p *pool) noteAllAnswered() (isNews bool) {
	record := p.feature.memory.Pool(p.ID)
	if record.AllAnswered {
		return false
	}
	for member, server := range p.servers {
		if _, isRemembered := record.Servers[p.Table.Canonicals[member]]; !isRemembered && server.BestReply() < catalog.NoList {
			return false
		}
	}
	return len(p.servers) > 0 && p.feature.memory.NoteAllAnswered(p.ID)
}

// renewMemory keeps the lists of the pool's servers from lapsing, and reports whether the memory has changed.
func (p *pool) renewMemory(now time.Time) (changed bool) {
	isPresent := map[string]bool{}
	for member, server := range p.servers {
		// If a server without a list has taken over an address, the one before it has left.
		isPresent[p.Table.Canonicals[member]] = server.BestReply() != catalog.NoList
	}
	changed = p.feature.memory.Renew(p.ID, func(address string) bool { return isPresent[address] }, now)
	return p.noteAllAnswered() || changed
}
