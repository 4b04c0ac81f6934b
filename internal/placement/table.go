package placement

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cespare/xxhash/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Table is a ring with its members' dial addresses. It is immutable.
type Table struct {
	// Ring is nil if Err says why the pool cannot form one.
	Ring *ring.Ring
	Err  error

	// Addresses holds dial addresses, and Canonicals their Canonical forms.
	Addresses, Canonicals []string
	Members               []ring.Member
	// Dials is the pool as it was given. Two spellings of one identity, as DNS
	// may give, are one member.
	Dials []string
	// Fingerprint covers everything that decides which identity gets a key.
	Fingerprint string

	// named marks the members whose identity was given in the config.
	named []bool
	index dialIndex
}

func newTable(dials, identities []string) *Table {
	t := &Table{Dials: dials, index: newDialIndex(len(dials))}
	byIdentity := make(map[string]int, len(dials))
	for i, dial := range dials {
		member, known := byIdentity[identities[i]]
		if !known {
			member, byIdentity[identities[i]] = len(t.Members), len(t.Members)
			t.Addresses, t.Canonicals = append(t.Addresses, dial), append(t.Canonicals, Canonical(dial))
			t.Members = append(t.Members, ring.Member{Identity: identities[i], Weight: 1})
		}
		t.index.add(dial, member)
	}
	t.named = make([]bool, len(t.Members))
	return t
}

func (t *Table) refused(err error) *Table {
	t.Err = err
	return t
}

func (s Spec) build(dials, identities []string) *Table {
	t := newTable(dials, identities)
	for i, address := range t.Canonicals {
		if weight, set := s.Weight[address]; set {
			t.Members[i].Weight = weight
		}
		t.named[i] = s.Identity[address] != ""
	}
	layout, err := s.layout()
	if err != nil {
		return t.refused(err)
	}
	if len(dials) == 0 {
		return t.refused(errors.New("the pool is empty"))
	}
	if t.Ring, err = ring.New(layout, t.Members); err != nil {
		return t.refused(&OptionError{Option: s.blame(t), Err: err})
	}
	t.Members = t.Ring.Members()
	t.Fingerprint = fmt.Sprintf("%012x", xxhash.Sum64(fmt.Appendf(nil, "%x %d %q", t.Ring.Fingerprint(), s.Replicas, s.Key))>>16)
	return t
}

// blame names the option to look at when members that are fine one by one do not form a ring.
func (s Spec) blame(t *Table) string {
	switch {
	case len(t.Members) > ring.MaxMembers:
		return "upstreams"
	case s.VNodes != 0 && slices.ContainsFunc(t.Members, func(m ring.Member) bool { return m.Weight > 0 }):
		return "vnodes"
	}
	return "weight"
}

// Find returns the member that an operator means by an address or an identity.
func (t *Table) Find(text string) (member int, found bool) {
	if member = slices.Index(t.Canonicals, Canonical(text)); member < 0 {
		member = slices.IndexFunc(t.Members, func(m ring.Member) bool { return m.Identity == text })
	}
	return member, member >= 0
}

// Preferred returns the addresses of a key's first n members.
func (t *Table) Preferred(key ring.Key, n int) (addresses []string) {
	for _, member := range t.Ring.Preferred(nil, key, n, nil) {
		addresses = append(addresses, t.Addresses[member])
	}
	return addresses
}

// Alias returns a member's identity if it differs from its address, else "".
func (t *Table) Alias(member int) string {
	if identity := t.Members[member].Identity; identity != t.Addresses[member] {
		return identity
	}
	return ""
}

// Predecessors gives for each member the same backend in an earlier table, or
// ring.None: the one with its address, or else the departed one whose
// configured identity it took over.
func (t *Table) Predecessors(earlier *Table) []int {
	predecessors, current, departed := t.Stayers(earlier), t.byAddress(), map[string]int{}
	for i, address := range earlier.Canonicals {
		if _, stays := current[address]; !stays {
			departed[earlier.Members[i].Identity] = i
		}
	}
	for i, m := range t.Members {
		if before, found := departed[m.Identity]; found && t.named[i] && predecessors[i] == ring.None {
			predecessors[i] = before
		}
	}
	return predecessors
}

func (t *Table) byAddress() map[string]int {
	members := make(map[string]int, len(t.Canonicals))
	for i, address := range t.Canonicals {
		members[address] = i
	}
	return members
}

// Stayers gives for each member the one with its address in an earlier table, or ring.None.
func (t *Table) Stayers(earlier *Table) []int {
	byAddress, stayers := earlier.byAddress(), make([]int, len(t.Members))
	for i, address := range t.Canonicals {
		before, found := byAddress[address]
		if !found {
			before = ring.None
		}
		stayers[i] = before
	}
	return stayers
}

// Without returns the ring as it stands while the marked members are away.
func (t *Table) Without(away []bool) *ring.Ring {
	if t.Ring == nil {
		nobody, _ := ring.New(ring.Native(1), []ring.Member{{Weight: 1}})
		return nobody.Without(0)
	}
	var members []int
	for member, isAway := range away {
		if isAway {
			members = append(members, member)
		}
	}
	return t.Ring.Without(members...)
}
