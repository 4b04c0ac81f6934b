package llm

import (
	"context"
	"hash/maphash"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// listTimeout is how long a server may take over a list.
const listTimeout = 10 * time.Second

// awaitLists has the servers asked for their models and slots if that is due, and waits a moment for them.
func (r *request) awaitLists(t *route.Try) {
	if r.call.Model == "" && r.call.Prompt == nil {
		return
	}
	deadline := time.Now().Add(prompt.ListWait)
	// The first inquiry may be another client's, which a server then refuses.
	for range 2 {
		for _, done := range r.askServers(t) {
			route.Sleep(t.Context, deadline, done, nil, nil)
			if !isClosed(done) {
				return
			}
		}
	}
}

// askServers starts the inquiries that are due. Each channel is closed when an inquiry that is worth waiting for has ended.
func (r *request) askServers(t *route.Try) (running []<-chan struct{}) {
	if !r.exchange.Ring.HasTransport {
		return nil
	}
	p, now := poolOf(t.Pool), time.Now()
	base := prompt.BaseOf(r.exchange.HTTP.URL.Path)
	asker := prompt.Asker{Path: maphash.String(hashSeed, base), Credentials: r.credentials()}
	for member, server := range p.servers {
		if p.Backends[member].IsAway(t.Upstreams[member]) {
			continue
		}
		own, done := server.Inquire(asker, now)
		if own != nil {
			r.inquire(own, p.Backends[member], t.Upstreams[member], base)
		}
		if done != nil {
			running = append(running, done)
		}
	}
	return running
}

// inquire asks one server for its models and slots. It goes on in the background, since other requests wait for it too.
func (r *request) inquire(inquiry *prompt.Inquiry, b *backend.Backend, upstream backend.Upstream, base string) {
	e := r.exchange
	ctx, cancel := context.WithTimeout(context.WithoutCancel(e.Context), listTimeout)
	models := r.newGet(ctx, upstream, base+prompt.ListPaths[0])
	tags := r.newGet(ctx, upstream, base+prompt.ListPaths[1])
	props := r.newGet(ctx, upstream, base+"/props")
	isForOllama := strings.HasPrefix(e.HTTP.URL.Path, base+"/api/")
	go func() {
		defer cancel()
		list := fetch(models)
		if list.status == http.StatusNotFound && isForOllama {
			list = fetch(tags)
		}
		facts := prompt.Facts{Models: prompt.ParseModels(list.success())}
		if inquiry.WithSlots && (list.status == http.StatusOK || list.status == http.StatusNotFound) {
			told := fetch(props)
			facts.Slots = prompt.ParseSlots(told.success())
			// A server that has gone between the two questions is to be asked again.
			inquiry.WithSlots = told.status != 0 && told.status < http.StatusBadGateway
		}
		if ctx.Err() != nil && list.status == 0 {
			// A slow list says nothing about the server's other calls.
			list.status = http.StatusGatewayTimeout
		}
		if inquiry.End(list.status, facts) {
			b.Ready()
		}
	}()
}

// newGet returns a GET of a path, with the request's credentials.
func (r *request) newGet(ctx context.Context, upstream backend.Upstream, path string) *proxy.Subrequest {
	subrequest := r.newJSONRequest(ctx, upstream)
	subrequest.HasOwnURI = true
	get := subrequest.Request
	get.Method = http.MethodGet
	get.URL = &url.URL{Path: path}
	if key := source.Query(r.exchange.HTTP, "key"); key != "" {
		get.URL.RawQuery = url.Values{"key": {key}}.Encode()
	}
	get.RequestURI = get.URL.RequestURI()
	return subrequest
}

// newJSONRequest returns a copy of the request that asks for a whole, plain answer. It is no load on the server.
func (r *request) newJSONRequest(ctx context.Context, upstream backend.Upstream) *proxy.Subrequest {
	subrequest := r.exchange.NewSubrequest(ctx, upstream, false)
	header := subrequest.Request.Header
	maps.DeleteFunc(header, func(field string, _ []string) bool {
		isAboutContent := strings.HasPrefix(field, "Content-") || strings.HasPrefix(field, "If-")
		return isAboutContent || slices.Contains([]string{"Expect", "Range", "Upgrade", "Connection"}, field)
	})
	header.Set("Accept", "application/json")
	header.Set("Accept-Encoding", "identity")
	return subrequest
}

// answer is a response that has been read. Its status is 0 if there was none, and its text nil if that was too long.
type answer struct {
	status int
	header http.Header
	text   []byte
}

func fetch(subrequest *proxy.Subrequest) answer {
	o := subrequest.Run()
	if o.Err != nil {
		return answer{}
	}
	defer o.Discard()
	a := answer{status: o.Status(), header: o.Response.Header}
	text, err := io.ReadAll(io.LimitReader(o.Response.Body, prompt.MaxList+1))
	if err == nil && len(text) <= prompt.MaxList {
		a.text = text
	}
	return a
}

// success returns the text of a 200, or nil.
func (a answer) success() []byte {
	if a.status != http.StatusOK {
		return nil
	}
	return a.text
}
