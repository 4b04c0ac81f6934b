package route

import (
	"cmp"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// MaxMovedPins is the most moves of pins that wait for the log.
const MaxMovedPins = 10_000

// Reassignment is a request that left its owner, or whose pin moved.
type Reassignment struct {
	From, To, FromIdentity, ToIdentity string
	Reason                             balance.Outcome
	KeyHash                            uint64
	// Host and Client are the request's, since nobody can ask a user for a cookie that scripts cannot read.
	Host, Client string
	Time         time.Time
	// Key is empty unless keys may be shown.
	Key string
	// Cause is empty unless a pin has moved.
	Cause pin.Cause
}

// describeMove takes the dial address that the request or its pin has left.
func (a *Attempt) describeMove(from string) *Reassignment {
	table := a.Pool.Table
	entry := &Reassignment{KeyHash: a.Key.Hash(), Reason: a.Outcome, From: from, To: table.Addresses[a.Member], ToIdentity: table.Alias(a.Member)}
	host, client := a.Caller.Client()
	entry.Host, entry.Client, entry.Time = balance.Excerpt(host), balance.Excerpt(client), time.Now()
	if member, found := table.MemberAt(from); found {
		entry.FromIdentity = table.Alias(member)
	}
	if a.Pool.LogKeys {
		entry.Key = balance.Excerpt(a.Key.Text())
	}
	return entry
}

// AddressOf gives the name itself for a backend that is not in the pool.
func (p *Pool) AddressOf(name pin.Member) string {
	if member, listed := p.ByName[name]; listed {
		return p.Table.Addresses[member]
	}
	return name.String()
}

// MovedPins has the moves that the watcher has yet to log.
type MovedPins struct {
	mu      sync.Mutex
	backlog []*Reassignment
	leftOut uint64
}

func (a *Attempt) logMove(from pin.Member, cause pin.Cause) {
	entry := a.describeMove(cmp.Or(a.Pool.AddressOf(from), "unknown"))
	entry.Cause = cause
	m := &a.Pool.Counters.MovedPins
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.backlog) < MaxMovedPins {
		m.backlog = append(m.backlog, entry)
	} else {
		m.leftOut++
	}
}

// Take returns the oldest moves, and how many found no room since the last call.
func (m *MovedPins) Take(limit int) (entries []*Reassignment, leftOut uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	entries, leftOut = m.backlog, m.leftOut
	m.backlog, m.leftOut = nil, 0
	if len(entries) > limit {
		entries, m.backlog = entries[:limit], entries[limit:]
	}
	return entries, leftOut
}
