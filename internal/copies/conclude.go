package copies

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// This file makes the client's response from those of a request's copies.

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
