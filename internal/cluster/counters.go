package cluster

import (
	"cmp"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// Each reason gets a log entry every logInterval, after a burst of logBurst.
const (
	logInterval = time.Second
	logBurst    = 5
)

// reassignment is a request that left its owner, or whose pin moved.
type reassignment struct {
	from, to, fromIdentity, toIdentity string
	keyHash                            uint64
	// key is empty unless keys may be shown.
	key      string
	movedPin bool
}

// counters is what requests tell the watcher.
type counters struct {
	// Stripes keep cores from queueing for one cache line.
	stripes [16]struct {
		selections [balance.Outcomes]atomic.Uint64
		// repeats counts the selections that had the same key as the one before.
		lastKey, repeats atomic.Uint64
	}
	// retried counts the selections that were not a request's last.
	retried [balance.Outcomes]atomic.Uint64
	// pending holds one reassignment a reason for the watcher to log.
	pending [balance.Outcomes]atomic.Pointer[reassignment]

	signs [signKinds]atomic.Uint64

	// Guarded by the registry's turn.
	logged    [balance.Outcomes]uint64
	busyUntil [balance.Outcomes]time.Time
}

// Count notes a selection, and offers it for the log if the request left its owner.
func (r *Revision) Count(request *balance.Request, route *Route) {
	c, outcome := r.cluster, route.Outcome
	stripe := &c.stripes[request.Dice>>8%uint64(len(c.stripes))]
	stripe.selections[outcome].Add(1)
	if hash := request.Key.Hash(); outcome != balance.Keyless && stripe.lastKey.Swap(hash) == hash {
		stripe.repeats.Add(1)
	}
	// One that moves a pin is offered when it has.
	if outcome.Reassigned() && !route.movesPin && c.pending[outcome].Load() == nil {
		c.pending[outcome].Store(route.Picker.describeMove(request, route))
	}
}

// CountSource notes which key source has decided a request.
func (r *Revision) CountSource(source int) { r.bySource[source].Add(1) }

// CountRetry notes that a selection with this outcome did not serve its request.
func (r *Revision) CountRetry(outcome balance.Outcome) { r.cluster.retried[outcome].Add(1) }

func (t *counters) unreadBodies() uint64 { return t.signs[NoMemory].Load() + t.signs[TooDeep].Load() }

func (t *counters) selections(outcome balance.Outcome) (total uint64) {
	for i := range t.stripes {
		total += t.stripes[i].selections[outcome].Load()
	}
	return total
}

func (p *Picker) describeMove(request *balance.Request, route *Route) *reassignment {
	entry := &reassignment{
		keyHash: request.Key.Hash(),
		from:    p.Table.Addresses[route.Owner], to: p.Table.Addresses[route.Member], toIdentity: p.Table.Alias(route.Member),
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

// offerMovedPin outranks a reassignment that moved none. left is empty for a member that only a cookie knows.
func (p *Picker) offerMovedPin(entry *reassignment, outcome balance.Outcome, left string) {
	entry.from, entry.fromIdentity, entry.movedPin = cmp.Or(left, "unknown"), "", true
	if member, listed := p.pins.ByName[pin.Named(left)]; listed {
		entry.from, entry.fromIdentity = p.Table.Addresses[member], p.Table.Alias(member)
	}
	slot := &p.revision.cluster.pending[outcome]
	if pending := slot.Load(); pending == nil || !pending.movedPin {
		slot.Store(entry)
	}
}

func (t *counters) reportReassignments(r *Revision, now time.Time, last bool) {
	for reason := range balance.Outcomes {
		backlog := max(t.busyUntil[reason].Sub(now), 0)
		if t.pending[reason].Load() == nil || backlog > (logBurst-1)*logInterval && !last {
			continue
		}
		entry, total := t.pending[reason].Swap(nil), t.selections(reason)
		fields := []zap.Field{
			zap.String("from", entry.from), optional("from_identity", entry.fromIdentity), zap.String("to", entry.to), optional("to_identity", entry.toIdentity),
			zap.Stringer("reason", reason), zap.String("key_hash", report.FormatHash(entry.keyHash)), zap.Uint64("suppressed", max(total-t.logged[reason], 1)-1),
		}
		// The entry may come from the config before this one.
		if r.LogKeys {
			fields = append(fields, optional("key", entry.key))
		}
		if entry.movedPin {
			fields = append(fields, zap.Bool("pin_moved", true))
		}
		t.logged[reason], t.busyUntil[reason] = total, now.Add(backlog+logInterval)
		r.log.Info("request reassigned", fields...)
	}
}

func (t *counters) requests() report.Requests {
	requests := report.Requests{Outcomes: map[string]uint64{}, UnreadBodies: t.unreadBodies()}
	var counts [balance.Outcomes]uint64
	var sticky uint64
	for outcome := range balance.Outcomes {
		// In this order, so that a retry in between cannot make the difference negative.
		retried := t.retried[outcome].Load()
		if counts[outcome] = t.selections(outcome) - retried; counts[outcome] > 0 {
			requests.Outcomes[outcome.String()] = counts[outcome]
			requests.Total += counts[outcome]
		}
		if outcome.Sticky() {
			sticky += counts[outcome]
		}
	}
	requests.Keyless = counts[balance.Keyless]
	requests.OwnerShare = float64(sticky) / float64(max(requests.Total-requests.Keyless, 1))
	return requests
}
