package cluster

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/filestore"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
)

// group is the rings of one config that use one ledger: the unnamed browser
// rings that have the same file store and pin options, or any other ring alone.
type group struct {
	rings  []*Revision
	ledger *ledger
	// isNew is set if the ledger was made for this config.
	isNew bool

	// file and identities are nil unless the ledger is shared. identities has the address that each stands for.
	file       *filestore.Group
	identities map[string]string
}

func (g *group) isShared() bool { return g.file != nil }

// groupID tells a shared ledger in any config.
type groupID struct{ folder, name string }

func (g *group) id() groupID { return groupID{g.rings[0].Pin.Folder, g.file.Name} }

// groupName stands for a ring's pin options. It names a file, and so is a stored format.
func (r *Revision) groupName() string {
	o := r.Pin
	options := fmt.Sprintln(o.Idle.Milliseconds(), o.IdleOnly, o.Max, o.Hold.Milliseconds(), o.Linger.Milliseconds(), o.Strict, o.Fewest, r.MoveOnPageLoad)
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(options)))
}

// formGroups puts each of the stage's revisions into a group.
func (s *Stage) formGroups() {
	shared := map[groupID]*group{}
	for _, r := range s.revisions {
		if r.label == "" || r.Pin.Store != "file" {
			r.group = &group{rings: []*Revision{r}}
			s.groups = append(s.groups, r.group)
			continue
		}
		id := groupID{r.Pin.Folder, r.groupName()}
		for number := 2; shared[id] != nil && shared[id].clashesWith(r); number++ {
			id.name = fmt.Sprint(r.groupName(), "-", number)
		}
		if shared[id] == nil {
			file := &filestore.Group{Name: id.name, Sites: map[string]bool{}, Backends: map[string]bool{}}
			shared[id] = &group{file: file, identities: map[string]string{}}
			s.groups = append(s.groups, shared[id])
		}
		shared[id].add(r)
	}
}

// clashesWith reports whether a ring gives an identity to another backend than the group does. Their pins could not be told apart.
func (g *group) clashesWith(r *Revision) bool {
	for address, identity := range r.Placement.Identity {
		if other, taken := g.identities[identity]; taken && other != address {
			return true
		}
	}
	return false
}

func (g *group) add(r *Revision) {
	r.group = g
	g.rings = append(g.rings, r)
	g.file.Sites[r.label] = true
	for address, identity := range r.Placement.Identity {
		g.identities[identity] = address
	}
	if r.Static == nil {
		g.file.Dynamic = true
		return
	}
	for name := range r.Static.ByPinName() {
		g.file.Backends[name] = true
	}
}

// describeFolders tells each shared file what else the config keeps in its folder. running is the running config's groups.
func (s *Stage) describeFolders(running []*group) {
	folders := map[string]*filestore.Folder{}
	folderOf := func(g *group) *filestore.Folder {
		path := g.rings[0].Pin.Folder
		if folders[path] == nil {
			folders[path] = &filestore.Folder{Path: path, Rings: map[string]bool{}, InMemory: map[string]bool{}}
		}
		return folders[path]
	}
	for _, g := range s.groups {
		if g.isShared() {
			folderOf(g).Add(g.file)
		} else if r := g.rings[0]; r.Pin != nil {
			folderOf(g).Rings[r.Name] = true
		}
	}
	for _, g := range running {
		if g.isShared() {
			folderOf(g).InMemory[g.file.Name] = true
		}
	}
}

// takeOverLedgers gives a group the running config's ledger for the same options, or else one that one of its rings has had.
func (s *Stage) takeOverLedgers(running []*group) {
	byID, taken := map[groupID]*ledger{}, map[*ledger]bool{}
	for _, g := range running {
		if g.isShared() {
			byID[g.id()] = g.ledger
		}
	}
	for _, g := range s.groups {
		if g.isShared() && byID[g.id()] != nil {
			g.ledger = byID[g.id()]
			taken[g.ledger] = true
		}
	}
	for _, r := range s.revisions {
		if r.group.ledger != nil || r.predecessor == nil {
			continue
		}
		if l := r.predecessor.group.ledger; !taken[l] && (l.pins == nil) == (r.Pin == nil) {
			r.group.ledger = l
			taken[l] = true
		}
	}
}

// bind gives the group a new ledger if it has taken over none, and its rings their pins. It leaves the running config's state alone.
func (g *group) bind() {
	if g.ledger == nil {
		g.ledger, g.isNew = &ledger{drains: fleet.NewDrains()}, true
		g.ledger.group.Store(g)
		if g.rings[0].Pin != nil {
			g.ledger.pins = keeper.New(g.ledger, g.pinConfig(false))
		}
	}
	g.ledger.configs.Add(1)
	if g.ledger.pins == nil {
		return
	}
	for _, r := range g.rings {
		r.Pins = &keeper.Handle{Keeper: g.ledger.pins, Counts: &r.cluster.pinCounts}
		if g.isShared() {
			r.Pins.AnyRingHas, r.Pins.Scope = g.ledger.hasBackend, pin.ScopeOf(r.label)
		}
	}
}

func (g *group) pinConfig(running bool) keeper.Config {
	r := g.rings[0]
	return keeper.Config{Ring: r.Name, Group: g.file, Options: *r.Pin, Log: r.log, Running: running}
}

// commit makes the group the one that its ledger serves.
func (g *group) commit() {
	g.ledger.group.Store(g)
	g.ledger.noteChange()
	if g.ledger.pins != nil {
		g.ledger.pins.Configure(g.pinConfig(true))
	}
}

// leave ends a config's use of the ledger. If that was the last, it returns the wait for the last save of its pins.
// replaced is set if another config goes on running, which has taken what it needs.
func (g *group) leave(replaced bool) (saved func()) {
	pins := g.ledger.pins
	switch {
	case g.ledger.configs.Add(-1) > 0 || pins == nil:
		return func() {}
	case replaced:
		return pins.Discard()
	}
	return pins.Stop()
}

// sharedGroups returns those whose ledger several rings may share.
func (s *Stage) sharedGroups() []*group {
	return slices.DeleteFunc(slices.Clone(s.groups), func(g *group) bool { return !g.isShared() })
}

// expireSharedDrains waits until all groups have read their files, since one may have to take a drain from another's.
func expireSharedDrains(groups []*group, now time.Time) {
	if slices.ContainsFunc(groups, func(g *group) bool { return !g.ledger.pins.Loaded() }) {
		return
	}
	for _, g := range groups {
		g.ledger.expireDrains(now)
	}
}

// ownPins leaves out the counts of the backends that the ring does not have, if its pins are shared.
func (r *Revision) ownPins() map[string]int {
	byName := r.Pins.ByMember()
	if r.group.isShared() {
		maps.DeleteFunc(byName, func(name string, _ int) bool { return !r.cluster.has(pin.Named(pin.StoodFor(name))) })
	}
	return byName
}

// sharesWith names the first ring of its group, or is empty for a ring that shares with no other.
func (r *Revision) sharesWith() string {
	if len(r.group.rings) == 1 {
		return ""
	}
	return r.group.rings[0].Name
}
