package copies

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Respond implements proxy.Responder, for a request whose method asks for copies.
func (r *request) Respond(t *route.Try) *proxy.Reply {
	methods, method := r.feature.methods, r.HTTP.Method
	replicate := slices.Contains(methods.replicate, method) && !t.Keyless
	// Any backend may have an entry from before the pool changed, and a read would find it there.
	broadcast := slices.Contains(methods.broadcast, method) || replicate && method == http.MethodDelete
	if !broadcast && !replicate {
		return nil
	}
	members := targetsOf(t, broadcast)
	if len(members) == 0 {
		return nil
	}
	t.Take(balance.Choice{Member: members[0], Owner: members[0], Outcome: balance.Owner})
	if t.Keyless {
		t.Outcome = balance.Keyless
	}
	var targets []backend.Upstream
	for _, member := range members {
		targets = append(targets, t.Upstreams[member])
	}
	return &proxy.Reply{Address: targets[0].String(), Make: func() *http.Response { return r.answer(targets, broadcast) }}
}

// targetsOf returns the members that get a copy, the key's own first: all of the pool, or else the key's usable replicas.
func targetsOf(t *route.Try, all bool) []int {
	t.Narrow()
	members := t.Pool.Balancer.Holders(t.Placing(), t.Pool.Rule.Replicas)
	if !all {
		return members
	}
	members = members[:min(len(members), 1)]
	for member := range t.Upstreams {
		if len(members) == 0 || member != members[0] {
			members = append(members, member)
		}
	}
	return members
}

// answer sends the copies, and returns the client's response. It repeats a broadcast while caches fill
// from each other, since one that was purged first may have filled itself again from one that was not yet.
func (r *request) answer(targets []backend.Upstream, broadcast bool) *http.Response {
	response, succeeded := r.sendCopies(targets, broadcast)
	if !succeeded || !broadcast || !r.Body.IsEmpty() || !r.cachesFillEachOther() {
		return response
	}
	r.feature.state.awaitFills(r.Context, time.Now().Add(proxy.SpareTimeout))
	again, succeeded := r.sendCopies(targets, broadcast)
	if !succeeded {
		_ = response.Body.Close()
		return again
	}
	_ = again.Body.Close()
	return response
}

// sendCopies returns the response of the first target that has succeeded, or an error response if any has failed.
// missIsFine is for a purge or a delete, where a backend that has no entry is as good as one that has dropped it.
func (r *request) sendCopies(targets []backend.Upstream, missIsFine bool) (_ *http.Response, succeeded bool) {
	copies := r.runCopies(targets)
	chosen := copies[max(slices.IndexFunc(copies, (*transfer).succeeded), 0)]
	failures := failuresOf(copies, missIsFine)
	for _, c := range copies {
		if c != chosen || failures != nil {
			c.Discard()
		}
	}
	if failures != nil && (r.Context.Err() != nil || r.Body.Broken()) {
		return proxy.TextResponse(r.statusOfBrokenBody(), "The request's body could not be read.\n"), false
	}
	r.record(len(copies), failures)
	if failures != nil {
		return proxy.TextResponse(http.StatusBadGateway, fmt.Sprintf("%d of %d backends have failed.\n", len(failures), len(copies))), false
	}
	return chosen.Response, true
}

// runCopies returns once each target has responded or failed.
func (r *request) runCopies(targets []backend.Upstream) (copies []*transfer) {
	began := time.Now()
	for _, target := range targets {
		copies = append(copies, r.newTransfer(target))
	}
	var running sync.WaitGroup
	for _, c := range copies {
		running.Go(c.run)
	}
	if r.Body != nil {
		go feed(copies, r.Body.Open(nil))
	}
	running.Wait()
	for _, c := range copies {
		if r.Body.Broken() && c.Err != nil {
			c.Result = backend.ClientsFault
		}
		r.Pool.ReportSubrequest(c.target, c.Blame(), began)
	}
	return copies
}

// failuresOf says of each copy that has failed which it is, and why. It returns nil if the client is to get a backend's response.
func failuresOf(copies []*transfer, missIsFine bool) (failures []string) {
	differs := func(c *transfer) bool { return c.Result != backend.Answered || c.Status() != copies[0].Status() }
	if !slices.ContainsFunc(copies, differs) {
		// A refusal that all agree on, such as 403, is the client's to see.
		return nil
	}
	missIsFine = missIsFine && slices.ContainsFunc(copies, (*transfer).succeeded)
	for _, c := range copies {
		switch {
		case c.succeeded(), c.Status() == http.StatusNotFound && missIsFine:
		case c.Err != nil:
			failures = append(failures, c.target.String()+": "+c.Err.Error())
		default:
			failures = append(failures, c.target.String()+": status "+strconv.Itoa(c.Status()))
		}
	}
	return failures
}

func (r *request) statusOfBrokenBody() int {
	if r.Body != nil {
		if limit, is := errors.AsType[caddyhttp.HandlerError](r.Body.Err()); is {
			return limit.StatusCode
		}
	}
	return http.StatusBadRequest
}

// record counts the copies of a request, and logs those that have failed.
func (r *request) record(copies int, failures []string) {
	r.feature.state.copies.Add(uint64(copies))
	r.feature.state.failedCopies.Add(uint64(len(failures)))
	if failures == nil {
		return
	}
	fields := []zap.Field{
		zap.String("method", r.HTTP.Method),
		zap.Int("copies", copies),
		zap.Strings("failed", failures),
		zap.String("key_hash", report.FormatHash(r.Key.Hash())),
	}
	if r.Pool.LogKeys {
		fields = append(fields, zap.String("key", report.Printable(balance.Excerpt(r.Key.Text()))))
	}
	r.Ring.Revision.Log().Error("copies failed", fields...)
}
