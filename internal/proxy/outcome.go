package proxy

import (
	"errors"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// Outcome is how one sending of a request has ended: with a response or with an error.
type Outcome struct {
	Response *http.Response
	Err      error
	// ForClient, if it is not nil, takes the place of Err if no other try follows.
	ForClient error
	// Unsent is set if no byte of the request was written, because the dial or the handshake has failed.
	Unsent bool
	// MetClosedConnection is set if the backend had closed a kept connection before the request was written to it.
	MetClosedConnection bool
	// Blameless is set if the client has chosen what has failed, as with the name in a handshake.
	Blameless bool
	// IsOwn is set for an error that only the ring has found, where Caddy's own policy would have passed a response on, or waited.
	IsOwn bool
	// TimedOut is set if the error is that of a timeout.
	TimedOut bool
	// Rejected is set if lb_retry_match rejects the response.
	Rejected bool
	// Result sorts the outcome by what it proves.
	Result backend.Result
}

// IsTimeout reports whether an error is, or wraps, that of a timeout.
func IsTimeout(err error) bool {
	network, is := errors.AsType[net.Error](err)
	return is && network.Timeout()
}

// classify sets the result. clientFailed is set if the client has gone, or its body could not be read.
func (o *Outcome) classify(clientFailed bool) {
	switch {
	case o.Rejected:
		o.Result = backend.GatewayError
	case o.Err == nil:
		o.Result = backend.ResultOfResponse(o.Response)
	case clientFailed:
		o.Result = backend.ClientsFault
	case !o.Unsent:
		o.Result = backend.ConnectionLost
	case backend.IsShortage(o.Err):
		o.Result = backend.ProxysFault
	default:
		o.Result = backend.Refused
	}
}

// Blame returns what the outcome says about the backend.
func (o *Outcome) Blame() backend.Result {
	if o.Blameless {
		return backend.ClientsFault
	}
	return o.Result
}

// Status returns that of the response, or 0 without one.
func (o *Outcome) Status() int {
	if o.Response == nil {
		return 0
	}
	return o.Response.StatusCode
}

// Discard closes the response, if there is one.
func (o *Outcome) Discard() {
	if o.Response != nil {
		_ = o.Response.Body.Close()
	}
}

// TextResponse returns a response that the ring gives in a backend's place.
func TextResponse(status int, text string) *http.Response {
	return &http.Response{
		StatusCode:    status,
		Status:        strconv.Itoa(status) + " " + http.StatusText(status),
		Proto:         "HTTP/1.1",
		ProtoMajor:    1,
		ProtoMinor:    1,
		Header:        http.Header{"Content-Type": {"text/plain; charset=utf-8"}},
		ContentLength: int64(len(text)),
		Body:          io.NopCloser(strings.NewReader(text)),
	}
}
