package consistentring

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// roundTrip also carries health checks, and tries that another policy has routed.
func (p *proxy) roundTrip(r *http.Request) (*http.Response, error) {
	first := p.routed(r)
	if first == nil || first.sent || first.Upstream == nil && first.respond == nil && !first.isOver {
		return p.passOn(first, r)
	}
	first.goesOn = false
	if first.isOver {
		first.sent = true
		return first.lastResult()
	}
	// The innermost ring has chosen the backend, and so decides what follows.
	var last *exchange
	for last = range first.rings {
		last.sent, last.responded = true, false
		if last.respond != nil {
			return last.respond(), nil //nolint:bodyclose // Caddy closes it.
		}
		if !last.isKept() {
			return nil, context.Canceled
		}
	}
	return p.try(first, last, r)
}

// passOn sends a request that no ring has routed. earlier is the exchange of an earlier try, or nil.
func (p *proxy) passOn(earlier *exchange, r *http.Request) (*http.Response, error) {
	if earlier != nil {
		earlier.isStale = true
	}
	began := time.Now()
	response, err := p.inner.RoundTrip(r)
	if !p.ownsLoop {
		return response, err
	}
	// The operator has asked for no retries, so Caddy must not use those that the ring has given it.
	if err == nil && replacerOf(r.Context()) != nil && p.rejects(r, response, time.Since(began)) {
		markRejected(response)
	}
	return response, final(err)
}

// try sends the request once. It ends the try, also after a panic, unless the response's body is to do that.
func (p *proxy) try(first, last *exchange, r *http.Request) (*http.Response, error) {
	accepted := false
	defer func() {
		for e := range first.rings {
			if !accepted {
				e.Fail()
			}
		}
	}()
	for e := range first.rings {
		e.Begin(!e.delegated)
	}
	if first.usesStandIn {
		first.UntilEnd(first.countOnUpstream())
	}
	o := p.sendOnce(first, last, r)
	first.step = route.Step{}
	if o.result != backend.Answered || o.status() == http.StatusTooManyRequests && last.Call.Repeatable {
		first.step = last.Next(p.describe(first, last, r, o))
	}
	first.goesOn = first.step.To != route.Done
	if o.err == nil {
		first.dropSetAside()
	}
	if o.err == nil && !o.rejected && !first.goesOn {
		if excuse := last.excuseMissingModel(o.response); excuse != nil && p.loopHasRoom(first) {
			// It takes a pass of its own, or unhealthy_status would count it against the server.
			first.setAside, first.isOver, first.goesOn, first.step.IsOwn = excuse, true, true, true
			return o.response, nil
		}
		response := accept(first, o.response)
		accepted = true
		return response, nil
	}
	return first.fail(last, o)
}

// outcome is how one sending of a request has ended.
type outcome struct {
	response *http.Response
	err      error
	result   backend.Result
	// rejected is set if lb_retry_match matches the response.
	rejected        bool
	failedHandshake bool
	// isOwn is set for an error that only the ring has found, where Caddy's own policy would have passed a response on, or waited.
	isOwn bool
}

// sendOnce names the result once, for all rings that have had a part in the try.
func (p *proxy) sendOnce(first, last *exchange, r *http.Request) (o outcome) {
	first.sentAt = time.Now()
	if first.fills {
		defer first.Pool.BeginFill()()
	}
	if last.readsCopy() {
		o = p.readCopy(last, last.withBody(r))
	} else {
		o = p.send(last.withBody(r))
	}
	// With unhealthy_latency, the wait for the first token would count against the server.
	if o.err == nil && last.Call.Repeatable && p.latencyLimit() == 0 {
		o.response, o.err = awaitFirstByte(o.response) //nolint:bodyclose // It is the same response.
		o.isOwn = o.err != nil
	}
	o.rejected = o.err == nil && p.rejects(r, o.response, time.Since(first.sentAt))
	o.result = resultOf(r, o, o.err != nil && last.body.Broken())
	if o.result == backend.ProxysFault {
		last.policy.revision.Note(cluster.Shortage)
	}
	for e := range first.rings {
		e.Report(p.blame(o), first.sentAt)
	}
	return o
}

// blame returns what an outcome says about the backend. A handshake for a name that the client has chosen says nothing.
func (p *proxy) blame(o outcome) backend.Result {
	if o.failedHandshake && p.namesByRequest {
		return backend.ClientsFault
	}
	return o.result
}

func resultOf(r *http.Request, o outcome, brokenBody bool) backend.Result {
	switch {
	case o.rejected:
		return backend.GatewayError
	case o.err == nil:
		return backend.ResultOfResponse(o.response)
	case r.Context().Err() != nil || brokenBody:
		return backend.ClientsFault
	case !o.failedHandshake && !isDialError(o.err):
		return backend.ConnectionLost
	case backend.IsShortage(o.err):
		return backend.ProxysFault
	}
	return backend.Refused
}

// describe says what the request, the operator and Caddy allow after a failure.
func (p *proxy) describe(first, last *exchange, r *http.Request, o outcome) route.Failure {
	f := route.Failure{
		Result:     o.result,
		Throttled:  o.result == backend.Answered,
		TimedOut:   isTimeout(o.err),
		HasReplica: last.readsCopy() && o.result == backend.ConnectionLost,
	}
	if last.Context.Err() != nil || !last.body.Whole() || !p.loopHasRoom(first) {
		return f
	}
	var asked bool
	switch {
	case o.err == nil:
		asked = o.rejected
	case isDialError(o.err):
		asked = true
	case p.match != nil || p.limits.AreWritten():
		asked = p.wouldRetryError(r)
	}
	f.CaddyRetries = asked && p.limits.AreWritten() && last.Budget.HasRetry()
	if o.result == backend.Refused || o.result == backend.ProxysFault {
		f.Repeatable = true
		return f
	}
	isSafe := last.IsGet || last.readsCopy() || last.Call.Repeatable
	f.Repeatable = isSafe && (p.match == nil || asked || o.err == nil && p.matches(r))
	return f
}

// isTimeout goes by the text for a failed dial, which cannot be unwrapped.
func isTimeout(err error) bool {
	if isDialError(err) {
		return strings.HasSuffix(err.Error(), "i/o timeout") || strings.HasSuffix(err.Error(), "timed out")
	}
	network, is := errors.AsType[net.Error](err)
	return is && network.Timeout()
}

// fail gives Caddy what ends a try that the client gets no response from.
func (e *exchange) fail(last *exchange, o outcome) (*http.Response, error) {
	p := e.policy.proxy
	switch {
	case o.rejected:
		e.lastError = errRejected(o.status())
	case o.err == nil:
		e.setAside = o.response
	case o.result == backend.Refused && last.NeedsOwnServers():
		e.lastError = caddyhttp.Error(http.StatusServiceUnavailable, fmt.Errorf("all servers with the model are away: %w", final(o.err)))
	default:
		e.lastError = final(o.err)
	}
	if o.rejected && !e.goesOn {
		e.giveUpBody()
		markRejected(o.response)
	}
	if o.rejected {
		e.countFailure()
		return o.response, nil
	}
	if !e.goesOn && o.isOwn && p.ownsLoop && p.loopHasRoom(e) {
		// The error takes a pass of its own, on a stand-in.
		e.isOver, e.goesOn, e.step.IsOwn = true, true, true
	}
	if !e.goesOn {
		return e.lastResult()
	}
	isSlow := p.latencyLimit() > 0 && time.Since(e.sentAt) >= p.latencyLimit()
	if (o.isOwn || e.step.To == route.Again && e.step.IsOwn) && p.ownsLoop && !isSlow {
		// The backend may yet serve the request, and has then not failed it.
		e.gaveBlank = true
		return blankResponse(), nil
	}
	e.countFailure()
	if o.err != nil {
		return nil, o.err
	}
	headOnly := *o.response
	headOnly.Body = http.NoBody
	return &headOnly, nil
}

// countFailure notes that Caddy has seen a try fail. Only a retry that the operator has asked for makes up for that.
func (e *exchange) countFailure() {
	if e.step.IsOwn && !e.usesStandIn {
		e.overdrawn++
	}
}

var errNoUpstream = errors.New("no upstreams available")

// lastResult returns what the client gets when no backend is left to try.
func (e *exchange) lastResult() (*http.Response, error) {
	if e.sentAt.IsZero() {
		// They describe the stand-in.
		replacerOf(e.Context).DeleteByPrefix(proxyPrefix + "upstream.")
	}
	if e.Context.Err() != nil {
		e.dropSetAside()
		// Any other error would count as a passive failure.
		return nil, context.Canceled
	}
	if e.setAside != nil {
		return e.setAside, nil
	}
	e.giveUpBody()
	if e.lastError != nil {
		return nil, e.lastError
	}
	return nil, caddyhttp.Error(http.StatusServiceUnavailable, errNoUpstream)
}

func (e *exchange) dropSetAside() {
	if e.setAside != nil {
		_ = e.setAside.Body.Close()
		e.setAside = nil
	}
}

// accept returns the response that the client gets. That may be another backend's, for a file that this one lacks.
func accept(first *exchange, response *http.Response) *http.Response {
	if first.body != nil {
		first.body.Keep(0)
	}
	var last *exchange
	for last = range first.rings {
		last.Accept(response.StatusCode)
	}
	borrowed := last.askOtherVersions(response)
	if borrowed == nil {
		borrowed = last.askReplicas(response)
	}
	if borrowed != nil {
		_ = response.Body.Close()
		response = borrowed
	}
	for e := range first.rings {
		e.take(response, borrowed != nil)
	}
	return response
}

// take is called with the response that ends a try. The try lasts until the response's body ends.
func (e *exchange) take(response *http.Response, borrowed bool) {
	e.responded = !borrowed
	e.response = responseBody{exchange: e, backends: response.Body}
	if e.Learns() && !e.Visits {
		e.CloseOnMove(e.streamCloser())
		e.setCookie(response)
	}
	if e.Learns() && !borrowed {
		e.learnFrom(response)
	}
	e.noticeIssuedKey(response)
	upgraded := response.StatusCode == http.StatusSwitchingProtocols
	// Caddy leaves a body open if an upgrade fails, or if a handler under handle_response aborts.
	if upgraded || len(e.policy.proxy.HandleResponse) > 0 {
		context.AfterFunc(e.Context, e.End)
	}
	if e.Stream && !e.delegated {
		context.AfterFunc(e.Context, e.policy.revision.WatchSocket(&e.Attempt, upgraded && e.policy.proxy.keepsSockets, e.closeResponse))
	}
	if !upgraded {
		e.Timer().Pause()
		e.response.ReadCloser, response.Body = response.Body, &e.response
	}
}

// streamCloser returns what a move of the request's key does to it. That is nil unless it is a stream.
func (e *exchange) streamCloser() func() {
	if !e.Stream {
		return nil
	}
	if e.Pool.MoveOnPageLoad {
		// The user's other pages keep their sockets.
		return func() {}
	}
	return e.closeResponse
}

func (e *exchange) closeResponse() { _ = e.response.backends.Close() }

// responseBody ends its try when it ends.
type responseBody struct {
	io.ReadCloser
	// backends is the body as the backend's transport gave it.
	backends io.Closer
	exchange *exchange
	begun    bool
}

func (b *responseBody) Read(p []byte) (int, error) {
	timer := b.exchange.Timer()
	timer.Resume()
	n, err := b.ReadCloser.Read(p)
	timer.Pause()
	if n > 0 && !b.begun {
		b.begun = b.exchange.SeesToken(p[:n])
	}
	if err != nil {
		b.exchange.End()
	}
	return n, err
}

func (b *responseBody) Close() error {
	b.exchange.End()
	return b.ReadCloser.Close()
}
