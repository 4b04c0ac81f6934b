package consistentring

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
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
func (s *Selection) describePool(parent *reverseproxy.Handler, d *cluster.Definition) (err error) {
	if parent == nil {
		d.Ordered = true
		return nil
	}
	// The signature covers what decides where a ring sends requests, and nothing else of the handler.
	d.Signature = digest(d.Placement, d.Rule, d.LogKeys, d.Pin, s.MaxBody, s.FallbackRaw, parent.Upstreams, parent.DynamicUpstreamsRaw, parent.HealthChecks, parent.CBRaw)
	if s.CookieDomain != "" || s.CookieAge != nil {
		d.Signature = digest(d.Signature, d.Cookie)
	}
	if d.MoveOnPageLoad || s.Broadcast != nil || s.Replicate != nil {
		d.Signature = digest(d.Signature, d.MoveOnPageLoad, s.Broadcast, s.Replicate)
	}
	d.Checks = checksOf(parent)
	s.listed = parent.Upstreams
	if parent.DynamicUpstreamsRaw != nil {
		s.scope = requestPlaceholders(parent.DynamicUpstreamsRaw)
		d.Scope, d.Source = strings.Join(s.scope, " "), digest(parent.DynamicUpstreamsRaw)
		d.Refresh, d.Grace = sourceTimes(parent.DynamicUpstreamsRaw)
		if activeChecks(parent) != nil {
			d.Cautions = append(d.Cautions, "active health checks do not cover dynamic upstreams; remove them, since the ring finds a backend that is down by itself")
		}
		return d.Placement.CheckDynamic()
	}
	if len(s.listed) == 0 {
		return nil
	}
	dials := make([]string, len(s.listed))
	for i, upstream := range s.listed {
		dials[i], d.Upstreams = upstream.Dial, append(d.Upstreams, upstream)
	}
	d.Static, err = d.Placement.Static(dials)
	return err
}

// digest is equal for parts of a config that differ only in the order of their fields.
func digest(parts ...any) string {
	text, _ := json.Marshal(parts)
	var sorted any
	_ = json.Unmarshal(text, &sorted)
	text, _ = json.Marshal(sorted)
	return fmt.Sprintf("%.16x", sha256.Sum256(text))
}

// transportDigest is equal for proxies whose transports connect in the same way.
func (p *proxy) transportDigest() string {
	// Caddy has cleared a transport's network_proxy by now, but a forward proxy shows in the lack of a dialer.
	canBeProbed := p.dialer("backend.invalid:80") != nil
	return digest(caddy.GetModuleID(p.inner), caddyconfig.JSON(p.inner, nil), canBeProbed)
}

// sourceTimes returns the longest refresh and grace_period of a dynamic source and of those in it.
func sourceTimes(raw json.RawMessage) (refresh, grace time.Duration) {
	var source struct {
		Refresh caddy.Duration    `json:"refresh"`
		Grace   caddy.Duration    `json:"grace_period"`
		Sources []json.RawMessage `json:"sources"`
	}
	// Caddy refuses a source that this cannot read.
	_ = json.Unmarshal(raw, &source)
	if source.Sources == nil {
		return cmp.Or(time.Duration(source.Refresh), time.Minute), time.Duration(source.Grace)
	}
	for _, inner := range source.Sources {
		innerRefresh, innerGrace := sourceTimes(inner)
		refresh, grace = max(refresh, innerRefresh), max(grace, innerGrace)
	}
	return refresh, grace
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

func variesByRequest(dial string) bool {
	return strings.Contains(dial, "{") && requestPlaceholders([]byte(dial)) != nil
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
		return balance.Excerpt(id) + report.FormatHash(ring.NewKey(id).Hash())
	default:
		return id
	}
}

// view returns the backends behind a pool, or nil if none is known. It may fill an empty pool with the last known ones.
func (s *Selection) view(pool *reverseproxy.UpstreamPool, r *http.Request) *cluster.View {
	if s.revision.Static != nil && s.isListed(*pool) {
		return s.revision.Listed()
	}
	// A client that hangs up cuts the lookup short, and Caddy hands over what is left of the pool.
	id, trusted := s.poolID(*pool, r), r.Context().Err() == nil
	if len(*pool) == 0 && trusted {
		for _, known := range s.revision.LastKnown(id) {
			if upstream, ok := known.(*reverseproxy.Upstream); ok {
				*pool, trusted = append(*pool, upstream), false
			}
		}
	}
	return cluster.ViewOf(s.revision, id, *pool, trusted)
}
