// Package proxy carries one request through a ring: its key, its tries, its body and its end.
//
// It knows neither Caddy's reverse proxy, which it reaches as a Host, nor any feature. A feature joins
// a request in its Reader, and then takes part through the other interfaces in seams.go.
package proxy

import (
	"context"
	"net/http"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// Ring is one ring as its requests see it. It is put together once, when a config is loaded.
type Ring struct {
	Revision *cluster.Revision
	Keys     source.Chain
	// Read finds a request's key, and lets the ring's features join the request.
	Read        Reader
	HasFallback bool
	// Settings is shared by all rings of one reverse proxy.
	*Settings

	// MaxBody is the most bytes of a body that are read or kept.
	MaxBody int
	// NeedsBodyKey is set if a request is refused, rather than placed at random, when its key cannot be read from its body.
	NeedsBodyKey bool
	// MemoryWait, if it is not nil, returns how long a request may wait for the memory to read its body.
	MemoryWait func() time.Duration
	// Placeholders has the names that features provide. They are empty where a request has no value for them.
	Placeholders []string
}

// Settings is what a ring has to know of its reverse proxy.
type Settings struct {
	// HasTransport is false for a policy outside a reverse proxy, which can neither answer a request itself nor send its own.
	HasTransport bool
	// IsFastCGI is set if that transport is FastCGI.
	IsFastCGI bool
	Limits    route.Limits
	// Resender is nil without HasTransport.
	Resender Resender
	// LatencyLimit is unhealthy_latency, or 0. The ring's own work on a response must stay within it.
	LatencyLimit time.Duration
	// MayRetryAny is set if lb_retry_match may send any request again, whatever its body.
	MayRetryAny bool
	// HasSpare is set if a proxy in handle_errors may get the requests that fail, and SealsBodies if their bodies cannot be restored for it.
	HasSpare, SealsBodies bool
	// MayAbandonResponses is set if a response's body may never be closed.
	MayAbandonResponses bool
	// KeepsSockets is set if the ring, and not Caddy, closes sockets after a reload.
	KeepsSockets bool
}

// Host is the reverse proxy, as far as one request through one ring needs it.
type Host interface {
	// View returns the backends that the request may go to, or nil if none is known. The caller releases it.
	View() *cluster.View
	// AskFallback asks the ring's fallback policy, and returns nil if that has no upstream. excluded has dial addresses.
	AskFallback(excluded []string) backend.Upstream
	// Transmit sends a request to the upstream that the present try has.
	Transmit(*http.Request) Outcome
	// Rejects reports whether the operator's lb_retry_match rejects a response.
	Rejects(r *http.Request, response *http.Response, took time.Duration) bool
	// RetryRule says what the reverse proxy makes of a failed try.
	RetryRule(*http.Request, Outcome) RetryRule
	// NewCarrier prepares a subrequest. It is for the request's own goroutine, and the carrier for any.
	NewCarrier(ctx context.Context, upstream backend.Upstream, counted bool) Carrier
}

// RetryRule is what the reverse proxy and the operator say about sending a request again.
type RetryRule struct {
	// Possible is set if the reverse proxy can make one more try.
	Possible bool
	// Asked is set if it would do so under a policy of its own, given retries to spend.
	Asked bool
	// Allowed is set unless lb_retry_match forbids that for a request that may have arrived.
	Allowed bool
}

// Carrier sends a subrequest through the reverse proxy, each time that it is called. The response lasts until the request's context ends.
// hasOwnURI is set unless the request is a copy of the client's.
type Carrier func(r *http.Request, hasOwnURI bool) Outcome

// Reader finds the key of an exchange. A feature wraps the next Reader, to work before and after the key is found.
type Reader func(e *Exchange, given source.Given)

// Responder may answer a request in the place of a single backend.
type Responder interface {
	// Respond returns nil to leave the request to the routers. The try has its pool.
	Respond(*route.Try) *Reply
}

// Reply is a response that the ring makes itself.
type Reply struct {
	// Address is the dial address that placeholders show, or "".
	Address string
	Make    func() *http.Response
}

// Sender wraps the sending of each try.
type Sender interface {
	Send(r *http.Request, next func(*http.Request) Outcome) Outcome
}

// Rescuer may find a better response than the one that a backend has given.
type Rescuer interface {
	// Rescue returns nil to keep the response.
	Rescue(*http.Response) *http.Response
}

// Observer sees the response that the client will get, before the client has any of it. It may edit it.
type Observer interface {
	Observe(*http.Response)
}

// Describer provides placeholders.
type Describer interface {
	// Placeholder takes a name without its prefix, and returns "" for one that it does not know.
	Placeholder(name string) string
}

// Hooks has the features that take part in one request, each list in the order in which they are asked.
type Hooks struct {
	Responders []Responder
	Senders    []Sender
	Rescuers   []Rescuer
	Observers  []Observer
	Describers []Describer
}

var noHooks Hooks

// EditHooks returns the exchange's hooks for a feature to add to.
func (e *Exchange) EditHooks() *Hooks {
	if e.hooks == &noHooks {
		e.hooks = new(Hooks)
	}
	return e.hooks
}

// ObserverOf returns the exchange's observer of a given type, or the zero value.
func ObserverOf[O Observer](e *Exchange) (observer O) {
	for _, candidate := range e.hooks.Observers {
		if found, is := candidate.(O); is {
			return found
		}
	}
	return observer
}
