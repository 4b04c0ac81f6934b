package cluster

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Status describes the ring and the given pool, or else the one used last.
func (c *Cluster) Status(poolID string) (report.Status, error) {
	r := c.current.Load()
	r.readyForOperator()
	status := report.Status{
		Name:          r.Name,
		Named:         r.Definition.Name != "",
		Sites:         r.Sites,
		Dynamic:       r.Static == nil,
		Signature:     r.Signature,
		Source:        r.Source,
		Placement:     r.Placement,
		BalanceFactor: r.Rule.Factor,
		Headroom:      r.Rule.Headroom,
		AutoHeadroom:  r.Rule.AutoHeadroom,
		Requests:      c.counters.Requests(),
		Pool:          report.Pool{Members: []report.Member{}, HotKeys: []report.HotKey{}},
	}
	status.Requests.UnreadBodies = r.unreadBodies()
	for i, source := range r.Placement.Key {
		status.Sources = append(status.Sources, report.Source{Source: source, Requests: r.bySource[i].Load()})
	}
	c.mu.Lock()
	snapshots := c.snapshots()
	status.Transitions = append([]report.Transition{}, c.history.recent...)
	status.Drains = c.drainedAddresses()
	status.Warnings = slices.Concat(r.Cautions, c.warnings.shown())
	status.Moves = append([]report.Move{}, c.moves[max(len(c.moves)-shownMoves, 0):]...)
	c.mu.Unlock()
	status.Pools = scopedIDs(snapshots)

	description := Description{Status: &status, Pools: map[*route.Pool]*report.Pool{}}
	switch p, err := c.findSnapshot(snapshots, poolID); {
	case err == nil:
		status.Pool = c.poolStatus(p)
		description.Pools[p.Pool] = &status.Pool
	case poolID != "":
		return status, err
	default:
		status.Error = err.Error()
	}
	for _, feature := range r.features {
		feature.Describe(&description)
	}
	return status, nil
}

// Readings takes a snapshot of the counters and of every pool. It asks no store.
func (c *Cluster) Readings() report.Readings {
	r := c.current.Load()
	readings := report.Readings{Ring: r.Name, Selections: map[string]uint64{}, UnreadBodies: r.unreadBodies()}
	readings.Moves = c.counters.Moved()
	for outcome := range balance.Outcomes {
		readings.Selections[outcome.String()] = c.counters.Selections(outcome)
	}
	c.mu.Lock()
	snapshots := c.snapshots()
	readings.Transitions = maps.Clone(c.history.byReason)
	c.mu.Unlock()

	description := Description{Status: new(report.Status), Pools: map[*route.Pool]*report.Pool{}, IsForMetrics: true}
	readings.Pools = make([]report.Pool, len(snapshots))
	for i, p := range snapshots {
		readings.Pools[i] = c.poolStatus(p)
		description.Pools[p.Pool] = &readings.Pools[i]
	}
	for _, feature := range r.features {
		feature.Describe(&description)
	}
	readings.Pins = description.Status.Pins
	readings.Copies = description.Status.Requests.Copies
	readings.FailedCopies = description.Status.Requests.FailedCopies
	return readings
}

func scopedIDs(snapshots []*Snapshot) (ids []string) {
	for _, p := range snapshots {
		if p.ID != "" {
			ids = append(ids, p.ID)
		}
	}
	return ids
}

// findSnapshot returns that of the pool with an id, or with "" the first.
func (c *Cluster) findSnapshot(snapshots []*Snapshot, id string) (*Snapshot, error) {
	id = strings.ToLower(strings.TrimSpace(id))
	if i := slices.IndexFunc(snapshots, func(p *Snapshot) bool { return id == "" || p.ID == id }); i >= 0 {
		return snapshots[i], nil
	}
	if id == "" {
		return nil, c.errNoPool()
	}
	return nil, fmt.Errorf("ring %q has no pool %q; it has %s", c.Name(), id, placement.Summary(scopedIDs(snapshots)))
}

func (c *Cluster) errNoPool() error {
	return fmt.Errorf("ring %q has no backends yet; a dynamic pool is discovered by its first request", c.Name())
}

func (r *Revision) unreadBodies() uint64 {
	return r.Count(NoMemory) + r.Count(TooLong) + r.Count(TooDeep)
}

// shares is each member's part of the keyspace while those that are marked are away.
type shares struct {
	away []bool
	of   []float64
}

func (c *Cluster) poolStatus(p *Snapshot) report.Pool {
	upstreams, b, now := p.Upstreams(), p.Balancer, time.Now()
	status := report.Pool{ID: p.ID, Fingerprint: p.Table.Fingerprint, Members: []report.Member{}, HotKeys: []report.HotKey{}}
	caps, away := make([]int, len(p.Backends)), make([]bool, len(p.Backends))
	if p.Table.Err != nil {
		status.Error = p.Table.Err.Error()
	} else {
		caps = b.Caps(upstreams)
	}
	for _, busy := range b.Hot.List() {
		status.HotKeys = append(status.HotKeys, report.HotKey{
			KeyHash: report.FormatHash(busy.Hash), Key: busy.Text, Share: busy.Share, InFlight: busy.InFlight, OverflowsFirst: busy.Hot,
		})
	}
	for i, m := range p.Backends {
		state := "up"
		if standing := b.Standing(i, upstreams); standing != balance.NoObstacle {
			state, away[i] = standing.String(), true
		} else if m.Has(backend.Erring) {
			state = "erring"
		} else if b.Progress(i, now) < 1 {
			state = "slow_start"
		}
		status.Members = append(status.Members, report.Member{
			Upstream: p.Table.Addresses[i], Identity: p.Table.Members[i].Identity, State: state, Weight: p.Table.Members[i].Weight, Backup: p.Table.Backup[i],
			InFlight: upstreams[i].NumRequests(), Streams: m.OpenStreams(), Cap: caps[i], Delay: m.Delay().Seconds(), Slow: m.Has(backend.Slow),
			Requests: m.Counts.Requests.Load(), Errors: ErrorsOf(&m.Counts), Version: p.Table.VersionName(i),
		})
	}
	if p.directory != nil {
		status.Names = p.directory.describeNames(now)
	}
	away = p.avoided(away)
	known := p.shares.Load()
	if known == nil || !slices.Equal(known.away, away) {
		known = &shares{away, p.Table.Shares(away)}
		p.shares.Store(known)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, m := range p.Backends {
		status.Members[i].Share, status.Members[i].Since = known.of[i], m.Since
		drain, _ := c.drainOf(p, i)
		status.Members[i].Names = p.Table.SourcesOf(i)
		status.Members[i].Kept = m.Has(backend.Kept)
		status.Members[i].Deadline = drain.Pending()
		if found := m.ProbeReport(); found.Verdict != backend.NoVerdict {
			status.Members[i].Probe = &report.Probe{Verdict: found.Verdict.String(), Status: found.Status, Since: found.Since}
		}
	}
	return status
}

// avoided returns the members that get no new keys, given those that are off the ring. In a ring that is free
// to place newcomers, they include the erring ones for as long as any other member is left.
func (p *Snapshot) avoided(offRing []bool) []bool {
	placesFreely := p.KeepsKeys || p.SharesKeys && p.FailsOver()
	if !placesFreely {
		return offRing
	}
	avoided := slices.Clone(offRing)
	for member, b := range p.Backends {
		avoided[member] = avoided[member] || b.Has(backend.Erring)
	}
	if !slices.Contains(avoided, false) {
		return offRing
	}
	return avoided
}

// ErrorsOf returns the errors among some counts, for a report.
func ErrorsOf(c *backend.Counts) report.Errors {
	return report.Errors{Erred: c.Erred.Load(), Cut: c.Cut.Load(), Refused: c.Refused.Load()}
}
