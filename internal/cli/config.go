package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/plan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// Definer checks a policy's JSON, less its "policy" field, as provisioning it under parent would.
type Definer func(policy json.RawMessage, parent *reverseproxy.Handler) (cluster.Definition, error)

// ringFinder reads the rings out of a JSON config. Provisioning it would open logs and probe upstreams.
type ringFinder struct {
	define Definer
	stage  *cluster.Stage
	stock  []plan.Side
	// hosts and listen are those of the site and the server that the walk is in.
	hosts, listen []string
}

// findRings returns a config's rings, and its proxies that use one of Caddy's own hash policies.
func findRings(config []byte, define Definer) (rings, stock []plan.Side, err error) {
	f := ringFinder{define: define, stage: new(cluster.Registry).NewStage()}
	if err := f.walk(caddy.RemoveMetaFields(config), nil); err != nil {
		return nil, nil, err
	}
	for _, r := range f.stage.Named() {
		rings = append(rings, plan.Side{Traits: r.Traits(), Spec: r.Placement, Dynamic: r.Source != "", Linger: r.Linger})
	}
	return rings, f.stock, nil
}

// walk goes through a server in the order that Caddy provisions it: routes first. path has the fields that lead to the node.
func (f *ringFinder) walk(node json.RawMessage, path []string) error {
	var elements []json.RawMessage
	var object map[string]json.RawMessage
	if json.Unmarshal(node, &elements) != nil && json.Unmarshal(node, &object) == nil && string(object["handler"]) == `"reverse_proxy"` {
		if err := f.visitProxy(node, path); err != nil {
			return err
		}
	}
	f.noteSite(object, path)
	for _, element := range elements {
		if err := f.walk(element, path); err != nil {
			return err
		}
	}
	others := slices.DeleteFunc(slices.Sorted(maps.Keys(object)), func(field string) bool { return field == "routes" })
	for _, field := range append([]string{"routes"}, others...) {
		if object[field] == nil {
			continue
		}
		if err := f.walk(object[field], append(slices.Clip(path), field)); err != nil {
			return err
		}
	}
	return nil
}

func (f *ringFinder) noteSite(object map[string]json.RawMessage, path []string) {
	if object == nil || len(path) < 4 || !slices.Equal(path[:3], []string{"apps", "http", "servers"}) {
		return
	}
	switch strings.Join(path[4:], "/") {
	case "":
		f.listen = nil
		_ = json.Unmarshal(object["listen"], &f.listen)
	case "routes", "errors/routes", "named_routes":
		var matchers []struct{ Host []string }
		_ = json.Unmarshal(object["match"], &matchers)
		f.hosts = nil
		for _, matcher := range matchers {
			f.hosts = append(f.hosts, matcher.Host...)
		}
	}
}

func (f *ringFinder) visitProxy(node json.RawMessage, path []string) error {
	proxy := new(reverseproxy.Handler)
	if err := json.Unmarshal(node, proxy); err != nil {
		return fmt.Errorf("reverse_proxy: %w", err)
	}
	if proxy.LoadBalancing == nil {
		return nil
	}
	side := plan.Side{Dynamic: proxy.DynamicUpstreamsRaw != nil}
	if slices.Contains(proxy.Upstreams, nil) {
		return errors.New("reverse_proxy: an upstream is null; give it a dial address")
	}
	if !side.Dynamic {
		for _, upstream := range proxy.Upstreams {
			side.Dials = append(side.Dials, upstream.Dial)
		}
	}
	return f.visitPolicy(proxy.LoadBalancing.SelectionPolicyRaw, proxy, side, path)
}

// stockSources gives the key source that stands for each of Caddy's own hash policies.
var stockSources = map[string]source.Source{
	"header":         {Source: "header"},
	"query":          {Source: "query"},
	"uri_hash":       {Source: "uri"},
	"client_ip_hash": {Source: "client_ip"},
	"ip_hash":        {Source: "template", Text: "{http.request.remote.host}"},
}

func (f *ringFinder) visitPolicy(raw json.RawMessage, proxy *reverseproxy.Handler, side plan.Side, path []string) error {
	var fields map[string]json.RawMessage
	if json.Unmarshal(raw, &fields) != nil {
		return nil
	}
	if err := f.visitPolicy(fields["fallback"], proxy, side, path); err != nil {
		return err
	}
	text := func(field string) (value string) {
		_ = json.Unmarshal(fields[field], &value)
		return value
	}
	if source, isHash := stockSources[text("policy")]; isHash {
		source.Name = text("field") + text("key")
		spelled, _ := source.Clean()
		side.Name, side.Stock = "lb_policy "+text("policy"), true
		side.Spec = placement.Spec{Layout: "caddy", Replicas: 1, Key: []string{spelled.String()}}
		side.Key = side.Spec.Key
		f.stock = append(f.stock, side)
	}
	if text("policy") != "consistent_ring" {
		return nil
	}
	delete(fields, "policy")
	options, _ := json.Marshal(fields)
	definition, err := f.define(options, proxy)
	if err != nil {
		return fmt.Errorf("consistent_ring: %w", err)
	}
	if len(path) > 4 && slices.Equal(path[:3], []string{"apps", "http", "servers"}) {
		definition.Server, definition.InNamedRoute = path[3], path[4] == "named_routes"
	}
	definition.Sites = cluster.SiteNames(f.hosts, f.listen)
	if _, err := f.stage.Add(definition); err != nil {
		return fmt.Errorf("consistent_ring: name: %w", err)
	}
	return nil
}
