package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/key"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/plan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/state"
)

// Definer checks a policy's JSON, less its "policy" field, as provisioning it under parent would.
type Definer func(policy json.RawMessage, parent *reverseproxy.Handler) (state.Definition, error)

// ringFinder reads the rings out of a JSON config. Provisioning it would open logs and probe upstreams.
type ringFinder struct {
	define       Definer
	definitions  state.Config
	rings, stock []plan.Side
}

// findRings returns a config's rings, and its proxies that use one of Caddy's own hash policies.
func findRings(config []byte, define Definer) (rings, stock []plan.Side, err error) {
	f := ringFinder{define: define}
	if err := f.walk(caddy.RemoveMetaFields(config)); err != nil {
		return nil, nil, err
	}
	configured := make([]string, len(f.rings))
	for i, side := range f.rings {
		configured[i] = side.Name
	}
	for i, name := range state.Names(configured) {
		f.rings[i].Name = name
	}
	return f.rings, f.stock, nil
}

// walk goes in the order that gives unnamed rings their numbers: servers by name, and routes first.
func (f *ringFinder) walk(node json.RawMessage) error {
	var children []json.RawMessage
	var object map[string]json.RawMessage
	if json.Unmarshal(node, &children) != nil && json.Unmarshal(node, &object) == nil {
		if string(object["handler"]) == `"reverse_proxy"` {
			if err := f.visitProxy(node); err != nil {
				return err
			}
		}
		children = append(children, object["routes"])
		delete(object, "routes")
		for _, field := range slices.Sorted(maps.Keys(object)) {
			children = append(children, object[field])
		}
	}
	for _, child := range children {
		if err := f.walk(child); err != nil {
			return err
		}
	}
	return nil
}

func (f *ringFinder) visitProxy(node json.RawMessage) error {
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
	return f.visitPolicy(proxy.LoadBalancing.SelectionPolicyRaw, proxy, side)
}

// stockSources gives the key source that stands for each of Caddy's own hash policies.
var stockSources = map[string]key.Source{
	"header":         {Source: "header"},
	"query":          {Source: "query"},
	"uri_hash":       {Source: "uri"},
	"client_ip_hash": {Source: "client_ip"},
	"ip_hash":        {Source: "template", Text: "{http.request.remote.host}"},
}

func (f *ringFinder) visitPolicy(raw json.RawMessage, proxy *reverseproxy.Handler, side plan.Side) error {
	var fields map[string]json.RawMessage
	if json.Unmarshal(raw, &fields) != nil {
		return nil
	}
	if err := f.visitPolicy(fields["fallback"], proxy, side); err != nil {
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
	if _, isNew, err := f.definitions.Add(definition); err != nil {
		return fmt.Errorf("consistent_ring: name: %w", err)
	} else if isNew {
		side.Name, side.Named, side.Spec = definition.Name, definition.Name != "", definition.Placement
		f.rings = append(f.rings, side)
	}
	return nil
}
