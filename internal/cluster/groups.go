package cluster

import (
	"fmt"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
)

// Share tells a ledger that several rings may use, in any config. The zero value is no sharing.
type Share struct{ Place, Name string }

// Group is the rings of one config that use one ledger: the unnamed ones with the same Share, or any other ring alone.
type Group struct {
	Rings  []*Revision
	Ledger *Ledger
	// IsNew is set if the ledger was made for this config.
	IsNew bool
	// Share is the zero value, and identities nil, unless the ledger is shared. identities has the address that each stands for.
	Share      Share
	identities map[string]string
}

// IsShared reports whether other rings may join the group.
func (g *Group) IsShared() bool { return g.Share != Share{} }

// IsReplaced reports whether a group of a later config has taken the ledger over.
func (g *Group) IsReplaced() bool { return g.Ledger.group.Load() != g }

// formGroups puts each of the stage's revisions into a group.
func (s *Stage) formGroups() {
	shared := map[Share]*Group{}
	for _, r := range s.Revisions {
		if r.Label == "" || r.Share == (Share{}) {
			r.Group = &Group{Rings: []*Revision{r}}
			s.Groups = append(s.Groups, r.Group)
			continue
		}
		share := r.Share
		for number := 2; shared[share] != nil && shared[share].clashesWith(r); number++ {
			share.Name = fmt.Sprint(r.Share.Name, "-", number)
		}
		if shared[share] == nil {
			shared[share] = &Group{Share: share, identities: map[string]string{}}
			s.Groups = append(s.Groups, shared[share])
		}
		shared[share].add(r)
	}
}

// clashesWith reports whether a ring gives an identity to another backend than the group does. Their pins could not be told apart.
func (g *Group) clashesWith(r *Revision) bool {
	for address, identity := range r.Placement.Identity {
		if other, taken := g.identities[identity]; taken && other != address {
			return true
		}
	}
	return false
}

func (g *Group) add(r *Revision) {
	r.Group = g
	g.Rings = append(g.Rings, r)
	for address, identity := range r.Placement.Identity {
		g.identities[identity] = address
	}
}

// takeOverLedgers gives a group a ledger that one of its rings has had, at best with
// the same options. A group of rings that are all new gets any that is left with its options.
func (s *Stage) takeOverLedgers(running []*Group) {
	taken := map[*Ledger]bool{}
	take := func(g, old *Group) {
		if g.Ledger == nil && !taken[old.Ledger] && (old.Ledger.Store == nil) == (g.Rings[0].Users == nil) {
			g.Ledger = old.Ledger
			taken[old.Ledger] = true
		}
	}
	for _, r := range s.Revisions {
		if r.Predecessor != nil && r.Predecessor.Group.Share == r.Group.Share {
			take(r.Group, r.Predecessor.Group)
		}
	}
	for _, r := range s.Revisions {
		if r.Predecessor != nil {
			take(r.Group, r.Predecessor.Group)
		}
	}
	for _, g := range s.sharedGroups() {
		if i := slices.IndexFunc(running, func(old *Group) bool { return old.Share == g.Share }); i >= 0 {
			take(g, running[i])
		}
	}
}

// bind gives the group a new ledger if it has taken over none. It leaves the running config's state alone.
func (g *Group) bind() {
	if g.Ledger == nil {
		g.Ledger = &Ledger{Drains: fleet.NewDrains()}
		g.IsNew = true
		g.Ledger.group.Store(g)
	}
	g.Ledger.configs.Add(1)
}

// commit makes the group the one that its ledger serves.
func (g *Group) commit() {
	g.Ledger.group.Store(g)
	g.Ledger.noteChange()
	if g.Ledger.Store != nil {
		g.Ledger.Store.Commit(g)
	}
}

// leave ends a config's use of the ledger. If that was the last, it returns the wait for its store's last save.
// replaced is set if another config goes on running, which has taken what it needs.
func (g *Group) leave(replaced bool) (saved func()) {
	if g.Ledger.configs.Add(-1) > 0 || g.Ledger.Store == nil {
		return func() {}
	}
	return g.Ledger.Store.Close(replaced)
}

// sharedGroups returns those whose ledger several rings may share.
func (s *Stage) sharedGroups() []*Group {
	return slices.DeleteFunc(slices.Clone(s.Groups), func(g *Group) bool { return !g.IsShared() })
}

// expireSharedDrains waits until all groups have read their files, since one may have to take a drain from another's.
func expireSharedDrains(groups []*Group, now time.Time) {
	if slices.ContainsFunc(groups, func(g *Group) bool { return !g.Ledger.Store.Loaded() }) {
		return
	}
	for _, g := range groups {
		g.Ledger.expireDrains(now)
	}
}

// SharesWith names the first ring of its group, or is empty for a ring that shares with no other.
func (r *Revision) SharesWith() string {
	if len(r.Group.Rings) == 1 {
		return ""
	}
	return r.Group.Rings[0].Name
}
