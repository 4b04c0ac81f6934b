package route

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// CopyTargets returns the upstreams that get a copy of the request, its owner first: all of the pool, or else the key's usable replicas.
func (a *Attempt) CopyTargets(upstreams []backend.Upstream, all bool) (targets []backend.Upstream) {
	a.Upstreams = upstreams
	defer func() { a.Upstreams = nil }()
	a.chooseVersion()
	members := a.Pool.Balancer.Holders(&a.Request.Request, a.Pool.Rule.Replicas)
	if all {
		members = members[:min(len(members), 1)]
		for member := range upstreams {
			if len(members) == 0 || member != members[0] {
				members = append(members, member)
			}
		}
	}
	for _, member := range members {
		targets = append(targets, upstreams[member])
	}
	if len(members) > 0 {
		a.take(balance.Choice{Member: members[0], Owner: members[0], Outcome: balance.Owner})
	}
	if a.Basis == ByChance {
		a.Outcome = balance.Keyless
	}
	return targets
}

// OtherHolders returns the key's other replicas and its next backend, which has what was written before the pool grew.
func (a *Attempt) OtherHolders() (others []backend.Upstream) {
	r := a.Request.Request
	r.Upstreams, r.Tried = a.Pool.Upstreams(), nil
	for _, member := range a.Pool.Balancer.Holders(&r, a.Pool.Rule.Replicas+1) {
		if member != a.Member {
			others = append(others, r.Upstreams[member])
		}
	}
	return others
}

// ReportErrand names the result of a request that the ring has sent beside a client's.
func (p *Pool) ReportErrand(u backend.Upstream, result backend.Result, began time.Time) {
	member, listed := p.Table.MemberAt(u.String())
	if !listed || result == backend.ClientsFault {
		return
	}
	b := p.Backends[member]
	p.count(b, result)
	if result == backend.Refused && p.FailsOver() && !p.VariesByRequest(u.String()) {
		b.Refused(began, p.dialerOf(member))
	}
}

// previousLife is how long a backend is taken to have what it had before a change. mostFormer bounds how many changes count.
const previousLife, mostFormer = time.Hour, 8

// formerRing is a pool as it stood before a change.
type formerRing struct {
	table *placement.Table
	away  []bool
	until time.Time
}

// formerRings has the latest first.
func (p *Pool) formerRings() []formerRing {
	if rings := p.former.Load(); rings != nil {
		return *rings
	}
	return nil
}

// NoteChange records how the pool stood before a change: with a table, and the marked members away.
func (p *Pool) NoteChange(table *placement.Table, away []bool) {
	earlier := p.formerRings()
	p.former.Store(new(append([]formerRing{{table, away, time.Now().Add(previousLife)}}, earlier[:min(len(earlier), mostFormer-1)]...)))
}

// followChange is for a pool that takes over from another.
func (p *Pool) followChange(last *Pool) {
	p.former.Store(last.former.Load())
	if last.Table.Fingerprint == p.Table.Fingerprint || last.Table.Ring == nil {
		return
	}
	away := make([]bool, len(last.Backends))
	for member, b := range last.Backends {
		away[member] = b.Standing != backend.OnRing
	}
	p.NoteChange(last.Table, away)
}

// forgetFormer lets go of the points of earlier rings once they are of no more use.
func (p *Pool) forgetFormer(now time.Time) {
	rings := p.formerRings()
	if lapsed := slices.IndexFunc(rings, func(r formerRing) bool { return now.After(r.until) }); lapsed >= 0 {
		p.former.Store(new(slices.Clone(rings[:lapsed])))
	}
}

// Previous returns the last other address that has had the key lately and is still usable.
func (a *Attempt) Previous() string {
	p := a.Pool
	for _, former := range p.formerRings() {
		if time.Now().After(former.until) {
			break
		}
		holder := former.table.Holder(a.Key, former.away)
		if holder == ring.None {
			continue
		}
		member, listed := p.Table.MemberAt(former.table.Addresses[holder])
		if listed && member != a.Member && p.Balancer.Standing(member, p.Upstreams()) == balance.NoObstacle {
			return p.Table.Addresses[member]
		}
	}
	return ""
}
