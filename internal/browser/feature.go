// Package browser keeps each browser on its backend by a cookie that names that backend.
//
// It builds on package session, whose rules decide when a user moves. The cookie takes the
// place of the pin in routing, and the pins only count the users whose cookie has come back.
package browser

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session"
)

// Feature is the browser source of one ring in one config.
type Feature struct {
	// Users is that of the sessions, of which this changes two methods.
	cluster.Users
	sessions *session.Feature
	options  cookie.Options
	// source is the index of the browser source among the ring's. isOnlySource is set if the ring has no other.
	source       int
	isOnlySource bool

	// These are set when the config is bound to the running state.
	cookie *cookie.Browser
	seen   *seen
}

// seen is what a ring has learned from its traffic. It lives on through reloads. The times are in Unix milliseconds.
type seen struct {
	// otherCaddy is when a cookie last came that another running Caddy had set.
	otherCaddy atomic.Int64
	// nameTaken is when a backend last set a cookie of the ring's own name.
	nameTaken atomic.Int64
}

// New adds the browser source, which has the given index among the ring's sources, to a ring that has sessions.
func New(sessions *session.Feature, options cookie.Options, source int, d *cluster.Definition) *Feature {
	f := &Feature{Users: sessions, sessions: sessions, options: options, source: source, isOnlySource: len(d.Placement.Key) == 1}
	sessions.SharesUsers = f.otherCaddysSetCookies
	d.AddFeature(f)
	d.Users = f
	d.IssuesAllKeys = f.isOnlySource
	d.Stewards = append(d.Stewards, steward{})
	return f
}

// Bind implements cluster.Feature.
func (f *Feature) Bind(r *cluster.Revision) { f.seen = cluster.StateOf[seen](r) }

// Round implements cluster.Feature.
func (*Feature) Round([]*cluster.Snapshot, time.Time) {}

// Describe implements cluster.Feature.
func (*Feature) Describe(*cluster.Description) {}

// AwaitLoad implements cluster.Users. Cookies need a store only for backends that linger. But a file is read at once, and has the drains.
func (f *Feature) AwaitLoad(forOperator bool) {
	if forOperator || !f.isOnlySource || f.sessions.Store == "file" || f.sessions.Linger > 0 {
		f.sessions.AwaitLoad(forOperator)
	}
}

// otherCaddysSetCookies reports whether browsers have shown that this Caddy is one of several.
func (f *Feature) otherCaddysSetCookies(now time.Time) bool {
	return now.Sub(time.UnixMilli(f.seen.otherCaddy.Load())) < f.sessions.Idle
}

// steward names the cookies of a config.
type steward struct{}

// Bind implements cluster.Steward. Unnamed rings before the same backends share a cookie, since one login may serve all their hosts.
func (steward) Bind(next, _ *cluster.Stage) {
	byBackends := map[string][]*cluster.Revision{}
	for _, r := range next.Revisions {
		switch f := cluster.FeatureOf[*Feature](r); {
		case f == nil:
		case f.options.DefaultName && r.Definition.Name == "":
			backends := fmt.Sprint(f.sessions.Secret, r.Source, slices.Sorted(slices.Values(r.Traits().Dials)))
			byBackends[backends] = append(byBackends[backends], r)
		default:
			f.useCookie(f.sessions.Cookie)
		}
	}
	for _, rings := range byBackends {
		name := sharedCookieName(rings)
		for _, r := range rings {
			cluster.FeatureOf[*Feature](r).useCookie(name)
		}
	}
}

func (steward) Prepare(*cluster.Stage)        {}
func (steward) Committed(_, _ *cluster.Stage) {}

func (f *Feature) useCookie(name string) {
	f.options.Name = name
	f.cookie = cookie.NewBrowser(f.options, f.sessions.Secret, f.sessions.Idle)
}

// sharedCookieName names a cookie after the first of its rings, unless that would show a host to the visitors of another.
func sharedCookieName(rings []*cluster.Revision) string {
	first := rings[0]
	isOtherSite := func(site string) bool { return !strings.HasSuffix("."+site, "."+first.Site()) }
	servesOtherSite := func(r *cluster.Revision) bool { return slices.ContainsFunc(r.Sites, isOtherSite) }
	if first.Name != session.DefaultName && slices.ContainsFunc(rings, servesOtherSite) {
		return cookie.OpaqueNameFor(first.Name, cluster.FeatureOf[*Feature](first).sessions.Secret)
	}
	return cookie.NameFor(first.Name)
}
