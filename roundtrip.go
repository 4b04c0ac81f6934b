package consistentring

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// roundTrip also carries health checks, and tries that another policy has routed.
func (p *proxy) roundTrip(r *http.Request) (*http.Response, error) {
	vars, _ := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	if t, is := vars[errandVar].(*errand); is {
		return t.roundTrip(r)
	}
	first, _ := vars[exchangeVar].(*exchange)
	if first == nil || first.policy.proxy != p || first.sent || first.Upstream == nil && first.respond == nil {
		response, err := p.inner.RoundTrip(r)
		return response, p.final(err)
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
	for e := range first.rings {
		e.Begin(!e.delegated)
	}
	for {
		o := p.send(first, last, r)
		step := route.Done
		if o.result != backend.Answered {
			step = last.Next(p.optionsAfter(first, o))
		}
		if step != route.Again {
			first.goesElsewhere = step == route.Elsewhere
			return conclude(first, o)
		}
	}
}

// outcome is how one sending of a request has ended.
type outcome struct {
	response *http.Response
	err      error
	result   backend.Result
	// rejected is set if lb_retry_match matches the response.
	rejected bool
}

// send names the result once, for all rings that have had a part in the try.
func (p *proxy) send(first, last *exchange, r *http.Request) (o outcome) {
	began := time.Now()
	if first.fills {
		defer first.Pool.BeginFill()()
	}
	if last.readsCopy() {
		o.response, o.err = p.readCopy(last, last.withBody(r)) //nolint:bodyclose // conclude hands it on or closes it.
	} else {
		o.response, o.err = p.inner.RoundTrip(last.withBody(r)) //nolint:bodyclose // The same.
	}
	if o.err == nil && last.Call.Repeatable {
		o.response, o.err = awaitFirstByte(o.response) //nolint:bodyclose // It is the same response.
	}
	o.rejected = o.err == nil && p.matched && p.rejects(r, o.response, time.Since(began))
	o.result = resultOf(r, o, o.err != nil && last.body.Broken())
	for e := range first.rings {
		e.Report(o.result, began)
	}
	return o
}

func resultOf(r *http.Request, o outcome, brokenBody bool) backend.Result {
	switch status := o.status(); {
	case o.rejected, status >= http.StatusBadGateway && status <= http.StatusGatewayTimeout:
		return backend.Unserved
	case status >= http.StatusInternalServerError:
		return backend.Erred
	case o.err == nil:
		return backend.Answered
	case r.Context().Err() != nil || brokenBody:
		return backend.ClientsFault
	case errors.As(o.err, new(reverseproxy.DialError)):
		return backend.Refused
	}
	return backend.Cut
}

func (p *proxy) optionsAfter(e *exchange, o outcome) route.Options {
	timeout, isNetwork := errors.AsType[net.Error](o.err)
	return route.Options{
		Repeatable:   (e.IsGet || e.readsCopy() || e.Call.Repeatable || o.result == backend.Refused) && e.body.Whole(),
		Retry:        p.canRetry(e),
		HasReplica:   e.readsCopy() && o.result == backend.Cut,
		CaddyRetries: !p.own,
		HandBack:     p.LoadBalancing.TryDuration > 0,
		TimedOut:     isNetwork && timeout.Timeout(),
	}
}

// conclude gives Caddy what the client is to get, or what makes Caddy route the request again.
func conclude(first *exchange, o outcome) (*http.Response, error) {
	if o.err == nil && first.setAside != nil {
		_ = first.setAside.Body.Close()
		first.setAside = nil
	}
	if o.err == nil && !o.rejected && !first.goesElsewhere {
		return accept(first, o.response), nil
	}
	for e := range first.rings {
		e.Fail()
	}
	switch {
	case o.rejected:
		return o.response, nil
	case o.err == nil:
		first.setAside, first.setAsideNow = o.response, true
		headOnly := *o.response
		headOnly.Body = http.NoBody
		return &headOnly, nil
	case first.Context.Err() != nil:
		// Any other error would count as a passive failure.
		return nil, context.Canceled
	case first.goesElsewhere:
		return nil, o.err
	case first.setAside != nil:
		return first.setAside, nil
	}
	first.giveUpBody()
	err := first.policy.proxy.final(o.err)
	if o.result == backend.Refused && first.NeedsOwnServers() {
		return nil, caddyhttp.Error(http.StatusServiceUnavailable, fmt.Errorf("all servers with the model are away: %w", err))
	}
	return nil, err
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
	if borrowed == nil {
		borrowed = last.excuseMissingModel(response)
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
