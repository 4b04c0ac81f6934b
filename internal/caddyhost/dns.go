package caddyhost

import (
	"cmp"
	"context"
	"encoding/json"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// Caddy's own DNS sources ask only when a request comes, cannot be made to ask again, and do not
// say which name an address is from. So a ring reads their options, and looks the names up itself.

// defaultRefresh is that of Caddy's sources.
const defaultRefresh = time.Minute

// dnsOptions has all options of the sources a, srv and multi. A source with any other is left to Caddy.
type dnsOptions struct {
	Source        string                         `json:"source"`
	Sources       []json.RawMessage              `json:"sources"`
	Name          string                         `json:"name"`
	Port          string                         `json:"port"`
	Service       string                         `json:"service"`
	Proto         string                         `json:"proto"`
	Versions      *reverseproxy.IPVersions       `json:"versions"`
	DialNetwork   string                         `json:"dial_network"`
	Refresh       caddy.Duration                 `json:"refresh"`
	Grace         caddy.Duration                 `json:"grace_period"`
	Resolver      *reverseproxy.UpstreamResolver `json:"resolver"`
	DialTimeout   caddy.Duration                 `json:"dial_timeout"`
	FallbackDelay caddy.Duration                 `json:"dial_fallback_delay"`
}

// ReadDNS returns how a ring looks up a proxy's pool itself, or nil if the proxy's dynamic source is not one of Caddy's DNS sources.
func ReadDNS(parent *reverseproxy.Handler) *cluster.DNS {
	sources, isDNS := readSources(parent.DynamicUpstreamsRaw)
	if !isDNS {
		return nil
	}
	dns := &cluster.DNS{Sources: sources, Expand: expandGlobals}
	dns.Register = func(dials []string) []backend.Upstream { return register(parent, dials) }
	for _, upstream := range parent.Upstreams {
		dns.Standby = append(dns.Standby, upstream)
	}
	return dns
}

func expandGlobals(text string) string { return caddy.NewReplacer().ReplaceAll(text, "") }

func readSources(raw json.RawMessage) (sources []discovery.Source, isDNS bool) {
	var o dnsOptions
	if caddy.StrictUnmarshalJSON(raw, &o) != nil {
		return nil, false
	}
	switch o.Source {
	case "a", "srv":
		source, err := o.source()
		source.ID = string(raw)
		return []discovery.Source{source}, err == nil
	case "multi":
		for _, inner := range o.Sources {
			found, isDNS := readSources(inner)
			if !isDNS {
				return nil, false
			}
			sources = append(sources, found...)
		}
	}
	return sources, sources != nil
}

func (o *dnsOptions) source() (s discovery.Source, err error) {
	s = discovery.Source{
		IsSRV:   o.Source == "srv",
		Host:    o.Name,
		Refresh: cmp.Or(time.Duration(o.Refresh), defaultRefresh),
		Grace:   time.Duration(o.Grace),
	}
	if s.IsSRV {
		if o.Service != "" || o.Proto != "" {
			s.Host = "_" + o.Service + "._" + o.Proto + "." + o.Name
		}
		s.Name = s.Host
		s.Network = o.DialNetwork
	} else {
		s.Port = cmp.Or(o.Port, "80")
		s.Name = s.Host + ":" + s.Port
		s.Network = ipNetwork(o.Versions)
	}
	if !VariesByRequest(s.Name) {
		s.Name = expandGlobals(s.Name)
		s.Port = expandGlobals(s.Port)
	}
	s.Key = placement.Canonical(s.Name)
	err = o.setResolvers(&s)
	return s, err
}

func ipNetwork(versions *reverseproxy.IPVersions) string {
	if versions == nil {
		return "ip"
	}
	wantsIPv4 := versions.IPv4 != nil && *versions.IPv4
	wantsIPv6 := versions.IPv6 != nil && *versions.IPv6
	switch {
	case wantsIPv4 == wantsIPv6:
		return "ip"
	case wantsIPv4:
		return "ip4"
	}
	return "ip6"
}

func (o *dnsOptions) setResolvers(s *discovery.Source) error {
	if o.Resolver == nil || len(o.Resolver.Addresses) == 0 {
		s.Resolver = net.DefaultResolver
		return nil
	}
	var servers, overTCP []caddy.NetworkAddress
	for _, address := range o.Resolver.Addresses {
		server, err := caddy.ParseNetworkAddressWithDefaults(address, "udp", 53)
		if err != nil {
			return err
		}
		servers = append(servers, server)
		if family, isUDP := strings.CutPrefix(server.Network, "udp"); isUDP {
			server.Network = "tcp" + family
			overTCP = append(overTCP, server)
		}
	}
	s.Servers = strings.Join(o.Resolver.Addresses, ", ")
	s.Resolver = o.resolverFor(servers)
	if overTCP != nil {
		s.OverTCP = o.resolverFor(overTCP)
	}
	return nil
}

// resolverFor returns one that asks any of some servers, as Caddy's does.
func (o *dnsOptions) resolverFor(servers []caddy.NetworkAddress) *net.Resolver {
	dialer := &net.Dialer{Timeout: time.Duration(o.DialTimeout), FallbackDelay: time.Duration(o.FallbackDelay)}
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		server := servers[rand.IntN(len(servers))]
		return dialer.DialContext(ctx, server.Network, server.JoinHostPort(0))
	}}
}

// register returns upstreams that have Caddy's counts, passive checks and request limit. Caddy gives those only
// to what a source returns for a request, so a copy of the proxy gets a request for which no upstream is selected.
func register(parent *reverseproxy.Handler, dials []string) []backend.Upstream {
	pool := newUpstreams(dials)
	handler := *parent
	handler.Rewrite = nil
	handler.DynamicUpstreams = fixedSource(pool)
	handler.LoadBalancing = &reverseproxy.LoadBalancing{SelectionPolicy: selectNone{}}
	// The error is the 503 of that request.
	_ = handler.ServeHTTP(discardedResponse{}, trialRequest(http.MethodGet), noHandler)
	upstreams := make([]backend.Upstream, len(pool))
	for i, upstream := range pool {
		if upstream.Host == nil {
			upstream.Host = new(reverseproxy.Host)
			caddy.Log().Error("this Caddy has not set up an upstream from DNS, which so has no passive checks or request limit; build with Caddy " + knownGoodCaddy)
		}
		upstreams[i] = upstream
	}
	return upstreams
}

func newUpstreams(dials []string) reverseproxy.UpstreamPool {
	pool := make(reverseproxy.UpstreamPool, len(dials))
	for i, dial := range dials {
		pool[i] = &reverseproxy.Upstream{Dial: dial}
	}
	return pool
}

type fixedSource reverseproxy.UpstreamPool

func (s fixedSource) GetUpstreams(*http.Request) ([]*reverseproxy.Upstream, error) { return s, nil }

type selectNone struct{}

func (selectNone) Select(reverseproxy.UpstreamPool, *http.Request, http.ResponseWriter) *reverseproxy.Upstream {
	return nil
}

// ringSource takes the place of a DNS source in the proxy. The ring has its own upstreams, so Caddy needs none.
type ringSource struct {
	policy *Policy
	// isForOuterPolicy is set if the ring is the fallback of another policy, which does need them.
	isForOuterPolicy bool
}

// GetUpstreams implements reverseproxy.UpstreamSource.
func (s ringSource) GetUpstreams(r *http.Request) ([]*reverseproxy.Upstream, error) {
	if !s.isForOuterPolicy {
		return nil, nil
	}
	view := s.policy.discover(r)
	if view == nil {
		return nil, nil
	}
	defer view.Release()
	var dials []string
	for _, upstream := range s.policy.offeredBy(view) {
		dials = append(dials, upstream.Dial)
	}
	// Caddy writes to each upstream that it is given.
	return newUpstreams(dials), nil
}
