package state

import (
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
)

// Each reason gets a log entry every logInterval, after a burst of logBurst.
const (
	logInterval = time.Second
	logBurst    = 5
)

// Reassignment is a request that left its owner.
type Reassignment struct {
	Reason                   balance.Outcome
	From, To                 string
	FromIdentity, ToIdentity string
	KeyHash                  uint64
	// Key is empty unless keys may be shown.
	Key string
	// Suppressed counts the others with this reason since the last entry.
	Suppressed uint64
}

// tally counts selections, and holds one reassignment a reason for the watcher to log.
type tally struct {
	// Stripes keep cores from queueing for one cache line.
	stripes [16]struct {
		selections [balance.Outcomes]atomic.Uint64
		_          [128 - 8*balance.Outcomes]byte
	}
	// retried counts the selections that were not a request's last.
	retried [balance.Outcomes]atomic.Uint64
	pending [balance.Outcomes]atomic.Pointer[Reassignment]

	// Only the live config's watcher uses these.
	logged    [balance.Outcomes]uint64
	busyUntil [balance.Outcomes]time.Time
}

// Count notes a selection, and offers it for the log if the request left its owner.
func (r *Ring) Count(v *View, request *balance.Request, choice balance.Choice) {
	r.stripes[request.Dice>>8%uint64(len(r.stripes))].selections[choice.Outcome].Add(1)
	if choice.Outcome.Reassigned() && r.pending[choice.Outcome].Load() == nil {
		r.offer(v, request, choice)
	}
}

// CountRetry notes that a selection with this outcome did not serve its request.
func (t *tally) CountRetry(outcome balance.Outcome) { t.retried[outcome].Add(1) }

func (t *tally) selections(outcome balance.Outcome) (total uint64) {
	for i := range t.stripes {
		total += t.stripes[i].selections[outcome].Load()
	}
	return total
}

func (r *Ring) offer(v *View, request *balance.Request, choice balance.Choice) {
	key, from := request.Key, v.Table.Addresses[choice.Owner]
	if n := len(request.Tried); n > 0 {
		from = request.Tried[n-1]
	}
	entry := &Reassignment{
		Reason: choice.Outcome, KeyHash: key.Hash(),
		From: from, To: v.Table.Addresses[choice.Member], ToIdentity: v.Table.Alias(choice.Member),
	}
	if member, found := v.Table.MemberAt(from); found {
		entry.FromIdentity = v.Table.Alias(member)
	}
	if r.LogKeys {
		entry.Key = balance.Excerpt(key.Text())
	}
	r.pending[choice.Outcome].CompareAndSwap(nil, entry)
}

func (r *Ring) reportReassignments(now time.Time, last bool) {
	for reason := range balance.Outcomes {
		backlog := max(r.busyUntil[reason].Sub(now), 0)
		if r.pending[reason].Load() == nil || backlog > (logBurst-1)*logInterval && !last {
			continue
		}
		entry, total := *r.pending[reason].Swap(nil), r.selections(reason)
		entry.Suppressed = max(total-r.logged[reason], 1) - 1
		if !r.LogKeys {
			// It may come from the config before this one.
			entry.Key = ""
		}
		r.logged[reason], r.busyUntil[reason] = total, now.Add(backlog+logInterval)
		r.Reporter.Reassigned(r.Name, entry)
	}
}
