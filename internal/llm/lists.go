package llm

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// These are the ends of the paths at which servers list their models.
const (
	openAIList = "/v1/models"
	ollamaList = "/api/tags"
)

// mergedLists also has Ollama's loaded models, and LM Studio's older list.
var mergedLists = []string{openAIList, ollamaList, "/api/ps", "/api/v0/models"}

// stragglerTime is how long a merged list waits for the other servers once one has given its own.
const stragglerTime = time.Second

func isListRequest(r *http.Request) bool {
	endsWith := func(end string) bool { return strings.HasSuffix(r.URL.Path, end) }
	return r.Method == http.MethodGet && slices.ContainsFunc(mergedLists, endsWith)
}

// mergeLists answers a request for a list. That goes to all servers, so that they still check the client's key.
func (r *request) mergeLists(t *route.Try) *proxy.Reply {
	var servers []backend.Upstream
	for member, u := range t.Upstreams {
		if !t.Pool.Backends[member].IsAway(u) {
			servers = append(servers, u)
		}
	}
	if servers == nil {
		return nil
	}
	return &proxy.Reply{Address: servers[0].String(), Make: func() *http.Response { return r.merge(r.fetchLists(servers)) }}
}

func (r *request) fetchLists(servers []backend.Upstream) []answer {
	ctx, cancel := context.WithTimeout(r.exchange.Context, listTimeout)
	defer cancel()
	answers := make([]answer, len(servers))
	var asking sync.WaitGroup
	for i, server := range servers {
		subrequest := r.newJSONRequest(ctx, server)
		if strings.HasSuffix(r.exchange.HTTP.URL.Path, openAIList) {
			dropPaging(subrequest)
		}
		asking.Go(func() {
			answers[i] = fetchList(subrequest)
			if answers[i].success() != nil {
				time.AfterFunc(stragglerTime, cancel)
			}
		})
	}
	asking.Wait()
	return answers
}

// dropPaging has a server's list begin at its start. The client's cursor is a place in the merged list, which the server may not know.
func dropPaging(subrequest *proxy.Subrequest) {
	query := subrequest.Request.URL.Query()
	for _, name := range [...]string{catalog.AfterID, catalog.BeforeID, catalog.Limit} {
		if query.Has(name) {
			query.Del(name)
			setQuery(subrequest, query)
		}
	}
}

// merge returns the answer with the best status, and in it the models of all.
func (r *request) merge(answers []answer) *http.Response {
	var lists [][]byte
	var best *answer
	for i, a := range answers {
		lists = append(lists, a.success())
		if a.text != nil && a.status < http.StatusBadGateway && (best == nil || a.status < best.status) {
			best = &answers[i]
		}
	}
	if best == nil {
		return proxy.TextResponse(http.StatusBadGateway, "No server has given its list.\n")
	}
	if merged := catalog.Merge(lists, r.exchange.HTTP.URL.Query()); merged != nil {
		best.text = merged
	}
	return passOn(best.status, best.header, string(best.text))
}
