package cluster

import "github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/filestore"

// sites returns nil unless the ring keeps its pins in a file that goes by its site.
func (r *Revision) sites() *filestore.Sites {
	if r.label == "" || r.Pin.Store != "file" {
		return nil
	}
	return &r.stage.sites
}

// pruneFiles is called before an operator's order, which the files of sites that have left the config would not hear of.
func (g *Registry) pruneFiles() {
	folders := map[string]*filestore.Sites{}
	for _, c := range g.Live() {
		r := c.current.Load()
		// A ring that takes over such a file then has its lock.
		r.readyForOperator()
		if sites := r.sites(); sites != nil {
			folders[r.Pin.Folder] = sites
		}
	}
	for folder, sites := range folders {
		sites.Prune(folder)
	}
}
