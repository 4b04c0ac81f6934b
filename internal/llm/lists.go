package llm

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// stragglerTime is how long a merged list waits for the other servers once one has given its own.
const stragglerTime = time.Second

// Respond implements proxy.Responder. A request for the list of models goes to all servers, so that they still check the client's key.
func (r *request) Respond(t *route.Try) *proxy.Reply {
	isList := func(end string) bool { return strings.HasSuffix(r.exchange.HTTP.URL.Path, end) }
	if !t.IsGet || !slices.ContainsFunc(prompt.ListPaths, isList) {
		return nil
	}
	var servers []backend.Upstream
	for member, u := range t.Upstreams {
		if !t.Pool.Backends[member].IsAway(u) {
			servers = append(servers, u)
		}
	}
	if servers == nil {
		return nil
	}
	t.Outcome = balance.Keyless
	return &proxy.Reply{Address: servers[0].String(), Make: func() *http.Response { return merge(r.fetchLists(servers)) }}
}

func (r *request) fetchLists(servers []backend.Upstream) []answer {
	ctx, cancel := context.WithTimeout(r.exchange.Context, listTimeout)
	defer cancel()
	answers := make([]answer, len(servers))
	var asking sync.WaitGroup
	for i, server := range servers {
		subrequest := r.newJSONRequest(ctx, server)
		asking.Go(func() {
			answers[i] = fetch(subrequest)
			if answers[i].success() != nil {
				time.AfterFunc(stragglerTime, cancel)
			}
		})
	}
	asking.Wait()
	return answers
}

// merge returns the answer with the best status, and in it the models of all.
func merge(answers []answer) *http.Response {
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
	if merged := prompt.MergeLists(lists); merged != nil {
		best.text = merged
	}
	response := proxy.TextResponse(best.status, string(best.text))
	// The rest of the header stays, since browsers need what it says of CORS.
	response.Header = best.header
	for _, field := range [...]string{"Content-Length", "Etag", "Last-Modified"} {
		response.Header.Del(field)
	}
	return response
}
