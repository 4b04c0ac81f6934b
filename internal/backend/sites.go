package backend

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// Site is what a probe needs to reach the app that clients reach.
type Site struct {
	// Host is the Host header. Root is the folder of a FastCGI app, or "".
	Host, Root string
}

const (
	// maxSiteText is more than the longest name in DNS and the longest path together.
	maxSiteText = 5000
	// A backend remembers maxEarlierSites beside its latest, each for siteLife.
	maxEarlierSites = 3
	siteLife        = 10 * time.Minute
)

// LatestSite remembers the site of the last 2xx response. Its zero value is ready for use.
type LatestSite struct{ site atomic.Pointer[Site] }

// Get returns the site, or nil.
func (l *LatestSite) Get() *Site { return l.site.Load() }

// Set returns the copy that it keeps, or nil for a site that is too long. It writes only if the site has changed.
func (l *LatestSite) Set(site Site) *Site {
	if kept := l.site.Load(); kept != nil && *kept == site {
		return kept
	}
	if len(site.Host)+len(site.Root) > maxSiteText {
		return nil
	}
	kept := &Site{strings.Clone(site.Host), strings.Clone(site.Root)}
	l.site.Store(kept)
	return kept
}

// sites has some of those that a backend has served. Probes take them in turn, so that one broken tenant
// cannot eject the backend. The oldest keep their places, so that no client can push the others out.
type sites struct {
	latest atomic.Pointer[Site]

	mu      sync.Mutex
	earlier []earlierSite
}

type earlierSite struct {
	Site
	// until is when it has last stopped being the latest.
	until time.Time
}

// NoteSite records that the backend has given a 2xx response for a site, which may be nil.
func (b *Backend) NoteSite(site *Site) {
	s := &b.sites
	latest := s.latest.Load()
	if site == nil || latest != nil && *latest == *site {
		return
	}
	// A sample of the sites is enough, so no request waits for this lock.
	if !s.mu.TryLock() {
		return
	}
	defer s.mu.Unlock()
	if latest = s.latest.Swap(site); latest != nil {
		s.remember(*latest, time.Now())
	}
}

func (s *sites) remember(site Site, now time.Time) {
	s.earlier = slices.DeleteFunc(s.earlier, func(e earlierSite) bool { return now.Sub(e.until) > siteLife })
	known := slices.IndexFunc(s.earlier, func(e earlierSite) bool { return e.Site == site })
	if known >= 0 {
		s.earlier[known].until = now
	} else if len(s.earlier) < maxEarlierSites {
		s.earlier = append(s.earlier, earlierSite{site, now})
	}
}

// list returns the sites with the oldest first, and then the ring's latest, which may be nil.
func (s *sites) list(ofRing *Site) (all []Site) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.earlier {
		if time.Since(e.until) <= siteLife {
			all = append(all, e.Site)
		}
	}
	for _, site := range []*Site{s.latest.Load(), ofRing} {
		if site != nil && !slices.Contains(all, *site) {
			all = append(all, *site)
		}
	}
	return all
}

// NextSite returns the site for the backend's next probe: that of the last if this has passed, and otherwise the one after it.
func (b *Backend) NextSite(ofRing *Site) Site {
	all, last := b.sites.list(ofRing), b.LastProbe()
	if len(all) == 0 {
		return Site{}
	}
	if last == nil {
		return all[0]
	}
	at := slices.Index(all, last.Site)
	if at >= 0 && (last.IsOpen() || last.Result == Passed) {
		return all[at]
	}
	return all[(at+1)%len(all)]
}
