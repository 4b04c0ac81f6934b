package fakeproxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

// KeyHeader has the key of a request, unless the config names other sources.
const KeyHeader = "X-Key"

// Ring is a reverse proxy with a ring, in one config.
type Ring struct {
	proxy.Ring
	// Fallback is nil unless the config has one.
	Fallback *Ring

	backends       []*Backend
	rejectedStatus int
}

// Backend returns the one with an address.
func (r *Ring) Backend(address string) *Backend {
	return r.backends[slices.IndexFunc(r.backends, func(b *Backend) bool { return b.Address == address })]
}

// SetAnswer changes what a dynamic source answers. The ring learns of it with the next request.
func (r *Ring) SetAnswer(backends ...*Backend) { r.backends = backends }

// Discover is SetAnswer, and has the ring learn of it at once.
func (r *Ring) Discover(backends ...*Backend) {
	r.SetAnswer(backends...)
	cluster.ViewOf(r.Revision, "", backends, true).Release()
}

// NewRequest returns a request as Caddy's server would make it. The key and the body may be "".
func NewRequest(ctx context.Context, method, path, key, body string) *http.Request {
	r := httptest.NewRequestWithContext(ctx, method, path, strings.NewReader(body))
	r = caddyhttp.PrepareRequest(r, caddy.NewReplacer(), nil, new(caddyhttp.Server))
	if body == "" {
		r.Body = nil
	}
	if key != "" {
		r.Header.Set(KeyHeader, key)
	}
	return r
}

// Get returns a GET with a key, which may be "".
func Get(key string) *http.Request {
	return NewRequest(context.Background(), http.MethodGet, "/", key, "")
}

// Call is one request, and what became of it.
type Call struct {
	// Exchange is that of the outermost ring.
	Exchange *proxy.Exchange
	// Went has the address of each try, and From that of the backend whose response the client has got, or "".
	Went []string
	From string
	// Status is that of the response, or the one that Caddy would answer Err with.
	Status int
	Err    error
	Header http.Header
	// Body is set by Finish.
	Body string

	writer http.ResponseWriter
	body   io.ReadCloser
	cancel context.CancelFunc
	// loaded is the backend that the request is counted on, or nil.
	loaded *Backend
}

// NewExchange reads a request and does not route it, for a test that takes the further steps itself.
func (r *Ring) NewExchange(request *http.Request) *proxy.Exchange {
	return &r.newPass(&Call{writer: httptest.NewRecorder()}, request, nil).Exchange
}

// Open sends a request, and returns once it has the head of its response or an error. The caller calls Finish.
func (r *Ring) Open(request *http.Request) *Call {
	ctx, cancel := context.WithCancel(request.Context())
	c := &Call{writer: httptest.NewRecorder(), cancel: cancel}
	p := r.newPass(c, request.WithContext(ctx), nil)
	c.Exchange = &p.Exchange
	o := p.loop()
	c.Header = c.writer.Header()
	c.Err = o.Err
	if o.Err != nil {
		c.Status = statusOf(o.Err)
		return c
	}
	for field, lines := range o.Response.Header {
		c.Header[field] = append(c.Header[field], lines...)
	}
	c.Status = o.Status()
	c.From = c.Header.Get(backendHeader)
	c.body = o.Response.Body
	return c
}

func statusOf(err error) int {
	if handlerError, is := errors.AsType[caddyhttp.HandlerError](err); is {
		return handlerError.StatusCode
	}
	return http.StatusBadGateway
}

// Finish reads the response, and ends the request.
func (c *Call) Finish() {
	if c.body != nil {
		content, err := io.ReadAll(c.body)
		c.Body = string(content)
		c.Err = errors.Join(err, c.body.Close())
	}
	c.releaseLoad()
	c.cancel()
}

func (c *Call) takeLoad(b *Backend) {
	b.Load.Add(1)
	c.loaded = b
}

func (c *Call) releaseLoad() {
	if c.loaded != nil {
		c.loaded.Load.Add(-1)
		c.loaded = nil
	}
}

// Do sends a request, and reads its response.
func (r *Ring) Do(request *http.Request) *Call {
	c := r.Open(request)
	c.Finish()
	return c
}

// Send sends a GET with a key. It returns the address of the backend that has responded, or "".
func (r *Ring) Send(key string) string { return r.Do(Get(key)).From }

// Place sends the same 60 keys at each call, and returns where each has gone.
func (r *Ring) Place() (addresses []string) {
	for i := range 60 {
		addresses = append(addresses, r.Send(fmt.Sprint("user-", i)))
	}
	return addresses
}

// resender is a ring's proxy.Resender.
type resender struct{ ring *Ring }

func (*resender) Name() string { return "" }

func (*resender) SaveOrigin(context.Context) proxy.Origin { return proxy.Origin{} }

func (r *resender) NewLateCarrier(_ proxy.Origin, address string) proxy.Carrier {
	return new(pass).NewCarrier(context.Background(), r.ring.Backend(address), false)
}
