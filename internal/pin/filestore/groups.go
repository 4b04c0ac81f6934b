package filestore

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/gofrs/flock"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

const (
	// groupsFolder has one file for each group.
	groupsFolder = "shared"
	// Earlier releases kept a file for each site in sitesFolder. The first site's was that
	// of firstRing instead, and a file beside it, which ends in markSuffix, named the site.
	sitesFolder, firstRing, markSuffix = "sites", "sessions", ".site"
)

// Group is the rings of one config that share a file.
type Group struct {
	// Name is that of the file.
	Name string
	// Sites has the label of each ring.
	Sites map[string]bool
	// Backends has the names of the backends that the config lists. With Dynamic, the rings may have any other too.
	Backends map[string]bool
	Dynamic  bool

	folder *Folder
}

func (g *Group) mayList(backend string) bool { return g.Dynamic || g.Backends[backend] }

// Folder is what one config keeps in a folder. It tells the files of its groups from leftovers,
// which an earlier release or an earlier config wrote, and which the groups read in and then remove.
type Folder struct {
	Path string
	// Rings has the names of the rings that have a file of their own.
	Rings map[string]bool
	// InMemory has the names of the running config's groups, whose state a reload hands on without their files.
	InMemory map[string]bool

	groups []*Group

	// mu guards the rest, and keeps one group from taking another's test of a lock for another process.
	mu sync.Mutex
	// found is nil until the folder has been listed.
	found []*otherFile
}

// Add is for a folder that no store has opened yet.
func (d *Folder) Add(g *Group) {
	g.folder = d
	d.groups = append(d.groups, g)
}

// otherFile is a pin file that a group may have to read besides its own.
type otherFile struct {
	path string
	// owner is the group that writes it, or nil for a leftover.
	owner *Group
	// site is the label of the site that an earlier release kept it for, or "".
	site string
	// readers counts the groups that have yet to save what a leftover holds.
	readers int
}

func (g *Group) path() string { return pathOf(g.Name, filepath.Join(g.folder.Path, groupsFolder)) }

// Open returns the group's store. It lists the folder, and reads nothing yet.
func (g *Group) Open(t *pin.Table) *Store {
	f := Open(t, g.Name, filepath.Dir(g.path()))
	f.group = g
	files := g.folder.files()
	isNew := !slices.ContainsFunc(files, func(file *otherFile) bool { return file.owner == g })
	for _, file := range files {
		if file.owner != g && (file.owner == nil || len(g.folder.InMemory) == 0) {
			f.imports = append(f.imports, newImport(file, g, isNew))
		}
	}
	return f
}

// Regroup tells a store of its group in a later config. It takes nil for the file of a single ring.
func (f *Store) Regroup(g *Group) { f.group = g }

// files lists the folder once, so that all groups see it as it was before any of them wrote.
func (d *Folder) files() []*otherFile {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.found != nil {
		return d.found
	}
	known := map[string]otherFile{}
	for _, g := range d.groups {
		known[g.path()] = otherFile{owner: g}
		for site := range g.Sites {
			known[pathOf(site, filepath.Join(d.Path, sitesFolder))] = otherFile{site: site}
		}
	}
	paths := slices.Concat(pinFilesIn(filepath.Join(d.Path, groupsFolder)), pinFilesIn(filepath.Join(d.Path, sitesFolder)))
	if first := pathOf(firstRing, d.Path); !d.Rings[firstRing] && slices.Contains(pinFilesIn(d.Path), first) {
		// Without a readable mark, the file is no site's.
		mark, _ := os.ReadFile(first + markSuffix)
		known[first] = otherFile{site: string(mark)}
		paths = append(paths, first)
	}
	d.found = []*otherFile{}
	for _, path := range paths {
		file := known[path]
		file.path, file.readers = path, len(d.groups)
		inMemory := filepath.Base(filepath.Dir(path)) == groupsFolder && d.InMemory[strings.TrimSuffix(filepath.Base(path), fileSuffix)]
		if !inMemory {
			d.found = append(d.found, &file)
		}
	}
	return d.found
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

// filter returns the test of which backends' pins and drains the group takes from a file. isNew is set if it has no file yet.
func (g *Group) filter(file *otherFile, isNew bool) func(backend string) bool {
	groups := g.folder.groups
	switch {
	case file.owner != nil:
		// A site has changed its pin options, and so its group, while Caddy was stopped.
		return func(backend string) bool { return g.mayList(backend) && (isNew || !file.owner.mayList(backend)) }
	case slices.ContainsFunc(groups, func(other *Group) bool { return other.Sites[file.site] }):
		return func(string) bool { return g.Sites[file.site] }
	}
	// A backend that nobody lists may still linger.
	return func(backend string) bool {
		return g.mayList(backend) || !slices.ContainsFunc(groups, func(other *Group) bool { return other.Backends[backend] })
	}
}

// isAbandoned reports whether no other process writes a leftover, as the Caddy before this one does during an upgrade.
func (d *Folder) isAbandoned(file *otherFile) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	lock := flock.New(file.path + lockSuffix)
	locked, _ := lock.TryLock()
	_ = lock.Close()
	return locked
}

// release notes that a group has saved its part of a leftover. The last to do so removes the file, or sets a damaged one aside.
func (d *Folder) release(file *otherFile, damaged bool) {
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
