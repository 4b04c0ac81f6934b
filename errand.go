package consistentring

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// errandVar is the request variable that holds an errand.
const errandVar = "consistent_ring.errand"

// errand is a request that the ring sends to a backend of its own choosing, beside a client's. It enters the
// proxy from the top, so that it gets that backend's header_up, TLS and counts. It is no failure for passive checks.
type errand struct {
	upstream *reverseproxy.Upstream
	// request is as it goes to the backend, but for header_up.
	request *http.Request
	// carrier takes the errand through the proxy.
	carrier  *http.Request
	proxy    *proxy
	selected bool
	outcomes chan outcome
	// end is called once the response is no longer needed.
	end context.CancelFunc
}

var errDiverted = errors.New("another policy has chosen the upstream")

// newErrand returns a copy of the exchange's request with no body, which the caller may edit before run.
// It lasts no longer than ctx. It reads the request's variables, and so is for the request's own goroutine.
func (e *exchange) newErrand(ctx context.Context, upstream backend.Upstream) *errand {
	target, _ := upstream.(*reverseproxy.Upstream)
	t := &errand{upstream: target, proxy: e.policy.proxy, outcomes: make(chan outcome, 1)}
	ctx, t.end = context.WithCancel(ctx)
	// The trailers must not even be copied, since whoever reads the body to its end writes them.
	bare := *e.request
	bare.Header, bare.Host, bare.Body, bare.ContentLength, bare.TransferEncoding, bare.Trailer = e.header, e.host, nil, 0, nil, nil
	t.request = bare.Clone(ctx)
	t.request.URL.Scheme, t.request.URL.Host = "", ""

	repl := caddy.NewReplacer()
	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	t.carrier = caddyhttp.PrepareRequest(t.request.Clone(ctx), repl, discardedResponse{}, server)
	if clients, ok := ctx.Value(caddy.ReplacerCtxKey).(*caddy.Replacer); ok {
		// The errand runs on another goroutine, where the client's replacer must not be read.
		values := map[string]any{}
		for _, name := range t.proxy.placeholders {
			if value, known := clients.Get(name); known {
				values[name] = value
			}
		}
		repl.Map(func(name string) (any, bool) {
			value, known := values[name]
			return value, known
		})
	}
	vars, _ := t.carrier.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	clientsVars, _ := ctx.Value(caddyhttp.VarsCtxKey).(map[string]any)
	maps.Copy(vars, clientsVars)
	delete(vars, exchangeVar)
	vars[errandVar] = t
	return t
}

// run sends the errand. The caller closes the response's body, if there is one.
func (t *errand) run() outcome {
	if t.upstream == nil {
		t.end()
		return outcome{err: errors.New("the upstream is not in the pool"), result: backend.Refused}
	}
	go func() {
		defer t.end()
		err := t.proxy.ServeHTTP(discardedResponse{}, t.carrier, nil)
		t.deliver(outcome{err: cmp.Or(err, errDiverted), result: backend.ClientsFault})
	}()
	return <-t.outcomes
}

// deliver drops any outcome but the first.
func (t *errand) deliver(o outcome) {
	select {
	case t.outcomes <- o:
	default:
	}
}

// choose is Select for an errand. It undoes what the proxy has done to the request a second time.
func (t *errand) choose(r *http.Request) *reverseproxy.Upstream {
	t.selected = true
	r.Method, r.URL, r.RequestURI = t.request.Method, t.request.URL, t.request.RequestURI
	r.Body, r.ContentLength = t.request.Body, t.request.ContentLength
	// Caddy has kept this map, to apply header_up to.
	clear(r.Header)
	maps.Copy(r.Header, t.request.Header)
	return t.upstream
}

// roundTrip hands the response to run, and keeps the backend's count until its body is closed.
// Its error is the one that Caddy neither retries nor counts.
func (t *errand) roundTrip(r *http.Request) (*http.Response, error) {
	if !t.selected {
		return nil, context.Canceled
	}
	var o outcome
	o.response, o.err = t.proxy.inner.RoundTrip(r)
	o.result = resultOf(r, o, false)
	if o.err != nil {
		t.deliver(o)
		return nil, context.Canceled
	}
	body := o.response.Body
	o.response.Body = errandBody{body, t.end}
	t.deliver(o)
	<-r.Context().Done()
	_ = body.Close()
	return nil, context.Canceled
}

type errandBody struct {
	io.Reader
	end context.CancelFunc
}

func (b errandBody) Close() error {
	b.end()
	return nil
}

// discard closes the response, if there is one.
func (o outcome) discard() {
	if o.response != nil {
		_ = o.response.Body.Close()
	}
}

// status is 0 without a response.
func (o outcome) status() int {
	if o.response == nil {
		return 0
	}
	return o.response.StatusCode
}

// errandPatience is how long a backend may keep an errand waiting, for its response or for taking more of its body.
const errandPatience = 30 * time.Second

// sparePatience is how long it may take over a response that the client can do without, or get from another.
const sparePatience = 5 * time.Second

// askOthers sends the request to one backend after another, and returns the first response that will do, or nil.
func (e *exchange) askOthers(upstreams []backend.Upstream, willDo func(*http.Response) bool) *http.Response {
	for _, upstream := range upstreams {
		t, began := e.newErrand(e.Context, upstream), time.Now()
		watchdog := time.AfterFunc(sparePatience, t.end)
		o := t.run()
		inTime := watchdog.Stop()
		e.Pool.ReportErrand(upstream, o.result, began)
		if o.err == nil && inTime && willDo(o.response) {
			return o.response
		}
		o.discard()
	}
	return nil
}

// ownResponse is one that the ring gives in a backend's place.
func ownResponse(status int, contentType, text string) *http.Response {
	return &http.Response{
		StatusCode: status, Status: strconv.Itoa(status) + " " + http.StatusText(status), Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1,
		Header: http.Header{"Content-Type": {contentType}}, ContentLength: int64(len(text)), Body: io.NopCloser(strings.NewReader(text)),
	}
}

const plainText = "text/plain; charset=utf-8"
