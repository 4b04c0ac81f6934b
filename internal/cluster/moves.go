package cluster

import (
	"cmp"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/affinity"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

const (
	// Each reason gets a log entry every logInterval, after a burst of logBurst.
	logInterval = time.Second
	logBurst    = 5
	// A pin that moves may be a user who is logged out, so each gets an entry: a thousand a second, after a backlog of maxMovedPins.
	movedPinsPerRound = int(1000 * balance.Round / time.Second)
	maxMovedPins      = 10_000
)

// reassignment is a request that left its owner, or whose pin moved.
type reassignment struct {
	from, to, fromIdentity, toIdentity string
	reason                             balance.Outcome
	keyHash                            uint64
	// key is empty unless keys may be shown.
	key string
	// cause is empty unless a pin has moved.
	cause pin.Cause
}

func (p *Picker) describeMove(request *balance.Request, route *Route) *reassignment {
	entry := &reassignment{
		keyHash: request.Key.Hash(), reason: route.Outcome,
		from: p.Table.Addresses[route.Owner], to: p.Table.Addresses[route.Member], toIdentity: p.Table.Alias(route.Member),
	}
	if len(request.Tried) > 0 {
		entry.from = request.Tried[len(request.Tried)-1]
	}
	if member, found := p.Table.MemberAt(entry.from); found {
		entry.fromIdentity = p.Table.Alias(member)
	}
	if p.revision.LogKeys {
		entry.key = balance.Excerpt(request.Key.Text())
	}
	return entry
}

// movedPins has the moves that the watcher has yet to log.
type movedPins struct {
	mu      sync.Mutex
	backlog []*reassignment
	leftOut uint64
}

func (p *Picker) offerMovedPin(entry *reassignment, move affinity.Move) {
	entry.from, entry.fromIdentity, entry.cause = cmp.Or(move.From.String(), "unknown"), "", move.Cause
	if member, listed := p.pins.ByName[move.From]; listed {
		entry.from, entry.fromIdentity = p.Table.Addresses[member], p.Table.Alias(member)
	}
	m := &p.revision.cluster.movedPins
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.backlog) < maxMovedPins {
		m.backlog = append(m.backlog, entry)
	} else {
		m.leftOut++
	}
}

func (m *movedPins) take(limit int) (entries []*reassignment, leftOut uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	entries, leftOut, m.leftOut = m.backlog, m.leftOut, 0
	if m.backlog = nil; len(entries) > limit {
		entries, m.backlog = entries[:limit], entries[limit:]
	}
	return entries, leftOut
}

// reportReassignments holds nothing back if it is the last.
func (t *counters) reportReassignments(r *Revision, now time.Time, last bool) {
	limit := movedPinsPerRound
	if last {
		limit = maxMovedPins
	}
	entries, leftOut := t.movedPins.take(limit)
	for _, entry := range entries {
		entry.log(r, leftOut)
		t.logged[entry.reason]++
		leftOut = 0
	}
	for reason := range balance.Outcomes {
		backlog := max(t.busyUntil[reason].Sub(now), 0)
		if t.pending[reason].Load() == nil || backlog > (logBurst-1)*logInterval && !last {
			continue
		}
		entry, total := t.pending[reason].Swap(nil), t.selections(reason)
		entry.log(r, max(total, t.logged[reason]+1)-t.logged[reason]-1)
		t.logged[reason], t.busyUntil[reason] = total, now.Add(backlog+logInterval)
	}
}

func (entry *reassignment) log(r *Revision, suppressed uint64) {
	fields := []zap.Field{
		zap.String("from", entry.from), optional("from_identity", entry.fromIdentity), zap.String("to", entry.to), optional("to_identity", entry.toIdentity),
		zap.Stringer("reason", entry.reason), zap.String("key_hash", report.FormatHash(entry.keyHash)), zap.Uint64("suppressed", suppressed),
	}
	// The entry may come from the config before this one.
	if r.LogKeys {
		fields = append(fields, optional("key", entry.key))
	}
	if entry.cause != "" {
		fields = append(fields, zap.Bool("pin_moved", true), zap.String("cause", string(entry.cause)))
	}
	r.log.Info("request reassigned", fields...)
}
