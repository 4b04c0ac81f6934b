package plan

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/state"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Side is a ring before or after a change.
type Side struct {
	Name string
	// Named is set if the name was configured, and Stock for one of Caddy's own hash policies.
	Named, Stock bool
	Spec         placement.Spec
	Dynamic      bool
	// Dials is empty for a dynamic pool that is not running.
	Dials []string
	// Away holds the canonical addresses of the members that are unhealthy or drained.
	Away map[string]bool
}

// Running returns the side that a live ring is.
func Running(status state.Status) Side {
	s := Side{Name: status.Name, Named: status.Named, Spec: status.Placement, Dynamic: status.Dynamic, Away: map[string]bool{}}
	for _, m := range status.Members {
		s.Dials = append(s.Dials, m.Upstream)
		if m.OffRing() {
			s.Away[placement.Canonical(m.Upstream)] = true
		}
	}
	return s
}

// Build returns the side's table, and its ring without the members that are away.
func (s Side) Build() (table *placement.Table, usable *ring.Ring, err error) {
	switch {
	case len(s.Dials) == 0:
		return nil, nil, fmt.Errorf("ring %q has no known members; a dynamic pool has them only in a running Caddy that has served a request, or from --add", s.Name)
	case s.Dynamic:
		table = s.Spec.Dynamic(s.Dials)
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
	away := make([]bool, len(table.Members))
	for i, address := range table.Canonicals {
		away[i] = s.Away[address]
	}
	return table, table.Without(away), nil
}

// Edited returns the side with members removed, by address or identity, and dial addresses added.
func (s Side) Edited(remove, add []string) (Side, error) {
	hadMembers := len(s.Dials) > 0
	fromSRV := s.Dynamic && slices.ContainsFunc(s.Dials, func(dial string) bool { return strings.Contains(dial, ".:") })
	s.Dials, s.Spec.Weight, s.Spec.Identity = slices.Clone(s.Dials), maps.Clone(s.Spec.Weight), maps.Clone(s.Spec.Identity)
	for _, upstream := range remove {
		upstream = strings.TrimSpace(upstream)
		for _, address := range placement.Expand(upstream) {
			i := slices.IndexFunc(s.Dials, func(dial string) bool {
				return placement.Canonical(dial) == address || upstream != "" && s.Spec.Identity[placement.Canonical(dial)] == upstream
			})
			if i < 0 {
				return s, fmt.Errorf("ring %q has no upstream %q to remove; it has %s", s.Name, upstream, placement.Summary(s.Dials))
			}
			delete(s.Spec.Weight, placement.Canonical(s.Dials[i]))
			delete(s.Spec.Identity, placement.Canonical(s.Dials[i]))
			s.Dials = slices.Delete(s.Dials, i, i+1)
		}
	}
	if len(s.Dials)+len(add) > ring.MaxMembers {
		return s, fmt.Errorf("ring %q would be past the limit of %d members; add fewer", s.Name, ring.MaxMembers)
	}
	for _, dial := range add {
		if s.has(dial) {
			return s, fmt.Errorf("ring %q already has the upstream %s", s.Name, dial)
		}
		if fromSRV {
			dial = rooted(dial)
		}
		s.Dials = append(s.Dials, dial)
	}
	if len(s.Dials) == 0 && hadMembers {
		return s, fmt.Errorf("ring %q would have no upstream left; keep or add one", s.Name)
	}
	return s, nil
}

func (s Side) has(dial string) bool {
	address := placement.Canonical(dial)
	return slices.ContainsFunc(s.Dials, func(other string) bool { return placement.Canonical(other) == address })
}

// rooted spells a name as an SRV answer will, with the final dot that is part of what is hashed.
func rooted(dial string) string {
	host, port, err := net.SplitHostPort(dial)
	if _, notIP := netip.ParseAddr(host); err != nil || notIP == nil {
		return dial
	}
	return net.JoinHostPort(strings.TrimSuffix(host, ".")+".", port)
}

// Pair gives for each new ring the index of the old one that it replaces, or -1.
func Pair(olds, news []Side) []int {
	pairs := slices.Repeat([]int{-1}, len(news))
	unnamed := func(a, b Side) bool { return !a.Named || !b.Named }
	rings := len(slices.DeleteFunc(slices.Clone(olds), func(s Side) bool { return s.Stock }))
	for _, same := range []func(a, b Side) bool{
		func(a, b Side) bool { return a.Named && b.Named && a.Name == b.Name },
		func(a, b Side) bool { return len(news) == 1 && (len(olds) == 1 || rings == 1 && !a.Stock) },
		func(a, b Side) bool {
			return unnamed(a, b) && len(a.Dials) > 0 && slices.Equal(a.Dials, b.Dials) && slices.Equal(a.Spec.Key, b.Spec.Key)
		},
		func(a, b Side) bool { return unnamed(a, b) && slices.ContainsFunc(b.Dials, a.has) },
		func(a, b Side) bool { return unnamed(a, b) && a.Name == b.Name && a.Dynamic && b.Dynamic },
	} {
		for n := range news {
			for o := 0; o < len(olds) && pairs[n] < 0; o++ {
				if !slices.Contains(pairs, o) && same(olds[o], news[n]) {
					pairs[n] = o
				}
			}
		}
	}
	return pairs
}
