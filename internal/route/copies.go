package route

import (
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

// previousLife is how long a backend is taken to have what it had before a change.
const previousLife = time.Hour

// formerRing is a pool as it stood before its last change.
type formerRing struct {
	table *placement.Table
	away  []bool
	until time.Time
}

// NoteChange records how the pool stood before a change: with a table, and the marked members away.
func (p *Pool) NoteChange(table *placement.Table, away []bool) {
	p.former.Store(&formerRing{table, away, time.Now().Add(previousLife)})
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

// forgetFormer lets go of the earlier ring's points once they are of no more use.
func (p *Pool) forgetFormer(now time.Time) {
	if former := p.former.Load(); former != nil && now.After(former.until) {
		p.former.CompareAndSwap(former, nil)
	}
}

// Previous returns the address that had the key before the ring last changed, if that is another one and still usable.
func (a *Attempt) Previous() string {
	p := a.Pool
	former := p.former.Load()
	if former == nil || time.Now().After(former.until) {
		return ""
	}
	holder := former.table.Holder(a.Key, former.away)
	if holder == ring.None {
		return ""
	}
	member, listed := p.Table.MemberAt(former.table.Addresses[holder])
	if !listed || member == a.Member || p.Balancer.Standing(member, p.Upstreams()) != balance.NoObstacle {
		return ""
	}
	return p.Table.Addresses[member]
}
