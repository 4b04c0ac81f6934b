package filestore

import (
	"os"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// siteSuffix ends the name of a file beside a pin file that says which site has it.
const siteSuffix = ".site"

// Site is for a ring whose name changes when other sites are added or removed. Its file must not.
type Site struct {
	Name string
	// Common is the name that the first such ring of a config gets. It is empty if another kind of ring has that.
	Common string
	// All has the names of the config's sites with such rings.
	All map[string]bool
}

// OpenForSite uses the file that the site has had. A site that has had none takes the
// common one if that is its ring's name and no other site has it, as when a lone site is renamed.
func OpenForSite(t *pin.Table, ring, folder string, site Site) *Store {
	own := Open(t, site.Name, folder)
	if site.Common == "" {
		return own
	}
	common := Open(t, site.Common, folder)
	common.site = site.Name
	// Without a readable mark, it is nobody's.
	mark, _ := os.ReadFile(common.path + siteSuffix)
	holder := string(mark)
	_, err := os.Stat(own.path)
	if err != nil && (holder == site.Name || ring == site.Common && !site.All[holder]) {
		return common
	}
	return own
}

func (f *Store) markSite() error {
	if f.site == "" || f.marked {
		return nil
	}
	err := os.WriteFile(f.path+siteSuffix, []byte(f.site), 0o600)
	f.marked = err == nil
	return err
}
