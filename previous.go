package consistentring

import (
	"bytes"
	"encoding/json"
	"reflect"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
)

const previousPlaceholder = "http.reverse_proxy.ring.previous"

// previous returns the value of the placeholder, and notes whether the backend is told of it.
// A response header or a log reads it once the request has been sent, and so tells no backend.
func (e *exchange) previous() string {
	address := e.Previous()
	switch {
	case !e.sent:
		e.fills = address != ""
	case address != "" && e.respond == nil && e.policy.transportNamesPrevious:
		// A transport reads its own placeholders while it sends, as FastCGI does for env.
		e.Pool.NoteFill()
	}
	return address
}

// planPrevious tells the ring whether to keep former tables. It is called once the policy has its proxy.
func (s *Selection) planPrevious(ctx caddy.Context, parent *reverseproxy.Handler, d *cluster.Definition) {
	d.NamesPrevious = s.generation.usesPrevious(ctx, parent)
	if d.NamesPrevious && s.proxy != nil {
		s.transportNamesPrevious = mentionsPrevious(caddyconfig.JSON(s.proxy.inner, nil))
	}
}

// usesPrevious reports whether the config has the placeholder, without which a ring need keep no former tables.
// Any handler may read it, before or after the proxy, so the whole HTTP app is searched, once for all its rings.
func (g *generation) usesPrevious(ctx caddy.Context, parent *reverseproxy.Handler) bool {
	if g.namesPrevious != nil {
		return *g.namesPrevious
	}
	config := configOf(ctx)
	if config == nil || parent == nil {
		return true
	}
	// Caddy keeps an app's JSON until that app is provisioned.
	if app := config.AppsRaw["http"]; app != nil {
		g.namesPrevious = new(mentionsPrevious(app))
		return *g.namesPrevious
	}
	// The proxy is loaded outside the HTTP app.
	return mentionsPrevious(caddyconfig.JSON(parent, nil))
}

func mentionsPrevious(config json.RawMessage) bool {
	return bytes.Contains(config, []byte(previousPlaceholder))
}

// configOf returns the config that is being provisioned, which Caddy keeps in a private field, or nil.
func configOf(ctx caddy.Context) *caddy.Config {
	field := reflect.ValueOf(ctx).FieldByName("cfg")
	if !field.IsValid() || field.Type() != reflect.TypeFor[*caddy.Config]() {
		return nil
	}
	return (*caddy.Config)(field.UnsafePointer())
}
