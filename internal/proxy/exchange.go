package proxy

import (
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Exchange is one pass of a request through one ring, with all its tries.
type Exchange struct {
	// Try is the present one.
	*route.Try
	Ring *Ring
	Host Host
	// HTTP is the reverse proxy's copy of the request. On a retry it has the last try's edits by header_up.
	HTTP *http.Request
	// Header and HostHeader are the request's without those edits.
	Header     http.Header
	HostHeader string
	// Writer leads to the client. It may be nil.
	Writer http.ResponseWriter
	// Body is nil for a request without one.
	Body *body.Body
	// KeySource is the index of the source that has given the key, or source.NoSource.
	KeySource int

	hooks *Hooks
	// rare is nil until the request is more than one try on one backend.
	rare *rare
	// response wraps the body of the response that the client gets.
	response responseBody
	// These two hold the request and its first try, so that the exchange is one allocation.
	request  route.Request
	firstTry route.Try
}

// rare is the state that few requests need.
type rare struct {
	// inner is the exchange of a ring that is this ring's fallback, if that has chosen in the present try. outer is the reverse.
	inner, outer *Exchange
	// reply is set if the ring answers the request itself.
	reply *Reply
	// keepsBody is set if a feature wants the body kept for a retry, and readsDuringWait once it is read ahead for a wait.
	keepsBody, readsDuringWait bool
	// borrowed is set if the response is not that of the try's backend.
	borrowed bool
	// connection is the body of a stream's response, as the transport has given it.
	connection io.Closer
	// rescueBy is when rescuers have to be done, or zero.
	rescueBy time.Time

	// The rest is used only in the outermost exchange.
	// lastError is what the client gets if the request finds no further backend, unless there is a response in setAside.
	lastError error
	setAside  *http.Response
	// isOver is set if there is nothing left but to give the client one of those.
	isOver bool
}

var nothingRare rare

func (e *Exchange) editRare() *rare {
	if e.rare == &nothingRare {
		e.rare = new(rare)
	}
	return e.rare
}

// Init reads a request into a new exchange. outer is nil unless the ring is asked as that exchange's fallback.
func (e *Exchange) Init(of *Ring, host Host, r *http.Request, w http.ResponseWriter, outer *Exchange) {
	e.Ring = of
	e.Host = host
	e.HTTP = r
	e.Header = r.Header
	e.HostHeader = r.Host
	e.Writer = w
	e.hooks = &noHooks
	e.rare = &nothingRare
	e.firstTry.Request = &e.request
	e.Try = &e.firstTry

	e.Context = r.Context()
	e.Caller = e
	e.Random = rand.Uint64()
	e.IsGet = r.Method == http.MethodGet
	e.Repeatable = e.IsGet
	e.HasFallback = of.HasFallback
	if outer != nil {
		e.editRare().outer = outer
		e.History().Budget = outer.Budget()
	} else if of.Limits.AreWritten() {
		e.Budget().SetLimits(of.Limits)
	}
	e.allowMemoryWait()
	of.Read(e, source.Given{})
	e.Stream = isMarkedAsStream(r) || source.IsStream(r)
}

// ReadKey is the innermost Reader. It asks the ring's key sources.
func ReadKey(e *Exchange, given source.Given) {
	found := e.Ring.Keys.Find(e.HTTP, given)
	e.SetKey(found.Text, found.Source)
	e.checkUnreadBody(found, given)
}

// SetKey gives the request its key. With source.NoSource it gets a random one.
func (e *Exchange) SetKey(text string, from int) {
	e.KeySource = from
	e.Keyless = from == source.NoSource
	if e.Keyless {
		text = strconv.FormatUint(e.Random, 36)
	}
	e.Key = ring.NewKey(text)
}

// streamVar is the request variable with which an operator marks streams.
const streamVar = "ring_stream"

func isMarkedAsStream(r *http.Request) bool {
	marked := caddyhttp.GetVar(r.Context(), streamVar)
	return marked != nil && strings.EqualFold(strings.Trim(caddy.ToString(marked), `" `), "true")
}

// Outer returns the exchange of the ring that has this one as its fallback, or nil.
func (e *Exchange) Outer() *Exchange { return e.rare.outer }

// HasReply reports whether the ring answers the request itself.
func (e *Exchange) HasReply() bool { return e.rare.reply != nil }

// Rings gives the exchange, and then those of the fallback rings that have chosen for it. e may be nil.
func (e *Exchange) Rings(yield func(*Exchange) bool) {
	for e != nil && yield(e) {
		e = e.rare.inner
	}
}

// innermost returns the exchange that has chosen the backend.
func (e *Exchange) innermost() (last *Exchange) {
	for last = range e.Rings {
	}
	return last
}

// Route decides the present try. It returns the upstream, or the ring's own reply, or neither if no backend is available.
// excluded has the dial addresses that an outer ring rules out.
func (e *Exchange) Route(excluded []string) (backend.Upstream, *Reply) {
	e.holdBody()
	e.Excluded = excluded
	if e.rare.inner != nil {
		e.rare.inner = nil
	}
	if outer := e.rare.outer; outer != nil {
		outer.editRare().inner = e
	}
	isFirst := e.Try == &e.firstTry
	e.chooseTarget()
	e.Ring.Revision.Counters.Count(e.Try)
	if e.rare.reply != nil {
		return nil, e.rare.reply
	}
	if isFirst && !e.Keyless {
		e.Ring.Revision.CountSource(e.KeySource)
	}
	return e.Upstream, nil
}

func (e *Exchange) chooseTarget() {
	if e.rare.reply != nil {
		e.Take(balance.NoChoice)
		return
	}
	view := e.Host.View()
	if view == nil {
		e.Try.Route(nil, nil)
		return
	}
	defer view.Release()
	for _, responder := range e.hooks.Responders {
		if !e.Ring.HasTransport {
			break
		}
		e.Use(view.Pool, view.Upstreams)
		reply := responder.Respond(e.Try)
		e.Upstreams = nil
		if reply != nil {
			e.editRare().reply = reply
			return
		}
	}
	e.Try.Route(view.Pool, view.Upstreams)
	// A router may have overruled its fallback ring.
	if inner := e.rare.inner; inner != nil && inner.Upstream != e.Upstream && inner.rare.reply == nil {
		inner.Fail()
		e.rare.inner = nil
	}
}

// Retry ends the last try and begins the next. It reports false if the request cannot be sent again.
func (e *Exchange) Retry() bool {
	if e.rare.isOver || e.rare.reply != nil || !e.Body.Whole() {
		return false
	}
	e.Ring.Revision.Counters.CountRetry(e.Try)
	e.Try = e.Try.Retry()
	return true
}

// Placeholder works out the value of one of the ring's placeholders. It takes the name without its prefix.
func (e *Exchange) Placeholder(name string) (value string, known bool) {
	placed := !e.Keyless && e.Pool != nil && e.Pool.Table.Ring != nil
	switch name {
	case "reason":
		value = e.Outcome.String()
	case "key_hash":
		if !e.Keyless {
			value = report.FormatHash(e.Key.Hash())
		}
	case "owner":
		if placed {
			value = e.Pool.Table.Addresses[e.Pool.Table.Owner(e.Key)]
		}
	case "replicas":
		if placed {
			value = strings.Join(e.Pool.Table.Preferred(e.Key, e.Pool.Rule.Replicas), ",")
		}
	default:
		return e.featurePlaceholder(name), slices.Contains(e.Ring.Placeholders, name)
	}
	return value, true
}

// featurePlaceholder returns the first value that a feature has, of this ring or of a fallback ring that has chosen for it.
func (e *Exchange) featurePlaceholder(name string) string {
	for asked := range e.Rings {
		for _, describer := range asked.hooks.Describers {
			if value := describer.Placeholder(name); value != "" {
				return value
			}
		}
	}
	return ""
}

// FallBack implements route.Caller.
func (e *Exchange) FallBack(excluded []string) backend.Upstream { return e.Host.AskFallback(excluded) }

// Client implements route.Caller.
func (e *Exchange) Client() (host, address string) { return e.HostHeader, source.ClientIP(e.HTTP) }

// IsForAsset implements route.Caller.
func (e *Exchange) IsForAsset() bool { return source.IsForAsset(e.Header, e.HTTP.URL.Path) }

// String keeps the key out of anything that prints a request's variables.
func (e *Exchange) String() string { return e.Outcome.String() }
