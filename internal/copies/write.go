package copies

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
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
	r.isBroadcast = slices.Contains(methods.broadcast, method) || replicate && method == http.MethodDelete
	if !r.isBroadcast && !replicate {
		return nil
	}
	members := targetsOf(t, r.isBroadcast)
	if len(members) == 0 {
		return nil
	}
	t.Take(balance.Choice{Member: members[0], Owner: members[0], Outcome: balance.Owner})
	if t.Keyless {
		t.Outcome = balance.Keyless
	}
	var targets []target
	for _, member := range members {
		targets = append(targets, target{t.Upstreams[member], member, t.Pool.Backends[member]})
	}
	answer := r.replicate
	if r.isBroadcast {
		answer = r.broadcast
	}
	return &proxy.Reply{Address: targets[0].String(), Make: func() *http.Response { return answer(targets) }}
}

// target is a backend of the request's pool that is to get a copy.
type target struct {
	backend.Upstream
	member  int
	backend *backend.Backend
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

// replicate sends a write to a key's replicas, and returns the client's response.
func (r *request) replicate(targets []target) *http.Response {
	var copies []*transfer
	for _, to := range targets {
		// A delete that it has missed must not arrive after this write.
		if err := to.backend.UpdateContent(r.Context); err != nil {
			copies = append(copies, unsentTransfer(to, err))
		} else {
			copies = append(copies, r.newTransfer(r.Context, to))
		}
	}
	r.runCopies(copies, nil)
	if areAlike(copies) {
		// A refusal that all agree on, such as 403, is the client's to see.
		return r.conclude(copies, copies[0], nil)
	}
	return r.conclude(copies, copies[0], describeFailures(copies, (*transfer).succeeded))
}

// runCopies returns once each copy has a response or has failed. body is nil unless the request's is to be recorded.
func (r *request) runCopies(copies []*transfer, body *recording) {
	began := time.Now()
	sent := slices.DeleteFunc(slices.Clone(copies), func(c *transfer) bool { return c.subrequest == nil })
	if r.Body != nil {
		go feed(sent, r.Body.Open(nil), body)
	}
	runTransfers(sent)
	for _, c := range sent {
		if c.isCut.Load() && c.Err != nil {
			c.Result = backend.ClientsFault
		}
		r.Pool.ReportSubrequest(c.target.Upstream, c.Blame(), began)
	}
}

// areAlike reports whether all copies have got the same status, and that is no server's error.
func areAlike(copies []*transfer) bool {
	differs := func(c *transfer) bool { return c.Result != backend.Answered || c.Status() != copies[0].Status() }
	return !slices.ContainsFunc(copies, differs)
}

// describeFailures says of each copy that is not fine where it went, and why it has failed.
func describeFailures(copies []*transfer, isFine func(*transfer) bool) (failures []string) {
	for _, c := range copies {
		if !isFine(c) {
			failures = append(failures, c.target.String()+": "+describeOutcome(c.Outcome))
		}
	}
	return failures
}

func describeOutcome(o proxy.Outcome) string {
	if o.Err != nil {
		return o.Err.Error()
	}
	return "status " + strconv.Itoa(o.Status())
}

// conclude returns the chosen copy's response, or an error response if there are failures. It closes all other responses.
func (r *request) conclude(copies []*transfer, chosen *transfer, failures []string) *http.Response {
	for _, c := range copies {
		if c != chosen || failures != nil {
			c.Discard()
		}
	}
	// A broadcast goes on without its client, so what fails then is still the backend's failure.
	isAbandoned := r.Context.Err() != nil && !r.isBroadcast
	isCut := r.Body.Broken() || slices.ContainsFunc(copies, func(c *transfer) bool { return c.isCut.Load() })
	if failures != nil && (isAbandoned || isCut) {
		return proxy.TextResponse(r.statusOfBrokenBody(), "The request's body could not be read.\n")
	}
	r.record(len(copies), failures)
	if failures != nil {
		return proxy.TextResponse(http.StatusBadGateway, fmt.Sprintf("%d of %d backends have failed.\n", len(failures), len(copies)))
	}
	return chosen.Response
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
