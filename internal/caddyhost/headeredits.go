package caddyhost

import (
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// HeaderEdits returns a function that visits the values which a reverse proxy's header_up takes from a request's placeholders.
func HeaderEdits(parent *reverseproxy.Handler) func(r *http.Request, visit func(field, value string)) {
	if parent == nil || parent.Headers == nil || parent.Headers.Request == nil {
		return nil
	}
	type edit struct{ field, template string }
	var edits []edit
	add := func(field, template string) {
		if strings.Contains(template, "{") {
			edits = append(edits, edit{http.CanonicalHeaderKey(field), template})
		}
	}
	ops := parent.Headers.Request
	for _, header := range []http.Header{ops.Add, ops.Set} {
		for field, templates := range header {
			add(field, strings.Join(templates, "\n"))
		}
	}
	for field, replacements := range ops.Replace {
		for _, replacement := range replacements {
			add(field, replacement.Replace)
		}
	}
	return func(r *http.Request, visit func(field, value string)) {
		replacer, found := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
		if !found {
			return
		}
		for _, e := range edits {
			visit(e.field, replacer.ReplaceKnown(e.template, ""))
		}
	}
}
