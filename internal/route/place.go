package route

import (
	"context"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Route gives the try its target. pool is nil if no backend is known. upstreams is in its table's order, and is not kept.
// A try that finds no target has ended when Route returns.
func (t *Try) Route(pool *Pool, upstreams []backend.Upstream) {
	routed := false
	defer func() {
		t.Upstreams = nil
		if routed {
			t.watchRequest()
		} else {
			t.Fail()
		}
	}()
	t.routeOnce(pool, upstreams)
	if t.Upstream == nil && t.Tried != nil && !t.IsOwnRetry() {
		// Every available upstream has failed once. Start over, or lb_try_duration could never succeed.
		t.Tried = nil
		t.routeOnce(pool, upstreams)
	}
	routed = t.Upstream != nil
}

func (t *Try) routeOnce(pool *Pool, upstreams []backend.Upstream) {
	t.Use(pool, upstreams)
	if pool != nil && t.HasFailed() {
		t.FollowReloads()
	}
	t.Trial = nil
	t.MovesPin = false
	t.Free = t.Keyless || t.KeyIsShared
	switch {
	case pool == nil:
		t.Take(balance.NoChoice)
	case t.Pool.Table.Ring == nil && len(t.Upstreams) > 0:
		t.FallBack(balance.BadPool)
	default:
		t.plan().Router.Route(t)
	}
	if t.Keyless {
		t.Outcome = balance.Keyless
	}
}

// Use has the try choose from a snapshot. upstreams is in its table's order.
func (t *Try) Use(pool *Pool, upstreams []backend.Upstream) {
	t.Pool = pool
	t.Upstreams = upstreams
	t.Closed = nil
	t.Take(balance.NoChoice)
}

// FollowReloads goes on with the latest snapshot, since the checks of a config that has been replaced say nothing new.
// It reports whether there is one. The try then has no target.
func (t *Try) FollowReloads() bool {
	latest := t.Pool.Latest()
	if latest == t.Pool {
		return false
	}
	t.Use(latest, latest.Upstreams())
	return true
}

// ByHash is the plain Router. It sends a key to the first backend on its walk that can take it.
type ByHash struct{}

// Route implements Router.
func (ByHash) Route(t *Try) {
	if t.Keyless && t.HasFallback {
		t.FallBack(balance.Keyless)
		return
	}
	t.Take(t.Place())
}

// Place chooses a member for a request that has no session there yet.
func (t *Try) Place() balance.Choice {
	t.Free = t.Pool.FailsOver() && (t.Free || t.Pool.KeepsKeys)
	t.Narrow()
	return t.Choose()
}

// Narrow works out afresh which members the request may be placed on.
func (t *Try) Narrow() {
	t.Closed = nil
	t.chooseVersion()
	for _, constraint := range t.plan().Constraints {
		constraint.Narrow(t)
	}
}

// chooseVersion gives the request the version that it asks for, or else that of its key, which is a part of placement.
func (t *Try) chooseVersion() {
	table := t.Pool.Table
	t.InVersion = table.Versions != nil && table.Ring != nil
	t.IsTryout = false
	if !t.InVersion {
		return
	}
	t.Version = table.VersionNamed(t.plan().AskedVersion)
	t.IsTryout = t.Version != placement.Unversioned
	if !t.IsTryout {
		t.Version = table.VersionOf[table.Owner(t.Key)]
	}
}

// TriesOutDrained reports whether the target is a drained backend that the request has asked for, by its version.
func (t *Try) TriesOutDrained() bool {
	if !t.IsTryout || t.Member == ring.None {
		return false
	}
	return t.Backend.HasNewBuild() && t.Pool.Table.VersionOf[t.Member] == t.Version
}

// Close keeps the request from a member, until the next Narrow.
func (t *Try) Close(member int, reason balance.Outcome) {
	if t.Closed == nil {
		t.Closed = make([]balance.Outcome, len(t.Pool.Backends))
	}
	t.Closed[member] = reason
}

// Choose is Place for a try that has been narrowed already.
func (t *Try) Choose() balance.Choice {
	choice := t.pick()
	leavesOwner := choice.Member != choice.Owner && choice.Owner != ring.None
	if leavesOwner && t.Trial == nil && t.takeTrial(choice.Owner) {
		t.Trial = t.Pool.Backends[choice.Owner]
		choice = t.pick()
	}
	return t.Pool.Balancer.KeepInVersion(choice, t.Placing())
}

func (t *Try) pick() balance.Choice {
	if picker := t.plan().Picker; picker != nil {
		return picker.Pick(t)
	}
	return t.Pool.Balancer.Pick(t.Placing())
}

// takeTrial lets a request find out now and then whether a member is back, where no probe can.
func (t *Try) takeTrial(member int) bool {
	b := t.Pool.Backends[member]
	switch {
	case !b.Has(backend.Refusing|backend.Erring) || b.Has(backend.FailsProbe) || t.DryRun || t.MovesPin || len(t.Tried) > 0:
		return false
	case b.Has(backend.Refusing):
		return t.Pool.DialerOf(member) == nil && b.TakeTrial(false)
	}
	return t.Free && b.TakeTrial(!t.IsGet)
}

// RankOf says how far back a member stands for this request. It is the one test of whether a backend can serve it.
func (t *Try) RankOf(member int) balance.Rank {
	_, rank := t.Pool.Balancer.Obstacle(member, t.Placing())
	return rank
}

// FallBack lets another policy choose. It keeps that from upstreams that were tried, and from all but the best rank.
func (t *Try) FallBack(outcome balance.Outcome) {
	t.Free = t.Pool.FailsOver()
	t.Narrow()
	best := balance.Barred
	for member := 0; member < len(t.Pool.Backends) && best > balance.Usable; member++ {
		best = min(best, t.RankOf(member))
	}
	excluded := slices.Concat(t.Tried, t.Excluded)
	var onTrial []int
	for member, u := range t.Upstreams {
		isClosed := t.Closed != nil && t.Closed[member] != balance.NoObstacle
		// Policies pass over an upstream that is unavailable by themselves.
		rank := t.RankOf(member)
		switch {
		case !isClosed && (rank <= best || rank == balance.Barred):
		case !isClosed && t.takeTrial(member):
			onTrial = append(onTrial, member)
		default:
			excluded = append(excluded, u.String())
		}
	}
	choice := balance.Choice{Member: ring.None, Owner: ring.None, Outcome: outcome}
	chosen := t.Caller.FallBack(excluded)
	if chosen != nil {
		if member, known := t.Pool.Table.MemberAt(chosen.String()); known {
			choice.Member = member
		}
	}
	for _, member := range onTrial {
		if member != choice.Member {
			t.Pool.Backends[member].ReturnTrial()
		}
	}
	t.Take(choice)
	t.Upstream = chosen
}

// Preview returns a try that stands for a request with a key, and that leaves no trace when it is placed.
func (p *Pool) Preview(key ring.Key) *Try {
	t := &Try{Request: &Request{Context: context.Background()}}
	t.Key = key
	t.DryRun = true
	t.Use(p, p.Upstreams())
	return t
}
