package route

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// A version is taken to have open pages for this long after its last user.
const pageLife = 24 * time.Hour

// chooseVersion gives the request the version that it asks for, or else that of its key.
func (a *Attempt) chooseVersion() {
	table := a.Pool.Table
	a.InVersion = table.Versions != nil && table.Ring != nil
	if !a.InVersion {
		return
	}
	a.Version = table.VersionNamed(a.AskedVersion)
	if a.Version == placement.Unversioned {
		a.Version = table.VersionOf[table.Owner(a.Key)]
	}
}

// keepInVersion refuses a choice that has left the request's version only because that is full.
func (a *Attempt) keepInVersion(choice balance.Choice) balance.Choice {
	table := a.Pool.Table
	if !a.InVersion || choice.Member == ring.None || table.VersionOf[choice.Member] == a.Version {
		return choice
	}
	for member, version := range table.VersionOf {
		reason, _ := a.Pool.Balancer.Obstacle(member, &a.Request.Request)
		if version == a.Version && reason == balance.Full && !table.Backup[member] {
			return balance.NoChoice
		}
	}
	return choice
}

// visit sends a user who asks for another version than home's there, and leaves their pin alone. home is ring.None if it is not in the pool.
func (a *Attempt) visit(home int) bool {
	table := a.Pool.Table
	if a.AskedVersion == "" || table.VersionNamed(a.AskedVersion) == placement.Unversioned || table.VersionName(home) == a.AskedVersion {
		return false
	}
	a.chooseVersion()
	choice := a.Pool.Balancer.Pick(&a.Request.Request)
	a.Visits = table.VersionName(choice.Member) == a.AskedVersion
	if a.Visits {
		a.take(choice)
	}
	return a.Visits
}

// moveAtPageLoad moves a user who is about to get a new page anyway, if home is on its way out or their share is another version's.
func (a *Attempt) moveAtPageLoad(home int) bool {
	return (a.Pool.isOutgoing(home) || a.hasLostShare(home)) && a.moveIfBetter(home, PageLoad)
}

// isOutgoing reports whether a member is drained or lingers. One that is ring.None has left the pool.
func (p *Pool) isOutgoing(member int) bool {
	return member == ring.None || p.Backends[member].Has(backend.Draining) || !p.LingersUntil(member, time.Now()).IsZero()
}

// moveIfBetter moves a user whom home could still serve.
func (a *Attempt) moveIfBetter(home int, cause pin.Cause) bool {
	p := a.Pool
	a.leave(home, cause)
	if a.moves {
		// A backend that is no better, as when the new version is down, is not worth a move.
		_, rank := p.Balancer.Obstacle(a.Member, &a.Request.Request)
		a.moves = rank <= balance.Unshared || p.isOutgoing(home) && rank <= balance.Standby
	}
	if !a.moves {
		a.MovesPin = false
		a.take(balance.NoChoice)
	}
	return a.moves
}

func (a *Attempt) hasLostShare(home int) bool {
	table := a.Pool.Table
	switch {
	case table.Versions == nil || table.VersionNamed(a.AskedVersion) != placement.Unversioned:
		return false
	case a.flags.Has(pin.Learned):
		// The user was placed before the backend issued this id, so its hash says nothing.
		return table.Versions[table.VersionOf[home]].Idle
	}
	return !table.HasShare(home, table.ShareOf(a.Key))
}

// noteUser remembers that the attempt's backend has had a user.
func (a *Attempt) noteUser() {
	now := time.Now().Unix()
	if a.AskedVersion == "" && a.backend.LastUser.Load() != now {
		a.backend.LastUser.Store(now)
	}
}

// OtherVersions returns one upstream of each other version that has or lately had users, and one of those that linger.
func (a *Attempt) OtherVersions() (others []backend.Upstream) {
	p, now := a.Pool, time.Now()
	table, upstreams := p.Table, p.Upstreams()
	hadUsers := make([]bool, len(table.Versions))
	for member, b := range p.Backends {
		version := table.VersionOf[member]
		// A drain outlasts a restart of Caddy, which the time of the last user does not.
		hadUsers[version] = hadUsers[version] || !table.Versions[version].Idle || b.Has(backend.Draining) || now.Sub(time.Unix(b.LastUser.Load(), 0)) < pageLife
	}
	if a.Member != ring.None {
		hadUsers[table.VersionOf[a.Member]] = false
	}
	for _, member := range table.Ring.Preferred(nil, a.Key, len(p.Backends), nil) {
		version := table.VersionOf[member]
		if hadUsers[version] && !p.Backends[member].IsAway(upstreams[member]) {
			others, hadUsers[version] = append(others, upstreams[member]), false
		}
	}
	for _, d := range slices.Backward(p.Lingering(now)) {
		if d.Backend != a.backend && !d.Has(backend.Refusing) {
			return append(others, d.Upstream)
		}
	}
	return others
}
