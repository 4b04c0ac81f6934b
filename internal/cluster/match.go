package cluster

import (
	"fmt"
	"slices"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// Traits is what tells the same ring in two configs.
type Traits struct {
	Name string
	// Named is set if the name was configured. Pinned rings keep theirs too.
	Named, Pinned     bool
	Signature, Source string
	Key               []string
	// Dials is empty for a dynamic pool.
	Dials []string
	// Sites has the hosts of the sites that use the ring.
	Sites []string
}

// Traits returns the revision's.
func (r *Revision) Traits() Traits {
	t := Traits{Name: r.Name, Named: r.Definition.Name != "", Pinned: r.KeepsKeys, Signature: r.Signature, Source: r.Source, Key: r.Placement.Key}
	t.Sites = r.Sites
	if r.Static != nil {
		t.Dials = r.Static.Dials
	}
	return t
}

// HasBrowser holds for a ring whose name, unless it is configured, depends on the other sites.
func (t Traits) HasBrowser() bool {
	return slices.ContainsFunc(t.Key, func(source string) bool { return strings.HasPrefix(source, "browser") })
}

// siteMarks joins a text to each site of an unnamed browser ring, whose pins and drains belong to its sites. Other rings have none.
func (t Traits) siteMarks(text string) (marks []string) {
	if t.Named || !t.HasBrowser() {
		return nil
	}
	for _, site := range t.Sites {
		marks = append(marks, site+" "+text)
	}
	return marks
}

func traitsOf(revisions []*Revision) (traits []Traits) {
	for _, r := range revisions {
		traits = append(traits, r.Traits())
	}
	return traits
}

// Match gives for each new ring the old one whose state it takes over, or -1. It serves a
// reload and a plan alike. It never goes by a generated name, which an edit can shift to another ring.
func Match(olds, news []Traits) []int {
	m := matching{olds, news, slices.Repeat([]int{-1}, len(news)), make([]bool, len(olds))}
	m.pairBy(func(t Traits) []string {
		if t.Named || t.Pinned && !t.HasBrowser() {
			return []string{t.Name}
		}
		return nil
	})
	for _, marks := range []func(Traits) []string{
		func(t Traits) []string { return t.siteMarks(fmt.Sprintf("%q %q %q", t.Dials, t.Source, t.Key)) },
		func(t Traits) []string {
			if t.Named {
				return nil
			}
			return []string{t.Signature}
		},
		func(t Traits) []string { return []string{t.Signature} },
		func(Traits) []string {
			if len(olds) == 1 && len(news) == 1 {
				return []string{"the only one"}
			}
			return nil
		},
		func(t Traits) []string { return []string{fmt.Sprintf("%q %q %q", t.Dials, t.Source, t.Key)} },
		func(t Traits) []string {
			marks := []string{t.Source}
			for _, dial := range t.Dials {
				marks = append(marks, placement.Canonical(dial))
			}
			return marks
		},
		func(t Traits) []string { return t.siteMarks("") },
		func(t Traits) []string {
			if t.Pinned {
				return []string{t.Name}
			}
			return nil
		},
	} {
		m.pairBy(marks)
	}
	return m.pairs
}

type matching struct {
	olds, news []Traits
	pairs      []int
	taken      []bool
}

// pairBy pairs the rings that share a mark with each other and with no other that is left.
// Two configured names that differ are two rings.
func (m *matching) pairBy(marks func(Traits) []string) {
	bearers := map[string][]int{}
	for o, old := range m.olds {
		if !m.taken[o] {
			for _, mark := range marks(old) {
				bearers[mark] = append(bearers[mark], o)
			}
		}
	}
	delete(bearers, "")
	choices, suitors := map[int][]int{}, make([]int, len(m.olds))
	for n, t := range m.news {
		if m.pairs[n] >= 0 {
			continue
		}
		seen := map[int]bool{}
		for _, mark := range marks(t) {
			for _, o := range bearers[mark] {
				if old := m.olds[o]; (!old.Named || !t.Named || old.Name == t.Name) && !seen[o] {
					seen[o], choices[n] = true, append(choices[n], o)
					suitors[o]++
				}
			}
		}
	}
	for n, choice := range choices {
		if len(choice) == 1 && suitors[choice[0]] == 1 {
			m.pairs[n], m.taken[choice[0]] = choice[0], true
		}
	}
}
