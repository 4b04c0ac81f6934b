package filestore

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// This file finds each unnamed ring's pins and drains again after a restart, whatever was edited meanwhile.
// A ring reads only a file that has recorded it, so nothing passes from one site to another.

// foundFile is a pin file that goes by no ring's name.
type foundFile struct {
	path string
	Owners
	// isOld is set if the file records no rings, as those of earlier releases. site is then the label that it was kept for, or "".
	isOld bool
	site  string
	// owner is the group that writes it, or nil for a leftover.
	owner     *Group
	isClaimed bool
	// readers counts the groups that have yet to save what a leftover holds.
	readers int
}

// record is one ring as a file has it. That of an old file has only a label.
type record struct {
	*Ring
	file *foundFile
}

// claim says that a ring of the config goes on from a record. Without a ring, the group only removes the file.
type claim struct {
	record
	ring *Ring
}

// seeker is a ring of the config that looks for its record.
type seeker struct {
	*Ring
	group *Group
}

// survey is the state of the search.
type survey struct {
	records []record
	// matched has the rings that have found a record, and the records that have been found.
	matched map[*Ring]bool
}

// survey lists the folder once, so that all groups see it as it was before any of them wrote. It gives each its file and claims.
func (d *Folder) survey() {
	opening := slices.DeleteFunc(slices.Clone(d.bySite), func(g *Group) bool { return g.isKept })
	taken := map[string]bool{}
	for _, file := range d.running {
		taken[file.path()] = true
	}
	isStart := len(d.running) == 0
	d.running = nil
	files := d.list(taken)

	var withoutFile []*Group
	if isStart && len(files) > 0 {
		withoutFile = slices.DeleteFunc(slices.Clone(d.byName), func(g *Group) bool { return exists(pathOf(g.Name, d.Path)) })
	}
	makeClaims(files, seekersOf(opening), seekersOf(withoutFile))
	d.giveFiles(opening, files, taken)
	for _, file := range files {
		if isStart && len(opening) > 0 && file.owner == nil && !file.isClaimed {
			// Its sites have gone. It would hear of no further order, and so bring old drains back.
			opening[0].claims = append(opening[0].claims, claim{record: record{file: file}})
		}
	}
	for _, g := range slices.Concat(opening, withoutFile) {
		for _, file := range g.otherFiles() {
			file.readers++
		}
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// list returns the folder's files that go by no ring's name, but for those that are in use.
func (d *Folder) list(inUse map[string]bool) (files []*foundFile) {
	for _, path := range pinFilesIn(filepath.Join(d.Path, groupsFolder)) {
		if !inUse[path] {
			files = append(files, &foundFile{path: path, Owners: readOwners(path)})
		}
	}
	labels := map[string]string{}
	for _, s := range seekersOf(slices.Concat(d.bySite, d.byName)) {
		labels[pathOf(s.Label, filepath.Join(d.Path, sitesFolder))] = s.Label
	}
	addOld := func(path, site string) {
		files = append(files, &foundFile{path: path, isOld: true, site: site, Owners: Owners{Rings: []*Ring{{Label: site}}}})
	}
	for _, path := range pinFilesIn(filepath.Join(d.Path, sitesFolder)) {
		addOld(path, labels[path])
	}
	first := pathOf(firstRing, d.Path)
	if exists(first) && !slices.ContainsFunc(d.byName, func(g *Group) bool { return g.Name == firstRing }) {
		// Without a readable mark, the file is no site's.
		mark, _ := os.ReadFile(first + markSuffix)
		addOld(first, string(mark))
	}
	return files
}

func seekersOf(groups []*Group) (seekers []seeker) {
	for _, g := range groups {
		for _, r := range g.Rings {
			seekers = append(seekers, seeker{r, g})
		}
	}
	return seekers
}

// makeClaims pairs rings with records, by the surest signs first. named has the rings with a name and no file.
func makeClaims(files []*foundFile, unnamed, named []seeker) {
	s := survey{matched: map[*Ring]bool{}}
	bySite, oldByLabel := map[string][]record{}, map[string][]record{}
	for _, file := range files {
		for _, ring := range file.Rings {
			r := record{ring, file}
			s.records = append(s.records, r)
			for _, site := range ring.Sites {
				bySite[site] = append(bySite[site], r)
			}
			if file.isOld {
				oldByLabel[file.site] = append(oldByLabel[file.site], r)
			}
		}
	}
	for _, ring := range unnamed {
		s.claimBest(ring, oldByLabel[ring.Label])
		// Sites that have merged bring several records, and those that have split claim the same one.
		for _, site := range ring.Sites {
			s.claimBest(ring, slices.DeleteFunc(slices.Clone(bySite[site]), func(r record) bool { return !ring.overlaps(r.Ring) }))
		}
	}
	// The ring has been given a name.
	s.claimRest(named, func(ring *Ring, r record) bool {
		return ring.sharesSite(r.Ring) && ring.overlaps(r.Ring) || r.file.isOld && r.Label == ring.Label
	})
	// Its hosts have changed, or else all its backends.
	s.claimRest(unnamed, func(ring *Ring, r record) bool { return ring.overlaps(r.Ring) })
	s.claimRest(unnamed, func(ring *Ring, r record) bool { return ring.sharesSite(r.Ring) })

	// An old file does not say which backends its site had, so any that is left may be that of a renamed site.
	left := slices.DeleteFunc(s.unclaimed(), func(r record) bool { return !r.file.isOld })
	for _, ring := range unnamed {
		if !s.matched[ring.Ring] {
			for _, r := range left {
				s.claim(ring, r)
			}
		}
	}
}

func (s *survey) unclaimed() []record {
	return slices.DeleteFunc(slices.Clone(s.records), func(r record) bool { return s.matched[r.Ring] })
}

// claimRest gives each ring that has no record yet the best that fits, of those that were left before the call.
func (s *survey) claimRest(rings []seeker, fits func(*Ring, record) bool) {
	left := s.unclaimed()
	for _, ring := range rings {
		if !s.matched[ring.Ring] {
			s.claimBest(ring, slices.DeleteFunc(slices.Clone(left), func(r record) bool { return !fits(ring.Ring, r) }))
		}
	}
}

func (s *survey) claimBest(ring seeker, records []record) {
	if len(records) > 0 {
		s.claim(ring, slices.MaxFunc(records, func(a, b record) int { return cmp.Compare(ring.likeness(a.Ring), ring.likeness(b.Ring)) }))
	}
}

func (s *survey) claim(ring seeker, r record) {
	ring.group.claims = append(ring.group.claims, claim{r, ring.Ring})
	s.matched[ring.Ring] = true
	s.matched[r.Ring] = true
	r.file.isClaimed = true
}

func (r *Ring) sharesSite(other *Ring) bool {
	return slices.ContainsFunc(r.Sites, func(site string) bool { return slices.Contains(other.Sites, site) })
}

// overlaps reports whether two rings have a backend in common, or the same dynamic source.
func (r *Ring) overlaps(other *Ring) bool {
	return r.Source != "" && r.Source == other.Source || slices.ContainsFunc(r.Backends, other.lists)
}

// likeness is higher the more two rings look like one. Backends count for more than the label, which a new ring of the site can shift.
func (r *Ring) likeness(other *Ring) float64 {
	likeness, common := 0.0, 0
	for _, backend := range r.Backends {
		if other.lists(backend) {
			common++
		}
	}
	if common > 0 {
		likeness = float64(common) / float64(len(r.Backends)+len(other.Backends)-common)
	} else if r.overlaps(other) {
		likeness = 1
	}
	if r.Label == other.Label {
		likeness += 1e-6
	}
	return likeness
}

// giveFiles has each group go on with a file that its rings have had, so that most edits copy nothing. Others get a new one.
func (d *Folder) giveFiles(groups []*Group, files []*foundFile, taken map[string]bool) {
	type bid struct {
		group *Group
		file  *foundFile
		rank  float64
	}
	var bids []bid
	newPath := func(name string) string { return pathOf(name, filepath.Join(d.Path, groupsFolder)) }
	for _, g := range groups {
		for _, c := range g.claims {
			rank := 1 + c.ring.likeness(c.Ring)
			if c.file.Kind == g.Kind {
				rank += 2
			}
			bids = append(bids, bid{g, c.file, rank})
		}
		for _, file := range files {
			// This also finds a file whose start cannot be read, which the store then reports.
			if !file.isClaimed && file.path == newPath(g.Kind) {
				bids = append(bids, bid{g, file, 0})
			}
		}
	}
	slices.SortStableFunc(bids, func(a, b bid) int { return cmp.Compare(b.rank, a.rank) })
	for _, b := range bids {
		if b.group.path == "" && b.file.owner == nil && !b.file.isOld {
			b.group.path = b.file.path
			b.file.owner = b.group
		}
	}
	for _, file := range files {
		taken[file.path] = true
	}
	for _, g := range groups {
		for number, path := 2, newPath(g.Kind); g.path == ""; number++ {
			if !taken[path] {
				g.path = path
				taken[path] = true
			}
			path = newPath(fmt.Sprint(g.Kind, "-", number))
		}
	}
}

// filter returns the test of which backends' pins and drains the group takes from another file.
func (g *Group) filter(file *foundFile) func(backend string) bool {
	claims := slices.DeleteFunc(slices.Clone(g.claims), func(c claim) bool { return c.file != file || c.ring == nil })
	// The other rings are those that the backend may belong to instead.
	others := file.Rings
	if file.isOld && !slices.ContainsFunc(claims, func(c claim) bool { return c.ring.Label == file.site }) {
		others = nil
		for _, s := range seekersOf(g.folder.bySite) {
			others = append(others, s.Ring)
		}
	}
	decided := map[string]bool{}
	return func(backend string) bool {
		takes, known := decided[backend]
		if !known {
			// A backend that nobody lists may still linger.
			isNobodys := !slices.ContainsFunc(others, func(r *Ring) bool { return r.lists(backend) })
			takes = slices.ContainsFunc(claims, func(c claim) bool { return isNobodys || c.ring.mayList(backend) || c.lists(backend) })
			decided[backend] = takes
		}
		return takes
	}
}
