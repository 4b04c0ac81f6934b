package consistentring

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/caddyhost"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/metrics"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/origin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// Select returns the upstream for a request, or nil if none is available.
func (s *Selection) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	return s.policy.Select(pool, r, w)
}

// Provision checks the options and builds the ring. It leaves the running config's state alone.
func (s *Selection) Provision(ctx caddy.Context) error {
	written := s.digest()
	parent := caddyhost.ParentProxy(ctx)
	err := s.provision(ctx, parent)
	if err == nil {
		return nil
	}
	if parent != nil {
		// The failed handler would release hosts that it never took, and the
		// running config would lose its counts of requests in flight.
		parent.Upstreams = nil
	}
	defer origin.Forget()
	return origin.Locate(written, err)
}

// provision takes nil for a policy outside a reverse proxy.
func (s *Selection) provision(ctx caddy.Context, parent *reverseproxy.Handler) error {
	if err := metrics.Register(ctx.GetMetricsRegistry()); err != nil {
		return err
	}
	o, err := s.define(parent)
	if err != nil {
		return err
	}
	if s.config, err = caddyhost.JoinConfig(ctx); err != nil {
		return err
	}
	isFirstRing := false
	s.policy.Ring.Settings = new(proxy.Settings)
	if parent != nil {
		if isFirstRing, err = s.attach(ctx, parent, &o.definition); err != nil {
			return err
		}
	}
	caddyhost.DescribeServer(ctx, s.policy.Ring.Keys.Headers(), &o.definition)
	if err := s.addFeatures(ctx, parent, &o); err != nil {
		return err
	}
	if err := s.loadFallback(ctx); err != nil {
		return err
	}
	if isFirstRing {
		if err := s.policy.Proxy.Finish(ctx, &s.policy, o.definition.DNS != nil); err != nil {
			return err
		}
	}
	if s.policy.Ring.Revision, err = s.config.Add(ctx, o.definition); err != nil {
		return err
	}
	s.composeRing(o)
	return nil
}

// attach fits the ring into its reverse proxy, and reports whether it is the first there.
func (s *Selection) attach(ctx caddy.Context, parent *reverseproxy.Handler, d *cluster.Definition) (isFirst bool, err error) {
	host, isFirst, err := caddyhost.Attach(ctx, parent, s.config)
	if err != nil {
		return false, err
	}
	s.policy.Proxy = host
	s.policy.Ring.Settings = &host.Settings
	d.Dialer = host.Dialer
	d.VariesByRequest = caddyhost.VariesByRequest
	d.Transport = digest(host.DescribeTransport())
	if s.sendsProbes(d) {
		if d.Probes, err = host.NewProbes(ctx); err != nil {
			return false, err
		}
	}
	if d.KeepsKeys {
		host.KeepSockets(s.config)
	}
	return isFirst, host.ProtectErrorRoutes(ctx)
}

// sendsProbes is false also for a ring that would move nothing, whatever they found.
func (s *Selection) sendsProbes(d *cluster.Definition) bool { return s.Probe == "" && d.FailsOver() }

func (s *Selection) loadFallback(ctx caddy.Context) error {
	if s.FallbackRaw == nil {
		return nil
	}
	module, err := ctx.LoadModule(s, "FallbackRaw")
	if err != nil {
		return fmt.Errorf("fallback: %w", err)
	}
	s.policy.Fallback = module.(reverseproxy.Selector)
	s.policy.Ring.HasFallback = true
	return nil
}

// Cleanup lets go of the ring. Requests that are still running can go on using it.
func (s *Selection) Cleanup() error {
	if s.config == nil {
		return nil
	}
	return s.config.Leave()
}

// define checks the options against the parent's pool. The parent may be nil.
func (s *Selection) define(parent *reverseproxy.Handler) (options, error) {
	o, err := s.compile()
	if err != nil {
		return o, err
	}
	d := &o.definition
	keys := source.Compile(o.sources, source.Options{Verbatim: d.Placement.Layout != "native", MaxBody: s.maxBody()})
	s.policy.Ring.Keys = keys
	d.NoKeyCause = keys.NoKeyCause()
	d.OneKeyCause = keys.OneKeyCause()
	if o.sessions != nil {
		o.sessions.Describe(d)
	}
	if parent == nil {
		d.Ordered = true
		return o, nil
	}
	d.Signature = s.signature(o, parent)
	d.Checks = checksOf(parent)
	err = s.describePool(parent, d)
	if err == nil && d.Static != nil {
		err = o.slots.Check(d.Static)
	}
	return o, err
}

// defineFromJSON lets "caddy ring plan" check a policy without provisioning it.
func defineFromJSON(policy json.RawMessage, parent *reverseproxy.Handler) (cluster.Definition, error) {
	s := new(Selection)
	if err := caddy.StrictUnmarshalJSON(policy, s); err != nil {
		return cluster.Definition{}, err
	}
	o, err := s.define(parent)
	if err != nil {
		return o.definition, origin.Locate(s.digest(), err)
	}
	return o.definition, nil
}

// signature covers what decides where a ring sends requests, and nothing else of the handler.
// It hashes the names of Go fields, and decides the names of some rings, so its values must not change.
func (s *Selection) signature(o options, parent *reverseproxy.Handler) string {
	var pins *keeper.Options
	movesOnPageLoad := false
	if o.sessions != nil {
		pins = &o.sessions.Options
		movesOnPageLoad = o.sessions.MoveOnPageLoad
	}
	d := o.definition
	signature := digest(d.Placement, d.Rule, d.LogKeys, pins, s.MaxBody, s.FallbackRaw,
		parent.Upstreams, parent.DynamicUpstreamsRaw, parent.HealthChecks, parent.CBRaw)
	if s.CookieDomain != "" || s.CookieAge != nil {
		signature = digest(signature, o.cookie)
	}
	if movesOnPageLoad || s.Broadcast != nil || s.Replicate != nil {
		signature = digest(signature, movesOnPageLoad, s.Broadcast, s.Replicate)
	}
	if s.Probe != "" {
		signature = digest(signature, "probe off")
	}
	if len(o.slots) > 0 {
		signature = digest(signature, "slots", o.slots)
	}
	return signature
}

// describePool adds what the parent says about its upstreams. Of these only Dial can be read so far.
func (s *Selection) describePool(parent *reverseproxy.Handler, d *cluster.Definition) (err error) {
	s.policy.Listed = parent.Upstreams
	if source := parent.DynamicUpstreamsRaw; source != nil {
		s.policy.Scope = caddyhost.RequestPlaceholders(source)
		d.Scope = strings.Join(s.policy.Scope, " ")
		d.Source = digest(source)
		d.Refresh = refreshOf(source)
		d.DNS = caddyhost.ReadDNS(parent)
		if activeChecks(parent) != nil && !s.sendsProbes(d) {
			d.Cautions = append(d.Cautions,
				"active health checks do not cover dynamic upstreams, and this ring sends no probes in their place; remove them, or remove \"probe off\" or \"balance_factor off\"")
		}
		return cmp.Or(d.Placement.CheckDynamic(), d.DNS.CheckVersions(d.Placement))
	}
	if len(parent.Upstreams) == 0 {
		return nil
	}
	var dials []string
	for _, upstream := range parent.Upstreams {
		dials = append(dials, upstream.Dial)
		d.Upstreams = append(d.Upstreams, upstream)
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

// refreshOf returns the longest refresh of a dynamic source and of those in it.
func refreshOf(raw json.RawMessage) (refresh time.Duration) {
	var source struct {
		Refresh caddy.Duration    `json:"refresh"`
		Sources []json.RawMessage `json:"sources"`
	}
	// Caddy refuses a source that this cannot read.
	_ = json.Unmarshal(raw, &source)
	if source.Sources == nil {
		return cmp.Or(time.Duration(source.Refresh), time.Minute)
	}
	for _, inner := range source.Sources {
		refresh = max(refresh, refreshOf(inner))
	}
	return refresh
}
