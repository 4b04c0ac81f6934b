package placement

import (
	"encoding/binary"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Version is a named group of upstreams.
type Version struct {
	Name string `json:"name"`
	// Percent is nil for a version that shares the rest.
	Percent *float64 `json:"percent,omitempty"`
	// Upstreams has Canonical addresses.
	Upstreams []string `json:"upstreams"`
}

func (v Version) has(address string) bool {
	return slices.ContainsFunc(v.Upstreams, func(typed string) bool { return Means(typed, address) })
}

// tolerance forgives the rounding of percentages such as 33.3, 33.3 and 33.4.
const tolerance = 1e-9

func (s Spec) percentTaken() (total float64) {
	for _, v := range s.Versions {
		if v.Percent != nil {
			total += *v.Percent
		}
	}
	return total
}

func (s Spec) checkVersions() error {
	holders, names := map[string]string{}, map[string]bool{}
	for _, v := range s.Versions {
		if names[v.Name] {
			return Refuse("version", "%s is repeated; list all its upstreams on one line", v.Name)
		}
		names[v.Name] = true
		if v.Percent != nil && !(*v.Percent >= 0 && *v.Percent <= 100) {
			return Refuse("version", "%s has the share %v%%; use 0%% to 100%%", v.Name, *v.Percent)
		}
		for _, address := range v.Upstreams {
			if holder, taken := holders[address]; taken {
				return Refuse("version", "%s is in both %s and %s; list it once", address, holder, v.Name)
			}
			holders[address] = v.Name
		}
	}
	if total := s.percentTaken(); total > 100+tolerance {
		return Refuse("version", "the shares of %s add up to %v%%; lower them to 100%% or less", Summary(slices.Sorted(maps.Keys(names))), total)
	}
	for address, identity := range s.Identity {
		if names[strings.ToLower(identity)] {
			return Refuse("version", "%s is also the identity of %s, so a command could not tell them apart; rename one", identity, address)
		}
	}
	return nil
}

// checkListedVersions is for a pool that is listed in the config.
func (s Spec) checkListedVersions(t *Table) error {
	for _, v := range s.Versions {
		for _, typed := range v.Upstreams {
			if !slices.ContainsFunc(t.Canonicals, func(address string) bool { return Means(typed, address) }) {
				return Refuse("version", "%s has %s, which is no upstream; the pool has %s", v.Name, typed, Summary(t.Dials))
			}
		}
		if member, found := t.Find(v.Name); found {
			return Refuse("version", "%s is also the name of the upstream %s, so a command could not tell them apart; rename the version", v.Name, t.Addresses[member])
		}
	}
	if t.Versions == nil {
		return nil
	}
	rest := false
	for member, m := range t.Members {
		rest = rest || m.Weight > 0 && !t.Backup[member] && t.Versions[t.VersionOf[member]].Percent == nil
	}
	if total := s.percentTaken(); !rest && total < 100-tolerance {
		return Refuse("version", "the shares add up to %v%%, and no upstream is left for the rest; leave one version's share out", total)
	}
	return nil
}

// Unversioned is the index of the upstreams that are in no version, which has no name.
const Unversioned = 0

// VersionRange is a version with the part of the keys that it has.
type VersionRange struct {
	Version
	// from and to bound its keys' draws, if it has a percentage.
	from, to float64
	// Idle is set if it gets no share.
	Idle bool
}

// assignVersions lays the shares on a line from 0 to 1. The first two grow from opposite ends, so that raising one moves
// keys into it alone. For three that cannot be done without state: raising the first then shifts the third.
func (s Spec) assignVersions(t *Table) {
	if len(s.Versions) == 0 {
		return
	}
	noRest := s.percentTaken() >= 100-tolerance
	t.Versions = []VersionRange{{Idle: noRest}}
	// The first's end goes by its place among all versions, so that giving the other of two a percentage moves no key.
	fromTop := slices.IndexFunc(s.Versions, func(v Version) bool { return v.Percent != nil })%2 == 1
	bottom, top := 0.0, 1.0
	for _, v := range s.Versions {
		r := VersionRange{Version: v, Idle: noRest}
		switch {
		case v.Percent == nil:
		case fromTop:
			r.from, r.to = top-*v.Percent/100, top
			top = r.from
		default:
			r.from, r.to = bottom, bottom+*v.Percent/100
			bottom = r.to
		}
		if v.Percent != nil {
			r.Idle, fromTop = *v.Percent == 0, !fromTop
		}
		t.Versions = append(t.Versions, r)
	}
	for _, address := range t.Canonicals {
		t.VersionOf = append(t.VersionOf, 1+slices.IndexFunc(s.Versions, func(v Version) bool { return v.has(address) }))
	}
}

// draw is a key's place on the line of shares. It has no bearing on its place on the ring.
func draw(key ring.Key) float64 {
	var text [len("version") + 8]byte
	binary.BigEndian.PutUint64(text[copy(text[:], "version"):], key.Hash())
	return float64(xxhash.Sum64(text[:])>>11) / (1 << 53)
}

// ShareOf returns the version whose percentage covers a key, or Unversioned for a key of the rest.
func (t *Table) ShareOf(key ring.Key) int {
	at := draw(key)
	return max(slices.IndexFunc(t.Versions, func(v VersionRange) bool { return v.from <= at && at < v.to }), Unversioned)
}

// HasShare reports whether a member is among those that a share from ShareOf is for.
func (t *Table) HasShare(member, share int) bool {
	version := t.VersionOf[member]
	return version == share || share == Unversioned && t.Versions[version].Percent == nil
}

// TakesNewKeys reports whether a member gets any while all are usable.
func (t *Table) TakesNewKeys(member int) bool {
	return t.Members[member].Weight > 0 && !t.Backup[member] && (t.Versions == nil || !t.Versions[t.VersionOf[member]].Idle)
}

// Owner returns the member that has a key while all are usable.
func (t *Table) Owner(key ring.Key) int {
	if t.Versions != nil {
		share := t.ShareOf(key)
		if owner := t.first(key, func(member int) bool { return t.HasShare(member, share) }); owner != ring.None {
			return owner
		}
		// A dynamic pool may lack a whole version.
		if owner := t.first(key, func(member int) bool { return !t.Versions[t.VersionOf[member]].Idle }); owner != ring.None {
			return owner
		}
	}
	return t.Ring.Owner(key)
}

func (t *Table) first(key ring.Key, eligible func(member int) bool) int {
	var room [1]int
	if found := t.Ring.Preferred(room[:0], key, 1, eligible); len(found) > 0 {
		return found[0]
	}
	return ring.None
}

// Holder returns the member that has a key while the marked ones are away, or ring.None.
func (t *Table) Holder(key ring.Key, away []bool) int {
	if t.Ring == nil {
		return ring.None
	}
	preferences := []func(int) bool{func(member int) bool { return !away[member] }}
	if t.Versions != nil {
		owner := t.Owner(key)
		if !away[owner] {
			return owner
		}
		own := t.VersionOf[owner]
		preferences = []func(int) bool{
			func(member int) bool { return !away[member] && t.VersionOf[member] == own },
			func(member int) bool { return !away[member] && !t.Versions[t.VersionOf[member]].Idle },
			preferences[0],
		}
	}
	for _, eligible := range preferences {
		if member := t.first(key, eligible); member != ring.None {
			return member
		}
	}
	if t.Backups != nil {
		if found := t.Backups.Preferred(nil, key, 1, preferences[len(preferences)-1]); len(found) > 0 {
			return found[0]
		}
	}
	return ring.None
}

// VersionNamed returns the index of a version, or Unversioned if there is none of that name.
func (t *Table) VersionNamed(name string) int {
	return max(slices.IndexFunc(t.Versions, func(v VersionRange) bool { return v.Name == name }), Unversioned)
}

// VersionName returns "" for a member that is in no version.
func (t *Table) VersionName(member int) string {
	if t.Versions == nil || member == ring.None {
		return ""
	}
	return t.Versions[t.VersionOf[member]].Name
}

// samples is how many keys stand for all where versions make arcs of no use. That is exact to a few tenths of a point.
const samples = 50_000

func sampleKeys(yield func(ring.Key) bool) {
	for i := range samples {
		if !yield(ring.NewKey(strconv.Itoa(i))) {
			return
		}
	}
}

func (t *Table) sampledShares(away []bool) []float64 {
	shares := make([]float64, len(t.Members))
	for key := range sampleKeys {
		if member := t.Holder(key, away); member != ring.None {
			shares[member] += 1.0 / samples
		}
	}
	return shares
}

func sampledDiff(from *Table, awayBefore []bool, to *Table, awayAfter []bool) ring.Difference {
	counts := map[[2]int]int{}
	for key := range sampleKeys {
		counts[[2]int{from.Holder(key, awayBefore), to.Holder(key, awayAfter)}]++
	}
	difference := ring.Difference{Samples: samples}
	for _, pair := range slices.SortedFunc(maps.Keys(counts), func(a, b [2]int) int { return slices.Compare(a[:], b[:]) }) {
		difference.Flows = append(difference.Flows, ring.Flow{From: pair[0], To: pair[1], Share: float64(counts[pair]) / samples})
	}
	return difference
}
