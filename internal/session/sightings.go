package session

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// A sighting is the store's record that a ring with linger has had a backend. So lingering outlasts a restart of Caddy.

// sightingsPerLinger is how often in the linger time the store hears that a backend is still listed.
const sightingsPerLinger = 8

// keepSightings tells the store which backends the ring has, and lets those linger that only the store knows.
// Clients choose the pools of a name with placeholders, so those are left out. It needs the ring's mutex.
func (f *Feature) keepSightings(snapshot *cluster.Snapshot, now time.Time) {
	if snapshot.ID != "" || !f.revision.IsCurrent() {
		return
	}
	drains := f.store.ledger.Drains
	var current []fleet.Sighting
	for _, s := range drains.Sightings() {
		if f.Linger == 0 || now.Sub(s.Seen) >= f.Linger {
			drains.Unsee(s)
		} else {
			current = append(current, s)
		}
	}
	if f.Linger == 0 {
		return
	}
	p := Of(snapshot.Pool)
	var leavers []*route.Departed
	for dial, s := range p.sightingsOfItsApp(current) {
		if _, listed := p.Table.MemberAt(dial); listed || p.knows(s.Names, now) || f.neighbourHas(s.Names[0]) {
			continue
		}
		b := &backend.Backend{Streams: new(backend.Streams)}
		leavers = append(leavers, &route.Departed{Backend: b, Upstream: f.newUpstream(dial), Names: s.Names, Left: s.Seen})
	}
	p.noteSightings(current, snapshot.ListedAt(now), now)
	if leavers != nil {
		p.restore(leavers)
		snapshot.NoteLingering()
	}
}

// sightingsOfItsApp returns the latest sighting of each backend that the ring may let linger, by dial address.
//
// The name of a ring that is named by its site, and so its store, can pass to another app. So such a ring goes only by its
// own site, and by other sites that have had one of its backends: the same site on another Caddy, or under an earlier host.
func (p *Pool) sightingsOfItsApp(all []fleet.Sighting) map[string]fleet.Sighting {
	r := p.Sessions.revision
	sites := map[string]bool{sightingSite(r): true}
	for _, s := range all {
		_, listed := p.Table.MemberAt(s.Dial)
		isOtherRing := r.Group.IsShared() && r.Stage.Labels[s.Site]
		if listed && !isOtherRing || r.Label == "" {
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

// sightingSite returns what a ring's sightings go by. Rings that may come to share a file need their labels, as they may have one site.
func sightingSite(r *cluster.Revision) string {
	if featureOf(r).hasFileBySite() {
		return r.Label
	}
	return r.Site()
}

// neighbourHas reports whether another ring of the same site and group has a backend. A new ring can shift their labels.
func (f *Feature) neighbourHas(backend string) bool {
	return slices.ContainsFunc(f.store.ledger.PoolsWith(pin.Named(backend)), func(p *cluster.Snapshot) bool {
		return !p.Revision.IsSameRing(f.revision) && p.Revision.Site() == f.revision.Site()
	})
}

// noteSightings brings the ring's own entries up to date. listedAt is when the pool was last known to be as it is.
func (p *Pool) noteSightings(all []fleet.Sighting, listedAt, now time.Time) {
	f := p.Sessions
	drains := f.store.ledger.Drains
	site := sightingSite(f.revision)
	perSite := f.revision.Label != ""
	lastSeen := map[string]time.Time{}
	for _, s := range all {
		if perSite && s.Site != site {
			continue
		}
		if p.hasGivenUp(s.Dial) {
			drains.Unsee(s)
		} else if s.PerSite == perSite {
			lastSeen[s.Dial] = s.Seen
		}
	}
	see := func(dial string, names []string, seen time.Time) {
		if now.Sub(seen) < f.Linger {
			drains.See(fleet.Sighting{Dial: dial, Names: names, Seen: seen, Site: site, PerSite: perSite})
		}
	}
	for member, dial := range p.Table.Addresses {
		if listedAt.Sub(lastSeen[dial]) >= f.Linger/sightingsPerLinger {
			see(dial, p.Table.PinNames(member), listedAt)
		}
	}
	for _, d := range p.departed() {
		dial := d.Upstream.String()
		if !d.Gone.Load() && d.Left.UnixMilli() > lastSeen[dial].UnixMilli() {
			see(dial, d.Names, d.Left)
		}
	}
}

// hasGivenUp reports whether a backend has left the pool, and then refused connections for so long that it lingers no more.
func (p *Pool) hasGivenUp(dial string) bool {
	if _, listed := p.Table.MemberAt(dial); listed {
		return false
	}
	return slices.ContainsFunc(p.departed(), func(d *route.Departed) bool { return d.Gone.Load() && d.Upstream.String() == dial })
}

// knows reports whether a backend with one of the names is in the pool, lingers, or has been given up.
func (p *Pool) knows(names []string, now time.Time) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		_, listed := p.ByName[pin.Named(name)]
		d := p.DepartedNamed(pin.Named(name))
		return listed || d != nil && (d.Gone.Load() || now.Sub(d.Left) < p.Sessions.Linger)
	})
}
