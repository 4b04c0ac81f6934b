package filestore

import (
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/gofrs/flock"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

const (
	// groupsFolder has one file for each group of unnamed rings.
	groupsFolder = "shared"
	// Earlier releases kept a file for each site in sitesFolder. The first site's was that
	// of firstRing instead, and a file beside it, which ends in markSuffix, named the site.
	sitesFolder, firstRing, markSuffix = "sites", "sessions", ".site"
)

// Ring is what tells a ring again after a restart.
type Ring struct {
	Label string   `json:"label"`
	Sites []string `json:"sites,omitempty"`
	// Backends has the sorted names of those that the config lists. A dynamic pool has a hash of its Source instead.
	Backends []string `json:"backends,omitempty"`
	Source   string   `json:"source,omitempty"`
}

func (r *Ring) lists(backend string) bool {
	_, found := slices.BinarySearch(r.Backends, backend)
	return found
}

func (r *Ring) mayList(backend string) bool { return r.Source != "" || r.lists(backend) }

// Owners is what a group's file says about the rings that it belongs to.
type Owners struct {
	// Kind is equal for rings that would share a file, and is the name of a new one.
	Kind  string  `json:"kind"`
	Rings []*Ring `json:"rings"`
}

// Group is the rings of one config that use one file.
type Group struct {
	Owners
	// Name is set for a ring whose file goes by its name. Any other group finds its file by the Owners in it.
	Name string

	folder *Folder
	// file is nil if there is a Name.
	file *groupFile
	// isKept is set if the file is that of a group in the running config.
	isKept bool
	// claims has the records of its rings in the folder's files, and path the file that it writes. The folder's survey sets them.
	claims []claim
	path   string
}

// groupFile is a file that passes from group to group at reloads. Its path is known once its first folder has been surveyed.
type groupFile struct{ path func() string }

// IsBySite reports whether the group finds its file by its rings. It is false for nil.
func (g *Group) IsBySite() bool { return g != nil && g.file != nil }

// HasFileOf reports whether two groups that go by their sites, in different configs, use one file.
func (g *Group) HasFileOf(other *Group) bool {
	return g.IsBySite() && other.IsBySite() && g.file == other.file
}

// recorded returns what the group's file is to say about its rings, or nil.
func (g *Group) recorded() *Owners {
	if !g.IsBySite() {
		return nil
	}
	return &g.Owners
}

// Folder is what one config keeps in a folder. It tells the files of its groups from leftovers,
// which an earlier release or an earlier config wrote, and which the groups read in and then remove.
type Folder struct {
	Path string

	// bySite and byName have the config's groups.
	bySite, byName []*Group
	// running has the files of the running config, whose state a reload hands on in memory.
	running  []*groupFile
	surveyed sync.Once

	// mu guards the readers of leftovers, and keeps one group from taking another's test of a lock for another process.
	mu sync.Mutex
}

// Add is for a folder that no store has opened yet. former is the running config's group with the same pins, or nil.
func (d *Folder) Add(g, former *Group) {
	g.folder = d
	if g.Name != "" {
		d.byName = append(d.byName, g)
		return
	}
	d.bySite = append(d.bySite, g)
	g.isKept = former.IsBySite() && former.folder.Path == d.Path
	if g.isKept {
		g.file = former.file
		return
	}
	g.file = &groupFile{sync.OnceValue(func() string {
		d.surveyed.Do(d.survey)
		return g.path
	})}
}

// AddRunning tells the folder of a group that the running config has in it.
func (d *Folder) AddRunning(g *Group) {
	if g.IsBySite() {
		d.running = append(d.running, g.file)
	}
}

// Open returns the group's store. It lists the folder, and reads no pins yet.
func (g *Group) Open(t *pin.Table) *Store {
	g.folder.surveyed.Do(g.folder.survey)
	path := pathOf(g.Name, g.folder.Path)
	if g.IsBySite() {
		path = g.file.path()
	}
	f := openPath(t, path)
	f.group = g
	for _, file := range g.otherFiles() {
		f.imports = append(f.imports, newImport(file, g))
	}
	return f
}

// otherFiles returns those that the group reads besides its own.
func (g *Group) otherFiles() (files []*foundFile) {
	for _, c := range g.claims {
		if c.file.owner != g && !slices.Contains(files, c.file) {
			files = append(files, c.file)
		}
	}
	return files
}

// Regroup tells a store of its group in a later config.
func (f *Store) Regroup(g *Group) {
	if g != f.group && !reflect.DeepEqual(g.recorded(), f.group.recorded()) {
		f.whole = false
	}
	f.group = g
}

// pinFilesIn takes a folder that cannot be read for an empty one. A store reports that once it has something to write.
func pinFilesIn(folder string) (paths []string) {
	entries, _ := os.ReadDir(folder)
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), fileSuffix) {
			paths = append(paths, filepath.Join(folder, entry.Name()))
		}
	}
	return paths
}

// isAbandoned reports whether no other process writes a leftover, as the Caddy before this one does during an upgrade.
func (d *Folder) isAbandoned(file *foundFile) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	lock := flock.New(file.path + lockSuffix)
	locked, _ := lock.TryLock()
	_ = lock.Close()
	return locked
}

// release notes that a group has saved its part of a leftover. The last to do so removes the file, or sets a damaged one aside.
func (d *Folder) release(file *foundFile, damaged bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	file.readers--
	if file.readers > 0 {
		return
	}
	if damaged {
		_ = os.Rename(file.path, file.path+damagedSuffix)
	}
	// A file that cannot be removed is read again at the next start.
	for _, suffix := range [...]string{"", handoverSuffix, markSuffix, lockSuffix} {
		_ = os.Remove(file.path + suffix)
	}
	// This fails until the folder is empty.
	_ = os.Remove(filepath.Join(d.Path, sitesFolder))
}
