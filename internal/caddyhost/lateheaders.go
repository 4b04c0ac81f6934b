package caddyhost

import (
	"net/http"
	"reflect"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

// AfterHeaderDown returns a response's header after header_down, which Caddy applies only after the transport.
func AfterHeaderDown(e *proxy.Exchange, response *http.Response) http.Header {
	own, inCaddy := e.Host.(*pass)
	if !inCaddy {
		return response.Header
	}
	edits := own.policy.Proxy.Headers
	if edits == nil || edits.Response == nil {
		return response.Header
	}
	if require := edits.Response.Require; require != nil && !require.Match(response.StatusCode, response.Header) {
		return response.Header
	}
	edited := response.Header.Clone()
	edits.Response.ApplyTo(edited, ReplacerOf(e.Context))
	return edited
}

// FinalHeader returns a response's header as the client will get it. out is what earlier handlers have set.
func FinalHeader(e *proxy.Exchange, response *http.Response, out http.Header) http.Header {
	final := out.Clone()
	for field, lines := range AfterHeaderDown(e, response) {
		final[field] = append(final[field], lines...)
	}
	ApplyDeferred(e.Writer, response.StatusCode, final, ReplacerOf(e.Context))
	return final
}

// ApplyDeferred makes the edits to a header that a writer, and those that it wraps, will make when it is written.
func ApplyDeferred(w http.ResponseWriter, status int, final http.Header, repl *caddy.Replacer) {
	for w != nil {
		// A header directive that is deferred, as any with a deletion is, waits in a writer of a private type.
		ops, require := privateField[headers.HeaderOps](w, "headerOps"), privateField[caddyhttp.ResponseMatcher](w, "require")
		if ops != nil && (require == nil || require.Match(status, final)) {
			ops.ApplyTo(final, repl)
		}
		wrapper, wraps := w.(interface{ Unwrap() http.ResponseWriter })
		if !wraps {
			break
		}
		w = wrapper.Unwrap()
	}
}

// privateField returns nil unless the writer has a field of that name and type.
func privateField[T headers.HeaderOps | caddyhttp.ResponseMatcher](w http.ResponseWriter, name string) *T {
	writer := reflect.Indirect(reflect.ValueOf(w))
	if writer.Kind() != reflect.Struct {
		return nil
	}
	field, found := writer.Type().FieldByName(name)
	if !found || len(field.Index) > 1 || field.Type != reflect.TypeFor[*T]() {
		return nil
	}
	return (*T)(writer.Field(field.Index[0]).UnsafePointer())
}
