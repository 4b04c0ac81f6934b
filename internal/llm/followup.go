package llm

import (
	"errors"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// FollowUpReader returns the Reader of a ring that has the responses source at the given index.
// A request that names a stored response or conversation goes to no other server, since that would only say that it does not exist.
func FollowUpReader(responses int, next proxy.Reader) proxy.Reader {
	return func(e *proxy.Exchange, given source.Given) {
		next(e, given)
		if e.KeySource != responses {
			return
		}
		e.EditPlan().NeedsHome = true
		hooks := e.EditHooks()
		hooks.Senders = append(hooks.Senders, followUp{})
	}
}

type followUp struct{}

// Send implements proxy.Sender. It tells the client to try again later if the server takes no connections.
func (followUp) Send(sent *http.Request, next func(*http.Request) proxy.Outcome) proxy.Outcome {
	o := next(sent)
	if isRefusedConnection(o) {
		o.ForClient = unavailable("the server with the stored response is away", o.Err)
	}
	return o
}

func isRefusedConnection(o proxy.Outcome) bool { return o.Unsent && !backend.IsShortage(o.Err) }

// unavailable returns a 503. It must not wrap a failed dial, which Caddy would retry without asking.
func unavailable(why string, cause error) error {
	return caddyhttp.Error(http.StatusServiceUnavailable, errors.New(why+": "+cause.Error()))
}
