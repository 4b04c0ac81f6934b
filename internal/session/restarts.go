package session

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// This file is about backends that are away for a moment, as containers are during a restart or a deploy.

const (
	// pollInterval is how often a request looks again that waits for any of several backends.
	pollInterval = 100 * time.Millisecond
	// An address replaces one that has left if it is younger than newAddressAge, and came deploySpread or more after that one.
	// The containers of one deploy come into DNS within deploySpread of each other.
	newAddressAge, deploySpread = time.Minute, 5 * time.Second
)

// waitForListing is for a user whose backend DNS does not list. d is nil if the pool has not had that backend lately.
// It returns no wait if the user is to move.
func (v *Visit) waitForListing(d *route.Departed) Wait {
	p := Of(v.Pool)
	if p.Directory == nil || v.DryRun {
		return Wait{}
	}
	if d != nil && d.Has(backend.Draining) {
		return Wait{}
	}
	if wait := v.waitForDNS(d); !wait.Until.IsZero() {
		return wait
	}
	return p.waitForSnapshot()
}

// waitForSnapshot keeps a user from moving by a snapshot that is older than the names' answers, which may list their backend.
func (p *Pool) waitForSnapshot() Wait {
	// This starts no look-up. It returns one whose answer is on its way into the pool.
	if pending := p.Directory.LookUpSince(time.Time{}); pending.Done != nil {
		return Wait{Until: pending.Until, changed: pending.Done}
	}
	if p.Latest() != p.Pool {
		return Wait{Until: time.Now()}
	}
	return Wait{}
}

// waitForDNS has a user wait while a look-up may yet list their backend.
func (v *Visit) waitForDNS(d *route.Departed) Wait {
	p := Of(v.Pool)
	since := v.request.Arrival()
	if d != nil || !v.fetched && !p.Sessions.store.ListedElsewhere([]string{v.Home.String()}) {
		// Only a backend that another Caddy has just found is worth the wait for a look-up of the request's own.
		since = since.Add(-discovery.Gap)
	}
	if pending := p.Directory.LookUpSince(since); pending.Done != nil {
		return Wait{Until: pending.Until, changed: pending.Done}
	}
	switch {
	case d == nil:
		return p.waitForFirstAnswers()
	case p.Sessions.Linger > 0:
		return Wait{}
	}
	return p.waitForRestart(d)
}

// waitForFirstAnswers has a user wait while Caddy has just started, and a name that may have their backend has yet to resolve.
func (p *Pool) waitForFirstAnswers() Wait {
	now, due := time.Now(), p.Directory.UnresolvedSince().Add(p.Sessions.Hold)
	if !now.Before(due) {
		return Wait{}
	}
	p.Directory.LookUpSince(now.Add(-discovery.Gap))
	return Wait{Until: backend.Earlier(due, now.Add(pollInterval))}
}

// waitForRestart has a user wait hold for a backend that has left DNS and refuses, since Docker drops a container while it restarts.
func (p *Pool) waitForRestart(d *route.Departed) Wait {
	now, trouble := time.Now(), d.Trouble(0)
	awaySince := d.Left
	if !trouble.RefusingSince.IsZero() {
		awaySince = backend.Earlier(awaySince, trouble.RefusingSince)
	}
	due := awaySince.Add(p.Sessions.Hold)
	if !now.Before(due) || p.hasReplacement(d, now) || p.Dialer(d.Upstream.String()) == nil {
		return Wait{}
	}
	stillAnswers := !trouble.PortCheckedAt.Before(d.Left) && trouble.RefusedAt.Before(d.Left.Add(-discovery.Gap)) && trouble.RefusingSince.IsZero()
	if stillAnswers {
		return Wait{}
	}
	p.Directory.LookUpSince(now.Add(-discovery.Gap))
	return Wait{Until: backend.Earlier(due, now.Add(pollInterval)), changed: trouble.Changed, backend: d.Backend}
}

// hasReplacement reports whether one of a departed backend's names has a new address that is not known to refuse.
func (p *Pool) hasReplacement(d *route.Departed, now time.Time) bool {
	for member, b := range p.Backends {
		appeared := p.Appeared[member]
		isNew := now.Sub(appeared) < newAddressAge && appeared.Sub(d.Appeared) >= deploySpread
		isSameName := slices.ContainsFunc(d.Sources, func(source string) bool { return p.Table.IsMeantBy(member, source) })
		if isNew && isSameName && isOpen(b) {
			return true
		}
	}
	return false
}

func isOpen(b *backend.Backend) bool {
	return !b.Has(backend.Refusing) || !b.Trouble(0).OpenAt.IsZero()
}

// waitForOpening returns what a user without a backend has to wait for, or no wait.
//
// While the backends that take new users all refuse, those users wait hold before they go to a version that is drained or has
// no share, where they would stay. In a pool from DNS they also wait if there is no other at all, since new addresses may be coming.
func (v *Visit) waitForOpening() Wait {
	p := Of(v.Pool)
	if !p.holdsNewUsers() || v.DryRun {
		return Wait{}
	}
	awaited := v.awaitedMembers()
	if awaited == nil || !v.isWorthWaiting() {
		return Wait{}
	}
	var due time.Time
	var reopened []*backend.Backend
	for _, member := range awaited {
		b := p.Backends[member]
		trouble := b.Trouble(0)
		hasFailedSince := v.History().FailedOn == b && trouble.OpenAt.Before(v.History().FailedAt)
		if trouble.RefusingSince.IsZero() || !trouble.OpenAt.IsZero() && !hasFailedSince {
			reopened = append(reopened, b)
		}
		if p.DialerOf(member) != nil {
			due = backend.Later(due, trouble.RefusingSince.Add(p.Sessions.Hold))
		}
	}
	if reopened != nil {
		// They are back, though an outage ends only once the port has stayed open.
		v.Trial = reopened[v.Key.Hash()%uint64(len(reopened))]
		v.forgetRefusals()
		return Wait{}
	}
	now := time.Now()
	if !now.Before(due) {
		return Wait{}
	}
	v.forgetRefusals()
	return Wait{Until: backend.Earlier(due, now.Add(pollInterval)), backend: p.Backends[awaited[0]], isForAny: true}
}

// holdsNewUsers reports whether waitForOpening can apply to the pool.
func (p *Pool) holdsNewUsers() bool {
	return p.Sessions.Hold > 0 && (p.Directory != nil || p.Table.Versions != nil)
}

// forgetRefusals lets the request go again to the backends that have refused it.
func (v *Visit) forgetRefusals() {
	v.Tried = slices.DeleteFunc(slices.Clone(v.Tried), func(address string) bool {
		member, isListed := v.Pool.Table.MemberAt(address)
		return isListed && v.Pool.Backends[member].Has(backend.Refusing)
	})
}

// awaitedMembers returns the members that take new users, if they all refuse.
func (v *Visit) awaitedMembers() []int {
	p := v.Pool
	var withShare, withoutShare []int
	isAnyWithoutShareUp := false
	for member, b := range p.Backends {
		isUp := !b.Has(backend.Refusing)
		switch {
		case isUp && v.Plan.AskedVersion != "" && p.Table.VersionName(member) == v.Plan.AskedVersion && !b.Has(backend.Draining):
			return nil
		case b.Has(backend.Draining|backend.FailsProbe) || p.Table.Backup[member] || p.Balancer.Weights[member] == 0:
		case p.Table.TakesNewKeys(member) && isUp:
			return nil
		case p.Table.TakesNewKeys(member):
			withShare = append(withShare, member)
		default:
			withoutShare = append(withoutShare, member)
			isAnyWithoutShareUp = isAnyWithoutShareUp || isUp
		}
	}
	if withShare != nil || isAnyWithoutShareUp {
		return withShare
	}
	return withoutShare
}

// isWorthWaiting is for a pool whose members that take new users all refuse. A backup is there for just that case.
func (v *Visit) isWorthWaiting() bool {
	p := v.Pool
	isAnyUp := false
	for member, b := range p.Backends {
		if b.Has(backend.Refusing) || p.Balancer.Weights[member] == 0 {
			continue
		}
		isAnyUp = true
		if p.Table.Versions != nil && !p.Table.Backup[member] {
			return true
		}
	}
	return !isAnyUp && p.Directory != nil
}
