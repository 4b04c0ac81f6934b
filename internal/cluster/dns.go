package cluster

import (
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// DNS says how a ring looks up its own pool.
type DNS struct {
	Sources []discovery.Source
	// Expand fills in the placeholders that are the same for all requests.
	Expand discovery.Expander
	// Register has the reverse proxy make its upstreams for some dial addresses.
	Register func(dials []string) []backend.Upstream
	// Standby has the upstreams that the config lists for the case that DNS gives none.
	Standby []backend.Upstream
}

// Source returns the source with a canonical name, or nil. dns may be nil.
func (dns *DNS) Source(key string) *discovery.Source {
	if dns == nil {
		return nil
	}
	for i := range dns.Sources {
		if dns.Sources[i].Key == key {
			return &dns.Sources[i]
		}
	}
	return nil
}

// CheckVersions refuses a version with an upstream that the pool can never have. dns may be nil.
func (dns *DNS) CheckVersions(spec placement.Spec) error {
	if dns == nil {
		return nil
	}
	var names []string
	for _, source := range dns.Sources {
		names = append(names, source.Name)
	}
	return spec.CheckDiscoverable(func(address string) bool {
		isStandby := slices.ContainsFunc(dns.Standby, func(u backend.Upstream) bool { return placement.Canonical(u.String()) == address })
		return isStandby || slices.ContainsFunc(dns.Sources, func(s discovery.Source) bool { return s.CanGive(address) })
	}, names)
}
