// Package placement joins a ring to a pool of dial addresses, as configured.
package placement

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Spec is everything in a config, apart from the pool, that decides placement.
type Spec struct {
	Layout string `json:"layout"`
	// VNodes is 0 for the layout's default.
	VNodes   int `json:"vnodes,omitempty"`
	Replicas int `json:"replicas"`
	// Key holds the key sources as the Caddyfile spells them.
	Key []string `json:"key"`
	// Weight, Identity and Backup go by Canonical address.
	Weight   map[string]float64 `json:"weight,omitempty"`
	Identity map[string]string  `json:"identity,omitempty"`
	Backup   []string           `json:"backup,omitempty"`
	Versions []Version          `json:"versions,omitempty"`
}

// IdentityOf returns the identity that is configured for a Canonical address, or "".
func (s Spec) IdentityOf(address string) string {
	return cmp.Or(s.Identity[address], s.Identity[withoutFamily(address)])
}

func (s Spec) weightOf(address string) float64 {
	for _, typed := range [...]string{address, withoutFamily(address)} {
		if weight, set := s.Weight[typed]; set {
			return weight
		}
	}
	return 1
}

func (s Spec) isBackup(address string) bool {
	return slices.ContainsFunc(s.Backup, func(typed string) bool { return Means(typed, address) })
}

// OptionError says which option is at fault, so that its line can be named.
type OptionError struct {
	Option string
	// Upstream is the Canonical address of a weight or an identity.
	Upstream string
	Err      error
}

func (e *OptionError) Error() string {
	return strings.TrimSpace(e.Option+" "+e.Upstream) + ": " + e.Err.Error()
}

func (e *OptionError) Unwrap() error { return e.Err }

// Refuse returns an OptionError for an option that names no upstream.
func Refuse(option, format string, args ...any) error {
	return &OptionError{Option: option, Err: fmt.Errorf(format, args...)}
}

func (s Spec) layout() (ring.Layout, error) {
	var fixed ring.Layout
	switch s.Layout {
	case "native":
		return ring.Native(cmp.Or(s.VNodes, 2048)), nil
	case "varnish":
		return ring.Varnish(cmp.Or(s.VNodes, 67)), nil
	case "caddy":
		fixed = ring.Caddy()
	case "nginx":
		fixed = ring.Nginx()
	case "haproxy":
		fixed = ring.HAProxy()
	default:
		return nil, Refuse("layout", "%q is unknown; use native, caddy, nginx, haproxy or varnish", s.Layout)
	}
	if s.VNodes != 0 {
		return nil, Refuse("vnodes", "layout %s cannot honour vnodes; remove it", s.Layout)
	}
	return fixed, nil
}

// Check refuses what would be wrong with any pool.
func (s Spec) Check() error {
	layout, err := s.layout()
	if err != nil {
		return err
	}
	for _, address := range slices.Sorted(maps.Keys(s.Weight)) {
		if weight := s.Weight[address]; weight != 0 {
			if err := ring.Check(layout, []ring.Member{{Identity: "1", Weight: weight}}); err != nil {
				return &OptionError{"weight", address, err}
			}
		}
	}
	holders := map[string]string{}
	for _, address := range slices.Sorted(maps.Keys(s.Identity)) {
		identity := s.Identity[address]
		if holder, taken := holders[identity]; taken {
			return sharedIdentity(address, holder, identity)
		}
		holders[identity] = address
		if err := ring.Check(layout, []ring.Member{{Identity: identity, Weight: 1}}); err != nil {
			return &OptionError{"identity", address, err}
		}
	}
	return s.checkVersions()
}

func sharedIdentity(address, holder, identity string) error {
	return &OptionError{"identity", address, fmt.Errorf("%s has the identity %q too; give each upstream its own", holder, identity)}
}

var errNoPositions = errors.New("haproxy cannot number servers by position in a dynamic pool; give every upstream its id with identity")

// CheckDynamic refuses what cannot work with a pool that has no order.
func (s Spec) CheckDynamic() error {
	if s.Layout == "haproxy" && len(s.Identity) == 0 {
		return &OptionError{Option: "layout", Err: errNoPositions}
	}
	return nil
}

// Static builds the table of a pool that is listed in the config.
func (s Spec) Static(dials []string) (*Table, error) {
	listed := make(map[string]bool, len(dials))
	for _, dial := range dials {
		address := Canonical(dial)
		if listed[address] {
			return nil, Refuse("identity", "upstream %s is listed twice, so two backends would have one identity; list it once and give it a weight", dial)
		}
		listed[address] = true
	}
	for _, dial := range dials {
		listed[withoutFamily(Canonical(dial))] = true
	}
	for i, addresses := range [][]string{slices.Sorted(maps.Keys(s.Weight)), slices.Sorted(maps.Keys(s.Identity)), s.Backup} {
		for _, address := range addresses {
			if !listed[address] {
				return nil, &OptionError{[]string{"weight", "identity", "backup"}[i], address, fmt.Errorf("no such upstream; the pool has %s", Summary(dials))}
			}
		}
	}
	identities, holders := s.identities(dials), map[string]string{}
	for i, identity := range identities {
		if holder, taken := holders[identity]; taken {
			if address := Canonical(dials[i]); s.IdentityOf(address) != "" {
				return nil, sharedIdentity(address, holder, identity)
			}
			return nil, sharedIdentity(Canonical(holder), dials[i], identity)
		}
		holders[identity] = dials[i]
	}
	table := s.build(dials, identities)
	if table.Err == nil && table.Ring == table.Backups {
		return nil, Refuse("backup", "every upstream that takes keys is a backup; leave at least one out")
	}
	return table, cmp.Or(table.Err, s.checkListedVersions(table))
}

// Dynamic builds the table of a discovered pool, in any order and with
// duplicates. A pool that cannot form a ring gives a table with Err set.
func (s Spec) Dynamic(dials []string) *Table {
	dials = slices.Compact(slices.Sorted(slices.Values(dials)))
	identities := s.identities(dials)
	if s.Layout == "haproxy" {
		if i := slices.IndexFunc(dials, func(dial string) bool { return s.IdentityOf(Canonical(dial)) == "" }); i >= 0 {
			return s.newTable(dials, dials).refused(&OptionError{"identity", dials[i], errNoPositions})
		}
	}
	return s.build(dials, identities)
}

// Listed builds the table of a pool that has an order but was not seen when the config was checked.
func (s Spec) Listed(dials []string) *Table { return s.build(dials, s.identities(dials)) }

func (s Spec) identities(dials []string) []string {
	identities := make([]string, len(dials))
	for i, dial := range dials {
		identities[i] = s.IdentityOf(Canonical(dial))
		switch {
		case identities[i] != "" || s.Layout == "haproxy":
		case s.Layout == "native":
			identities[i] = foldHost(dial)
		default:
			identities[i] = dial
		}
	}
	if s.Layout == "haproxy" {
		s.numberBackupsLast(dials, identities)
	}
	return identities
}

// numberBackupsLast keeps a backup, wherever it is listed, from renumbering the others.
func (s Spec) numberBackupsLast(dials, ids []string) {
	var order []int
	var ordered []string
	for _, backup := range [...]bool{false, true} {
		for i, dial := range dials {
			if s.isBackup(Canonical(dial)) == backup {
				order, ordered = append(order, i), append(ordered, ids[i])
			}
		}
	}
	numberServers(ordered)
	for position, i := range order {
		ids[i] = ordered[position]
	}
}

// numberServers fills in ids as HAProxy does: by position, moving past those that are taken.
func numberServers(ids []string) {
	taken := make(map[string]bool, len(ids))
	for _, id := range ids {
		taken[id] = true
	}
	for i, next := 0, 1; i < len(ids); i, next = i+1, next+1 {
		if ids[i] == "" {
			for taken[strconv.Itoa(next)] {
				next++
			}
			ids[i] = strconv.Itoa(next)
		}
	}
}
