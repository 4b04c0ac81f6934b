package cluster

import (
	"cmp"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

const (
	maxHeirs          = 32
	recentTransitions = 20
)

// history keeps the latest transitions and counts all of them.
type history struct {
	recent   []report.Transition
	byReason map[string]uint64
}

// standings is what the log says about a pool at one time. It is immutable.
type standings struct {
	snapshot *Snapshot
	of       []backend.Standing
}

// standings needs the cluster's mutex.
func (p *Snapshot) standings() *standings {
	s := &standings{p, make([]backend.Standing, len(p.Backends))}
	for i, m := range p.Backends {
		s.of[i] = m.Standing
	}
	return s
}

func (s *standings) away() []bool {
	away := make([]bool, len(s.of))
	for i, standing := range s.of {
		away[i] = standing != backend.OnRing
	}
	return away
}

// reportChanges reports a change of membership first, then one of health or drains.
func (c *Cluster) reportChanges(r *Revision, last, next *standings, now time.Time) {
	if last == nil || last.snapshot != next.snapshot {
		between := &standings{next.snapshot, make([]backend.Standing, len(next.of))}
		if table, id := next.snapshot.Table, next.snapshot.ID; last != nil {
			c.reportMembership(r, last, between, now)
		} else if table.Ring != nil && id == "" {
			r.log.Info("ring ready", describe(next.snapshot)...)
		} else if table.Ring != nil {
			// Clients decide how many such pools there are.
			r.log.Debug("ring ready", describe(next.snapshot)...)
		}
		last = between
	}
	if slices.Equal(last.of, next.of) {
		return
	}
	m := measureMoves(last, next, now)
	for member, is := range next.of {
		switch was := last.of[member]; {
		case was == backend.OnRing && is != backend.OnRing:
			c.record(r, m.left(member, is.String()), describeProbe(next.snapshot.Backends[member])...)
		case was == backend.Drained && is == backend.OnRing:
			c.record(r, m.joined(member, "undrained"))
		case was == backend.Unhealthy && is == backend.OnRing:
			c.record(r, m.joined(member, "recovered"))
		}
	}
}

func describe(p *Snapshot) []zap.Field {
	return []zap.Field{optional("pool", p.ID), zap.String("fingerprint", p.Table.Fingerprint), zap.Int("members", len(p.Backends))}
}

// reportMembership also carries the standings of those who stay over to next.
func (c *Cluster) reportMembership(r *Revision, last, next *standings, now time.Time) {
	from, to := last.snapshot.Table, next.snapshot.Table
	stayers, stays := to.Stayers(from), make([]bool, len(from.Members))
	for i, before := range stayers {
		if before != ring.None {
			next.of[i], stays[before] = last.of[before], true
		}
	}
	if from.Fingerprint == to.Fingerprint && len(stayers) == len(stays) && !slices.Contains(stays, false) {
		return
	}
	m := measureMoves(last, next, now)
	for member := range stays {
		if !stays[member] {
			c.record(r, m.left(member, "removed"))
		}
	}
	for member, before := range stayers {
		if before == ring.None {
			c.record(r, m.joined(member, "added"))
		}
	}
	switch from.Fingerprint {
	case to.Fingerprint:
	case "":
		r.log.Info("ring ready", describe(next.snapshot)...)
	default:
		r.log.Info("ring changed", append(describe(next.snapshot), zap.String("previous", from.Fingerprint), zap.Float64("moved", m.moved))...)
	}
}

// moves attributes one difference between two rings to the members behind it.
type moves struct {
	from, to *placement.Table
	template report.Transition
	outflows map[int][]ring.Flow
	inflow   map[int]float64
	moved    float64
}

func measureMoves(last, next *standings, now time.Time) *moves {
	m := &moves{
		from: last.snapshot.Table, to: next.snapshot.Table, template: report.Transition{Time: now, Pool: next.snapshot.ID},
		outflows: map[int][]ring.Flow{}, inflow: map[int]float64{},
	}
	predecessors := m.to.Predecessors(m.from)
	for _, flow := range placement.Diff(m.from, last.away(), m.to, next.away()).Flows {
		m.outflows[flow.From] = append(m.outflows[flow.From], flow)
		m.inflow[flow.To] += flow.Share
		if flow.From == ring.None || flow.To == ring.None || predecessors[flow.To] != flow.From {
			m.moved += flow.Share
		}
	}
	return m
}

func (m *moves) joined(member int, reason string) report.Transition {
	t := m.template
	t.Upstream, t.Identity, t.Reason = m.to.Addresses[member], m.to.Alias(member), reason
	t.Joined, t.Share = true, m.inflow[member]
	return t
}

func (m *moves) left(member int, reason string) report.Transition {
	t := m.template
	t.Upstream, t.Identity, t.Reason = m.from.Addresses[member], m.from.Alias(member), reason
	t.Heirs = map[string]float64{}
	flows := m.outflows[member]
	slices.SortStableFunc(flows, func(a, b ring.Flow) int { return cmp.Compare(b.Share, a.Share) })
	for rank, flow := range flows {
		t.Share += flow.Share
		switch {
		case flow.To == ring.None:
		case rank < maxHeirs:
			t.Heirs[m.to.Addresses[flow.To]] = flow.Share
		default:
			t.Heirs["others"] += flow.Share
		}
	}
	return t
}

// describeProbe returns the log's fields for a backend that fails its probes, and none for any other.
func describeProbe(b *backend.Backend) []zap.Field {
	switch found := b.ProbeReport(); found.Verdict {
	case backend.Silent:
		return []zap.Field{zap.Stringer("probe", found.Verdict)}
	case backend.Failing:
		return []zap.Field{zap.Stringer("probe", found.Verdict), zap.Int("probe_status", found.Status)}
	}
	return nil
}

func (c *Cluster) record(r *Revision, t report.Transition, further ...zap.Field) {
	c.mu.Lock()
	h := &c.history
	if h.byReason == nil {
		h.byReason = map[string]uint64{}
	}
	h.byReason[t.Reason]++
	h.recent = append(h.recent[max(len(h.recent)+1-recentTransitions, 0):], t)
	c.mu.Unlock()

	fields := []zap.Field{
		optional("pool", t.Pool), zap.String("upstream", t.Upstream), optional("identity", t.Identity),
		zap.String("reason", t.Reason), zap.Float64("share", t.Share),
	}
	fields = append(fields, further...)
	switch {
	case t.Joined:
		r.log.Info("upstream joined ring", fields...)
	case t.Reason == "unhealthy":
		r.log.Warn("upstream left ring", append(fields, zap.Reflect("heirs", t.Heirs))...)
	default:
		r.log.Info("upstream left ring", append(fields, zap.Reflect("heirs", t.Heirs))...)
	}
	r.Emit(r.Name, t)
}

// optional is for text that may be missing and may come from a client.
func optional(name, value string) zap.Field {
	if value == "" {
		return zap.Skip()
	}
	return zap.String(name, report.Printable(value))
}
