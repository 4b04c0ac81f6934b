// Package consistentring adds "lb_policy consistent_ring" to Caddy's reverse
// proxy, along with "ring_learn", admin routes, metrics and the "caddy ring" commands.
package consistentring

import (
	"encoding/json"
	"fmt"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/caddyhost"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cli"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session"
)

func init() {
	caddy.RegisterModule(new(Selection))
	caddy.RegisterModule(new(session.Learn))
	caddy.RegisterModule(admin.API{})
	httpcaddyfile.RegisterHandlerDirective("ring_learn", session.ParseLearn)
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

	// How many prompts an LLM server runs at once, by upstream address. Further prompts wait in Caddy.
	// It needs the `prompt` source. Default: the number that the server tells, as `llama-server` does.
	Slots map[string]int `json:"slots,omitempty"`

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

	// `"off"` keeps the ring from sending HTTP probes. By default it probes an upstream that gives
	// errors or no responses, and takes it off the ring if the probe fails there and passes on another.
	Probe string `json:"probe,omitempty"`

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

	policy caddyhost.Policy
	// config is nil until the policy is provisioned.
	config *caddyhost.Config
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

// Version is a group of upstreams that run one version of the app.
type Version struct {
	// The name, for `ring_version`, commands and metrics.
	Name string `json:"name"`

	// The part of the keys, or with pins of the newcomers, that the version gets, from 0 to 100.
	// Versions without one, and upstreams that are in no version, share the rest by weight.
	Percent *float64 `json:"percent,omitempty"`

	Upstreams []string `json:"upstreams"`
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

var (
	_ caddy.Provisioner     = (*Selection)(nil)
	_ caddy.CleanerUpper    = (*Selection)(nil)
	_ caddyfile.Unmarshaler = (*Selection)(nil)
	_ reverseproxy.Selector = (*Selection)(nil)
)
