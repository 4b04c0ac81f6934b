// Package consistentring adds "lb_policy consistent_ring" to Caddy's reverse
// proxy, along with "ring_learn", admin routes, metrics and the "caddy ring" commands.
package consistentring

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cli"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/metrics"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/origin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

func init() {
	caddy.RegisterModule(new(Selection))
	caddy.RegisterModule(new(learner))
	caddy.RegisterModule(admin.API{})
	httpcaddyfile.RegisterHandlerDirective("ring_learn", parseLearner)
	// That is inside encode, and ahead of every directive that can hold a proxy.
	httpcaddyfile.RegisterDirectiveOrder("ring_learn", httpcaddyfile.After, "templates")
	cli.Register(defineFromJSON)
}

// Selection sends each key to a stable upstream on a consistent-hash ring,
// with a bound on every upstream's load.
type Selection struct {
	// Where to find a request's key. The first source that is present and not
	// empty wins. Default: the URI.
	Key []KeySource `json:"key,omitempty"`

	// The policy for requests that have no key. By default each is placed like a new random key.
	FallbackRaw json.RawMessage `json:"fallback,omitempty" caddy:"namespace=http.reverse_proxy.selection_policies inline_key=policy"`

	// The ring's name in logs, metrics and commands. In a config with several
	// rings it also keeps the ring's state through any edit.
	Name string `json:"name,omitempty"`

	// Points on the ring per unit of weight. Default: 2048, or 67 with layout
	// `varnish`. The other layouts have a fixed number.
	VNodes *int `json:"vnodes,omitempty"`

	// Weights by upstream address. Default: 1. An upstream with 0 takes no keys.
	Weight map[string]float64 `json:"weight,omitempty"`

	// The text that is hashed, by upstream address. An upstream that keeps its
	// identity keeps its keys at a new address. Default: its dial address.
	Identity map[string]string `json:"identity,omitempty"`

	// The upstreams that take requests only while no other is available.
	Backup []string `json:"backup,omitempty"`

	// How far over its fair share of the requests in flight an upstream may go:
	// a number from 1 to 10, or `"off"` for no bound. Default: 1.25.
	BalanceFactor json.RawMessage `json:"balance_factor,omitempty"`

	// The least that the bound can be, and how many requests beyond it an
	// upstream takes for keys that are not hot. Default: `"auto"`, which grows with the load.
	Headroom *int `json:"headroom,omitempty"`

	// How many upstreams share each key. Default: 1.
	Replicas *int `json:"replicas,omitempty"`

	// The duration over which an upstream that joins or recovers gets its keys,
	// or `"off"`, which is the default.
	SlowStart json.RawMessage `json:"slow_start,omitempty"`

	// Whose placement to use: `native`, which is the default, `caddy`, `nginx`,
	// `haproxy` or `varnish`.
	Layout string `json:"layout,omitempty"`

	// Show keys in logs and reports, and not only their hashes.
	LogKeys bool `json:"log_keys,omitempty"`

	// The most bytes of a request's body that are read to find its key. Default: 64 MiB.
	MaxBody *int `json:"max_body,omitempty"`

	// Keeps each key on the upstream that it first went to, until that fails or is removed. A session source implies it.
	Pin *Pin `json:"pin,omitempty"`

	// Groups of upstreams, each with its share of the keys.
	Version []Version `json:"version,omitempty"`

	// The methods whose requests go to every upstream, such as `PURGE`.
	Broadcast []string `json:"broadcast,omitempty"`

	// The methods whose requests go to all of a key's replicas, such as `PUT`. It is for content that never changes under its URL.
	Replicate []string `json:"replicate,omitempty"`

	// Signs the cookie of the `browser` source. It may be an `{env.*}` placeholder.
	Secret string `json:"secret,omitempty"`

	// The Domain of that cookie. By default it follows the app's own cookies.
	CookieDomain string `json:"cookie_domain,omitempty"`

	// How long browsers keep that cookie: a duration, or `"session"`. By default it outlasts the app's own cookies.
	CookieAge json.RawMessage `json:"cookie_age,omitempty"`

	keys   source.Chain
	copies copyOptions
	// learner is nil for a ring without pins.
	learner *source.Learner
	// sessionInBody is set if the ring has pins, and a source that may find their key in a body.
	sessionInBody bool
	// transportNamesPrevious is set if the proxy's transport tells backends of a key's previous one.
	transportNamesPrevious bool
	// fallback is nil unless one is configured.
	fallback   reverseproxy.Selector
	generation *generation
	revision   *cluster.Revision
	// proxy is nil for a policy that is provisioned outside one.
	proxy *proxy

	// listed is the handler's own list of upstreams.
	listed reverseproxy.UpstreamPool
	// scope holds the placeholders in a dynamic source.
	scope []string
}

// KeySource is one place to look for a request's key.
type KeySource struct {
	// One of `header`, `cookie`, `query`, `form`, `json`, `conversation`, `prompt`, `uri`, `normalized_uri`, `path`, `path_regexp`,
	// `host`, `client_ip` and `template`, or a session source: `browser`, `socketio`, `signalr`, `mcp`, `tus` or `responses`.
	Source string `json:"source"`

	// The name of the header, cookie, query parameter or form field, or of the cookie that `browser` sets.
	Name string `json:"name,omitempty"`

	// The query parameters that `normalized_uri` leaves out. A final `*` matches any ending.
	Ignore []string `json:"ignore,omitempty"`

	// The text of a `template`, with at least one placeholder. If any of them is
	// empty or unknown, the request has no such key.
	Text string `json:"text,omitempty"`

	// Where a `json` source finds its string or number, as in `metadata.user_id` or `params.0.id`.
	Path string `json:"path,omitempty"`

	// The regular expression of `path_regexp`, whose first group is the key.
	Regexp string `json:"regexp,omitempty"`

	// The path that the uploads of `tus` are under.
	Prefix string `json:"prefix,omitempty"`
}

// UnmarshalJSON lets headroom be "auto", which is the same as leaving it out.
func (s *Selection) UnmarshalJSON(text []byte) error {
	type options Selection
	fields := struct {
		*options
		Headroom json.RawMessage `json:"headroom"`
	}{options: (*options)(s)}
	if err := caddy.StrictUnmarshalJSON(text, &fields); err != nil || fields.Headroom == nil {
		return err
	}
	s.Headroom = nil
	if !isWord(string(fields.Headroom), "auto") && json.Unmarshal(fields.Headroom, &s.Headroom) != nil {
		return fmt.Errorf(`headroom: %s is not a whole number; use one, or "auto"`, fields.Headroom)
	}
	return nil
}

// CaddyModule returns the Caddy module information.
func (*Selection) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.reverse_proxy.selection_policies.consistent_ring",
		New: func() caddy.Module { return new(Selection) },
	}
}

// Provision checks the options and builds the ring. It leaves the running config's state alone.
func (s *Selection) Provision(ctx caddy.Context) error {
	written, parent := s.digest(), parentProxy(ctx)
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

func (s *Selection) provision(ctx caddy.Context, parent *reverseproxy.Handler) error {
	if err := metrics.Register(ctx.GetMetricsRegistry()); err != nil {
		return err
	}
	definition, err := s.define(parent)
	if err != nil {
		return err
	}
	if definition.Pin != nil {
		if err := expandPin(definition.Pin); err != nil {
			return err
		}
		s.learner = source.NewLearner(s.keys.Sources, func(finding source.Finding) { s.revision.Note(warningsOfLearning[finding]) })
	}
	if s.generation, err = generationOf(ctx); err != nil {
		return err
	}
	wrapsProxy := false
	if parent != nil {
		if wrapsProxy, err = s.attach(ctx, parent, &definition); err != nil {
			return err
		}
	}
	if server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server); ok {
		s.describeServer(server, &definition)
		if s.proxy != nil {
			if err := s.proxy.protectErrorRoutes(ctx, server, definition.InNamedRoute); err != nil {
				return err
			}
		}
	}
	s.planPrevious(ctx, parent, &definition)
	if s.keys.Browser != source.NoSource {
		if err := guardCookie(ctx, parent, definition.InNamedRoute); err != nil {
			return err
		}
	}
	if s.FallbackRaw != nil {
		module, err := ctx.LoadModule(s, "FallbackRaw")
		if err != nil {
			return fmt.Errorf("fallback: %w", err)
		}
		s.fallback = module.(reverseproxy.Selector)
	}
	if wrapsProxy {
		// This comes last, since a ring that is this one's fallback reads the source's config too.
		if err := s.proxy.wrapSource(ctx); err != nil {
			return err
		}
	}
	return s.join(ctx, definition)
}

// attach wraps the proxy's transport, and gives the proxy the defaults that the ring needs. What the operator has written wins.
func (s *Selection) attach(ctx caddy.Context, parent *reverseproxy.Handler, d *cluster.Definition) (isFirst bool, err error) {
	s.proxy, isFirst, err = wrapTransport(ctx, parent)
	if err != nil {
		return false, err
	}
	d.Dialer, d.VariesByRequest = s.proxy.dialer, variesByRequest
	d.Transport = s.proxy.transportDigest()
	if d.Pin != nil {
		s.proxy.keepSockets()
	}
	if s.proxy.keepsSockets {
		s.generation.keepers = append(s.generation.keepers, s.proxy)
	}
	if !isFirst {
		return false, nil
	}
	anyResponse, err := s.generation.anyResponse(ctx)
	if err != nil {
		return false, err
	}
	ancestors := ctx.Modules()
	return true, s.proxy.borrowLoop(ctx, anyResponse, ancestors[len(ancestors)-2] == caddy.Module(parent))
}

// define checks the options against the parent's pool. The parent may be nil.
func (s *Selection) define(parent *reverseproxy.Handler) (cluster.Definition, error) {
	definition, sources, err := s.compile()
	if err != nil {
		return definition, err
	}
	s.keys = source.Compile(sources, source.Options{Verbatim: definition.Placement.Layout != "native", MaxBody: s.maxBody()})
	definition.NoKeyCause, definition.OneKeyCause = s.keys.NoKeyCause(), s.keys.OneKeyCause()
	definition.CookiesOnly, definition.Prompts = len(sources) == 1 && s.keys.Browser == 0, s.keys.Prompt != source.NoSource
	s.sessionInBody = definition.Pin != nil && slices.ContainsFunc(sources, source.Source.InBody)
	err = s.describePool(parent, &definition)
	return definition, err
}

// defineFromJSON lets "caddy ring plan" check a policy without provisioning it.
func defineFromJSON(policy json.RawMessage, parent *reverseproxy.Handler) (cluster.Definition, error) {
	s := new(Selection)
	if err := caddy.StrictUnmarshalJSON(policy, s); err != nil {
		return cluster.Definition{}, err
	}
	definition, err := s.define(parent)
	if err != nil {
		return definition, origin.Locate(s.digest(), err)
	}
	return definition, nil
}

// Cleanup lets go of the ring. Requests that are still running can go on using it.
func (s *Selection) Cleanup() error {
	if s.generation == nil {
		return nil
	}
	return s.generation.leave()
}

var (
	_ caddy.Provisioner     = (*Selection)(nil)
	_ caddy.CleanerUpper    = (*Selection)(nil)
	_ caddyfile.Unmarshaler = (*Selection)(nil)
	_ reverseproxy.Selector = (*Selection)(nil)
)
