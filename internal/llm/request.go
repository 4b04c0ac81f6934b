package llm

import (
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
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
	asker    catalog.Asker
	// unread is the limit that has ended the search for the call's model, or nil.
	unread error
	// byPrompt is set if the prompt is the request's key. Otherwise byKey routes it.
	byPrompt bool
	byKey    route.Router
	// job is that of the latest try, or nil.
	job *job
	// hasAsked is set once the request has waited for the servers' lists.
	hasAsked bool
	// isUnavailable is set if it is refused because a server is away.
	isUnavailable bool
}

// Reader returns the Reader of a ring with the prompt source.
func (f *Feature) Reader(next proxy.Reader) proxy.Reader {
	return func(e *proxy.Exchange, given source.Given) {
		// Only such a ring unpacks bodies. In others, a compressed request has always gone by a later source, and must not move.
		if mayNameModel(e.HTTP) {
			defer body.Unpack(e.HTTP, e.Ring.MaxBody)()
		}
		r := &request{exchange: e, call: ReadCall(e.HTTP, e.Ring.MaxBody)}
		r.asker = r.describeAsker(f)
		if r.call.Model == "" && isModelPath(e.HTTP.URL.Path) {
			r.unread = body.Unread(e.HTTP)
		}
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
		e.KeyIsShared = true
	}
	if r.byPrompt && r.call.TakesSlot() {
		plan.Picker = r
	}
	if r.call.Repeatable {
		plan.MaxBackends = maxServers
		e.Repeatable = true
		e.KeepBody()
	}
	hooks.Responders = append(hooks.Responders, r)
	hooks.Senders = append(hooks.Senders, r)
	hooks.Observers = append(hooks.Observers, r)
}

// Respond implements proxy.Responder. It answers the requests that concern all servers, and those that none may get.
func (r *request) Respond(t *route.Try) *proxy.Reply {
	reply := r.ownReply(t)
	// A client's mistake, such as a mistyped model, must not count as a lack of backends.
	if reply != nil && !r.isUnavailable {
		t.Outcome = balance.Keyless
	}
	return reply
}

func (r *request) ownReply(t *route.Try) *proxy.Reply {
	if isListRequest(r.exchange.HTTP) {
		return r.mergeLists(t)
	}
	if command := ollamaCommand(r.exchange.HTTP); command != "" && len(t.Upstreams) > 1 {
		return r.refuseCommand(command)
	}
	if r.call.Model == "" && r.call.Prompt == nil && r.unread == nil {
		return nil
	}
	if r.hasAsked {
		// The server that an earlier try has found away may be back with another model.
		await(t, r.askServers(t), catalog.ListWait)
		return nil
	}
	r.hasAsked = true
	// This gives the request its version.
	t.Narrow()
	v, notices := r.awaitVerdict(t), poolOf(t.Pool).feature.notices
	if v.cause != notRefused {
		r.isUnavailable = !v.cause.isNotFound()
		return r.refuseModel(v, notices)
	}
	if passedOver := v.passedOver(r.call.Model); passedOver != nil {
		notices.note(serverIsPassedOver, r.call.Model, passedOver)
	}
	if r.call.Unloads {
		return r.unloadEverywhere(t)
	}
	return nil
}

// Pick implements route.Picker.
func (r *request) Pick(t *route.Try) balance.Choice {
	return prompt.Pick(t.Pool.Balancer, poolOf(t.Pool).servers, r.call.Prompt, t.Placing())
}
