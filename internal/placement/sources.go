package placement

import (
	"maps"
	"slices"
	"strings"
)

// Discovered builds the table of a pool from DNS. sources has, for each dial address, the canonical names that list it.
// An option that names a source applies to all its addresses, unless one of them has that option itself.
// Only one can have its identity, and that is the first in dials.
func (s Spec) Discovered(dials []string, sources map[string][]string) *Table {
	expanded := s
	expanded.Weight = map[string]float64{}
	expanded.Identity = map[string]string{}
	expanded.Backup = slices.Clone(s.Backup)
	expanded.Versions = slices.Clone(s.Versions)
	maps.Copy(expanded.Weight, s.Weight)
	maps.Copy(expanded.Identity, s.Identity)

	own := make(map[string][]string, len(dials))
	for _, dial := range dials {
		address := Canonical(dial)
		version, names := s.versionAmong(address, sources[dial])
		own[dial] = names
		if version >= 0 && !s.Versions[version].has(address) {
			v := &expanded.Versions[version]
			v.Upstreams = append(slices.Clip(v.Upstreams), address)
		}
		for _, name := range names {
			expanded.passOn(name, address)
		}
	}
	t := expanded.Dynamic(dials)
	t.Sources = make([][]string, len(t.Members))
	for member, dial := range t.Addresses {
		t.Sources[member] = own[dial]
	}
	return t
}

// versionAmong returns the index of an address's version, or -1: the one that has the address
// itself, or else the first that has one of its names. It leaves out the names that belong to other versions.
func (s Spec) versionAmong(address string, names []string) (version int, own []string) {
	version = slices.IndexFunc(s.Versions, func(v Version) bool { return v.has(address) })
	if version < 0 {
		version = slices.IndexFunc(s.Versions, func(v Version) bool { return slices.ContainsFunc(names, v.has) })
	}
	if names != nil {
		// Only a member that is not from DNS has nil.
		own = []string{}
	}
	for _, name := range names {
		holder := slices.IndexFunc(s.Versions, func(v Version) bool { return v.has(name) })
		if holder < 0 || holder == version {
			own = append(own, name)
		}
	}
	return version, own
}

// passOn gives an address the options of one of its names.
func (s *Spec) passOn(name, address string) {
	_, hasWeight := s.Weight[address]
	_, hasWeightAsTyped := s.Weight[withoutFamily(address)]
	if weight, set := s.Weight[name]; set && !hasWeight && !hasWeightAsTyped {
		s.Weight[address] = weight
	}
	if identity := s.Identity[name]; identity != "" && s.IdentityOf(address) == "" {
		delete(s.Identity, name)
		s.Identity[address] = identity
	}
	if slices.Contains(s.Backup, name) {
		s.Backup = append(s.Backup, address)
	}
}

// SourcesOf returns the canonical DNS names that stand for a member. It has none unless the ring has looked it up itself.
func (t *Table) SourcesOf(member int) []string {
	if t.Sources == nil {
		return nil
	}
	return t.Sources[member]
}

// IsMeantBy reports whether a canonical address or DNS name, as an operator has typed it, stands for a member.
func (t *Table) IsMeantBy(member int, typed string) bool {
	return Means(typed, t.Canonicals[member]) || slices.Contains(t.SourcesOf(member), typed)
}

// VersionNamed returns the version that an operator means by a name, or nil.
func (s Spec) VersionNamed(name string) *Version {
	for i, v := range s.Versions {
		if strings.EqualFold(v.Name, name) {
			return &s.Versions[i]
		}
	}
	return nil
}

// CheckDiscoverable refuses a version with an upstream that DNS can never give. names lists the sources, for the message.
func (s Spec) CheckDiscoverable(canGive func(address string) bool, names []string) error {
	for _, v := range s.Versions {
		for _, typed := range v.Upstreams {
			if !canGive(typed) {
				return Refuse("version", "%s has %s, which the dynamic source can never give; write one of its names, as in %s", v.Name, typed, Summary(names))
			}
		}
	}
	return nil
}

// HasVersionOrBackup reports whether the options put an upstream in a version, or make it a backup.
func (s Spec) HasVersionOrBackup(address string) bool {
	return s.isBackup(address) || slices.ContainsFunc(s.Versions, func(v Version) bool { return v.has(address) })
}
