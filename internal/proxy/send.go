package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Send sends the present try. If the step is Done, the outcome is what the client gets. Otherwise it is the
// failure, whose response the exchange keeps unless that is rejected. It is called on the outermost exchange.
//
// This is the one place that ends a try which gives the client no response, also after a panic.
func (e *Exchange) Send(r *http.Request) (Outcome, route.Step) {
	// The innermost ring has chosen the backend, and so decides what follows.
	last := e.innermost()
	accepted := false
	defer func() {
		for each := range e.Rings {
			if !accepted {
				each.Fail()
			}
		}
	}()
	if reply := last.rare.reply; reply != nil {
		for each := range e.Rings {
			each.Progress = route.Sending
		}
		return Outcome{Response: reply.Make()}, route.Step{} //nolint:bodyclose // Caddy closes it.
	}
	for each := range e.Rings {
		if !each.Begin(each == last) {
			return Outcome{Err: context.Canceled}, route.Step{}
		}
	}

	began := time.Now()
	o := e.sendOnce(last, r, began)
	var step route.Step
	if o.Result != backend.Answered || o.Status() == http.StatusTooManyRequests && last.RetriesThrottled() {
		step = last.Next(e.describeFailure(last, r, o))
	}
	if o.Err == nil {
		e.dropSetAside()
	}
	if o.Err != nil || o.Rejected || step.To != route.Done {
		return e.fail(r, o, step)
	}

	response := e.accept(last, o.Response, began)
	if response != o.Response && response.StatusCode >= http.StatusInternalServerError && e.Host.RetryRule(r, o).Possible {
		e.editRare().setAside = response
		return o, e.finishInNextPass()
	}
	for each := range e.Rings {
		each.deliver(response, response != o.Response, each == last)
	}
	accepted = true
	return Outcome{Response: response}, step
}

// sendOnce names the result once, for all rings that have had a part in the try.
func (e *Exchange) sendOnce(last *Exchange, r *http.Request, began time.Time) Outcome {
	o := e.sendThrough(e.hooks.Senders, last.withBody(r))
	o.Rejected = o.Err == nil && e.Ring.MayRetryAny && e.Host.Rejects(r, o.Response, time.Since(began))
	o.classify(o.Err != nil && (r.Context().Err() != nil || last.Body.Broken()))
	if o.Result == backend.ProxysFault {
		last.Ring.Revision.Note(cluster.Shortage)
	}
	for each := range e.Rings {
		each.Report(o.Blame(), began)
		if o.Err == nil {
			each.NoteResponse(o.Status(), each.site())
		}
	}
	return o
}

// site returns what a probe would need to reach the same app as the request.
func (e *Exchange) site() backend.Site {
	site := backend.Site{Host: e.HostHeader}
	if e.Ring.IsFastCGI {
		site.Root, _ = caddyhttp.GetVar(e.Context, "root").(string)
	}
	return site
}

// sendThrough sends a request through some of the exchange's senders, and then through those of its fallback rings.
func (e *Exchange) sendThrough(senders []Sender, r *http.Request) Outcome {
	if len(senders) > 0 {
		return senders[0].Send(r, func(r *http.Request) Outcome { return e.sendThrough(senders[1:], r) })
	}
	if err := e.awaitContent(r.Context()); err != nil {
		if r.Body != nil {
			_ = r.Body.Close()
		}
		return Outcome{Err: err, IsOwn: true, TimedOut: IsTimeout(err)}
	}
	if inner := e.rare.inner; inner != nil {
		return inner.sendThrough(inner.hooks.Senders, r)
	}
	return e.Host.Transmit(r)
}

// awaitContent lets a backend that is outdated catch up before it gets the request.
func (e *Exchange) awaitContent(ctx context.Context) error {
	if e.Backend == nil || !e.Backend.IsOutdated() {
		return nil
	}
	e.Timer().Pause()
	defer e.Timer().Resume()
	return e.Backend.UpdateContent(ctx)
}

// describeFailure says what the request, the operator and the reverse proxy allow after a failure.
func (e *Exchange) describeFailure(last *Exchange, r *http.Request, o Outcome) route.Failure {
	f := route.Failure{Result: o.Result, Throttled: o.Result == backend.Answered, TimedOut: o.TimedOut}
	f.MetClosedConnection = o.MetClosedConnection
	if last.Context.Err() != nil || !last.Body.Whole() {
		return f
	}
	rule := e.Host.RetryRule(r, o)
	if !rule.Possible {
		return f
	}
	f.CaddyRetries = rule.Asked && e.Ring.Limits.AreWritten() && last.Budget().HasRetry()
	f.Repeatable = o.Unsent || last.Repeatable && rule.Allowed
	return f
}

// fail remembers a failed try for the case that no other follows, and returns what the reverse proxy is to get for it.
func (e *Exchange) fail(r *http.Request, o Outcome, step route.Step) (Outcome, route.Step) {
	kept := e.editRare()
	switch {
	case o.Rejected:
		kept.lastError = RejectedError(o.Status())
	case o.Err == nil:
		kept.setAside = o.Response
	default:
		kept.lastError = cmp.Or(o.ForClient, o.Err)
	}
	switch {
	case step.To != route.Done:
		return o, step
	case o.Rejected:
		e.sealBody()
		return o, step
	case o.IsOwn && e.Host.RetryRule(r, o).Possible:
		return o, e.finishInNextPass()
	}
	return e.GiveUp(), step
}

// finishInNextPass is for an error of the ring's own making. If this pass gave it to the client, passive checks would count it against the backend.
func (e *Exchange) finishInNextPass() route.Step {
	e.editRare().isOver = true
	return route.Step{To: route.Again, IsOwn: true}
}

// RejectedError is the error for a response that lb_retry_match has rejected, in Caddy's words.
func RejectedError(status int) error {
	return caddyhttp.Error(status, fmt.Errorf("upstream response matched retry_match (status %d)", status))
}

var errNoUpstream = errors.New("no upstreams available")

// GiveUp returns what the client gets when no backend is left to try: the last response, or else the last error.
func (e *Exchange) GiveUp() Outcome {
	if e.Context.Err() != nil {
		e.dropSetAside()
		// Any other error would count as a passive failure.
		return Outcome{Err: context.Canceled}
	}
	if e.rare.setAside != nil {
		return Outcome{Response: e.rare.setAside}
	}
	e.sealBody()
	if e.rare.lastError != nil {
		return Outcome{Err: e.rare.lastError}
	}
	return Outcome{Err: caddyhttp.Error(http.StatusServiceUnavailable, errNoUpstream)}
}

func (e *Exchange) dropSetAside() {
	if response := e.rare.setAside; response != nil {
		_ = response.Body.Close()
		e.rare.setAside = nil
	}
}
