package consistentring

import (
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
)

// roundTrip also carries health checks, and tries that another policy has routed.
func (p *proxy) roundTrip(r *http.Request) (*http.Response, error) {
	first := latestExchange(r.Context())
	if first == nil || first.policy.proxy != p || first.sent || first.Upstream == nil {
		return p.inner.RoundTrip(r)
	}
	for e := range first.rings {
		e.sent, e.responded = true, false
		e.Begin(!e.delegated)
	}
	response, err := p.inner.RoundTrip(r)
	result := resultOf(r, response, err)
	for e := range first.rings {
		if err == nil {
			e.Finish(result, response.StatusCode)
			e.take(response)
			continue
		}
		e.Finish(result, 0)
		if e.policy.holdsWithoutRetries && e.Outcome == balance.Pinned && result != backend.ClientsFault {
			e.policy.revision.Note(cluster.NoRetries)
		}
	}
	return response, err
}

func resultOf(r *http.Request, response *http.Response, err error) backend.Result {
	switch {
	case err == nil && response.StatusCode >= http.StatusInternalServerError:
		return backend.Erred
	case err == nil:
		return backend.Answered
	case r.Context().Err() != nil:
		return backend.ClientsFault
	}
	if _, refused := errors.AsType[reverseproxy.DialError](err); refused {
		return backend.Refused
	}
	return backend.Cut
}

// take is called with the response that ends a try. The try lasts until the response's body ends.
func (e *exchange) take(response *http.Response) {
	e.responded = true
	e.response = responseBody{exchange: e, backends: response.Body}
	if e.Learns() {
		e.CloseOnMove(e.streamCloser())
		e.setCookie(response)
		e.learnFrom(response)
	}
	upgraded := response.StatusCode == http.StatusSwitchingProtocols
	// Caddy leaves a body open if an upgrade fails, or if a handler under handle_response aborts.
	if upgraded || len(e.policy.proxy.HandleResponse) > 0 {
		context.AfterFunc(e.Context, e.End)
	}
	if !upgraded {
		e.Timer().Pause()
		e.response.ReadCloser, response.Body = response.Body, &e.response
	}
}

// streamCloser returns nil unless the request is a stream.
func (e *exchange) streamCloser() func() {
	if !e.Stream {
		return nil
	}
	stream := e.response.backends
	return func() { _ = stream.Close() }
}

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
		b.begun = true
		b.exchange.BodyBegun()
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
