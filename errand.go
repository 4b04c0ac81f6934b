package consistentring

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// errand is a request that the ring sends to a backend of its own choosing, beside a client's. It goes through a
// copy of the proxy, so that it gets that backend's header_up, TLS and counts. It is no failure for passive checks.
type errand struct {
	passedOn
	upstream *reverseproxy.Upstream
	// request is as it goes to the backend, but for header_up.
	request *http.Request
	proxy   *proxy
	// values has the client's placeholders, and vars the variables that the proxy reads. Both are any, as in Caddy.
	values, vars map[string]any
	// hasOwnURI is set unless it is a copy of the client's request.
	hasOwnURI bool
	// send is the transport.
	send     func(*http.Request) outcome
	outcomes chan outcome
	// end is called once the response is no longer needed.
	end context.CancelFunc
}

// newErrand returns a copy of the exchange's request with no body, which the caller may edit before run.
// It lasts no longer than ctx. It reads the request's variables, and so is for the request's own goroutine.
func (e *exchange) newErrand(ctx context.Context, upstream backend.Upstream) *errand {
	p := e.policy.proxy
	target, _ := upstream.(*reverseproxy.Upstream)
	t := &errand{passedOn: passedOn{p.inner}, upstream: target, proxy: p, send: p.send, outcomes: make(chan outcome, 1)}
	ctx, t.end = context.WithCancel(ctx)
	// The trailers must not even be copied, since whoever reads the body to its end writes them.
	bare := *e.request
	bare.Header, bare.Host, bare.Body, bare.ContentLength, bare.TransferEncoding, bare.Trailer = e.header, e.host, nil, 0, nil, nil
	t.request = bare.Clone(ctx)
	t.request.URL.Scheme, t.request.URL.Host = "", ""

	t.values, t.vars = map[string]any{}, map[string]any{}
	for _, name := range p.placeholders {
		if value, known := replacerOf(ctx).Get(name); known {
			t.values[name] = value
		}
	}
	for _, name := range [...]string{caddyhttp.ClientIPVarKey, caddyhttp.TrustedProxyVarKey} {
		t.vars[name] = caddyhttp.GetVar(ctx, name)
	}
	return t
}

var aboutURI = regexp.MustCompile(`^http\.(request\.(orig_)?(uri|method)|matchers\.file\.)`)

// carrier returns the request that takes the errand through the proxy, with a replacer and variables of its own.
func (t *errand) carrier() *http.Request {
	clients := t.request.Context()
	repl := caddy.NewReplacer()
	// This comes before the provider that Caddy adds, which would read a request that the proxy has already edited.
	repl.Map(func(name string) (any, bool) {
		value, known := t.values[name]
		return value, known && (!t.hasOwnURI || !aboutURI.MatchString(name))
	})
	server, _ := clients.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	carrier := t.request.Clone(clients)
	carrier.Body, carrier.ContentLength = nil, 0
	carrier = caddyhttp.PrepareRequest(carrier, repl, discardedResponse{}, server)
	for name, value := range t.vars {
		caddyhttp.SetVar(carrier.Context(), name, value)
	}
	if t.hasOwnURI {
		return carrier
	}
	// FastCGI takes the URI from there.
	return carrier.WithContext(context.WithValue(carrier.Context(), caddyhttp.OriginalRequestCtxKey, clients.Value(caddyhttp.OriginalRequestCtxKey)))
}

// run sends the errand. The caller closes the response's body, if there is one.
func (t *errand) run() outcome {
	if t.upstream == nil {
		t.end()
		return outcome{err: errors.New("the upstream is not in the pool"), result: backend.Refused}
	}
	go t.serve()
	return <-t.outcomes
}

func (t *errand) serve() {
	defer t.end()
	defer func() {
		// No server is above this goroutine, so a panic would end the process.
		if cause := recover(); cause != nil {
			t.proxy.log.Error("panic in a request of the ring's own", zap.Any("error", cause), zap.Stack("stack"))
			t.deliver(outcome{err: fmt.Errorf("panic: %v", cause), result: backend.ClientsFault})
		}
	}()
	handler := *t.proxy.Handler
	handler.Rewrite, handler.DynamicUpstreams = nil, nil
	handler.LoadBalancing, handler.Transport = &reverseproxy.LoadBalancing{SelectionPolicy: t}, t
	err := handler.ServeHTTP(discardedResponse{}, t.carrier(), nil)
	t.deliver(outcome{err: cmp.Or(err, context.Canceled), result: backend.ClientsFault})
}

// deliver drops any outcome but the first.
func (t *errand) deliver(o outcome) {
	select {
	case t.outcomes <- o:
	default:
	}
}

// Select implements reverseproxy.Selector. It undoes what the proxy has done to the request a second time.
func (t *errand) Select(_ reverseproxy.UpstreamPool, r *http.Request, _ http.ResponseWriter) *reverseproxy.Upstream {
	r.Body, r.ContentLength = t.request.Body, t.request.ContentLength
	// Caddy has kept this map, to apply header_up to.
	clear(r.Header)
	maps.Copy(r.Header, t.request.Header)
	return t.upstream
}

// RoundTrip hands the response to run, and keeps the backend's count until its body is closed.
// Its error is the one that Caddy neither retries nor counts.
func (t *errand) RoundTrip(r *http.Request) (*http.Response, error) {
	o := t.send(r)
	o.result = resultOf(r, o, false)
	o.result = t.proxy.blame(o)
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

// countOnUpstream has Caddy count one more request in flight on the try's upstream, for which a stand-in takes the failures.
// Only a request can do that, so an errand waits in the transport until release is called.
func (e *exchange) countOnUpstream() (release func()) {
	t := e.newErrand(e.Context, e.Upstream)
	t.send = func(*http.Request) outcome { return outcome{response: blankResponse()} } //nolint:bodyclose // It has none.
	return t.run().discard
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

// spareTime returns how long another backend may take. That time must not count as the latency of the one that has responded.
func (e *exchange) spareTime() time.Duration {
	limit := e.policy.proxy.latencyLimit()
	if limit == 0 {
		return sparePatience
	}
	first := latestExchange(e.Context)
	return min(sparePatience, limit*9/10-time.Since(first.sentAt))
}

// askOthers sends the request to one backend after another, and returns the first response that will do, or nil.
func (e *exchange) askOthers(upstreams []backend.Upstream, willDo func(*http.Response) bool) *http.Response {
	for _, upstream := range upstreams {
		t, began := e.newErrand(e.Context, upstream), time.Now()
		watchdog := time.AfterFunc(e.spareTime(), t.end)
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
