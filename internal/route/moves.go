package route

import (
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
)

// MaxMoves is the most moves that wait for the log.
const MaxMoves = 10_000

// Reassignment is a request that has left its owner, or a key that has moved for good.
type Reassignment struct {
	From, To, FromIdentity, ToIdentity string
	Reason                             balance.Outcome
	KeyHash                            uint64
	// Host and Client are the request's, since nobody can ask a user for a cookie that scripts cannot read.
	Host, Client string
	Time         time.Time
	// Key is empty unless keys may be shown.
	Key string
	// Cause is empty unless a key has moved for good.
	Cause string
}

// describeMove takes the dial address that the request or its key has left.
func (t *Try) describeMove(from string) *Reassignment {
	table := t.Pool.Table
	host, client := t.Caller.Client()
	entry := &Reassignment{
		From:       from,
		To:         table.Addresses[t.Member],
		ToIdentity: table.Alias(t.Member),
		Reason:     t.Outcome,
		KeyHash:    t.Key.Hash(),
		Host:       balance.Excerpt(host),
		Client:     balance.Excerpt(client),
		Time:       time.Now(),
	}
	if member, found := table.MemberAt(from); found {
		entry.FromIdentity = table.Alias(member)
	}
	if t.Pool.LogKeys {
		entry.Key = balance.Excerpt(t.Key.Text())
	}
	return entry
}

// Moves has the moves that the watcher has yet to log. Each may be a user who is logged out, so none is sampled away.
type Moves struct {
	mu      sync.Mutex
	backlog []*Reassignment
	leftOut uint64
}

// LogMove counts and logs that the try's key has moved for good, from a dial address to the try's target.
func (t *Try) LogMove(from, cause string) {
	t.Pool.Counters.moved[t.Outcome].Add(1)
	entry := t.describeMove(from)
	entry.Cause = cause
	m := &t.Pool.Counters.Moves
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.backlog) < MaxMoves {
		m.backlog = append(m.backlog, entry)
	} else {
		m.leftOut++
	}
}

// Take returns the oldest moves, and how many found no room since the last call.
func (m *Moves) Take(limit int) (entries []*Reassignment, leftOut uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	entries, leftOut = m.backlog, m.leftOut
	m.backlog, m.leftOut = nil, 0
	if len(entries) > limit {
		entries, m.backlog = entries[:limit], entries[limit:]
	}
	return entries, leftOut
}
