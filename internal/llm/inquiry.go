package llm

import (
	"context"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

const (
	// listTimeout is how long a server may take over a list.
	listTimeout = 10 * time.Second
	// lastWait is how long a request waits for a slow list, if it would otherwise be refused or sent blindly.
	lastWait = 3 * time.Second
)

// awaitVerdict has the servers asked for their models and slots if that is due, waits for them if it has to, and judges the request.
func (r *request) awaitVerdict(t *route.Try) verdict {
	await(t, r.askServers(t), catalog.ListWait)
	if v := r.judge(t); !v.isInDoubt {
		return v
	}
	var running []*catalog.Inquiry
	for _, server := range poolOf(t.Pool).servers {
		if inquiry := server.InquiryFor(r.asker); inquiry != nil {
			running = append(running, inquiry)
		}
	}
	await(t, running, lastWait)
	return r.judge(t)
}

// await waits until each inquiry has ended or is as old as the limit.
func await(t *route.Try, inquiries []*catalog.Inquiry, limit time.Duration) {
	for _, inquiry := range inquiries {
		if deadline := inquiry.Began.Add(limit); time.Now().Before(deadline) {
			route.Sleep(t.Context, deadline, inquiry.Done, nil, nil)
		}
	}
}

// askServers starts the inquiries that are due, and returns those that the request should wait for.
func (r *request) askServers(t *route.Try) (awaited []*catalog.Inquiry) {
	if !r.exchange.Ring.HasTransport {
		return nil
	}
	p, now := poolOf(t.Pool), time.Now()
	servers := r.survey(t)
	isReachable := servers.any(func(s known) bool { return !s.isAway && s.List.Has(r.call.Model) })
	question := catalog.Question{Asker: r.asker, Model: r.call.Model}
	question.IsUnlisted = r.call.Model != "" && !servers.list(r.call.Model)
	for member, server := range p.servers {
		b, upstream := p.Backends[member], t.Upstreams[member]
		// A server that counts as away may have just started. It matters what it has now, if the request has
		// no other server for its model, or if the name is one that a new server may be about to list.
		isLastHope := !isReachable && servers[member].List.Has(r.call.Model) && upstream.Healthy()
		question.MayBeNew = question.IsUnlisted && servers[member].isAwaited()
		if b.IsAway(upstream) && !isLastHope && !question.MayBeNew {
			continue
		}
		own, running := server.Inquire(question, now)
		if own != nil {
			r.inquire(own, p, member, upstream)
		}
		if running != nil {
			awaited = append(awaited, running)
		}
	}
	return awaited
}

// askForMoreSlots is for a prompt that finds no slot. While it waits, a server may restart with more.
func (r *request) askForMoreSlots(t *route.Try) {
	p, now := poolOf(t.Pool), time.Now()
	for member, server := range p.servers {
		upstream := t.Upstreams[member]
		if p.Backends[member].IsAway(upstream) {
			continue
		}
		if own := server.InquireForSlots(r.asker, now); own != nil {
			r.inquire(own, p, member, upstream)
		}
	}
}

// inquire asks one server for its models and slots. It goes on in the background, since other requests wait for it too.
func (r *request) inquire(inquiry *catalog.Inquiry, p *pool, member int, upstream backend.Upstream) {
	path := r.exchange.HTTP.URL.Path
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.exchange.Context), listTimeout)
	q := questions{
		inquiry:     inquiry,
		template:    r.newJSONRequest(ctx, upstream),
		base:        baseOf(path),
		key:         source.Query(r.exchange.HTTP, "key"),
		model:       r.call.Model,
		isForOllama: isOllamaPath(path),
	}
	go func() {
		defer cancel()
		reply, list, refusal := q.askForModels()
		if inquiry.SetList(reply, list, refusal) {
			p.Backends[member].Ready()
		}
		isNews := p.remember(member)
		slotsBefore := p.servers[member].Slots().Total
		if inquiry.WithSlots && reply >= catalog.NoList {
			q.askForSlots(list)
		}
		inquiry.End()
		if slotsBefore > 0 && p.servers[member].Slots().Total > slotsBefore {
			p.queue.Serve()
		}
		if isNews {
			p.feature.memory.Save()
		}
	}()
}

// questions has what an inquiry needs of the request that has started it, whose credentials it uses.
type questions struct {
	inquiry  *catalog.Inquiry
	template *proxy.Subrequest
	// base is the start of the request's path, and key the API key in its query, or "".
	base, key   string
	model       string
	isForOllama bool
}

func (q *questions) newGet(path string, query url.Values) *proxy.Subrequest {
	if q.key != "" {
		query.Set("key", q.key)
	}
	get := q.template.Clone()
	get.Request.Method = http.MethodGet
	get.Request.URL = &url.URL{Path: q.base + path}
	setQuery(get, query)
	return get
}

func (q *questions) askForModels() (catalog.Reply, *catalog.List, *catalog.Refusal) {
	a := fetchList(q.newGet(openAIList, url.Values{}))
	if a.status == http.StatusNotFound && q.isForOllama {
		a = fetchList(q.newGet(ollamaList, url.Values{}))
	}
	if list := catalog.ParseList(a.success()); list != nil {
		return catalog.Listed, list, nil
	}
	switch a.status {
	case 0:
		if q.template.Request.Context().Err() != nil {
			return catalog.TimedOut, nil, nil
		}
		return catalog.NoReply, nil, nil
	case http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return catalog.NoReply, nil, nil
	case http.StatusUnauthorized, http.StatusForbidden:
		return catalog.Unclear, nil, a.asRefusal()
	case http.StatusOK, http.StatusNotFound, http.StatusMethodNotAllowed, http.StatusNotImplemented:
		if a.text != nil {
			return catalog.NoList, nil, nil
		}
	}
	if a.mayPass() {
		return catalog.Failed, nil, nil
	}
	return catalog.Unclear, nil, nil
}

// askForSlots leaves the question open if the server does not answer it, so that the next inquiry asks again.
func (q *questions) askForSlots(list *catalog.List) {
	a := fetch(q.newGet("/props", url.Values{}))
	switch {
	case a.status == http.StatusUnauthorized:
		// llama-server shows its list to anyone, and so a wrong key is noticed only here.
		q.inquiry.SetRefusal(a.asRefusal())
		return
	case a.status == 0, a.mayPass():
		return
	}
	slots := catalog.ParseSlots(a.success())
	if slots.ByModel != nil && list != nil {
		slots = list.RouterSlots(q.model, func(id string) []byte {
			// Without autoload=false, the question alone would load the model.
			return fetch(q.newGet("/props", url.Values{"model": {id}, "autoload": {"false"}})).success()
		})
	}
	q.inquiry.SetSlots(slots)
}

// baseOf returns the start of a path, before the API's own part. For LM Studio's own API it is "/api".
func baseOf(path string) string {
	for _, start := range [...]string{"/v1/", "/v1beta/", "/api/"} {
		if base, _, found := strings.Cut(path, start); found {
			return base
		}
	}
	return ""
}
