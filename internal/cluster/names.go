package cluster

import (
	"slices"
	"strconv"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// SiteNames returns what a site goes by, in order: the hosts that it matches, or else the port that its server listens at.
func SiteNames(hosts, listen []string) (names []string) {
	for _, host := range slices.Sorted(slices.Values(hosts)) {
		names = append(names, strings.ToLower(host))
	}
	switch {
	case names != nil:
		return names
	case len(listen) > 0:
		return []string{"port-" + listen[0][strings.LastIndexAny(listen[0], ":/")+1:]}
	}
	return []string{"site"}
}

// Choose returns the indexes of the rings that an operator means: the one with a name,
// or else those of the site with that host. An empty text stands for all.
func Choose(rings []Traits, text string) (chosen []int) {
	text = strings.TrimSpace(text)
	for i, ring := range rings {
		if ring.Name == text {
			return []int{i}
		}
		if text == "" || slices.Contains(ring.Sites, strings.ToLower(text)) {
			chosen = append(chosen, i)
		}
	}
	return chosen
}

// Choices lists what Choose would accept.
func Choices(rings []Traits) string {
	var names, sites []string
	for _, ring := range rings {
		names = append(names, ring.Name)
		sites = append(sites, ring.Sites...)
	}
	if sites == nil {
		return placement.Summary(names)
	}
	return placement.Summary(names) + ", for the sites " + placement.Summary(withoutRepeats(sites))
}

// Site returns the first name of the ring's first site.
func (d *Definition) Site() string {
	if len(d.Sites) == 0 {
		return ""
	}
	return d.Sites[0]
}

// SharesSite reports whether two rings serve one site.
func (r *Revision) SharesSite(other *Revision) bool {
	return slices.ContainsFunc(r.Sites, func(site string) bool { return slices.Contains(other.Sites, site) })
}

// nameBySites gives the first unnamed ring that is named by its site the default name, and calls the others after their sites.
func (s *Stage) nameBySites() {
	s.Labels = map[string]bool{}
	for _, r := range s.Revisions {
		if !r.NamedBySite || r.Name != "" {
			continue
		}
		r.Label = r.Site()
		for number := 2; s.byID[r.Label] != nil || s.Labels[r.Label]; number++ {
			r.Label = r.Site() + "-" + strconv.Itoa(number)
		}
		s.Labels[r.Label] = true
		r.Name = r.Label
		if s.byID[r.DefaultName] == nil {
			r.Name = r.DefaultName
		}
		s.byID[r.Name] = r
	}
}

// withoutRepeats keeps the first of each name, in their order.
func withoutRepeats(names []string) (kept []string) {
	seen := map[string]bool{}
	for _, name := range names {
		if !seen[name] {
			seen[name] = true
			kept = append(kept, name)
		}
	}
	return kept
}
