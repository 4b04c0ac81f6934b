// Package consistentring adds "lb_policy consistent_ring" to Caddy's reverse
// proxy, along with its admin routes, metrics and the "caddy ring" commands.
package consistentring

import (
	"encoding/json"
	"fmt"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cli"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/key"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/metrics"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/origin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/state"
)

func init() {
	caddy.RegisterModule(new(Selection))
	caddy.RegisterModule(admin.API{})
	cli.Register(defineFromJSON)
}

// Selection sends each key to a stable upstream on a consistent-hash ring,
// with a bound on every upstream's load.
type Selection struct {
	// Where to find a request's key. The first source that is present and not
	// empty wins. Default: the URI.
	Key []KeySource `json:"key,omitempty"`

	// The policy for requests that have no key. Default: `random`.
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

	// How far over its fair share of the requests in flight an upstream may go:
	// a number from 1 to 10, or `"off"` for no bound. Default: 1.25.
	BalanceFactor json.RawMessage `json:"balance_factor,omitempty"`

	// The least that the bound can be, and how many requests beyond it an
	// upstream takes for keys that are not hot. Default: 8.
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

	keys        key.Chain
	fallback    reverseproxy.Selector
	generation  *generation
	ring        *state.Ring
	selectsOnce bool

	// listed is the handler's own list of upstreams, and static the same for the
	// balancer, unless the handler has a dynamic source.
	listed reverseproxy.UpstreamPool
	static []balance.Upstream
	// scope holds the placeholders in a dynamic source.
	scope []string
}

// KeySource is one place to look for a request's key.
type KeySource struct {
	// One of `header`, `cookie`, `query`, `uri`, `path`, `host`, `client_ip`,
	// `normalized_uri` and `template`.
	Source string `json:"source"`

	// The name of the header, cookie or query parameter.
	Name string `json:"name,omitempty"`

	// The query parameters that `normalized_uri` leaves out. A final `*` matches any ending.
	Ignore []string `json:"ignore,omitempty"`

	// The text of a `template`, with at least one placeholder. If any of them is
	// empty or unknown, the request has no such key.
	Text string `json:"text,omitempty"`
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
	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	if server != nil {
		definition.Server = server.Name()
	}
	s.selectsOnce = selectsOnce(parent, server)
	s.fallback = reverseproxy.RandomSelection{}
	if s.FallbackRaw != nil {
		module, err := ctx.LoadModule(s, "FallbackRaw")
		if err != nil {
			return fmt.Errorf("fallback: %w", err)
		}
		s.fallback = module.(reverseproxy.Selector)
	}
	return s.join(ctx, definition)
}

// define checks the options against the parent's pool. The parent may be nil.
func (s *Selection) define(parent *reverseproxy.Handler) (state.Definition, error) {
	definition, sources, err := s.compile()
	if err != nil {
		return definition, err
	}
	s.keys = key.Compile(sources, definition.Placement.Layout != "native")
	err = s.describePool(parent, &definition)
	return definition, err
}

// defineFromJSON lets "caddy ring plan" check a policy without provisioning it.
func defineFromJSON(policy json.RawMessage, parent *reverseproxy.Handler) (state.Definition, error) {
	s := new(Selection)
	if err := caddy.StrictUnmarshalJSON(policy, s); err != nil {
		return state.Definition{}, err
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
