package route

import (
	"sync/atomic"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// Counters is what a ring's requests tell its watcher. It lives on through reloads.
type Counters struct {
	// Stripes keep cores from queueing for one cache line.
	stripes [Stripes]struct {
		selections [balance.Outcomes]atomic.Uint64
		// repeats counts the selections that had the same key as the one before.
		lastKey, repeats atomic.Uint64
	}
	// retried counts the selections that were not a request's last.
	retried [balance.Outcomes]atomic.Uint64
	// moved counts the selections that were moves, and movedAndRetried those of them that were not a request's last.
	moved, movedAndRetried [balance.Outcomes]atomic.Uint64
	// Pending holds one reassignment a reason for the watcher to log.
	Pending [balance.Outcomes]atomic.Pointer[Reassignment]
	Moves   Moves
	// LatestSite is that of the ring's last 2xx response.
	LatestSite backend.LatestSite
	// active is raised by a request and lowered by the watcher.
	active atomic.Bool
	// LastResort counts the requests that went to a drained backend for want of another.
	LastResort atomic.Uint64
}

// Stripes is the number of parts that selections are counted in.
const Stripes = 16

// Count notes a try that has been routed, and offers it for the log if the request left its owner.
func (c *Counters) Count(t *Try) {
	if !c.active.Load() {
		c.active.Store(true)
	}
	stripe := &c.stripes[t.Random>>8%Stripes]
	stripe.selections[t.Outcome].Add(1)
	if hash := t.Key.Hash(); t.Outcome != balance.Keyless && stripe.lastKey.Swap(hash) == hash {
		stripe.repeats.Add(1)
	}
	t.isCountedAsMove = t.isMove()
	if t.isCountedAsMove {
		c.moved[t.Outcome].Add(1)
	}
	// A move for good is logged once it has taken place.
	if !t.Outcome.Reassigned() || t.LogsOwnMove || c.Pending[t.Outcome].Load() != nil {
		return
	}
	from := t.Pool.Table.Addresses[t.Owner]
	if len(t.Tried) > 0 {
		from = t.Tried[len(t.Tried)-1]
	}
	c.Pending[t.Outcome].Store(t.describeMove(from))
}

// isMove reports whether the try takes a user away from the backend that they had. A newcomer has none,
// wherever the hash would put them. A ring that remembers nothing takes every key to have been on its owner.
func (t *Try) isMove() bool {
	switch {
	case t.Upstream == nil || t.Keyless:
		return false
	case t.KeyIsShared:
		return t.LeavesHistory
	case t.Pool != nil && t.Pool.KeepsKeys:
		// A pin moves only once another backend has answered, and LogMove counts it then.
		return false
	}
	return t.Outcome.Reassigned()
}

// TakeActivity reports whether there was a request since the last call.
func (c *Counters) TakeActivity() bool { return c.active.Load() && c.active.Swap(false) }

// NoteActivity wakes a ring that has changed with no request.
func (c *Counters) NoteActivity() { c.active.Store(true) }

// CountRetry notes that a try did not serve its request.
func (c *Counters) CountRetry(t *Try) {
	c.retried[t.Outcome].Add(1)
	if t.isCountedAsMove {
		c.movedAndRetried[t.Outcome].Add(1)
	}
}

// Moved counts the tries that took a user away from their backend.
func (c *Counters) Moved() (total uint64) {
	for outcome := range c.moved {
		total += c.moved[outcome].Load()
	}
	return total
}

// Selections counts the tries with an outcome.
func (c *Counters) Selections(outcome balance.Outcome) (total uint64) {
	for i := range c.stripes {
		total += c.stripes[i].selections[outcome].Load()
	}
	return total
}

// Repeats counts the tries that had the same key as the one before them in their stripe.
func (c *Counters) Repeats() (total uint64) {
	for i := range c.stripes {
		total += c.stripes[i].repeats.Load()
	}
	return total
}

// Requests counts each request once.
func (c *Counters) Requests() report.Requests {
	requests := report.Requests{Outcomes: map[string]uint64{}, Moved: map[string]uint64{}}
	var sticky, moved uint64
	for outcome := range balance.Outcomes {
		// In this order, so that a retry in between cannot make the difference negative.
		movedAndRetried := c.movedAndRetried[outcome].Load()
		if count := c.moved[outcome].Load() - movedAndRetried; count > 0 {
			requests.Moved[outcome.String()] = count
			moved += count
		}
		retried := c.retried[outcome].Load()
		count := c.Selections(outcome) - retried
		if count > 0 {
			requests.Outcomes[outcome.String()] = count
			requests.Total += count
		}
		if outcome.Sticky() {
			sticky += count
		}
	}
	requests.Keyless = requests.Outcomes[balance.Keyless.String()]
	keyed := requests.Total - requests.Keyless
	requests.OwnerShare = float64(sticky) / float64(max(keyed, 1))
	requests.StayedPut = float64(keyed-min(moved, keyed)) / float64(max(keyed, 1))
	return requests
}
