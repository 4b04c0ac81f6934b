package cluster

import (
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/affinity"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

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
	pending   [balance.Outcomes]atomic.Pointer[reassignment]
	movedPins movedPins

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
	if outcome.Reassigned() && route.Pin != affinity.Moved && c.pending[outcome].Load() == nil {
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
