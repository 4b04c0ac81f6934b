package llm

import (
	"cmp"
	"errors"
	"hash/maphash"
	"net/http"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// maxServers is how many may answer a call with an error before the client gets that.
const maxServers = 3

// request is one request in a ring with the prompt source. Whichever source gives
// its key, it needs a server with its model, and adds to that server's queue.
type request struct {
	exchange *proxy.Exchange
	call     prompt.Call
	// byPrompt is set if the prompt is the request's key. Otherwise byKey routes it.
	byPrompt bool
	byKey    route.Router
	// job is that of the latest try, or nil.
	job *job
	// hasAsked is set once the request has waited for the servers' lists.
	hasAsked bool
}

// Reader returns the Reader of a ring with the prompt source.
func (f *Feature) Reader(next proxy.Reader) proxy.Reader {
	return func(e *proxy.Exchange, given source.Given) {
		// Only such a ring unpacks bodies. In others, a compressed request has always gone by a later source, and must not move.
		if source.MayHaveJSON(e.HTTP) {
			defer body.Unpack(e.HTTP, e.Ring.MaxBody)()
		}
		r := &request{exchange: e, call: ReadCall(e.HTTP, e.Ring.MaxBody)}
		if r.call.Prompt != nil {
			given.PromptKey = r.call.Prompt.Key
			given.KnowsBody = true
		}
		next(e, given)
		r.byPrompt = e.KeySource == f.Source
		r.join(e)
	}
}

func (r *request) join(e *proxy.Exchange) {
	plan, hooks := e.EditPlan(), e.EditHooks()
	r.byKey = plan.Router
	plan.Router = r
	plan.Constraints = append(plan.Constraints, r)
	// No other server has the response that a follow-up names.
	plan.NeedsHome = plan.NeedsHome || r.call.FollowsUp
	if r.byPrompt {
		plan.Picker = r
		e.KeyIsShared = true
	}
	if r.call.Repeatable {
		plan.MaxBackends = maxServers
		e.Repeatable = true
		e.KeepBody()
	}
	hooks.Responders = append(hooks.Responders, r)
	hooks.Senders = append(hooks.Senders, r)
	hooks.Rescuers = append(hooks.Rescuers, r)
	hooks.Observers = append(hooks.Observers, r)
}

// ReadCall reads what a request says to an LLM server. It puts back what it reads of the body.
func ReadCall(r *http.Request, maxBody int) prompt.Call {
	if _, model, named := strings.Cut(r.URL.Path, "/models/"); named && r.Method == http.MethodGet {
		return prompt.Call{Model: prompt.ModelName(model)}
	}
	isLimit := func(err error) bool { return errors.Is(err, body.ErrTooLong) || errors.Is(err, body.ErrNoMemory) }
	return source.ScanBody(r, maxBody, func(s *jsonscan.Scanner, held body.Window) prompt.Call {
		call := prompt.Read(s, r.URL.Path, isLimit)
		if call.Prompt != nil && !held.Reserve(call.Prompt.Footprint()) {
			return prompt.Call{Model: call.Model}
		}
		return call
	})
}

// Narrow implements route.Constraint. It keeps the request from the servers that lack its model. A model that none lists may go to any.
func (r *request) Narrow(t *route.Try) {
	p, model := poolOf(t.Pool), r.call.Model
	if model == "" || !p.lists(model) {
		return
	}
	for member, server := range p.servers {
		if !server.MayHave(model) {
			t.Close(member, balance.Unavailable)
		}
	}
}

// Pick implements route.Picker.
func (r *request) Pick(t *route.Try) balance.Choice {
	return prompt.Pick(t.Pool.Balancer, poolOf(t.Pool).servers, r.call.Prompt, t.Placing())
}

var hashSeed = maphash.MakeSeed()

// credentials returns a salted hash of whatever may identify the client to a server, or 0 if there is nothing.
func (r *request) credentials() uint64 {
	h := r.exchange.Header
	given := [...]string{h.Get("Authorization"), h.Get("X-Api-Key"), h.Get("Api-Key"), h.Get("X-Goog-Api-Key"), source.Query(r.exchange.HTTP, "key")}
	if given == [len(given)]string{} {
		return 0
	}
	return maphash.Comparable(hashSeed, given)
}

// client returns a hash that tells clients apart by their API key, or else by their address.
func (r *request) client() uint64 {
	return cmp.Or(r.credentials(), maphash.String(hashSeed, source.ClientIP(r.exchange.HTTP)))
}
