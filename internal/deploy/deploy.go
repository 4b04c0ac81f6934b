// Package deploy is what a ring with versions does beyond placement: it lets a request
// ask for a version, finds an old page's files in another version, and reports on each version.
//
// Which version a key belongs to is a part of placement, and so is in packages placement and balance.
package deploy

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Feature is the versions of one ring in one config.
type Feature struct{}

// New adds the feature to the definition of a ring that has versions.
func New(d *cluster.Definition) *Feature {
	f := new(Feature)
	d.AddFeature(f)
	return f
}

// Bind implements cluster.Feature.
func (*Feature) Bind(*cluster.Revision) {}

// Round implements cluster.Feature.
func (*Feature) Round([]*cluster.Snapshot, time.Time) {}

// versionCounts has the results of each version of a snapshot, by name. They run on while its backends are replaced.
type versionCounts map[string]*backend.Counts

// Round implements route.Part.
func (versionCounts) Round(time.Time) (busy bool) { return false }

// IsOptional implements route.OptionalPart.
func (versionCounts) IsOptional() {}

// Follow implements route.Feature.
func (*Feature) Follow(next *route.Pool, earlier []*route.Pool) route.Part {
	before := route.PartOf[versionCounts](route.Previous(earlier))
	counts := versionCounts{}
	for _, v := range next.Table.Versions {
		counts[v.Name] = cmp.Or(before[v.Name], new(backend.Counts))
	}
	for _, version := range next.Table.VersionOf {
		next.GroupCounts = append(next.GroupCounts, counts[next.Table.Versions[version].Name])
	}
	return counts
}

// Describe implements cluster.Feature. It sums the members up, and so comes after the features that describe those.
func (*Feature) Describe(d *cluster.Description) {
	for p, status := range d.Pools {
		if counts := route.PartOf[versionCounts](p); counts != nil {
			status.Versions = describeVersions(p.Table, counts, status.Members)
			markDrained(status.Versions, d.Status)
		}
	}
}

// markDrained finds the versions that are drained as a whole, which they stay while they have no members.
func markDrained(versions []report.Version, status *report.Status) {
	for i, v := range versions {
		configured := status.Placement.VersionNamed(v.Name)
		isInService := func(upstream string) bool { return !slices.Contains(status.Drains, upstream) }
		versions[i].IsDrained = v.Members > 0 && v.Drained == v.Members || configured != nil && !slices.ContainsFunc(configured.Upstreams, isInService)
	}
}

// describeVersions has one without a name for the members that are in no version, if there are any.
func describeVersions(table *placement.Table, counts versionCounts, members []report.Member) []report.Version {
	versions := make([]report.Version, len(table.Versions))
	for i, v := range table.Versions {
		versions[i] = report.Version{Name: v.Name, Percent: v.Percent, Requests: counts[v.Name].Requests.Load(), Errors: cluster.ErrorsOf(counts[v.Name])}
	}
	for member, version := range table.VersionOf {
		m, v := members[member], &versions[version]
		v.Members++
		v.Share += m.Share
		v.Users += m.AllPins()
		if m.State == "drained" {
			v.Drained++
		} else if !m.OffRing() {
			v.Up++
		}
	}
	return slices.DeleteFunc(versions, func(v report.Version) bool { return v.Name == "" && v.Members == 0 })
}

// versionVar is the request variable with which an operator sends a request to a version.
const versionVar = "ring_version"

// request is one request in a ring with versions.
type request struct{ *proxy.Exchange }

// Reader returns the Reader of a ring with versions.
func (*Feature) Reader(next proxy.Reader) proxy.Reader {
	return func(e *proxy.Exchange, given source.Given) {
		next(e, given)
		plan, hooks := e.EditPlan(), e.EditHooks()
		if asked := caddyhttp.GetVar(e.Context, versionVar); asked != nil {
			plan.AskedVersion = strings.ToLower(strings.TrimSpace(caddy.ToString(asked)))
		}
		r := request{e}
		hooks.Rescuers = append(hooks.Rescuers, r)
		hooks.Observers = append(hooks.Observers, r)
		hooks.Describers = append(hooks.Describers, r)
	}
}

// Observe implements proxy.Observer. It remembers that the backend has had a user, whose page may stay open.
func (r request) Observe(*http.Response) {
	now := time.Now().Unix()
	if r.Member != ring.None && r.Plan.AskedVersion == "" && r.Backend.LastUser.Load() != now {
		r.Backend.LastUser.Store(now)
	}
}

// Placeholder implements proxy.Describer.
func (r request) Placeholder(name string) string {
	if name != "version" || r.Pool == nil {
		return ""
	}
	return r.Pool.Table.VersionName(r.Member)
}
