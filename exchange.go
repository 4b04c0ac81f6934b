package consistentring

import (
	"context"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// exchangeVar is the request variable that holds the latest exchange.
const exchangeVar = "consistent_ring.exchange"

// exchange is one pass of a request through one ring. Caddy gives no attempt number, but hands
// the same request pointer to a retry, and another to forward_auth or handle_errors.
type exchange struct {
	route.Attempt
	policy  *Selection
	request *http.Request
	writer  http.ResponseWriter
	// header and host are the request's without the edits of header_up, for which Caddy gives the request a new map.
	header http.Header
	host   string
	// key is read once, since a retry carries the last attempt's header_up edits.
	key source.Found
	// rules says where the response may have an id.
	rules []*source.Rule
	// offered is the handler's pool in this try.
	offered reverseproxy.UpstreamPool

	// inner is the exchange of a ring that is this ring's fallback, and outer the reverse.
	inner, outer *exchange
	// excluded has the dial addresses that the fallback must not choose.
	excluded []string
	// fallingBack is set while the fallback is asked, and delegated if an inner ring has chosen in this try.
	fallingBack, delegated bool

	// body is nil for a request without one.
	body            *body.Body
	readsDuringWait bool
	// respond is set for a request that does not simply go to one backend. standsFor is the address that placeholders then show.
	respond   func() *http.Response
	standsFor string

	// passes counts the calls of Select.
	passes int
	// keep is not nil between Select and the transport, for a try that holds a slot.
	keep func() bool

	// The rest of this block is used only in the outermost ring's exchange.
	// goesOn tells Caddy to go round its loop again, for step.
	goesOn bool
	step   route.Step
	// lastError is what the client gets if the request finds no further backend, unless there is an error response in setAside.
	lastError error
	setAside  *http.Response
	// isOver is set if this pass only gives the client one of those.
	isOver bool
	// overdrawn is how many more passive failures the request would have caused than under a policy of Caddy's, if its next try failed.
	overdrawn int
	// usesStandIn is set if this try is kept out of the passive checks, and gaveBlank if the last one ended with a blank response.
	usesStandIn, gaveBlank bool
	// isStale is set once another policy has routed a later try.
	isStale bool
	// sentAt is when the transport has taken the try.
	sentAt time.Time

	// sent is set once the transport has taken the try, and responded once it has a response.
	sent, responded bool
	// fills is set if the backend may have been told of the key's previous one.
	fills bool
	// cookieLines has the Set-Cookie lines that the ring has put on the client's header.
	cookieLines []string
	// record has the attributes of the browser's cookie.
	record   string
	response responseBody
}

func latestExchange(ctx context.Context) *exchange {
	e, _ := caddyhttp.GetVar(ctx, exchangeVar).(*exchange)
	return e
}

// rings gives the exchange, and then those of the fallback rings that have chosen for it. e may be nil.
func (e *exchange) rings(yield func(*exchange) bool) {
	for e != nil && yield(e) && e.delegated {
		e = e.inner
	}
}

func (s *Selection) exchangeOf(offered reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter, vars map[string]any) (_ *exchange, isRetry bool) {
	latest, _ := vars[exchangeVar].(*exchange)
	var outer *exchange
	for e := latest; e != nil && e.request == r; e = e.inner {
		if e.policy == s {
			return e, true
		}
		if e.fallingBack {
			outer = e
		}
	}
	e := &exchange{policy: s, request: r, writer: w, header: r.Header, host: r.Host, outer: outer}
	if outer != nil {
		offered = outer.offered
	}
	e.read(offered, vars)
	switch {
	case outer != nil:
		outer.inner = e
	case vars != nil:
		vars[exchangeVar] = e
		if latest == nil {
			providePlaceholders(r, vars)
		}
	}
	return e, false
}

// read turns Caddy's request into ours.
func (e *exchange) read(offered reverseproxy.UpstreamPool, vars map[string]any) {
	s, r := e.policy, e.request
	if s.learner != nil {
		e.rules = s.learner.RulesFor(r)
	}
	e.awaitMemory()
	if s.revision.Browser == nil {
		e.findKey(offered, "")
	} else {
		e.readBrowser(offered)
	}
	e.Context, e.Call, e.Random = r.Context(), e.key.Call, rand.Uint64()
	e.Stream = isMarkedAsStream(vars) || source.IsStream(r)
	e.Caller, e.HasFallback, e.IsGet = e, s.fallback != nil, r.Method == http.MethodGet
	if s.proxy != nil {
		e.Budget = route.NewBudget(s.proxy.limits)
	}
	if s.proxy != nil && !s.proxy.ownsLoop {
		e.Arrival()
	}
	text := e.key.Text
	switch e.key.Source {
	case source.NoSource:
		e.Basis, text = route.ByChance, strconv.FormatUint(e.Random, 36)
	case s.keys.Browser:
		e.Basis = route.ByCookie
	case s.keys.Prompt:
		e.Basis = route.ByPrompt
	}
	e.Key = ring.NewKey(text)
	e.readForDeploys(vars)
	e.noteUnread()
}

func providePlaceholders(r *http.Request, vars map[string]any) {
	repl, ok := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	if !ok {
		return
	}
	repl.Map(func(name string) (any, bool) {
		name, ours := strings.CutPrefix(name, "http.reverse_proxy.ring.")
		if !ours {
			return nil, false
		}
		latest, ok := vars[exchangeVar].(*exchange)
		if !ok {
			return nil, false
		}
		return latest.placeholder(name)
	})
}

// placeholder works a value out only when it is asked for.
func (e *exchange) placeholder(name string) (value string, known bool) {
	placed := e.key.Text != "" && e.Pool != nil && e.Pool.Table.Ring != nil
	switch {
	case name == "reason":
		return e.Outcome.String(), true
	case name == "pin":
		return e.Fate().String(), true
	case name == "key_hash" && e.key.Text != "":
		return report.FormatHash(e.Key.Hash()), true
	case name == "owner" && placed:
		return e.Pool.Table.Addresses[e.Pool.Table.Owner(e.Key)], true
	case name == "replicas" && placed:
		return strings.Join(e.Pool.Table.Preferred(e.Key, e.Pool.Rule.Replicas), ","), true
	case name == "previous" && placed:
		return e.previous(), true
	case name == "version" && e.Pool != nil:
		return e.Pool.Table.VersionName(e.Member), true
	}
	return "", slices.Contains([]string{"key_hash", "owner", "replicas", "previous", "version"}, name)
}

// Client implements route.Caller.
func (e *exchange) Client() (host, address string) { return e.host, source.ClientIP(e.request) }

// String keeps the key out of anything that prints a request's variables.
func (e *exchange) String() string { return e.Outcome.String() }
