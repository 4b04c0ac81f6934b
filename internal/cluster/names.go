package cluster

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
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

// site returns the first name of the ring's first site.
func (d *Definition) site() string {
	if len(d.Sites) == 0 {
		return ""
	}
	return d.Sites[0]
}

func (d *Definition) hasBrowser() bool { return d.Pin != nil && d.Pin.Cookie != "" }

// nameBrowserRings calls the first unnamed ring with the browser source "sessions", and the others after their sites.
func (s *Stage) nameBrowserRings() {
	s.labels = map[string]bool{}
	for _, r := range s.revisions {
		if !r.hasBrowser() || r.Name != "" {
			continue
		}
		r.label = r.site()
		for number := 2; s.byID[r.label] != nil || s.labels[r.label]; number++ {
			r.label = r.site() + "-" + strconv.Itoa(number)
		}
		s.labels[r.label] = true
		r.Name = r.label
		if s.byID[PinnedName] == nil {
			r.Name = PinnedName
		}
		s.byID[r.Name] = r
	}
}

// nameCookies gives each ring with the browser source its cookie. Unnamed rings
// before the same backends share one, since one login may serve all their hosts.
func (s *Stage) nameCookies() {
	byBackends := map[string][]*Revision{}
	for _, r := range s.revisions {
		switch {
		case !r.hasBrowser():
		case r.Cookie.DefaultName && r.Definition.Name == "":
			backends := fmt.Sprint(r.Pin.Secret, r.Source, slices.Sorted(slices.Values(r.Traits().Dials)))
			byBackends[backends] = append(byBackends[backends], r)
		default:
			r.useCookie(r.Pin.Cookie)
		}
	}
	for _, rings := range byBackends {
		name := sharedCookieName(rings)
		for _, r := range rings {
			r.useCookie(name)
		}
	}
}

func (r *Revision) useCookie(name string) {
	r.Cookie.Name = name
	r.Browser = cookie.NewBrowser(r.Cookie, r.Pin.Secret, r.Pin.Idle)
}

// sharedCookieName names a cookie after the first of its rings, unless that would show a host to the visitors of another.
func sharedCookieName(rings []*Revision) string {
	first := rings[0]
	isOtherSite := func(site string) bool { return !strings.HasSuffix("."+site, "."+first.site()) }
	servesOtherSite := func(r *Revision) bool { return slices.ContainsFunc(r.Sites, isOtherSite) }
	if first.Name != PinnedName && slices.ContainsFunc(rings, servesOtherSite) {
		return cookie.OpaqueNameFor(first.Name, first.Pin.Secret)
	}
	return cookie.NameFor(first.Name)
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
