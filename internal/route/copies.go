package route

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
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
		if member != a.Member && r.Upstreams[member].String() != a.cutBy {
			others = append(others, r.Upstreams[member])
		}
	}
	return others
}

// ReportErrand names the result of a request that the ring has sent beside a client's.
func (p *Pool) ReportErrand(u backend.Upstream, result backend.Result, began time.Time) {
	member, listed := p.Table.MemberAt(u.String())
	if !listed || result == backend.ClientsFault || result == backend.ProxysFault {
		return
	}
	b := p.Backends[member]
	p.count(b, result)
	if result == backend.Refused && p.FailsOver() && !p.VariesByRequest(u.String()) {
		b.Refused(began, p.dialerOf(member))
	}
}
