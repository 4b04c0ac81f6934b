package filestore

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/gofrs/flock"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

const (
	// sitesFolder has the files that are called after sites.
	sitesFolder = "sites"
	// markSuffix ends the name of a file beside the common one that says which site has that.
	markSuffix = ".site"
)

// Sites has those of one config whose rings change their names when other sites come and go. Their files must not change.
type Sites struct {
	// Common is the name that the first of these rings gets. It is empty if another kind of ring has that.
	Common string
	Names  map[string]bool

	mu sync.Mutex
	// holders has the site of each folder's common file. It is read once, so that no two rings take the file for theirs.
	holders map[string]string
}

func (s *Sites) holderIn(folder string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.holders == nil {
		s.holders = map[string]string{}
	}
	if _, known := s.holders[folder]; !known {
		// Without a readable mark, the file is nobody's.
		mark, _ := os.ReadFile(pathOf(s.Common, folder) + markSuffix)
		s.holders[folder] = string(mark)
	}
	return s.holders[folder]
}

// Open uses the file that a site has had. A site that has had none takes the common
// one if that is its ring's name and no other site has it, as when a lone site is renamed.
func (s *Sites) Open(t *pin.Table, ring, site, folder string) *Store {
	own := Open(t, site, filepath.Join(folder, sitesFolder))
	if _, err := os.Stat(own.path); err == nil || s.Common == "" {
		return own
	}
	if holder := s.holderIn(folder); holder != site && (ring != s.Common || s.Names[holder]) {
		return own
	}
	common := Open(t, s.Common, folder)
	common.site = site
	return common
}

// MayMove reports whether a ring may have another file among the next config's sites, though its own site and name are the same.
func (s *Sites) MayMove(ring string, next *Sites) bool {
	return s.Common != next.Common || ring == s.Common && !maps.Equal(s.Names, next.Names)
}

// Prune removes the files of sites that have left the config. They hear of no order, and would bring old drains back.
func (s *Sites) Prune(folder string) {
	wanted := map[string]bool{}
	for site := range s.Names {
		wanted[pathOf(site, filepath.Join(folder, sitesFolder))] = true
	}
	for _, name := range namesIn(filepath.Join(folder, sitesFolder)) {
		if path := filepath.Join(folder, sitesFolder, name); strings.HasSuffix(name, fileSuffix) && !wanted[path] {
			removeIfUnused(path)
		}
	}
	common := pathOf(s.Common, folder)
	if mark, err := os.ReadFile(common + markSuffix); err == nil && !s.Names[string(mark)] {
		removeIfUnused(common)
	}
}

// removeIfUnused spares the file of another Caddy with the same folder. One that cannot be removed could not have been written either.
func removeIfUnused(path string) {
	lock := flock.New(path + lockSuffix)
	if locked, _ := lock.TryLock(); locked {
		_ = os.Remove(path)
		_ = os.Remove(path + markSuffix)
	}
	_ = lock.Close()
}

func (f *Store) markSite() error {
	if f.site == "" || f.marked {
		return nil
	}
	err := replaceFile(f.path+markSuffix, []byte(f.site))
	f.marked = err == nil
	return err
}
