package plan

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Side is a ring before or after a change.
type Side struct {
	// Its Dials is empty for a dynamic pool that is not running.
	cluster.Traits
	// Stock is set for one of Caddy's own hash policies.
	Stock   bool
	Spec    placement.Spec
	Dynamic bool
	// Sources has the DNS names of each dial address, if the ring looks its pool up itself.
	Sources map[string][]string
	// Away holds the canonical addresses of the members that are unhealthy or drained.
	Away   map[string]bool
	Drains []string
	// Pins counts the running ring's pins by dial address, and Lingering those on backends that have left it.
	Pins, Lingering map[string]int
	Linger          time.Duration
}

// Running returns the side that a live ring is.
func Running(status report.Status) Side {
	s := Side{
		Traits: cluster.Traits{
			Name: status.Name, Named: status.Named, Pinned: status.Pins != nil, Signature: status.Signature, Source: status.Source, Key: status.Placement.Key,
			Sites: status.Sites,
		},
		Spec: status.Placement, Dynamic: status.Dynamic, Away: map[string]bool{}, Drains: status.Drains, Pins: map[string]int{},
		Sources: map[string][]string{},
	}
	for _, m := range status.Members {
		s.Dials, s.Pins[m.Upstream] = append(s.Dials, m.Upstream), m.AllPins()
		s.Sources[m.Upstream] = m.Names
		if m.OffRing() {
			s.Away[placement.Canonical(m.Upstream)] = true
		}
	}
	if status.Pins != nil {
		s.Linger, s.Lingering = time.Duration(status.Pins.Linger*float64(time.Second)), map[string]int{}
	}
	for _, l := range status.Lingering {
		if !s.has(l.Upstream) {
			s.Lingering[l.Upstream] = l.Pins
		}
	}
	return s
}

// Losses says what ends with a ring that the new config does not take over.
func (s Side) Losses() string {
	losses, pins := "all its keys lose their place", 0
	for _, count := range s.Pins {
		pins += count
	}
	if pins > 0 {
		losses += fmt.Sprintf(", its %d pinned keys break", pins)
	}
	if len(s.Drains) > 0 {
		losses += ", and the drains of " + placement.Summary(s.Drains) + " end"
	}
	return losses
}

// build returns the side's table, and marks the members that are away.
func (s Side) build() (table *placement.Table, away []bool, err error) {
	switch {
	case len(s.Dials) == 0:
		return nil, nil, fmt.Errorf("ring %q has no known backends; a dynamic pool has them only in a running Caddy that has served a request, or from --add", s.Name)
	case s.Dynamic:
		table = s.Spec.Discovered(s.Dials, s.Sources)
		err = table.Err
	case s.Stock:
		// Caddy's own policies allow an upstream to be listed twice.
		table = s.Spec.Listed(s.Dials)
		err = table.Err
	default:
		table, err = s.Spec.Static(s.Dials)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("ring %q: %w", s.Name, err)
	}
	away = make([]bool, len(table.Members))
	for i, address := range table.Canonicals {
		away[i] = s.Away[address]
	}
	return table, away, nil
}

// Edited returns the side with members removed, by address, identity or version, and dial addresses added.
func (s Side) Edited(remove, add []string) (Side, error) {
	hadMembers := len(s.Dials) > 0
	fromSRV := s.Dynamic && slices.ContainsFunc(s.Dials, func(dial string) bool { return strings.Contains(dial, ".:") })
	network := ""
	if fromSRV && strings.Contains(s.Dials[0], "/") {
		network = s.Dials[0][:strings.Index(s.Dials[0], "/")+1]
	}
	s.Dials, s.Spec.Weight, s.Spec.Identity = slices.Clone(s.Dials), maps.Clone(s.Spec.Weight), maps.Clone(s.Spec.Identity)
	for _, upstream := range remove {
		upstream = strings.TrimSpace(upstream)
		addresses := placement.Expand(upstream)
		if v := slices.IndexFunc(s.Spec.Versions, func(v placement.Version) bool { return strings.EqualFold(v.Name, upstream) }); v >= 0 {
			addresses, s.Spec.Versions = s.Spec.Versions[v].Upstreams, slices.Delete(slices.Clone(s.Spec.Versions), v, v+1)
		}
		for _, address := range s.withoutNames(addresses) {
			i := slices.IndexFunc(s.Dials, func(dial string) bool {
				return placement.Means(address, placement.Canonical(dial)) || upstream != "" && s.Spec.IdentityOf(placement.Canonical(dial)) == upstream
			})
			if i < 0 {
				return s, fmt.Errorf("ring %q has no backend %q to remove; it has %s", s.Name, upstream, placement.Summary(s.Dials))
			}
			removed := func(typed string) bool { return placement.Means(typed, placement.Canonical(s.Dials[i])) }
			maps.DeleteFunc(s.Spec.Weight, func(typed string, _ float64) bool { return removed(typed) })
			maps.DeleteFunc(s.Spec.Identity, func(typed, _ string) bool { return removed(typed) })
			s.Spec.Backup = slices.DeleteFunc(slices.Clone(s.Spec.Backup), removed)
			s.Spec.Versions = slices.Clone(s.Spec.Versions)
			for v, version := range s.Spec.Versions {
				s.Spec.Versions[v].Upstreams = slices.DeleteFunc(slices.Clone(version.Upstreams), removed)
			}
			s.Dials = slices.Delete(s.Dials, i, i+1)
		}
	}
	if len(s.Dials)+len(add) > ring.MaxMembers {
		return s, fmt.Errorf("ring %q would be past the limit of %d backends; add fewer", s.Name, ring.MaxMembers)
	}
	for _, dial := range add {
		if s.has(dial) {
			return s, fmt.Errorf("ring %q already has the backend %s", s.Name, dial)
		}
		if fromSRV {
			dial = network + rooted(strings.TrimPrefix(dial, network))
		}
		s.Dials = append(s.Dials, dial)
	}
	if len(s.Dials) == 0 && hadMembers {
		return s, fmt.Errorf("ring %q would have no backend left; keep or add one", s.Name)
	}
	return s, nil
}

// withoutNames puts its addresses in the place of each DNS name.
func (s Side) withoutNames(upstreams []string) (addresses []string) {
	for _, upstream := range upstreams {
		before := len(addresses)
		for _, dial := range s.Dials {
			if slices.Contains(s.Sources[dial], upstream) {
				addresses = append(addresses, placement.Canonical(dial))
			}
		}
		if len(addresses) == before {
			addresses = append(addresses, upstream)
		}
	}
	return addresses
}

func (s Side) has(dial string) bool {
	address := placement.Canonical(dial)
	return slices.ContainsFunc(s.Dials, func(other string) bool { return placement.Means(address, placement.Canonical(other)) })
}

// rooted spells a name as an SRV answer will, with the final dot that is part of what is hashed.
func rooted(dial string) string {
	host, port, err := net.SplitHostPort(dial)
	if _, notIP := netip.ParseAddr(host); err != nil || notIP == nil {
		return dial
	}
	return net.JoinHostPort(strings.TrimSuffix(host, ".")+".", port)
}

// Pairing is the old side that a new ring is compared with.
type Pairing struct {
	// Old is -1 if there is none.
	Old int
	// Carried is set if a reload would hand its drains, health and pins on.
	Carried bool
}

// Pair goes by the rule of a reload. A ring that this leaves without a predecessor
// is still compared with a stock policy that it replaces, or with the only ring there was.
func Pair(olds, news []Side) []Pairing {
	pairs := slices.Repeat([]Pairing{{Old: -1}}, len(news))
	for _, stock := range [...]bool{false, true} {
		oldTraits, oldIndexes := traitsOf(olds, func(o int) bool { return olds[o].Stock == stock })
		newTraits, newIndexes := traitsOf(news, func(n int) bool { return pairs[n].Old < 0 })
		if len(oldIndexes) == 1 && len(news) == 1 && pairs[0].Old < 0 {
			pairs[0].Old = oldIndexes[0]
		}
		for n, o := range cluster.Match(oldTraits, newTraits) {
			if o >= 0 {
				pairs[newIndexes[n]] = Pairing{oldIndexes[o], !stock}
			}
		}
	}
	return pairs
}

func traitsOf(sides []Side, wanted func(int) bool) (traits []cluster.Traits, indexes []int) {
	for i, s := range sides {
		if s.Dynamic {
			s.Dials = nil
		}
		if wanted(i) {
			traits, indexes = append(traits, s.Traits), append(indexes, i)
		}
	}
	return traits, indexes
}
