package route

import (
	"context"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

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
	if !p.NamesPrevious {
		return
	}
	earlier := p.formerRings()
	p.former.Store(new(append([]formerRing{{table, away, time.Now().Add(previousLife)}}, earlier[:min(len(earlier), mostFormer-1)]...)))
}

// followChange is for a pool that takes over from another.
func (p *Pool) followChange(last *Pool) {
	if !p.NamesPrevious {
		return
	}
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
//
// Of those that have had the key, only its owner is told of another, and it is named only if there is no other.
// So no two caches wait for each other's copy, and none fills from one that is filling itself.
func (a *Attempt) Previous() string {
	p, now := a.Pool, time.Now()
	if len(p.formerRings()) == 0 {
		return ""
	}
	owner, named := p.Table.Owner(a.Key), ring.None
	for _, former := range p.formerRings() {
		holder := former.table.Holder(a.Key, former.away)
		if holder == ring.None || now.After(former.until) {
			continue
		}
		switch member, listed := p.Table.MemberAt(former.table.Addresses[holder]); {
		case !listed:
		case member == a.Member && member != owner:
			return ""
		case member != a.Member && (named == ring.None || named == owner) && p.Balancer.Standing(member, p.Upstreams()) == balance.NoObstacle:
			named = member
		}
	}
	if named == ring.None {
		return ""
	}
	// It may have no requests of its own that would show it to be gone.
	if b := p.Backends[named]; p.FailsOver() && b.ProbeIsDue(now) {
		b.Probe(p.dialerOf(named))
	}
	return p.Table.Addresses[named]
}

// NoteFill records that a backend is being told of another to fill itself from.
func (p *Pool) NoteFill() {
	if now := time.Now().Unix(); p.Counters.namedPrevious.Load() != now {
		p.Counters.namedPrevious.Store(now)
	}
}

// FillsFromPrevious reports whether backends have lately been told of others to fill themselves from.
func (p *Pool) FillsFromPrevious() bool {
	return len(p.formerRings()) > 0 && time.Since(time.Unix(p.Counters.namedPrevious.Load(), 0)) < previousLife
}

// BeginFill is for a request that has been told of a previous backend. end is called when it has its response, or has failed.
func (p *Pool) BeginFill() (end func()) {
	p.NoteFill()
	done := make(chan struct{})
	p.Counters.fills.Store(done, nil)
	return func() {
		p.Counters.fills.Delete(done)
		close(done)
	}
}

// AwaitFills waits for those that have begun, since a purge passes over a page that is still being fetched.
func (p *Pool) AwaitFills(ctx context.Context) {
	var begun []chan struct{}
	for done := range p.Counters.fills.Range {
		begun = append(begun, done.(chan struct{}))
	}
	for _, done := range begun {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
}
