package copies

import (
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
)

// steward works on a config in which some ring broadcasts. It hands the backlogs on
// from the config before, and has every ring that may use those caches heed them.
type steward struct{}

// broadcastersOf returns the features of a config's rings that broadcast.
func broadcastersOf(s *cluster.Stage) (all []*Feature) {
	for _, r := range s.Revisions {
		if f := cluster.FeatureOf[*Feature](r); f != nil && f.methods.anyIsBroadcast() {
			all = append(all, f)
		}
	}
	return all
}

// Bind implements cluster.Steward.
func (steward) Bind(next, running *cluster.Stage) {
	broadcasters, before := broadcastersOf(next), broadcastersOf(running)
	known := new(caches)
	if len(before) > 0 {
		known = before[0].backlogs.caches
	}
	before = handOn(before, broadcasters, (*cluster.Revision).IsSameRing)
	// A reload that splits a ring in two may take the half that only reads for the ring that was.
	handOn(before, broadcasters, haveCommonCaches)
	for _, f := range broadcasters {
		if f.backlogs == nil {
			f.backlogs = &backlogs{caches: known, all: map[cacheID]*backlog{}}
		}
	}
	for _, r := range next.Revisions {
		mayShare := func(f *Feature) bool {
			return r.Static == nil || f.revision.Static == nil || f.revision == r || haveCommonCaches(r, f.revision)
		}
		if slices.ContainsFunc(broadcasters, mayShare) {
			r.KnowsContent = true
			r.AddFeature(&guard{caches: known, source: r.Source})
		}
	}
}

// handOn gives each feature that has no backlogs those of an earlier one that matches it. It returns the earlier ones that are left.
func handOn(before, next []*Feature, matches func(a, b *cluster.Revision) bool) []*Feature {
	for _, f := range next {
		i := slices.IndexFunc(before, func(earlier *Feature) bool { return matches(earlier.revision, f.revision) })
		if f.backlogs == nil && i >= 0 {
			f.backlogs = before[i].backlogs
			before = slices.Delete(before, i, i+1)
		}
	}
	return before
}

// haveCommonCaches reports whether two rings list the same backend, or have the same dynamic source.
func haveCommonCaches(a, b *cluster.Revision) bool {
	if a.Static == nil || b.Static == nil {
		return a.Source != "" && a.Source == b.Source
	}
	return slices.ContainsFunc(a.Static.Addresses, func(address string) bool {
		_, isListed := b.Static.MemberAt(address)
		return isListed
	})
}

// Prepare implements cluster.Steward.
func (steward) Prepare(*cluster.Stage) {}

// Committed implements cluster.Steward. Backlogs that no ring has taken over would never be sent, and so must keep no cache off.
func (steward) Committed(next, before *cluster.Stage) {
	heirs := broadcastersOf(next)
	for _, f := range broadcastersOf(before) {
		if !slices.ContainsFunc(heirs, func(heir *Feature) bool { return heir.backlogs == f.backlogs }) {
			f.backlogs.close()
		}
	}
}
