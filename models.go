package consistentring

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// askLimit is how long a server may take over a list.
const askLimit = 10 * time.Second

// credentials returns a salted hash of whatever may identify the client to a server, or 0 if there is nothing.
func (e *exchange) credentials() uint64 {
	h := e.header
	given := [...]string{h.Get("Authorization"), h.Get("X-Api-Key"), h.Get("Api-Key"), h.Get("X-Goog-Api-Key"), source.Query(e.request, "key")}
	if given == [len(given)]string{} {
		return 0
	}
	return maphash.Comparable(markSeed, given)
}

// ClientMark implements route.Caller.
func (e *exchange) ClientMark() uint64 {
	return cmp.Or(e.credentials(), maphash.String(markSeed, source.ClientIP(e.request)))
}

// question returns a GET of a path, with the request's credentials.
func (e *exchange) question(ctx context.Context, upstream backend.Upstream, path string) *errand {
	t := e.askForJSON(ctx, upstream)
	t.hasOwnURI = true
	r := t.request
	r.Method, r.URL = http.MethodGet, &url.URL{Path: path}
	if key := source.Query(e.request, "key"); key != "" {
		r.URL.RawQuery = url.Values{"key": {key}}.Encode()
	}
	r.RequestURI = r.URL.RequestURI()
	return t
}

// askForJSON returns a copy of the request that asks for a whole, plain answer. It is no load on the server, and so stays out of Caddy's counts.
func (e *exchange) askForJSON(ctx context.Context, upstream backend.Upstream) *errand {
	t := e.newErrand(ctx, standIn(upstream.String()))
	r := t.request
	maps.DeleteFunc(r.Header, func(field string, _ []string) bool {
		return strings.HasPrefix(field, "Content-") || strings.HasPrefix(field, "If-") || slices.Contains([]string{"Expect", "Range", "Upgrade", "Connection"}, field)
	})
	r.Header.Set("Accept", "application/json")
	r.Header.Set("Accept-Encoding", "identity")
	return t
}

// answer is a response that has been read. Its status is 0 if there was none, and its text nil if that was too long.
type answer struct {
	status int
	header http.Header
	text   []byte
}

func (t *errand) answer() (a answer) {
	o := t.run()
	if o.err != nil {
		return a
	}
	defer o.discard()
	a.status, a.header = o.status(), o.response.Header
	text, err := io.ReadAll(io.LimitReader(o.response.Body, prompt.MaxList+1))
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

// learnModels has the servers asked for their models and slots if that is due, and waits a moment for them.
func (e *exchange) learnModels(upstreams []backend.Upstream) {
	if e.Pool.Servers == nil || e.Call.Model == "" && e.Call.Prompt == nil || e.passes > 1 {
		return
	}
	var impatient <-chan time.Time
	// The first inquiry may be another client's, which a server then refuses.
	for range 2 {
		running := e.AskServers(upstreams)
		if running == nil {
			return
		}
		if impatient == nil {
			impatient = time.After(prompt.ListWait)
		}
		for _, done := range running {
			select {
			case <-done:
			case <-impatient:
				return
			case <-e.Context.Done():
				return
			}
		}
	}
}

// AskServers implements route.Caller.
func (e *exchange) AskServers(upstreams []backend.Upstream) (running []<-chan struct{}) {
	if e.policy.proxy == nil {
		return nil
	}
	base, now := prompt.BaseOf(e.request.URL.Path), time.Now()
	asker := prompt.Asker{Path: maphash.String(markSeed, base), Credentials: e.credentials()}
	for member, server := range e.Pool.Servers {
		if e.Pool.Backends[member].IsAway(upstreams[member]) {
			continue
		}
		own, done := server.Inquire(asker, now)
		if own != nil {
			e.inquire(own, e.Pool.Backends[member], upstreams[member], base)
		}
		if done != nil {
			running = append(running, done)
		}
	}
	return running
}

// inquire goes on in the background, since other requests wait for it too.
func (e *exchange) inquire(inquiry *prompt.Inquiry, b *backend.Backend, upstream backend.Upstream, base string) {
	ctx, end := context.WithTimeout(context.WithoutCancel(e.Context), askLimit)
	models, tags, props := e.question(ctx, upstream, base+prompt.ListPaths[0]), e.question(ctx, upstream, base+prompt.ListPaths[1]), e.question(ctx, upstream, base+"/props")
	isOllamas := strings.HasPrefix(e.request.URL.Path, base+"/api/")
	go func() {
		defer end()
		list := models.answer()
		if list.status == http.StatusNotFound && isOllamas {
			list = tags.answer()
		}
		facts := prompt.Facts{Models: prompt.ParseModels(list.success())}
		if inquiry.WithSlots && (list.status == http.StatusOK || list.status == http.StatusNotFound) {
			facts.Slots = prompt.ParseSlots(props.answer().success())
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

// planList has the transport answer a request for the list of models with that of all servers. So they still check the client's key.
func (e *exchange) planList(upstreams []backend.Upstream) {
	path := e.request.URL.Path
	if e.Pool.Servers == nil || e.policy.proxy == nil || !e.IsGet || !slices.ContainsFunc(prompt.ListPaths, func(end string) bool { return strings.HasSuffix(path, end) }) {
		return
	}
	var targets []backend.Upstream
	for member, u := range upstreams {
		if !e.Pool.Backends[member].IsAway(u) {
			targets = append(targets, u)
		}
	}
	if targets != nil {
		e.Choice, e.Outcome = balance.NoChoice, balance.Keyless
		e.respond, e.standsFor = func() *http.Response { return e.mergeLists(targets) }, targets[0].String()
	}
}

// stragglerTime is how long a merged list waits for the other servers once one has given its own.
const stragglerTime = time.Second

func (e *exchange) mergeLists(targets []backend.Upstream) *http.Response {
	ctx, end := context.WithTimeout(e.Context, askLimit)
	defer end()
	answers := make([]answer, len(targets))
	var asking sync.WaitGroup
	for i, target := range targets {
		question := e.askForJSON(ctx, target)
		asking.Go(func() {
			answers[i] = question.answer()
			if answers[i].success() != nil {
				time.AfterFunc(stragglerTime, end)
			}
		})
	}
	asking.Wait()
	var lists [][]byte
	best := answer{status: http.StatusBadGateway, header: http.Header{"Content-Type": {plainText}}, text: []byte("No server has given its list.\n")}
	for _, a := range answers {
		lists = append(lists, a.success())
		if a.text != nil && a.status < best.status {
			best = a
		}
	}
	if merged := prompt.MergeLists(lists); merged != nil {
		best.text = merged
	}
	response := ownResponse(best.status, "", string(best.text))
	// The rest of the header stays, since browsers need what it says of CORS.
	response.Header = best.header
	for _, field := range [...]string{"Content-Length", "Etag", "Last-Modified"} {
		response.Header.Del(field)
	}
	return response
}

// excuseMissingModel keeps a client from being told that a model does not exist while its server may be starting. Clients retry a 503.
func (e *exchange) excuseMissingModel(response *http.Response) *http.Response {
	if response.StatusCode != http.StatusNotFound || !e.AwaitsModel() {
		return nil
	}
	return ownResponse(http.StatusServiceUnavailable, plainText, "No server that is up has the model, and another has yet to list its own.\n")
}

// awaitFirstByte holds a response back until its body begins, so that the call can still be sent again if it breaks off before that.
func awaitFirstByte(response *http.Response) (*http.Response, error) {
	if response.StatusCode != http.StatusOK || response.ContentLength == 0 {
		return response, nil
	}
	buffered := bufio.NewReader(response.Body)
	_, err := buffered.Peek(1)
	if err != nil && !errors.Is(err, io.EOF) {
		_ = response.Body.Close()
		return nil, fmt.Errorf("the response ended before its first byte: %w", err)
	}
	response.Body = struct {
		io.Reader
		io.Closer
	}{buffered, response.Body}
	return response, nil
}
