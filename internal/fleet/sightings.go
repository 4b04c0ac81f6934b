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
	// Site keeps a ring that takes over another's name, and so its store, from that ring's backends.
	Site string
}

const sightingPrefix = "seen "

// Sightings returns them by dial address.
func (d *Drains) Sightings() map[string]Sighting {
	all := map[string]Sighting{}
	for key, stored := range d.byAddress {
		if dial, is := strings.CutPrefix(key, sightingPrefix); is && len(stored.Names) > 0 {
			all[dial] = Sighting{dial, stored.Names, time.UnixMilli(stored.Seen), stored.Site}
		}
	}
	return all
}

// See records a sighting.
func (d *Drains) See(s Sighting) {
	d.byAddress[sightingPrefix+s.Dial] = &Drained{Drain: Drain{Names: s.Names, Seen: s.Seen.UnixMilli(), Site: s.Site}}
	d.edit(sightingPrefix + s.Dial)
}

// Unsee forgets one.
func (d *Drains) Unsee(dial string) { d.Remove(sightingPrefix + dial) }
