package cluster

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// sightingsPerLinger is how often in the linger time the store hears that a backend is still listed.
const sightingsPerLinger = 8

// keepSightings tells the store which backends a ring with linger has, and lets those linger that only the store knows. It needs mu.
// Clients choose the pools of a name with placeholders, so those are left out.
func (c *Cluster) keepSightings(p *Picker, now time.Time) {
	if p.Pin == nil || p.ID != "" || p.revision != c.current.Load() {
		return
	}
	if p.Pin.Linger > 0 {
		c.noteSightings(p, now)
	}
	var leavers []*route.Departed
	for dial, s := range c.drains.Sightings() {
		_, listed := p.Table.MemberAt(dial)
		switch {
		case now.Sub(s.Seen) >= p.Pin.Linger && !listed, p.Pin.Linger == 0, s.Site != p.revision.Site:
			c.drains.Unsee(dial)
		case !listed && !p.knows(s.Names, now):
			b := &backend.Backend{Streams: new(backend.Streams)}
			leavers = append(leavers, &route.Departed{Backend: b, Upstream: p.revision.NewUpstream(dial), Names: s.Names, Left: s.Seen})
		}
	}
	if leavers != nil {
		p.Restore(leavers)
		c.markDrained(p)
	}
}

func (c *Cluster) noteSightings(p *Picker, now time.Time) {
	known, seen := c.drains.Sightings(), now
	if p.revision.Static == nil && !p.pool.touched.Load() {
		seen = p.pool.lastUsed
	}
	for member, dial := range p.Table.Addresses {
		if seen.Sub(known[dial].Seen) >= p.Pin.Linger/sightingsPerLinger {
			c.drains.See(fleet.Sighting{Dial: dial, Names: p.Table.PinNames(member), Seen: seen, Site: p.revision.Site})
		}
	}
	for _, d := range p.Departed() {
		dial := d.Upstream.String()
		s, isKnown := known[dial]
		switch {
		case d.IsOver() && isKnown:
			c.drains.Unsee(dial)
		case !d.IsOver() && d.Left.UnixMilli() > s.Seen.UnixMilli() && now.Sub(d.Left) < p.Pin.Linger:
			c.drains.See(fleet.Sighting{Dial: dial, Names: d.Names, Seen: d.Left, Site: p.revision.Site})
		}
	}
}

// knows reports whether a backend with one of the names is in the pool, lingers, or has been given up.
func (p *Picker) knows(names []string, now time.Time) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		_, listed := p.ByName[pin.Named(name)]
		return listed || slices.ContainsFunc(p.Departed(), func(d *route.Departed) bool {
			return slices.Contains(d.Names, name) && (d.IsOver() || now.Sub(d.Left) < p.Pin.Linger)
		})
	})
}
