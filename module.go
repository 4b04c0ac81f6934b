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

// Selection is a load-balancing policy that sends each user, room or URL to the
// same backend every time. It takes a key from each request, such as a header
// or a session id, and chooses the backend by consistent hashing. So when you
// add or remove a backend, only that backend's share of the keys moves.
//
// If a backend fails or has far more than its share of the requests, its keys
// go to their next backend. To keep sessions on their backend through overload,
// short outages and new backends, set `pin` or use a session source such as
// `browser`.
//
// Run `caddy ring status` to see the backends, and `caddy ring lookup KEY` to
// see where a key goes and why.
type Selection struct {
	// Where to find a request's key. Caddy uses the first of these sources that
	// the request has, and that is not empty. Default: the request's URI.
	Key []KeySource `json:"key,omitempty"`

	// The policy that chooses a backend for requests with no key, and for the new
	// users of the `browser` source. By default they are spread at random, by weight.
	FallbackRaw json.RawMessage `json:"fallback,omitempty" caddy:"namespace=http.reverse_proxy.selection_policies inline_key=policy"`

	// The ring's name in logs, metrics and commands. A named ring keeps its pins,
	// drains and counters whatever else you change in the config. Set it if the
	// config has several rings, or if you keep pins in Redis.
	Name string `json:"name,omitempty"`

	// How many points a backend of weight 1 has on the ring. More points spread keys
	// more evenly and take more memory, and changing the number moves keys.
	// Default: 2048, or 67 with the layout `varnish`. The other layouts have a fixed number.
	VNodes *int `json:"vnodes,omitempty"`

	// The weights of backends, by their dial address. A backend with weight 2 gets
	// twice the keys and may have twice the load, and one with 0 gets no keys. Default: 1.
	Weight map[string]float64 `json:"weight,omitempty"`

	// The text to hash for a backend, by its dial address. Set it if a backend's
	// address can change: one that keeps its identity keeps its keys. Default: the dial address.
	Identity map[string]string `json:"identity,omitempty"`

	// How many prompts an LLM server runs at once, by its dial address. Further prompts wait in Caddy.
	// It needs the `prompt` source. Default: the number that the server tells, as `llama-server` does.
	Slots map[string]int `json:"slots,omitempty"`

	// The dial addresses of backends that get requests only while no other backend
	// is available. They must also be among the proxy's upstreams.
	Backup []string `json:"backup,omitempty"`

	// How far over its fair share of the requests in flight a backend may go, as a
	// number from 1 to 10. Past that and the `headroom`, requests without a pin
	// overflow to their next backend. With `"off"` none overflows, and a ring
	// without pins also makes no probes or retries of its own. Default: 1.25.
	BalanceFactor json.RawMessage `json:"balance_factor,omitempty"`

	// How many more requests than its fair load a backend may have before ordinary
	// keys overflow. A lower number spreads load more evenly, and moves more
	// requests. Default: `"auto"`, which grows with the load, and lets a backend
	// of a quiet pool have 24 requests in flight.
	Headroom *int `json:"headroom,omitempty"`

	// How many backends share each key. A request goes to the least loaded of
	// them. More than one cannot be combined with pins. Default: 1.
	Replicas *int `json:"replicas,omitempty"`

	// A backend that joins, recovers or is undrained gets its keys gradually over
	// this duration, such as `"30s"`. Default: `"off"`.
	SlowStart json.RawMessage `json:"slow_start,omitempty"`

	// Set this to `caddy`, `nginx`, `haproxy` or `varnish` when you switch from that
	// proxy's hashing, so that each key keeps its backend. Default: `native`.
	Layout string `json:"layout,omitempty"`

	// Show keys in logs and reports, and not only their hashes. Take care, since
	// keys are often session tokens.
	LogKeys bool `json:"log_keys,omitempty"`

	// The most bytes of a request's body that Caddy reads to find its key.
	// Default: 64 MiB, which is also the highest value.
	MaxBody *int `json:"max_body,omitempty"`

	// When a backend gives errors or no responses, Caddy probes it with `HEAD /`, or
	// with your active health check if you have one. It takes the backend off the
	// ring if the probe fails there and passes on another. Set `"off"` to send no probes.
	Probe string `json:"probe,omitempty"`

	// Makes Caddy remember each key's backend, so that the key stays there when you
	// add backends or the backend is busy. Use it if backends keep sessions. Write
	// `{}` for the defaults. A session source switches pins on by itself.
	Pin *Pin `json:"pin,omitempty"`

	// Named groups of backends, for blue/green deploys and canaries. You can give
	// each a percentage of the users, and drain it as a whole.
	Version []Version `json:"version,omitempty"`

	// Requests with these methods go to every backend. Use it for the `PURGE` of caches.
	// A backend that is away gets them on its return, before it gets keys again.
	Broadcast []string `json:"broadcast,omitempty"`

	// Requests with these methods, such as `PUT`, go to all of a key's `replicas`. Use it
	// only for content that never changes under its URL, as in a build cache.
	Replicate []string `json:"replicate,omitempty"`

	// Signs the cookie of the `browser` source, so that visitors cannot choose their
	// backend. Give all your Caddys the same secret. Write it as an `{env.*}`
	// placeholder, because the admin API shows the config.
	Secret string `json:"secret,omitempty"`

	// The Domain of the `browser` source's cookie. Default: that of the app's own cookies.
	CookieDomain string `json:"cookie_domain,omitempty"`

	// How long browsers keep the `browser` source's cookie: a duration, or `"session"`.
	// Default: 30 days, or longer if the pins or the app's own cookies last longer.
	CookieAge json.RawMessage `json:"cookie_age,omitempty"`

	policy caddyhost.Policy
	// config is nil until the policy is provisioned.
	config *caddyhost.Config
}

// KeySource is one place to look for a request's key.
type KeySource struct {
	// The kind of place: `header`, `cookie`, `query`, `form`, `json`, `uri`,
	// `normalized_uri`, `path`, `path_regexp`, `host`, `client_ip` or `template`.
	// For LLM servers there are `prompt` and `conversation`.
	//
	// The session sources also switch pins on. `browser` gives each browser a cookie
	// that names its backend. `socketio`, `signalr`, `mcp`, `tus` and `responses`
	// remember which backend issued each session id of that protocol.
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

// Version is a named group of backends that run one version of your app.
type Version struct {
	// The name by which `caddy ring drain`, metrics and the request variable `ring_version` know it.
	Name string `json:"name"`

	// The version's share of the keys, or with pins of the new users, from 0 to 100.
	// A version at 0 gets users only while all others are drained or down. Versions
	// without a percentage, and backends in no version, share the rest by weight.
	Percent *float64 `json:"percent,omitempty"`

	// The dial addresses of its backends, which must also be among the proxy's upstreams.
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
