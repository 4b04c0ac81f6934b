package proxy

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// Subrequest is a request that the ring sends to a backend of its own choosing, beside a client's.
// It gets that backend's header_up and TLS, and is no failure for passive checks.
type Subrequest struct {
	// Request begins as a copy of the client's with no body. The caller may edit it before Run.
	Request *http.Request
	// HasOwnURI is to be set if the caller changes the method or the URL.
	HasOwnURI bool
	// Cancel ends the subrequest, and so does closing its response's body.
	Cancel context.CancelFunc

	carrier Carrier
	// watched is the backend whose silence would be cause for a probe, or nil.
	watched    *backend.Backend
	isForAsset bool
}

// NewSubrequest prepares one that lasts no longer than ctx. With counted, it is load on the upstream while it lasts.
// It reads the request's variables, and so is for the request's own goroutine.
func (e *Exchange) NewSubrequest(ctx context.Context, upstream backend.Upstream, counted bool) *Subrequest {
	ctx, cancel := context.WithCancel(ctx)
	s := &Subrequest{Request: e.BareRequest(ctx), Cancel: cancel, carrier: e.Host.NewCarrier(ctx, upstream, counted)}
	if counted && e.Pool != nil && e.Pool.Probes != nil {
		if member, isListed := e.Pool.Table.MemberAt(upstream.String()); isListed {
			s.watched = e.Pool.Backends[member]
			s.isForAsset = e.IsForAsset()
		}
	}
	return s
}

// Clone returns a further subrequest to the same backend, which ends by itself or with this one.
// It is for a subrequest without a body that is never run, and any goroutine may call it.
func (s *Subrequest) Clone() *Subrequest {
	ctx, cancel := context.WithCancel(s.Request.Context())
	clone := *s
	clone.Request = s.Request.Clone(ctx)
	clone.Cancel = cancel
	return &clone
}

// Resender is a reverse proxy, as far as it can send a copy of a request after that request has ended.
type Resender interface {
	// Name is the same for reverse proxies that treat a request alike, also in different configs.
	Name() string
	// SaveOrigin takes the context of a client's request, and is for that request's own goroutine.
	SaveOrigin(ctx context.Context) Origin
	// NewLateCarrier prepares a subrequest to a dial address. The origin may have been saved by another Resender.
	NewLateCarrier(origin Origin, address string) Carrier
}

// Origin is what a reverse proxy knows of a client's request, beside the request itself. It keeps no config alive.
type Origin struct {
	Placeholders, Vars map[string]any
	// Original has the method and the URI from before any rewrite.
	Original any
}

// NewLateSubrequest prepares a copy of a request that may have ended. bare is from BareRequest. It is no load on the backend.
func NewLateSubrequest(through Resender, bare *http.Request, origin Origin, address string) *Subrequest {
	ctx, cancel := context.WithCancel(context.Background())
	return &Subrequest{Request: bare.Clone(ctx), Cancel: cancel, carrier: through.NewLateCarrier(origin, address)}
}

// BareRequest returns a copy of the client's request with no body, and without the edits of header_up.
func (e *Exchange) BareRequest(ctx context.Context) *http.Request {
	bare := *e.HTTP
	bare.Header = e.Header
	bare.Host = e.HostHeader
	bare.Body = nil
	bare.ContentLength = 0
	bare.TransferEncoding = nil
	// The trailers must not even be copied, since whoever reads the body to its end writes them.
	bare.Trailer = nil
	request := bare.Clone(ctx)
	request.URL.Scheme = ""
	request.URL.Host = ""
	return request
}

// Run sends the subrequest, on any goroutine. The caller closes the response's body, if there is one.
func (s *Subrequest) Run() Outcome {
	if s.watched != nil {
		s.watched.NoteRequest(s.isForAsset, time.Now())
	}
	o := s.carrier(s.Request, s.HasOwnURI)
	if s.watched != nil && o.Err == nil {
		// A cache may take a purge whatever has become of the app behind it, so this ends no verdict.
		s.watched.NoteResponse(s.isForAsset, false)
	}
	o.classify(o.Blameless && !o.Unsent || s.Request.Context().Err() != nil)
	if o.Err != nil {
		s.Cancel()
		return o
	}
	o.Response.Body = cancellingBody{o.Response.Body, s.Cancel}
	return o
}

type cancellingBody struct {
	io.Reader
	cancel context.CancelFunc
}

func (b cancellingBody) Close() error {
	b.cancel()
	return nil
}

// SpareTimeout is how long a backend may take over a response that the client can do without, or get from another.
const SpareTimeout = 5 * time.Second

// AskOthers is for a Rescuer. It sends the request to one backend after another, and returns the first response that will do, or nil.
func (e *Exchange) AskOthers(upstreams []backend.Upstream, counted bool, willDo func(*http.Response) bool) *http.Response {
	for _, upstream := range upstreams {
		timeout := SpareTimeout
		if !e.rare.rescueBy.IsZero() {
			timeout = min(timeout, time.Until(e.rare.rescueBy))
		}
		subrequest := e.NewSubrequest(e.Context, upstream, counted)
		began := time.Now()
		watchdog := time.AfterFunc(timeout, subrequest.Cancel)
		o := subrequest.Run()
		inTime := watchdog.Stop()
		e.Pool.ReportSubrequest(upstream, o.Blame(), began)
		if o.Err == nil && inTime && willDo(o.Response) {
			return o.Response
		}
		o.Discard()
	}
	return nil
}
