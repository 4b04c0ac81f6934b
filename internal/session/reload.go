package session

import (
	"maps"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/filestore"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
)

// steward gives the rings of each config their pins, and carries pins from one ledger to another at a reload.
type steward struct{}

// Bind implements cluster.Steward. It leaves the running config's state alone.
func (steward) Bind(next, running *cluster.Stage) {
	describeFolders(next.Groups, running.Groups)
	for _, g := range next.Groups {
		if featureOf(g.Rings[0]) != nil {
			bindGroup(g)
		}
	}
	for _, r := range next.Revisions {
		if r.Group.IsNew {
			bringPins(r)
		}
	}
}

// describeFolders gives each group with a file store its file, and tells that what else the config keeps in its folder.
func describeFolders(groups, running []*cluster.Group) {
	folders := map[string]*filestore.Folder{}
	folderAt := func(path string) *filestore.Folder {
		if folders[path] == nil {
			folders[path] = &filestore.Folder{Path: path}
		}
		return folders[path]
	}
	former := map[*cluster.Ledger]*filestore.Group{}
	for _, g := range running {
		if f := featureOf(g.Rings[0]); f != nil && f.file != nil {
			former[g.Ledger] = f.file
			folderAt(f.Folder).AddRunning(f.file)
		}
	}
	for _, g := range groups {
		if f := featureOf(g.Rings[0]); f != nil && f.Store == "file" {
			f.file = describeFile(g)
			folderAt(f.Folder).Add(f.file, former[g.Ledger])
		}
	}
}

func bindGroup(g *cluster.Group) {
	if g.IsNew {
		s := &store{ledger: g.Ledger}
		s.pins = keeper.New(s, keeperConfig(g, false))
		g.Ledger.Store = s
	}
	for _, r := range g.Rings {
		f := featureOf(r)
		f.store = storeOf(g.Ledger)
		f.Pins = &keeper.Handle{Keeper: f.store.pins, Counts: cluster.StateOf[keeper.Counts](r)}
		if g.IsShared() {
			f.Pins.AnyRingHas = g.Ledger.HasBackend
			f.Pins.Scope = pin.ScopeOf(r.Label)
			f.Pins.Party = cluster.StateOf[pin.Party](r)
		}
	}
}

// Prepare implements cluster.Steward.
func (steward) Prepare(next *cluster.Stage) {
	for _, r := range next.Revisions {
		bringSightings(r)
		bringPins(r)
	}
}

// bringPins copies the pins of a ring that joins or leaves a group, as when it gets a name or other pin options.
func bringPins(r *cluster.Revision) {
	f, former := featureOf(r), r.FormerLedger()
	if f == nil || former == nil || storeOf(former) == nil {
		return
	}
	// A backend that no ring has may be in a pool that has yet to be discovered.
	isItsOwn := func(backend pin.Member) bool { return r.HasBackend(backend) || !former.HasBackend(backend) }
	f.Pins.CopyFrom(storeOf(former).pins.Table, isItsOwn)
}

// bringSightings does the same for what the store knows of the backends that may linger.
func bringSightings(r *cluster.Revision) {
	former := r.FormerLedger()
	if featureOf(r) == nil || former == nil {
		return
	}
	for _, s := range former.Drains.Sightings() {
		if s.Site == sightingSite(r.Predecessor) {
			r.Group.Ledger.Drains.See(s)
		}
	}
}

// Committed implements cluster.Steward.
func (steward) Committed(next, before *cluster.Stage) {
	for _, old := range before.Groups {
		if countsOnly(old) {
			adoptUsers(next.Groups, old)
		}
	}
}

func countsOnly(g *cluster.Group) bool {
	f := featureOf(g.Rings[0])
	return f != nil && f.CountsOnly
}

// mayAdoptFrom holds if pins only count in both groups. Where they also route, they pass only between the rings of one site.
func mayAdoptFrom(g, old *cluster.Group) bool {
	taker, giver := g.Rings[0], old.Rings[0]
	if taker.IssuesAllKeys && giver.IssuesAllKeys {
		return true
	}
	return slices.ContainsFunc(g.Rings, func(r *cluster.Revision) bool { return slices.ContainsFunc(old.Rings, r.SharesSite) })
}

// adoptUsers copies the pins to the backends that an old group's rings no longer have. Their users carry the backend's
// name, so any other such ring with that backend may serve them next, and its drain has to wait for them.
func adoptUsers(groups []*cluster.Group, old *cluster.Group) {
	pins := storeOf(old.Ledger).pins
	orphans := map[pin.Member]bool{}
	for name := range pins.ByMember() {
		member := pin.Named(pin.StoodFor(name))
		if !old.IsReplaced() || !old.Ledger.HasBackend(member) {
			orphans[member] = true
		}
	}
	if len(orphans) == 0 {
		return
	}
	for _, g := range groups {
		adopts := func(member pin.Member) bool { return orphans[member] && g.Ledger.HasBackend(member) }
		if countsOnly(g) && mayAdoptFrom(g, old) && slices.ContainsFunc(slices.Collect(maps.Keys(orphans)), adopts) {
			storeOf(g.Ledger).pins.CopyFrom(pins.Table, adopts)
		}
	}
}
