package cluster

import (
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

// tally is what requests tell the watcher.
type tally struct {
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

	lastResorts, crowdedOut, rodeOut, unreadBodies, unreadable, unlearnable atomic.Uint64

	// Guarded by the registry's turn.
	logged    [balance.Outcomes]uint64
	busyUntil [balance.Outcomes]time.Time
}

// Count notes a selection, and offers it for the log if the request left its owner. p may be nil if no member was found.
func (r *Revision) Count(p *Picker, request *balance.Request, route *Route) {
	c, outcome := r.cluster, route.Outcome
	stripe := &c.stripes[request.Dice>>8%uint64(len(c.stripes))]
	stripe.selections[outcome].Add(1)
	if hash := request.Key.Hash(); outcome != balance.Keyless && stripe.lastKey.Swap(hash) == hash {
		stripe.repeats.Add(1)
	}
	if !outcome.Reassigned() {
		return
	}
	// A moved pin is the one more worth telling.
	if pending := c.pending[outcome].Load(); pending == nil || !pending.movedPin && route.left != (pin.Member{}) {
		c.pending[outcome].Store(p.describeMove(request, route))
	}
}

// CountRetry notes that a selection with this outcome did not serve its request.
func (r *Revision) CountRetry(outcome balance.Outcome) { r.cluster.retried[outcome].Add(1) }

// CountUnreadBody notes a request whose body could not be searched for want of memory.
func (r *Revision) CountUnreadBody() { r.cluster.unreadBodies.Add(1) }

// CountUnreadable notes an answer that ring_learn could not search.
func (r *Revision) CountUnreadable() { r.cluster.unreadable.Add(1) }

// CountUnlearnable notes an answer in which a bare ring_learn had nothing to look for.
func (r *Revision) CountUnlearnable() { r.cluster.unlearnable.Add(1) }

func (t *tally) selections(outcome balance.Outcome) (total uint64) {
	for i := range t.stripes {
		total += t.stripes[i].selections[outcome].Load()
	}
	return total
}

func (p *Picker) describeMove(request *balance.Request, route *Route) *reassignment {
	entry := &reassignment{
		keyHash: request.Key.Hash(), movedPin: route.left != pin.Member{},
		from: p.Table.Addresses[route.Owner], to: p.Table.Addresses[route.Member], toIdentity: p.Table.Alias(route.Member),
	}
	switch member, listed := p.byPin[route.left]; {
	case listed:
		entry.from = p.Table.Addresses[member]
	case entry.movedPin:
		entry.from = route.left.String()
	case len(request.Tried) > 0:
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

func (t *tally) reportReassignments(r *Revision, now time.Time, last bool) {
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

func (t *tally) requests() report.Requests {
	requests := report.Requests{Outcomes: map[string]uint64{}, UnreadBodies: t.unreadBodies.Load()}
	var counts [balance.Outcomes]uint64
	for outcome := range balance.Outcomes {
		// In this order, so that a retry in between cannot make the difference negative.
		retried := t.retried[outcome].Load()
		if counts[outcome] = t.selections(outcome) - retried; counts[outcome] > 0 {
			requests.Outcomes[outcome.String()] = counts[outcome]
			requests.Total += counts[outcome]
		}
	}
	requests.Keyless = counts[balance.Keyless]
	requests.OwnerShare = float64(counts[balance.Owner]+counts[balance.Replica]+counts[balance.Pinned]) / float64(max(requests.Total-requests.Keyless, 1))
	return requests
}
