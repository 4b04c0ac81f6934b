package consistentring

import (
	"encoding/json"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/state"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// parentProxy looks past other policies and no further, since under handle_response an outer proxy is an ancestor too.
func parentProxy(ctx caddy.Context) *reverseproxy.Handler {
	for _, module := range slices.Backward(ctx.Modules()) {
		if _, isPolicy := module.(reverseproxy.Selector); !isPolicy {
			handler, _ := module.(*reverseproxy.Handler)
			return handler
		}
	}
	return nil
}

// describePool adds what the parent says about its upstreams. Of these only Dial can be read so far.
func (s *Selection) describePool(parent *reverseproxy.Handler, d *state.Definition) (err error) {
	if parent == nil {
		d.Ordered = true
		return nil
	}
	d.Signature = signature(*d, s.FallbackRaw, parent)
	d.ActiveVerdict, d.FailDuration = judgingTimes(parent)
	s.listed = parent.Upstreams
	if parent.DynamicUpstreamsRaw != nil {
		s.scope = requestPlaceholders(parent.DynamicUpstreamsRaw)
		d.Scope, d.IgnoresActiveChecks = strings.Join(s.scope, " "), activeChecks(parent) != nil
		return d.Placement.CheckDynamic()
	}
	if len(s.listed) == 0 {
		return nil
	}
	dials := make([]string, len(s.listed))
	for i, upstream := range s.listed {
		dials[i], s.static = upstream.Dial, append(s.static, upstream)
	}
	d.Upstreams = s.static
	d.Static, err = d.Placement.Static(dials)
	return err
}

// signature covers what decides where a ring sends requests, and nothing else of the handler.
func signature(d state.Definition, fallback json.RawMessage, parent *reverseproxy.Handler) string {
	text, _ := json.Marshal([]any{
		d.Placement, d.Rule, d.LogKeys, fallback, parent.Upstreams, parent.DynamicUpstreamsRaw, parent.HealthChecks, parent.CBRaw,
	})
	return string(text)
}

// In JSON an object's brace is followed by a quote, and a placeholder's is not.
var placeholderInJSON = regexp.MustCompile(`\{([^{}"\s]+)\}`)

// requestPlaceholders lists the placeholders of a dynamic source that can differ between requests.
func requestPlaceholders(source json.RawMessage) (names []string) {
	for _, match := range placeholderInJSON.FindAllStringSubmatch(string(source), -1) {
		if family, _, _ := strings.Cut(match[1], "."); family != "env" && family != "system" && family != "file" {
			names = append(names, match[1])
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (s *Selection) isListed(pool reverseproxy.UpstreamPool) bool {
	return len(pool) > 0 && len(pool) == len(s.listed) && &pool[0] == &s.listed[0]
}

// poolID names the pool that a request's placeholders stand for, so that
// another tenant's answer is not taken for a change of membership.
func (s *Selection) poolID(pool reverseproxy.UpstreamPool, r *http.Request) string {
	if s.scope == nil {
		return ""
	}
	repl, ok := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	if !ok || s.isListed(pool) {
		// Caddy hands over the listed upstreams for any name that does not resolve.
		return "(static)"
	}
	values := make([]string, 0, 4)
	for _, name := range s.scope {
		value, _ := repl.GetString(name)
		values = append(values, value)
	}
	switch id := strings.ToLower(strings.Join(values, " ")); {
	case id == "":
		return "(empty)"
	case len(id) > maxText:
		return balance.Excerpt(id) + state.FormatHash(ring.NewKey(id).Hash())
	default:
		return id
	}
}
