package placement

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	"github.com/cespare/xxhash/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/intern"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Table is a ring with its members' dial addresses. It is immutable.
type Table struct {
	// Ring is nil if Err says why the pool cannot form one. It gives backups no
	// points, unless the pool has nothing else.
	Ring *ring.Ring
	Err  error
	// Backups has the same members in the same order, with points for the backups alone. It is nil if there are none.
	Backups *ring.Ring

	// Addresses holds dial addresses, and Canonicals their Canonical forms.
	Addresses, Canonicals []string
	Members               []ring.Member
	Backup                []bool
	// Dials is the pool as it was given. Two spellings of one address, as DNS may give, are one member.
	Dials []string
	// Displaced lists the addresses whose identity the config gives to another member. They serve as backups.
	Displaced []string
	// Fingerprint covers everything that decides which identity gets a key.
	Fingerprint string

	// Sources is nil unless the ring has looked the pool up itself. It has each member's canonical DNS names.
	Sources [][]string

	// Versions is nil for a ring without them. VersionOf has each member's index in it.
	Versions  []VersionRange
	VersionOf []int

	// named marks the members whose identity was given in the config.
	named  []bool
	byDial map[string]int
}

func (s Spec) newTable(dials, identities []string) *Table {
	t := &Table{Dials: dials, byDial: make(map[string]int, len(dials))}
	canonicals, holders := make([]string, len(dials)), make(map[string]string, len(dials))
	for i, dial := range dials {
		canonicals[i] = Canonical(dial)
		if holders[identities[i]] == "" || s.IdentityOf(canonicals[i]) != "" {
			holders[identities[i]] = canonicals[i]
		}
	}
	byIdentity := make(map[string]int, len(dials))
	for i, dial := range dials {
		identity, address := identities[i], canonicals[i]
		displaced := holders[identity] != address
		if displaced {
			identity = address + " (displaced)"
			t.Displaced = append(t.Displaced, dial)
		}
		member, known := byIdentity[identity]
		if !known {
			member, byIdentity[identity] = len(t.Members), len(t.Members)
			t.Addresses, t.Canonicals = append(t.Addresses, dial), append(t.Canonicals, address)
			t.Members = append(t.Members, ring.Member{Identity: identity, Weight: s.weightOf(address)})
			t.Backup, t.named = append(t.Backup, displaced || s.isBackup(address)), append(t.named, s.IdentityOf(address) != "")
		}
		t.byDial[dial] = member
	}
	s.assignVersions(t)
	return t
}

func (t *Table) refused(err error) *Table {
	t.Ring, t.Backups, t.Err = nil, nil, err
	return t
}

func (s Spec) build(dials, identities []string) *Table {
	t := s.newTable(dials, identities)
	if len(dials) == 0 {
		return t.refused(errors.New("the pool is empty"))
	}
	var err error
	if t.hasWeight(true) {
		t.Backups, err = s.ringOf(t, true)
	}
	t.Ring = t.Backups
	if err == nil && (t.Backups == nil || t.hasWeight(false)) {
		t.Ring, err = s.ringOf(t, false)
	}
	if err != nil {
		return t.refused(&OptionError{Option: s.blame(t), Err: err})
	}
	placed := fmt.Appendf(nil, "%x %d %q", t.Ring.Fingerprint(), s.Replicas, s.Key)
	if t.Backups != nil {
		placed = fmt.Appendf(placed, " %x", t.Backups.Fingerprint())
	}
	for _, v := range t.Versions {
		placed = fmt.Appendf(placed, " %q %v %v", slices.Sorted(slices.Values(v.Upstreams)), v.from, v.to)
	}
	t.Fingerprint = fmt.Sprintf("%012x", xxhash.Sum64(placed)>>16)
	return t
}

func (t *Table) hasWeight(backup bool) bool {
	for i, m := range t.Members {
		if t.Backup[i] == backup && m.Weight > 0 {
			return true
		}
	}
	return false
}

// rings lets equal placements share their points, across sites and reloads.
var rings intern.Table[[sha256.Size]byte, ring.Ring]

// ringOf places either the backups or the others, and gives them their weights as the layout counts them.
func (s Spec) ringOf(t *Table, backups bool) (*ring.Ring, error) {
	layout, err := s.layout()
	if err != nil {
		return nil, err
	}
	members, text := slices.Clone(t.Members), fmt.Appendf(nil, "%s %d", s.Layout, s.VNodes)
	for i := range members {
		if t.Backup[i] != backups {
			members[i].Weight = 0
		}
		text = fmt.Appendf(text, " %q %v", members[i].Identity, members[i].Weight)
	}
	key := sha256.Sum256(text)
	r := rings.Find(key)
	if r == nil {
		if r, err = ring.New(layout, members); err != nil {
			return nil, err
		}
		r = rings.Share(key, r)
	}
	for i, m := range r.Members() {
		if t.Backup[i] == backups {
			t.Members[i] = m
		}
	}
	return r, nil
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

// MemberAt returns the member with exactly this dial address.
func (t *Table) MemberAt(dial string) (member int, found bool) {
	member, found = t.byDial[dial]
	return member, found
}

// Find returns the member that an operator means by an address or an identity.
func (t *Table) Find(text string) (member int, found bool) {
	address := Canonical(text)
	member = slices.Index(t.Canonicals, address)
	if member < 0 {
		member = slices.IndexFunc(t.Canonicals, func(other string) bool { return Means(address, other) })
	}
	if member < 0 {
		member = slices.IndexFunc(t.Members, func(m ring.Member) bool { return m.Identity == text })
	}
	return member, member >= 0
}

// Preferred returns the addresses of a key's first n members, backups last.
func (t *Table) Preferred(key ring.Key, n int) (addresses []string) {
	members := t.Ring.Preferred(nil, key, n, nil)
	if t.Versions != nil {
		own := t.VersionOf[t.Owner(key)]
		members = t.Ring.Preferred(nil, key, n, func(member int) bool { return t.VersionOf[member] == own })
		members = t.Ring.Preferred(members, key, n-len(members), func(member int) bool { return t.VersionOf[member] != own })
	}
	if t.Backups != nil && t.Backups != t.Ring {
		members = t.Backups.Preferred(members, key, n-len(members), nil)
	}
	for _, member := range members {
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

// PinNames returns the names that a pin may know a member by, the one for new pins first:
// its configured identity and its address. HAProxy's numbering by position is no name for a backend.
func (t *Table) PinNames(member int) []string {
	if identity := t.Members[member].Identity; t.named[member] && identity != t.Canonicals[member] {
		return []string{identity, t.Canonicals[member]}
	}
	return []string{t.Canonicals[member]}
}

// ByPinName finds members by any of their PinNames. An identity outranks an equal address.
func (t *Table) ByPinName() map[string]int {
	members := t.byAddress()
	for i, m := range t.Members {
		if t.named[i] {
			// An identity is often the address that the member had before, however that was spelled.
			if _, taken := members[Canonical(m.Identity)]; !taken {
				members[Canonical(m.Identity)] = i
			}
			members[m.Identity] = i
		}
	}
	return members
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

// serving returns the ring that takes keys while the marked members are away.
func (t *Table) serving(away []bool) (r *ring.Ring, without []int) {
	r = cmp.Or(t.Backups, t.Ring)
	for member, m := range t.Members {
		if away[member] {
			without = append(without, member)
		} else if m.Weight > 0 && !t.Backup[member] {
			r = t.Ring
		}
	}
	return r, without
}

// Without returns the ring as it stands while the marked members are away.
func (t *Table) Without(away []bool) *ring.Ring {
	if t.Ring == nil {
		nobody, _ := ring.New(ring.Native(1), []ring.Member{{Weight: 1}})
		return nobody.Without(0)
	}
	r, without := t.serving(away)
	return r.Without(without...)
}

// Diff compares two tables, each without the members that are marked as away.
func Diff(from *Table, awayBefore []bool, to *Table, awayAfter []bool) ring.Difference {
	if from.Versions != nil || to.Versions != nil {
		return sampledDiff(from, awayBefore, to, awayAfter)
	}
	before, withoutBefore := from.serving(awayBefore)
	if after, withoutAfter := to.serving(awayAfter); before == after && before != nil {
		return before.DiffWithout(withoutBefore, withoutAfter)
	}
	return ring.Diff(from.Without(awayBefore), to.Without(awayAfter))
}

// Shares returns each member's part of the keyspace while the marked members are away.
func (t *Table) Shares(away []bool) []float64 {
	if t.Ring == nil {
		return make([]float64, len(t.Members))
	}
	if t.Versions != nil {
		return t.sampledShares(away)
	}
	return t.Without(away).Shares()
}
