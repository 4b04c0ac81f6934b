package llm

import (
	"cmp"
	"hash/maphash"
	"slices"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// This file tells clients apart.

var hashSeed = maphash.MakeSeed()

// describeAsker returns a hash of all that an inquiry sends of the request, since a server may take any header for a key.
// It also keeps one client's odd path or host from misleading others.
func (r *request) describeAsker(f *Feature) catalog.Asker {
	e := r.exchange
	// A sum does not depend on the order of the fields.
	var sum uint64
	add := func(field, value string) {
		if mayIdentify(field) {
			sum += maphash.Comparable(hashSeed, [...]string{field, value})
		}
	}
	for field, values := range e.Header {
		add(field, strings.Join(values, "\n"))
	}
	if f.HeaderEdits != nil {
		f.HeaderEdits(e.HTTP, add)
	}
	type asker struct {
		header          uint64
		host, base, key string
	}
	return catalog.Asker(maphash.Comparable(hashSeed, asker{sum, e.HostHeader, baseOf(e.HTTP.URL.Path), source.Query(e.HTTP, "key")}))
}

// perCallFields has parts of the names of header fields that describe one call, and not who makes it.
var perCallFields = strings.Fields(`Request-Id Request-Start Correlation-Id Invocation-Id Idempotency-Key
	Traceparent Tracestate Trace-Id Trace-Context Sentry-Trace Baggage X-B3- X-Datadog- X-Stainless- Cf-Ray`)

// mayIdentify reports whether a server's list may depend on a header field, whose name is in canonical form.
func mayIdentify(field string) bool {
	return !isAboutContent(field) && !slices.ContainsFunc(perCallFields, func(part string) bool { return strings.Contains(field, part) })
}

// client returns a hash that tells clients apart by their API key, or else by their address.
func (r *request) client() uint64 {
	return cmp.Or(r.apiKey(), maphash.String(hashSeed, source.ClientIP(r.exchange.HTTP)))
}

// apiKey returns a salted hash of the key in the usual places, or 0 if there is none.
func (r *request) apiKey() uint64 {
	h := r.exchange.Header
	given := [...]string{h.Get("Authorization"), h.Get("X-Api-Key"), h.Get("Api-Key"), h.Get("X-Goog-Api-Key"), source.Query(r.exchange.HTTP, "key")}
	if given == [len(given)]string{} {
		return 0
	}
	return maphash.Comparable(hashSeed, given)
}
