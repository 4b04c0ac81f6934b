package deploy

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// A version is taken to have open pages for this long after its last user.
const pageLife = 24 * time.Hour

func isHTML(response *http.Response) bool {
	return strings.HasPrefix(strings.ToLower(response.Header.Get("Content-Type")), "text/html")
}

// Rescue implements proxy.Rescuer. It finds the file that an open page of another version needs.
func (r request) Rescue(response *http.Response) *http.Response {
	if r.Pool.Table.Versions == nil || !r.IsGet || r.HTTP.ContentLength > 0 {
		return nil
	}
	// Many apps answer an unknown path with their index page.
	isMissing := response.StatusCode == http.StatusNotFound || response.StatusCode == http.StatusOK && isHTML(response)
	if !isMissing || !r.IsForAsset() {
		return nil
	}
	// These requests are not counted as load, or old tabs could keep a drain from ending.
	asset := r.AskOthers(r.otherVersions(), false, func(other *http.Response) bool {
		return (other.StatusCode/100 == 2 || other.StatusCode == http.StatusNotModified) && !isHTML(other)
	})
	if asset != nil {
		// That backend does not know the user, and would begin a session over the real one.
		asset.Header.Del("Set-Cookie")
	}
	return asset
}

// otherVersions returns one upstream of each other version that has or lately had users, and one of those that linger.
func (r request) otherVersions() (others []backend.Upstream) {
	p, now := r.Pool, time.Now()
	table, upstreams := p.Table, p.Upstreams()
	wanted := make([]bool, len(table.Versions))
	for member, b := range p.Backends {
		version := table.VersionOf[member]
		// A drain outlasts a restart of Caddy, which the time of the last user does not.
		hadUsers := b.Has(backend.Draining) || now.Sub(time.Unix(b.LastUser.Load(), 0)) < pageLife
		wanted[version] = wanted[version] || hadUsers || !table.Versions[version].Idle
	}
	if r.Member != ring.None {
		wanted[table.VersionOf[r.Member]] = false
	}
	for _, member := range table.Ring.Preferred(nil, r.Key, len(p.Backends), nil) {
		version := table.VersionOf[member]
		if wanted[version] && !p.Backends[member].IsAway(upstreams[member]) {
			others = append(others, upstreams[member])
			wanted[version] = false
		}
	}
	for _, d := range slices.Backward(p.Lingering(now)) {
		if d.Backend != r.Backend && !d.Has(backend.Refusing) {
			return append(others, d.Upstream)
		}
	}
	return others
}
