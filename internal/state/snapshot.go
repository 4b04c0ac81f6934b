package state

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// MemberStates lists the values of MemberStatus.State.
var MemberStates = []string{"up", "slow_start", "unhealthy", "drained"}

// Status is a snapshot of a ring and one of its pools.
type Status struct {
	Name      string         `json:"name"`
	Named     bool           `json:"named"`
	Dynamic   bool           `json:"dynamic"`
	Placement placement.Spec `json:"placement"`
	// BalanceFactor is 0 if the bound is off.
	BalanceFactor float64 `json:"balance_factor"`
	Headroom      int     `json:"headroom"`
	// Pools lists the pools of a dynamic name with placeholders, the most recently used first.
	Pools []string `json:"pools,omitempty"`
	PoolStatus
	Requests    Requests     `json:"requests"`
	Transitions []Transition `json:"transitions"`
}

// PoolStatus is a snapshot of one pool.
type PoolStatus struct {
	Pool        string `json:"pool,omitempty"`
	Fingerprint string `json:"fingerprint"`
	// Error says why the pool has no ring.
	Error   string         `json:"error,omitempty"`
	Members []MemberStatus `json:"members"`
	HotKeys []HotKey       `json:"hot_keys"`
}

// MemberStatus is a snapshot of one member.
type MemberStatus struct {
	Upstream string    `json:"upstream"`
	Identity string    `json:"identity"`
	State    string    `json:"state"`
	Since    time.Time `json:"since"`
	Weight   float64   `json:"weight"`
	// Share is the part of the keyspace that the member has now, with what it took over from others.
	Share    float64 `json:"share"`
	InFlight int     `json:"in_flight"`
	// Cap is 0 if the bound is off or the member takes no requests.
	Cap int `json:"cap"`
}

// OffRing reports whether the member's keys go to others.
func (m MemberStatus) OffRing() bool { return m.State == "unhealthy" || m.State == "drained" }

// HotKey is a key that overflows first.
type HotKey struct {
	KeyHash string  `json:"key_hash"`
	Key     string  `json:"key,omitempty"`
	Share   float64 `json:"share"`
}

// Requests counts each request once, by the outcome of its last attempt.
type Requests struct {
	Total   uint64 `json:"total"`
	Keyless uint64 `json:"keyless"`
	// OwnerShare is the part of the requests with a key that its owner or a replica served.
	OwnerShare float64           `json:"owner_share"`
	Outcomes   map[string]uint64 `json:"outcomes"`
}

// FormatHash gives the key_hash of logs, placeholders and reports.
func FormatHash(hash uint64) string { return fmt.Sprintf("%016x", hash) }

// Status describes the ring and the given pool, or else the one used last.
func (r *Ring) Status(poolID string) (Status, error) {
	r.watchMu.Lock()
	defer r.watchMu.Unlock()
	now := time.Now()
	pools := r.observe(now)
	status := Status{
		Name: r.Name, Named: r.Definition.Name != "", Dynamic: r.Static == nil, Placement: r.Placement,
		BalanceFactor: r.Rule.Factor, Headroom: r.Rule.Headroom, Pools: scopedIDs(pools), Requests: r.requests(),
		PoolStatus: PoolStatus{Members: []MemberStatus{}, HotKeys: []HotKey{}},
	}
	status.Transitions, _ = r.readHistory()
	p, err := r.choosePool(pools, poolID)
	switch {
	case err == nil:
		status.PoolStatus = p.status(now)
	case poolID != "":
		return status, err
	default:
		status.Error = err.Error()
	}
	return status, nil
}

func scopedIDs(pools []*pool) (ids []string) {
	for _, p := range pools {
		if p.id != "" {
			ids = append(ids, p.id)
		}
	}
	return ids
}

func (r *Ring) choosePool(pools []*pool, id string) (*pool, error) {
	id = strings.ToLower(strings.TrimSpace(id))
	if i := slices.IndexFunc(pools, func(p *pool) bool { return id == "" || p.id == id }); i >= 0 {
		return pools[i], nil
	}
	if id == "" {
		return nil, r.errNoPool()
	}
	return nil, fmt.Errorf("ring %q has no pool %q; it has %s", r.Name, id, placement.Summary(scopedIDs(pools)))
}

func (r *Ring) errNoPool() error {
	return fmt.Errorf("ring %q has no members yet; a dynamic pool is discovered by its first request", r.Name)
}

func (p *pool) status(now time.Time) PoolStatus {
	v := p.view.Load()
	upstreams, caps := *v.upstreams.Load(), make([]int, len(v.members))
	status := PoolStatus{Pool: p.id, Fingerprint: v.Table.Fingerprint, Members: []MemberStatus{}, HotKeys: []HotKey{}}
	if v.Balancer == nil {
		status.Error, v.shares = v.Table.Err.Error(), make([]float64, len(v.members))
	} else {
		if caps = v.Balancer.Caps(upstreams); v.shares == nil {
			v.shares = v.report().ring().Shares()
		}
		for _, hot := range v.Balancer.Hot.List() {
			status.HotKeys = append(status.HotKeys, HotKey{FormatHash(hot.Hash), hot.Text, hot.Share})
		}
	}
	for i, m := range v.members {
		state := "up"
		if m.standing != balance.Owner {
			state = m.standing.String()
		} else if v.Balancer != nil && v.Balancer.Progress(i, now) < 1 {
			state = "slow_start"
		}
		status.Members = append(status.Members, MemberStatus{
			Upstream: v.Table.Addresses[i], Identity: v.Table.Members[i].Identity, State: state, Since: m.since,
			Weight: v.Table.Members[i].Weight, Share: v.shares[i], InFlight: upstreams[i].NumRequests(), Cap: caps[i],
		})
	}
	return status
}

func (t *tally) requests() Requests {
	requests := Requests{Outcomes: map[string]uint64{}}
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
	requests.OwnerShare = float64(counts[balance.Owner]+counts[balance.Replica]) / float64(max(requests.Total-requests.Keyless, 1))
	return requests
}

// Readings is what metrics are made from.
type Readings struct {
	Selections  [balance.Outcomes]uint64
	Transitions map[string]uint64
	Pools       []PoolStatus
}

// Readings takes a snapshot of the counters and of every pool.
func (r *Ring) Readings() (readings Readings) {
	r.watchMu.Lock()
	defer r.watchMu.Unlock()
	now := time.Now()
	for _, p := range r.observe(now) {
		readings.Pools = append(readings.Pools, p.status(now))
	}
	for outcome := range balance.Outcomes {
		readings.Selections[outcome] = r.selections(outcome)
	}
	_, readings.Transitions = r.readHistory()
	return readings
}
