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
	var current []fleet.Sighting
	for _, s := range c.ledger.drains.Sightings() {
		if p.Pin.Linger == 0 || now.Sub(s.Seen) >= p.Pin.Linger {
			c.ledger.drains.Unsee(s)
		} else {
			current = append(current, s)
		}
	}
	if p.Pin.Linger == 0 {
		return
	}
	var leavers []*route.Departed
	for dial, s := range p.sightingsOfItsApp(current) {
		if _, listed := p.Table.MemberAt(dial); !listed && !p.knows(s.Names, now) && !p.revision.neighbourHas(s.Names[0]) {
			b := &backend.Backend{Streams: new(backend.Streams)}
			leavers = append(leavers, &route.Departed{Backend: b, Upstream: p.revision.NewUpstream(dial), Names: s.Names, Left: s.Seen})
		}
	}
	c.noteSightings(p, current, now)
	if leavers != nil {
		p.Restore(leavers)
		c.ledger.noteChange()
		c.markDrained(p)
	}
}

// sightingsOfItsApp returns the latest sighting of each backend that the ring may let linger, by dial address.
//
// The name of an unnamed browser ring, and so its store, can pass to another app. So such a ring goes only by its own
// site, and by other sites that have had one of its backends: the same site on another Caddy, or under an earlier host.
func (p *Picker) sightingsOfItsApp(all []fleet.Sighting) map[string]fleet.Sighting {
	r := p.revision
	sites := map[string]bool{r.sightingSite(): true}
	for _, s := range all {
		_, listed := p.Table.MemberAt(s.Dial)
		isOtherRing := r.group.isShared() && r.stage.labels[s.Site]
		if listed && !isOtherRing || r.label == "" {
			sites[s.Site] = true
		}
	}
	latest := map[string]fleet.Sighting{}
	for _, s := range all {
		if sites[s.Site] && s.Seen.After(latest[s.Dial].Seen) {
			latest[s.Dial] = s
		}
	}
	return latest
}

// sightingSite returns what the ring's sightings go by. Rings that share a store need their labels, as they may have one site.
func (r *Revision) sightingSite() string {
	if r.group.isShared() {
		return r.label
	}
	return r.site()
}

// neighbourHas reports whether another ring of the same site and group has a backend. A new ring can shift their labels.
func (r *Revision) neighbourHas(backend string) bool {
	return slices.ContainsFunc(r.group.ledger.poolsWith(pin.Named(backend)), func(p *Picker) bool {
		return p.revision.cluster != r.cluster && p.revision.site() == r.site()
	})
}

// noteSightings brings the ring's own entries up to date.
func (c *Cluster) noteSightings(p *Picker, all []fleet.Sighting, now time.Time) {
	site, perSite := p.revision.sightingSite(), p.revision.label != ""
	lastSeen := map[string]time.Time{}
	for _, s := range all {
		if perSite && s.Site != site {
			continue
		}
		if p.hasGivenUp(s.Dial) {
			c.ledger.drains.Unsee(s)
		} else if s.PerSite == perSite {
			lastSeen[s.Dial] = s.Seen
		}
	}
	see := func(dial string, names []string, seen time.Time) {
		if now.Sub(seen) < p.Pin.Linger {
			c.ledger.drains.See(fleet.Sighting{Dial: dial, Names: names, Seen: seen, Site: site, PerSite: perSite})
		}
	}
	listedAt := now
	if p.revision.Static == nil && !p.pool.touched.Load() {
		listedAt = p.pool.lastUsed
	}
	for member, dial := range p.Table.Addresses {
		if listedAt.Sub(lastSeen[dial]) >= p.Pin.Linger/sightingsPerLinger {
			see(dial, p.Table.PinNames(member), listedAt)
		}
	}
	for _, d := range p.Departed() {
		dial := d.Upstream.String()
		if !d.IsOver() && d.Left.UnixMilli() > lastSeen[dial].UnixMilli() {
			see(dial, d.Names, d.Left)
		}
	}
}

// hasGivenUp reports whether a backend has left the pool, and then refused connections for so long that it lingers no more.
func (p *Picker) hasGivenUp(dial string) bool {
	if _, listed := p.Table.MemberAt(dial); listed {
		return false
	}
	return slices.ContainsFunc(p.Departed(), func(d *route.Departed) bool { return d.IsOver() && d.Upstream.String() == dial })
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
