package state

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Reporter is told what happens on a ring, never from within a request.
type Reporter interface {
	Transition(ring string, t Transition)
	Changed(ring string, c Change)
	Reassigned(ring string, r Reassignment)
	// Refused says that a dynamic pool cannot form a ring.
	Refused(ring, pool string, err error)
	// Unchecked says that Caddy will not run the active checks that a ring's pool is configured with.
	Unchecked(ring string)
}

// TransitionReasons lists the values of Transition.Reason.
var TransitionReasons = []string{"unhealthy", "recovered", "added", "removed", "drained", "undrained"}

// Transition is a member leaving or joining a ring.
type Transition struct {
	Time     time.Time `json:"time"`
	Pool     string    `json:"pool,omitempty"`
	Upstream string    `json:"upstream"`
	Identity string    `json:"identity,omitempty"`
	Joined   bool      `json:"joined"`
	Reason   string    `json:"reason"`
	Share    float64   `json:"share"`
	// Heirs gives the share that each member took from one that left. Beyond
	// the largest maxHeirs they are summed as "others".
	Heirs map[string]float64 `json:"heirs,omitempty"`
}

const maxHeirs = 32

// Change is a new fingerprint.
type Change struct {
	Pool    string
	Members int
	// Previous is empty for a pool's first fingerprint.
	Fingerprint, Previous string
	Moved                 float64
}

// report is what the log has said about a pool so far. It is immutable.
type report struct {
	view      *View
	standings []balance.Outcome
}

func (r *report) ring() *ring.Ring {
	away := make([]bool, len(r.standings))
	for i, standing := range r.standings {
		away[i] = standing != balance.Owner
	}
	return r.view.Table.Without(away)
}

func (v *View) report() *report {
	current := &report{v, make([]balance.Outcome, len(v.members))}
	for i, m := range v.members {
		current.standings[i] = m.standing
	}
	return current
}

// reportChanges reports a change of membership first, then one of health or drains.
func (r *Ring) reportChanges(p *pool, v *View, now time.Time) {
	last := p.reported.Load()
	if last == nil || last.view != v {
		next := &report{v, make([]balance.Outcome, len(v.members))}
		if last != nil {
			r.reportMembership(p.id, last, next, now)
		} else if v.Table.Ring != nil {
			r.Reporter.Changed(r.Name, Change{Pool: p.id, Members: len(v.members), Fingerprint: v.Table.Fingerprint})
		}
		last = next
		p.reported.Store(last)
	}
	if !slices.EqualFunc(last.standings, v.members, func(s balance.Outcome, m *member) bool { return s == m.standing }) {
		next := v.report()
		r.reportStandings(p.id, last, next, now)
		p.reported.Store(next)
	}
}

// reportMembership also carries the standings of those who stay over to next.
func (r *Ring) reportMembership(poolID string, last, next *report, now time.Time) {
	from, to := last.view.Table, next.view.Table
	stayers, stays := to.Stayers(from), make([]bool, len(from.Members))
	for i, before := range stayers {
		if before != ring.None {
			next.standings[i], stays[before] = last.standings[before], true
		}
	}
	if from.Fingerprint == to.Fingerprint && len(stayers) == len(stays) && !slices.Contains(stays, false) {
		return
	}
	m := measureMoves(last, next, poolID, now)
	for member := range stays {
		if !stays[member] {
			r.record(m.left(member, "removed"))
		}
	}
	for member, before := range stayers {
		if before == ring.None {
			r.record(m.joined(member, "added"))
		}
	}
	if from.Fingerprint != to.Fingerprint {
		r.Reporter.Changed(r.Name, Change{poolID, len(to.Members), to.Fingerprint, from.Fingerprint, m.moved})
	}
}

func (r *Ring) reportStandings(poolID string, last, next *report, now time.Time) {
	m := measureMoves(last, next, poolID, now)
	for member, is := range next.standings {
		switch was := last.standings[member]; {
		case was == balance.Owner && is != balance.Owner:
			r.record(m.left(member, is.String()))
		case was == balance.Drained && is == balance.Owner:
			r.record(m.joined(member, "undrained"))
		case was == balance.Unhealthy && is == balance.Owner:
			r.record(m.joined(member, "recovered"))
		}
	}
}

// moves attributes one difference between two rings to the members behind it.
type moves struct {
	from, to *placement.Table
	template Transition
	outflows map[int][]ring.Flow
	inflow   map[int]float64
	moved    float64
}

func measureMoves(last, next *report, poolID string, now time.Time) *moves {
	m := &moves{
		from: last.view.Table, to: next.view.Table, template: Transition{Time: now, Pool: poolID},
		outflows: map[int][]ring.Flow{}, inflow: map[int]float64{},
	}
	predecessors := m.to.Predecessors(m.from)
	for _, flow := range ring.Diff(last.ring(), next.ring()).Flows {
		m.outflows[flow.From] = append(m.outflows[flow.From], flow)
		m.inflow[flow.To] += flow.Share
		if flow.From == ring.None || flow.To == ring.None || predecessors[flow.To] != flow.From {
			m.moved += flow.Share
		}
	}
	return m
}

func (m *moves) joined(member int, reason string) Transition {
	t := m.template
	t.Upstream, t.Identity, t.Reason = m.to.Addresses[member], m.to.Alias(member), reason
	t.Joined, t.Share = true, m.inflow[member]
	return t
}

func (m *moves) left(member int, reason string) Transition {
	t := m.template
	t.Upstream, t.Identity, t.Reason = m.from.Addresses[member], m.from.Alias(member), reason
	t.Heirs = map[string]float64{}
	flows := m.outflows[member]
	slices.SortStableFunc(flows, func(a, b ring.Flow) int { return cmp.Compare(b.Share, a.Share) })
	for rank, flow := range flows {
		switch t.Share += flow.Share; {
		case flow.To == ring.None:
		case rank < maxHeirs:
			t.Heirs[m.to.Addresses[flow.To]] = flow.Share
		default:
			t.Heirs["others"] += flow.Share
		}
	}
	return t
}

const recentTransitions = 20

// history keeps the latest transitions and counts all of them.
type history struct {
	mu       sync.Mutex
	recent   []Transition
	byReason map[string]uint64
}

func (r *Ring) record(t Transition) {
	r.addToHistory(t)
	r.Reporter.Transition(r.Name, t)
}

func (h *history) addToHistory(t Transition) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.byReason == nil {
		h.byReason = map[string]uint64{}
	}
	h.byReason[t.Reason]++
	h.recent = append(h.recent[max(len(h.recent)+1-recentTransitions, 0):], t)
}

func (h *history) readHistory() (recent []Transition, byReason map[string]uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return append([]Transition{}, h.recent...), maps.Clone(h.byReason)
}
