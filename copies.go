package consistentring

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// copyOptions has the methods of broadcast and replicate.
type copyOptions struct{ broadcast, replicate []string }

var methodName = regexp.MustCompile(`^[A-Z][A-Z_-]*$`)

func (s *Selection) copyOptions(pinned bool) (o copyOptions, err error) {
	o.broadcast, err = cleanMethods("broadcast", s.Broadcast)
	if err != nil {
		return o, err
	}
	o.replicate, err = cleanMethods("replicate", s.Replicate)
	if err != nil {
		return o, err
	}
	for _, method := range o.replicate {
		switch {
		case slices.Contains(o.broadcast, method):
			return o, placement.Refuse("replicate", "%s is also in broadcast; keep it in one of them", method)
		case method == http.MethodGet || method == http.MethodHead:
			return o, placement.Refuse("replicate", "%s writes nothing, and is asked of the other replicas anyway; list the methods that write, as in \"replicate PUT\"", method)
		case pinned:
			return o, placement.Refuse("replicate", "sends a key to the backends that its hash names, so it cannot go with pins; remove one of them")
		}
	}
	return o, nil
}

func cleanMethods(option string, typed []string) (methods []string, err error) {
	for _, text := range typed {
		method := strings.ToUpper(strings.TrimSpace(text))
		if !methodName.MatchString(method) || method == http.MethodConnect {
			return nil, placement.Refuse(option, "%q is no method that can be copied; separate them by spaces, as in \"%s PUT DELETE\"", text, option)
		}
		methods = append(methods, method)
	}
	return slices.Compact(slices.Sorted(slices.Values(methods))), nil
}

// planCopies has the transport send the request to several backends, if its method asks for that. upstreams is in the pool's order.
func (e *exchange) planCopies(upstreams []backend.Upstream) {
	o, method := e.policy.copies, e.request.Method
	replicate := slices.Contains(o.replicate, method) && e.Basis != route.ByChance
	// Any backend may have an entry from before the pool changed, and a read would find it there.
	broadcast := slices.Contains(o.broadcast, method) || replicate && method == http.MethodDelete
	if e.policy.proxy == nil || !broadcast && !replicate {
		return
	}
	targets := e.CopyTargets(upstreams, broadcast)
	if len(targets) == 0 {
		return
	}
	e.respond, e.standsFor = func() *http.Response { return e.answerByCopies(targets, broadcast) }, targets[0].String()
}

// answerByCopies repeats a broadcast while caches fill from each other, since one that was purged first may have filled itself again from one that was not yet.
func (e *exchange) answerByCopies(targets []backend.Upstream, broadcast bool) *http.Response {
	response, succeeded := e.sendCopies(targets, broadcast)
	if !succeeded || !broadcast || !e.body.IsEmpty() || !e.Pool.FillsFromPrevious() {
		return response
	}
	ctx, end := context.WithTimeout(e.Context, sparePatience)
	defer end()
	e.Pool.AwaitFills(ctx)
	again, succeeded := e.sendCopies(targets, broadcast)
	if !succeeded {
		_ = response.Body.Close()
		return again
	}
	_ = again.Body.Close()
	return response
}

// copyOf is a request on its way to one of several backends.
type copyOf struct {
	*errand
	outcome
	// pipe is nil for a request without a body.
	pipe *io.PipeWriter
	// watchdog ends the copy if its backend keeps it waiting.
	watchdog       *time.Timer
	hung, finished atomic.Bool
}

var errHung = fmt.Errorf("no progress for %s", errandPatience)

// sendCopies returns the response of the first target if all have succeeded.
// missIsFine is for a purge or a delete, where a backend that has no copy is as good as one that has dropped it.
func (e *exchange) sendCopies(targets []backend.Upstream, missIsFine bool) (_ *http.Response, succeeded bool) {
	copies, began := make([]*copyOf, len(targets)), time.Now()
	var running sync.WaitGroup
	for i, target := range targets {
		copies[i] = e.newCopy(target)
	}
	for _, c := range copies {
		running.Go(c.send)
	}
	if e.body != nil {
		go feed(copies, e.body.Open(nil))
	}
	running.Wait()

	anySuccess := slices.ContainsFunc(copies, func(c *copyOf) bool { return c.status()/100 == 2 })
	chosen, alike := copies[0], true
	var failures []string
	for i, c := range copies {
		if e.body.Broken() && c.err != nil {
			c.result = backend.ClientsFault
		}
		e.Pool.ReportErrand(targets[i], c.result, began)
		alike = alike && c.result == backend.Answered && c.status() == copies[0].status()
		switch {
		case c.status()/100 == 2 && chosen.status()/100 != 2:
			chosen = c
		case c.status()/100 == 2, c.status() == http.StatusNotFound && missIsFine && anySuccess:
		case c.err != nil:
			failures = append(failures, targets[i].String()+": "+c.err.Error())
		default:
			failures = append(failures, targets[i].String()+": status "+strconv.Itoa(c.status()))
		}
	}
	// A refusal that all agree on, such as 403, is the client's to see.
	if alike {
		failures = nil
	}
	for _, c := range copies {
		if c != chosen || failures != nil {
			c.discard()
		}
	}
	return e.concludeCopies(chosen.response, len(copies), failures), failures == nil
}

func (e *exchange) concludeCopies(response *http.Response, copies int, failures []string) *http.Response {
	if failures != nil && (e.Context.Err() != nil || e.body.Broken()) {
		return ownResponse(e.statusOfBrokenBody(), plainText, "The request's body could not be read.\n")
	}
	e.policy.revision.NoteCopies(e.request.Method, e.Key, copies, failures)
	if failures != nil {
		return ownResponse(http.StatusBadGateway, plainText, fmt.Sprintf("%d of %d backends have failed.\n", len(failures), copies))
	}
	return response
}

func (e *exchange) statusOfBrokenBody() int {
	if e.body != nil {
		if limit, is := errors.AsType[caddyhttp.HandlerError](e.body.Err()); is {
			return limit.StatusCode
		}
	}
	return http.StatusBadRequest
}

func (e *exchange) newCopy(target backend.Upstream) *copyOf {
	c := &copyOf{errand: e.newErrand(e.Context, target)}
	c.watchdog = time.AfterFunc(errandPatience, func() {
		c.hung.Store(true)
		c.end()
	})
	if e.body != nil {
		c.watchdog.Stop()
		var reader *io.PipeReader
		reader, c.pipe = io.Pipe()
		c.request.Body, c.request.ContentLength = reader, e.request.ContentLength
		context.AfterFunc(c.request.Context(), func() { _ = c.pipe.CloseWithError(context.Canceled) })
	}
	return c
}

func (c *copyOf) send() {
	c.outcome = c.run()
	c.finished.Store(true)
	c.watchdog.Stop()
	if c.pipe != nil {
		// A backend that has responded early must not hold the others up.
		_ = c.pipe.CloseWithError(context.Canceled)
	}
	if c.hung.Load() {
		c.discard()
		c.outcome = outcome{err: errHung, result: backend.ConnectionLost}
	}
}

// feed gives a body to all copies in step, so that it takes one buffer. A watchdog runs only while its own backend is waited for.
func feed(copies []*copyOf, body io.ReadCloser) {
	defer func() { _ = body.Close() }()
	open, buffer := slices.Clone(copies), make([]byte, 64<<10)
	var err error
	for err == nil && len(open) > 0 {
		var n int
		n, err = body.Read(buffer)
		open = slices.DeleteFunc(open, func(c *copyOf) bool { return n > 0 && !c.write(buffer[:n]) })
	}
	for _, c := range open {
		_ = c.pipe.CloseWithError(err)
		c.startWatchdog()
	}
}

func (c *copyOf) write(piece []byte) bool {
	c.startWatchdog()
	_, err := c.pipe.Write(piece)
	c.watchdog.Stop()
	return err == nil
}

func (c *copyOf) startWatchdog() {
	c.watchdog.Reset(errandPatience)
	if c.finished.Load() {
		c.watchdog.Stop()
	}
}

// readsCopy holds for a request that another backend could answer as well.
func (e *exchange) readsCopy() bool {
	return e.policy.copies.replicate != nil && (e.IsGet || e.request.Method == http.MethodHead) && e.Basis != route.ByChance
}

// readCopy gives up on a backend that hangs, and does so soon while there is another replica to try.
func (p *proxy) readCopy(e *exchange, r *http.Request) outcome {
	patience := errandPatience
	if e.Tried == nil && e.Pool.Rule.Replicas > 1 && len(e.Pool.Backends) > 1 && e.Budget.HasRetry() {
		patience = sparePatience
	}
	// The context has to outlast this call for the body's sake, and ends with the request.
	ctx, end := context.WithCancel(r.Context())
	watchdog := time.AfterFunc(patience, end)
	o := p.send(r.WithContext(ctx))
	if !watchdog.Stop() {
		o.discard()
		return outcome{err: fmt.Errorf("no response in %s: %w", patience, os.ErrDeadlineExceeded), isOwn: true}
	}
	return o
}

// askReplicas is for a read that the key's backend has answered with 404, or with an error of its own.
func (e *exchange) askReplicas(response *http.Response) *http.Response {
	missed := response.StatusCode == http.StatusNotFound || response.StatusCode >= http.StatusInternalServerError
	if !missed || !e.readsCopy() {
		return nil
	}
	return e.askOthers(e.OtherHolders(), func(other *http.Response) bool { return other.StatusCode < http.StatusBadRequest })
}
