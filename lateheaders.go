package consistentring

import (
	"net/http"
	"reflect"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
)

// headerDown returns a response's header after header_down, which Caddy applies only after the transport.
func (e *exchange) headerDown(response *http.Response, repl *caddy.Replacer) http.Header {
	edits := e.policy.proxy.Headers
	if edits == nil || edits.Response == nil || edits.Response.Require != nil && !edits.Response.Require.Match(response.StatusCode, response.Header) {
		return response.Header
	}
	edited := response.Header.Clone()
	edits.Response.ApplyTo(edited, repl)
	return edited
}

// finalHeader returns the header as the client will get it. out is what earlier handlers have set.
func (e *exchange) finalHeader(response *http.Response, out http.Header, repl *caddy.Replacer) http.Header {
	final := out.Clone()
	for field, lines := range e.headerDown(response, repl) {
		final[field] = append(final[field], lines...)
	}
	applyDeferred(e.writer, response.StatusCode, final, repl)
	return final
}

// applyDeferred makes the edits to a header that a writer, and those that it wraps, will make when it is written.
func applyDeferred(w http.ResponseWriter, status int, final http.Header, repl *caddy.Replacer) {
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
