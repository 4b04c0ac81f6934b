package proxy

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// accept takes a backend's response as the end of the request's tries. It returns that, or a better one that a rescuer has found.
func (e *Exchange) accept(last *Exchange, response *http.Response, sentAt time.Time) *http.Response {
	if e.Body != nil {
		e.Body.Keep(0)
	}
	for each := range e.Rings {
		each.Accept(response.StatusCode)
	}
	if len(last.hooks.Rescuers) > 0 && e.Ring.LatencyLimit > 0 {
		// The time that other backends take must not count as the latency of this one.
		last.editRare().rescueBy = sentAt.Add(e.Ring.LatencyLimit * 9 / 10)
	}
	for _, rescuer := range last.hooks.Rescuers {
		if better := rescuer.Rescue(response); better != nil {
			_ = response.Body.Close()
			return better
		}
	}
	return response
}

// deliver shows the final response to the observers, and has the try last until its body ends.
// hasChosen is set in the exchange that has chosen the backend.
func (e *Exchange) deliver(response *http.Response, borrowed, hasChosen bool) {
	if borrowed {
		e.editRare().borrowed = true
	}
	try := e.Try
	if e.Stream {
		e.editRare().connection = response.Body
	}
	for _, observer := range e.hooks.Observers {
		observer.Observe(response)
	}
	// If a backend issues the cookie that the ring hashes, the user's next request goes astray.
	if !e.Ring.Revision.KeepsKeys && e.Ring.Keys.IssuesKey(response.Header, e.KeyText()) {
		e.Ring.Revision.Note(cluster.UnpinnedCookie)
	}
	upgraded := response.StatusCode == http.StatusSwitchingProtocols
	// Caddy leaves a body open if an upgrade fails, or if a handler under handle_response aborts.
	if upgraded || e.Ring.MayAbandonResponses {
		context.AfterFunc(e.Context, try.End)
	}
	if e.Stream && hasChosen {
		forget := e.Ring.Revision.WatchSocket(try, upgraded && e.Ring.KeepsSockets, e.CloseStream)
		context.AfterFunc(e.Context, forget)
	}
	if !upgraded {
		try.Timer().Pause()
		e.response = responseBody{ReadCloser: response.Body, try: try}
		response.Body = &e.response
	}
}

// KeyText returns the request's key, or "" if it has none.
func (e *Exchange) KeyText() string {
	if e.Keyless {
		return ""
	}
	return e.Key.Text()
}

// HasOwnResponse reports whether the client gets the response of the try's own backend.
func (e *Exchange) HasOwnResponse() bool { return e.Progress == route.Accepted && !e.rare.borrowed }

// CloseStream closes the backend's side of a request that is a stream and has its response. Any goroutine may call it.
func (e *Exchange) CloseStream() { _ = e.rare.connection.Close() }

// responseBody ends its try when it ends.
type responseBody struct {
	io.ReadCloser
	try *route.Try
}

func (b *responseBody) Read(p []byte) (int, error) {
	timer := b.try.Timer()
	timer.Resume()
	n, err := b.ReadCloser.Read(p)
	timer.Pause()
	if n > 0 {
		b.try.NoteProgress(time.Time{})
	}
	if err != nil {
		b.try.End()
	}
	return n, err
}

func (b *responseBody) Close() error {
	b.try.End()
	return b.ReadCloser.Close()
}
