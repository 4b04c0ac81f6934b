package copies

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// PreviousPlaceholder names the backend that had a key before a change, from which a cache can fill itself.
const PreviousPlaceholder = "http.reverse_proxy.ring.previous"

const (
	// previousLife is how long a backend is taken to have what it had before a change.
	previousLife = time.Hour
	// maxFormer bounds how many changes count.
	maxFormer = 8
)

// formerRing is a pool as it stood before a change: a table, with the marked members away.
type formerRing struct {
	table *placement.Table
	away  []bool
	until time.Time
}

// history is a snapshot's memory of the rings before it. It is empty unless the config has the placeholder.
type history struct {
	// pool is nil without the placeholder.
	pool *route.Pool
	// former has the latest first.
	former atomic.Pointer[[]formerRing]
	// away is how the members stood in the last round.
	away []bool
}

// IsOptional implements route.OptionalPart.
func (*history) IsOptional() {}

func (f *Feature) followHistory(next *route.Pool, earlier []*route.Pool) *history {
	if !f.namesPrevious {
		return new(history)
	}
	h := &history{pool: next, away: awayIn(next)}
	last := route.Previous(earlier)
	if last == nil {
		return h
	}
	h.former.Store(new(formerRingsOf(last)))
	if last.Table.Fingerprint != next.Table.Fingerprint && last.Table.Ring != nil {
		h.add(last.Table, awayIn(last))
	}
	return h
}

func awayIn(p *route.Pool) []bool {
	away := make([]bool, len(p.Backends))
	for member, b := range p.Backends {
		away[member] = b.Standing != backend.OnRing
	}
	return away
}

func formerRingsOf(p *route.Pool) []formerRing { return route.PartOf[*history](p).rings() }

// rings takes a nil history too.
func (h *history) rings() []formerRing {
	if h == nil || h.former.Load() == nil {
		return nil
	}
	return *h.former.Load()
}

func (h *history) add(table *placement.Table, away []bool) {
	earlier := h.rings()
	rings := slices.Concat([]formerRing{{table, away, time.Now().Add(previousLife)}}, earlier[:min(len(earlier), maxFormer-1)])
	h.former.Store(&rings)
}

// Round implements route.Part. It notes a change of health or drains, and lets go of rings that are of no more use.
func (h *history) Round(now time.Time) (busy bool) {
	if h.pool == nil {
		return false
	}
	if away := awayIn(h.pool); !slices.Equal(away, h.away) {
		h.add(h.pool.Table, h.away)
		h.away = away
	}
	rings := h.rings()
	if lapsed := slices.IndexFunc(rings, func(r formerRing) bool { return now.After(r.until) }); lapsed >= 0 {
		h.former.Store(new(slices.Clone(rings[:lapsed])))
	}
	return false
}

// Placeholder implements proxy.Describer. It notes whether the backend is told of the previous
// one. A response header or a log reads the placeholder once the request has been sent, and so tells no backend.
func (r *request) Placeholder(name string) string {
	if name != "previous" || r.Keyless || r.Pool == nil || r.Pool.Table.Ring == nil {
		return ""
	}
	address := r.findPrevious()
	switch {
	case r.Progress == route.Routing:
		r.isFill = address != ""
	case address != "" && r.transportFills && !r.HasReply():
		r.feature.state.noteFill()
	}
	return address
}

// findPrevious returns the last other address that has had the key lately and is still usable, or "". It has that backend checked.
//
// Of those that have had the key, only its owner is told of another, and it is named only if there is no other.
// So no two caches wait for each other's copy, and none fills from one that is filling itself.
func (r *request) findPrevious() string {
	p, now := r.Pool, time.Now()
	rings := formerRingsOf(p)
	if len(rings) == 0 {
		return ""
	}
	owner, named := p.Table.Owner(r.Key), ring.None
	for _, former := range rings {
		holder := former.table.Holder(r.Key, former.away)
		if holder == ring.None || now.After(former.until) {
			continue
		}
		member, listed := p.Table.MemberAt(former.table.Addresses[holder])
		switch {
		case !listed:
		case member == r.Member && member != owner:
			return ""
		case member != r.Member && (named == ring.None || named == owner) && p.Balancer.Standing(member, p.Upstreams()) == balance.NoObstacle:
			named = member
		}
	}
	if named == ring.None {
		return ""
	}
	// It may have no requests of its own that would show it to be gone.
	if b := p.Backends[named]; p.FailsOver() && b.PortCheckIsDue(now) {
		b.CheckPort(p.DialerOf(named))
	}
	return p.Table.Addresses[named]
}

// cachesFillEachOther reports whether backends have lately been told of others to fill themselves from.
func (r *request) cachesFillEachOther() bool {
	return len(formerRingsOf(r.Pool)) > 0 && time.Since(time.Unix(r.feature.state.lastFill.Load(), 0)) < previousLife
}

func (s *state) noteFill() {
	if now := time.Now().Unix(); s.lastFill.Load() != now {
		s.lastFill.Store(now)
	}
}

// beginFill is for a request that has been told of a previous backend. end is called when it has its response, or has failed.
func (s *state) beginFill(b *backend.Backend) (end func()) {
	s.noteFill()
	done := make(chan struct{})
	s.fills.Store(done, b)
	return func() {
		s.fills.Delete(done)
		close(done)
	}
}

// awaitFills waits for those that have begun, since a purge passes over a page that is still being fetched.
// A cache that has missed the purge gets it later, and is not waited for.
func (s *state) awaitFills(ctx context.Context, deadline time.Time) {
	var begun []chan struct{}
	for done, filler := range s.fills.Range {
		if b := filler.(*backend.Backend); b == nil || !b.IsOutdated() {
			begun = append(begun, done.(chan struct{}))
		}
	}
	for _, done := range begun {
		route.Sleep(ctx, deadline, done, nil, nil)
	}
}
