package fleet

import (
	"strings"
	"time"
)

// Sighting says when a ring with linger last had a backend. From it, a Caddy that starts later knows a backend that has left.
// Stores keep it among the drains, under an address that no backend has.
type Sighting struct {
	Dial  string
	Names []string
	Seen  time.Time
	// Site is the one whose ring had the backend.
	Site string
	// PerSite is set if each site has an entry of its own, because the store may serve the rings of several apps.
	PerSite bool
}

func (s Sighting) key() string {
	if s.PerSite {
		return "seen-by " + s.Site + " " + s.Dial
	}
	return "seen " + s.Dial
}

// Sightings returns those of all sites.
func (d *Drains) Sightings() (all []Sighting) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for key, stored := range d.byAddress {
		if s, is := SightingAt(key, stored.Drain); is {
			all = append(all, s)
		}
	}
	return all
}

// SightingAt reads an entry of a store's drains.
func SightingAt(key string, stored Drain) (s Sighting, is bool) {
	if stored.Seen == 0 || len(stored.Names) == 0 {
		return s, false
	}
	s = Sighting{Names: stored.Names, Seen: time.UnixMilli(stored.Seen), Site: stored.Site}
	s.PerSite = !strings.HasPrefix(key, s.key())
	s.Dial, is = strings.CutPrefix(key, s.key())
	return s, is
}

// Entry returns the sighting as a store keeps it.
func (s Sighting) Entry() (key string, stored Drain) {
	return s.key(), Drain{Names: s.Names, Seen: s.Seen.UnixMilli(), Site: s.Site}
}

// See records a sighting.
func (d *Drains) See(s Sighting) {
	key, stored := s.Entry()
	d.Adopt(key, stored, nil)
}

// Unsee forgets one.
func (d *Drains) Unsee(s Sighting) { d.Remove(s.key()) }
