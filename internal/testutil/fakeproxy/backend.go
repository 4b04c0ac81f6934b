package fakeproxy

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

// ErrRefused is the error of a connection to a backend that refuses them.
var ErrRefused = errors.New("connection refused")

// backendHeader names the backend that has made a response.
const backendHeader = "Backend"

// Backend is a server in memory, together with what Caddy knows of it. By default it answers 200 with its address.
type Backend struct {
	Address string
	// Handler, if it is not nil, makes the responses. Set it while no request is running.
	Handler http.HandlerFunc

	// Refuses closes the port, and Drops loses the connection of each request.
	Refuses, Drops atomic.Bool
	// Status, if it is not 0, is that of every response.
	Status atomic.Int32

	// Sick, IsFull, Failures and Load are Caddy's view of the upstream.
	Sick, IsFull   atomic.Bool
	Failures, Load atomic.Int32

	// Requests counts those that have arrived, and OpenBodies the responses that nobody has closed.
	Requests, OpenBodies atomic.Int32
}

// Backends returns a new backend for each address.
func Backends(addresses ...string) (backends []*Backend) {
	for _, address := range addresses {
		backends = append(backends, &Backend{Address: address})
	}
	return backends
}

func (b *Backend) String() string { return b.Address }

// Healthy implements backend.Upstream.
func (b *Backend) Healthy() bool { return !b.Sick.Load() }

// Full implements backend.Upstream.
func (b *Backend) Full() bool { return b.IsFull.Load() }

// NumRequests implements backend.Upstream.
func (b *Backend) NumRequests() int { return int(b.Load.Load()) }

// Fails implements backend.Upstream.
func (b *Backend) Fails() int { return int(b.Failures.Load()) }

// EndWith has all further requests end with a result, which has to be one that is about the backend.
func (b *Backend) EndWith(result backend.Result) {
	b.Refuses.Store(result == backend.Refused)
	b.Drops.Store(result == backend.ConnectionLost)
	switch result {
	case backend.ServerError:
		b.Status.Store(http.StatusInternalServerError)
	case backend.GatewayError:
		b.Status.Store(http.StatusBadGateway)
	default:
		b.Status.Store(0)
	}
}

func (b *Backend) connect() (net.Conn, error) {
	if b.Refuses.Load() {
		return nil, ErrRefused
	}
	conn, _ := net.Pipe()
	return conn, nil
}

// serve is the transport and the server in one.
func (b *Backend) serve(r *http.Request) proxy.Outcome {
	if r.Body != nil {
		defer func() { _ = r.Body.Close() }()
	}
	if b.Refuses.Load() {
		return proxy.Outcome{Err: ErrRefused, Unsent: true}
	}
	b.Requests.Add(1)
	received, err := receive(r)
	if err != nil {
		return proxy.Outcome{Err: err}
	}
	if b.Drops.Load() {
		return proxy.Outcome{Err: io.EOF}
	}
	response := b.respond(received) //nolint:bodyclose // It is handed on.
	if err := r.Context().Err(); err != nil {
		return proxy.Outcome{Err: err}
	}
	b.OpenBodies.Add(1)
	response.Body = countedBody{response.Body, sync.OnceFunc(func() { b.OpenBodies.Add(-1) })}
	return proxy.Outcome{Response: response}
}

// receive reads a request's body to its end, and returns a copy of the request that has all of it.
func receive(r *http.Request) (*http.Request, error) {
	received := *r
	received.Body = http.NoBody
	if r.Body == nil {
		return &received, nil
	}
	content, err := io.ReadAll(r.Body)
	received.Body = io.NopCloser(bytes.NewReader(content))
	return &received, err
}

func (b *Backend) respond(r *http.Request) *http.Response {
	w := httptest.NewRecorder()
	w.Header().Set(backendHeader, b.Address)
	switch status := int(b.Status.Load()); {
	case status != 0:
		w.WriteHeader(status)
		_, _ = w.WriteString(b.Address)
	case b.Handler != nil:
		b.Handler(w, r)
	default:
		_, _ = w.WriteString(b.Address)
	}
	return w.Result()
}

type countedBody struct {
	io.Reader
	onClose func()
}

func (c countedBody) Close() error {
	c.onClose()
	return nil
}
