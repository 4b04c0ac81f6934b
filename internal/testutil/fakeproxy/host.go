package fakeproxy

import (
	"context"
	"net/http"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// pass is a request's way through one ring. It is its exchange's proxy.Host.
type pass struct {
	proxy.Exchange
	ring *Ring
	call *Call
	// inner is the pass through the fallback ring, or nil.
	inner *pass
}

func (r *Ring) newPass(call *Call, request *http.Request, outer *proxy.Exchange) *pass {
	r.Revision.Ready()
	p := &pass{ring: r, call: call}
	p.Init(&r.Ring, p, request, call.writer, outer)
	return p
}

// loop makes tries until the client has a response or an error. It does not wait for a backend to become available.
func (p *pass) loop() proxy.Outcome {
	for {
		if upstream, reply := p.Route(nil); upstream == nil && reply == nil {
			return p.GiveUp()
		}
		o, step := p.Send(p.HTTP)
		if o.Rejected {
			o.Discard()
			o = proxy.Outcome{Err: proxy.RejectedError(o.Status())}
		}
		if step.To == route.Done {
			return o
		}
		p.call.releaseLoad()
		if !p.Retry() {
			return p.GiveUp()
		}
	}
}

// View implements proxy.Host.
func (p *pass) View() *cluster.View {
	if p.Ring.Revision.Static != nil {
		return p.Ring.Revision.Listed()
	}
	// A client that hangs up cuts the lookup short.
	trusted := p.Context.Err() == nil
	return cluster.ViewOf(p.Ring.Revision, "", p.ring.backends, trusted)
}

// AskFallback implements proxy.Host.
func (p *pass) AskFallback(excluded []string) backend.Upstream {
	if p.inner == nil {
		p.inner = p.ring.Fallback.newPass(p.call, p.HTTP, &p.Exchange)
	} else if !p.inner.Retry() {
		return nil
	}
	upstream, _ := p.inner.Route(excluded)
	return upstream
}

// Transmit implements proxy.Host.
func (p *pass) Transmit(r *http.Request) proxy.Outcome {
	b := p.Upstream.(*Backend)
	p.call.Went = append(p.call.Went, b.Address)
	p.call.takeLoad(b)
	return b.serve(r)
}

// Rejects implements proxy.Host.
func (p *pass) Rejects(_ *http.Request, response *http.Response, _ time.Duration) bool {
	return response.StatusCode == p.ring.rejectedStatus
}

// RetryRule implements proxy.Host. Caddy retries a failed dial, a rejected response, and a GET that has got none.
func (*pass) RetryRule(r *http.Request, o proxy.Outcome) proxy.RetryRule {
	asked := o.Unsent || o.Rejected || o.Err != nil && r.Method == http.MethodGet
	return proxy.RetryRule{Possible: true, Asked: asked, Allowed: true}
}

// NewCarrier implements proxy.Host.
func (*pass) NewCarrier(_ context.Context, upstream backend.Upstream, counted bool) proxy.Carrier {
	b := upstream.(*Backend)
	return func(r *http.Request, _ bool) proxy.Outcome {
		if counted {
			b.Load.Add(1)
			context.AfterFunc(r.Context(), func() { b.Load.Add(-1) })
		}
		o := b.serve(r)
		if o.Err == nil {
			body := o.Response.Body
			context.AfterFunc(r.Context(), func() { _ = body.Close() })
		}
		return o
	}
}
