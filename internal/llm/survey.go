package llm

import (
	"net/http"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// This file gathers what is known of each server, for the rules in models.go.

// known is what one request knows of one server.
type known struct {
	catalog.Knowledge
	address string
	version int
	// record is the list that is remembered, if isRemembered is set. It serves only to refuse.
	record       catalog.ServerRecord
	isRemembered bool

	isAway, isDrained bool
}

// survey has all servers of a pool, in the table's order.
type survey []known

func (r *request) survey(t *route.Try) survey {
	p := poolOf(t.Pool)
	records := p.feature.memory.Pool(p.ID).Servers
	servers := make(survey, len(p.servers))
	for member, server := range p.servers {
		s, b := &servers[member], p.Backends[member]
		s.Knowledge = server.For(r.asker)
		s.address = p.Table.Canonicals[member]
		s.isAway = s.IsAway || b.IsAway(t.Upstreams[member])
		s.isDrained = b.Has(backend.Draining)
		if p.Table.Versions != nil {
			s.version = p.Table.VersionOf[member]
		}
		if s.Reply != catalog.NoList {
			s.record, s.isRemembered = records[s.address]
		}
	}
	return servers
}

func (servers survey) any(holds func(known) bool) bool { return slices.ContainsFunc(servers, holds) }

func (servers survey) list(model string) bool {
	return servers.any(func(s known) bool { return s.List.Has(model) })
}

func (servers survey) addresses(holds func(known) bool) (addresses []string) {
	for _, s := range servers {
		if holds(s) {
			addresses = append(addresses, s.address)
		}
	}
	return addresses
}

func (s known) hasList() bool { return s.List != nil || s.isRemembered }

func (s known) hasAnswered() bool { return s.hasList() || s.Reply == catalog.NoList }

// isWithoutList holds for a server that is up, and has said that it has no list.
func (s known) isWithoutList() bool { return s.Reply == catalog.NoList && !s.IsAway }

// hidesList holds for a server that is up, and whose list cannot be had. Nothing is known against any model there.
// A server that has only failed or timed out is not one of them, since it may yet give a list with another model.
func (s known) hidesList() bool { return !s.hasAnswered() && s.Reply == catalog.Unclear && !s.IsAway }

// isAwaited holds for a server that is to get requests, and has yet to say what it has.
func (s known) isAwaited() bool {
	return !s.hasAnswered() && !s.isDrained && (s.isAway || s.Reply <= catalog.TimedOut)
}

// refusesKey holds for a server that has given the request no list because its key is not valid there.
func (s known) refusesKey() bool {
	return !s.IsOwn && s.Refusal != nil && s.Refusal.Status == http.StatusUnauthorized
}

// digest is equal for servers with equal lists.
func (s known) digest() uint64 {
	if s.List != nil {
		return s.List.Digest
	}
	return s.record.Digest()
}
