package copies

import (
	"net/http"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// request is one request in a ring with the feature.
type request struct {
	*proxy.Exchange
	feature *Feature
	// router routes the request if it is not copied.
	router route.Router
	// isBroadcast is set for a request that goes to every backend.
	isBroadcast bool
	// isReplicatedRead is set for a read that another backend could answer as well.
	isReplicatedRead bool
	// isFill is set if the backend is told of the key's previous one, and transportFills if the transport does that while it sends.
	isFill, transportFills bool
}

// Reader returns the Reader of a ring with the feature. transportFills is set if the
// transport's own config has PreviousPlaceholder, as FastCGI's env may.
func (f *Feature) Reader(next proxy.Reader, transportFills bool) proxy.Reader {
	return func(e *proxy.Exchange, given source.Given) {
		next(e, given)
		r := &request{Exchange: e, feature: f, transportFills: transportFills}
		method := e.HTTP.Method
		hooks := e.EditHooks()
		hooks.Senders = append(hooks.Senders, r)
		hooks.Describers = append(hooks.Describers, r)
		if slices.Contains(f.methods.broadcast, method) || slices.Contains(f.methods.replicate, method) {
			hooks.Responders = append(hooks.Responders, r)
		}
		r.isReplicatedRead = f.methods.replicate != nil && !e.Keyless && (method == http.MethodGet || method == http.MethodHead)
		if r.isReplicatedRead {
			e.Repeatable = true
			plan := e.EditPlan()
			r.router = plan.Router
			plan.Router = r
			hooks.Rescuers = append(hooks.Rescuers, r)
		}
	}
}

// Send implements proxy.Sender.
func (r *request) Send(sent *http.Request, next func(*http.Request) proxy.Outcome) proxy.Outcome {
	if r.isReplicatedRead {
		return r.readWithTimeout(sent, func(sent *http.Request) proxy.Outcome { return r.sendNotingFill(sent, next) })
	}
	return r.sendNotingFill(sent, next)
}

// sendNotingFill lets a purge wait for a request that fills one cache from another.
func (r *request) sendNotingFill(sent *http.Request, next func(*http.Request) proxy.Outcome) proxy.Outcome {
	if r.isFill {
		defer r.feature.state.beginFill(r.Backend)()
	}
	return next(sent)
}
