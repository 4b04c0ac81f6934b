package cluster

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// Status describes the ring and the given pool, or else the one used last.
func (c *Cluster) Status(poolID string) (report.Status, error) {
	r := c.current.Load()
	r.readyForOperator()
	status := report.Status{
		Name: r.Name, Named: r.Definition.Name != "", Dynamic: r.Static == nil, Signature: r.Signature, Source: r.Source, Placement: r.Placement,
		BalanceFactor: r.Rule.Factor, Headroom: r.Rule.Headroom, AutoHeadroom: r.Rule.AutoHeadroom, Requests: c.counters.Requests(),
		Pool: report.Pool{Members: []report.Member{}, HotKeys: []report.HotKey{}},
	}
	status.Sites = r.Sites
	status.Requests.UnreadBodies = c.unreadBodies()
	status.Requests.Copies, status.Requests.FailedCopies = c.copies.Load(), c.failedCopies.Load()
	c.mu.Lock()
	pickers := c.pickers()
	status.Transitions, status.Drains = append([]report.Transition{}, c.history.recent...), c.drainedAddresses()
	status.Warnings = slices.DeleteFunc(slices.Concat(r.Cautions, c.warnings.shown[:]), func(text string) bool { return text == "" })
	status.Moves = append([]report.Move{}, c.moves[max(len(c.moves)-shownMoves, 0):]...)
	c.mu.Unlock()
	for i, source := range r.Placement.Key {
		status.Sources = append(status.Sources, report.Source{Source: source, Requests: r.bySource[i].Load()})
	}
	var pins map[string]int
	status.Pools = scopedIDs(pickers)
	status.Pins, pins = r.pinStatus()
	switch p, err := c.choose(pickers, poolID); {
	case err == nil:
		status.Pool = c.poolStatus(p, pins)
		for member, pins := range p.FleetPins() {
			status.Members[member].FleetPins = &pins
		}
		status.Versions = p.versions(status.Members)
	case poolID != "":
		return status, err
	default:
		status.Error = err.Error()
	}
	return status, nil
}

// Readings takes a snapshot of the counters and of every pool. It asks no store.
func (c *Cluster) Readings() report.Readings {
	r := c.current.Load()
	readings := report.Readings{Ring: r.Name, Selections: map[string]uint64{}, UnreadBodies: c.unreadBodies()}
	readings.Copies, readings.FailedCopies = c.copies.Load(), c.failedCopies.Load()
	for outcome := range balance.Outcomes {
		readings.Selections[outcome.String()] = c.counters.Selections(outcome)
	}
	c.mu.Lock()
	pickers := c.pickers()
	readings.Transitions = maps.Clone(c.history.byReason)
	c.mu.Unlock()
	var pins map[string]int
	readings.Pins, pins = r.pinStatus()
	if r.group.rings[0] != r {
		// These belong to the table that the rings share. Counted once, they can be summed over rings.
		readings.Pins.Expired, readings.Pins.Dropped = 0, 0
	}
	for _, p := range pickers {
		status := c.poolStatus(p, pins)
		status.Versions = p.versions(status.Members)
		readings.Pools = append(readings.Pools, status)
	}
	return readings
}

func scopedIDs(pickers []*Picker) (ids []string) {
	for _, p := range pickers {
		if p.ID != "" {
			ids = append(ids, p.ID)
		}
	}
	return ids
}

func (c *Cluster) choose(pickers []*Picker, id string) (*Picker, error) {
	id = strings.ToLower(strings.TrimSpace(id))
	if i := slices.IndexFunc(pickers, func(p *Picker) bool { return id == "" || p.ID == id }); i >= 0 {
		return pickers[i], nil
	}
	if id == "" {
		return nil, c.errNoPool()
	}
	return nil, fmt.Errorf("ring %q has no pool %q; it has %s", c.Name(), id, placement.Summary(scopedIDs(pickers)))
}

func (c *Cluster) errNoPool() error {
	return fmt.Errorf("ring %q has no members yet; a dynamic pool is discovered by its first request", c.Name())
}

func (r *Revision) pinStatus() (status *report.Pins, byMember map[string]int) {
	k := r.Pins
	if k == nil {
		return nil, nil
	}
	status, byMember = &report.Pins{
		Idle: r.Pin.Idle.Seconds(), Max: r.Pin.Max, Store: k.State(), Unreadable: r.cluster.signs[Unreadable].Load(),
		Hold: r.Pin.Hold.Seconds(), Linger: r.Pin.Linger.Seconds(), Strict: r.Pin.Strict, Fewest: r.Pin.Fewest,
		Made: k.Made.Load(), Learned: k.Learned.Load(), Moved: k.Moved.Load(), Expired: k.Expired.Load(), Dropped: k.Dropped.Load(),
		SharedWith: r.sharesWith(),
	}, r.ownPins()
	for name, pins := range byMember {
		if !pin.IsStandIn(name) {
			status.Live += pins
		}
	}
	return status, byMember
}

func (c *Cluster) unreadBodies() uint64 {
	return c.signs[NoMemory].Load() + c.signs[TooLong].Load() + c.signs[TooDeep].Load()
}

// describePins adds to the members of a pool's status.
func (p *Picker) describePins(status *report.Pool, byName map[string]int, now time.Time) {
	for i, pins := range p.PinsOf(byName) {
		m := &status.Members[i]
		m.Pins, m.Waiting, m.WaitedFor = pins, p.Backends[i].Waiting(), p.WaitedFor(i)
		if until := p.LingersUntil(i, now); !until.IsZero() {
			status.Lingering = append(status.Lingering, report.Lingering{Upstream: m.Upstream, Until: until, Pins: pins, InFlight: m.InFlight})
		}
	}
	for _, d := range p.Lingering(now) {
		status.Lingering = append(status.Lingering, report.Lingering{
			Upstream: d.Upstream.String(), Until: d.Left.Add(p.Pin.Linger), Pins: sum(byName, d.Names), InFlight: d.Upstream.NumRequests(),
		})
	}
}

// shownModels bounds the models of one server in status and metrics.
const shownModels = 100

// shares is each member's part of the keyspace while those that are marked are away.
type shares struct {
	away []bool
	of   []float64
}

func (c *Cluster) poolStatus(p *Picker, pins map[string]int) report.Pool {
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
			Requests: m.Counts.Requests.Load(), Errors: errorsOf(&m.Counts), Version: p.Table.VersionName(i),
		})
	}
	for i, server := range p.Servers {
		reading := server.Reading()
		status.Members[i].Prompts = &report.Prompts{
			Queued: reading.Queued, Sent: reading.Sent, Cached: reading.Expected,
			Models: server.Models()[:min(len(server.Models()), shownModels)], Slots: p.Slots(i), Running: server.Running(),
		}
	}
	if p.Queue != nil {
		reading := p.Queue.Reading()
		status.Queue = &report.Queue{Waiting: reading.Waiting, Waits: reading.Waits, Waited: reading.Waited.Seconds()}
		status.Queue.Clients = reading.Clients
	}
	if p.Pin != nil {
		p.describePins(&status, pins, now)
	}
	known := p.shares.Load()
	if known == nil || !slices.Equal(known.away, away) {
		known = &shares{away, p.Table.Shares(away)}
		p.shares.Store(known)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, m := range p.Backends {
		status.Members[i].Share, status.Members[i].Since = known.of[i], m.Since
		drain, _ := c.ledger.drains.Of(p.Table.Canonicals[i])
		status.Members[i].Deadline = drain.Pending()
		if p.Pin != nil && m.Has(backend.HeldBack) && !away[i] {
			status.Members[i].Awaits = c.awaited(p, i, now)
		}
	}
	return status
}

func errorsOf(c *backend.Counts) report.Errors {
	return report.Errors{Erred: c.Erred.Load(), Cut: c.Cut.Load(), Refused: c.Refused.Load()}
}

// versions sums the members up. It leaves out a version that has none.
func (p *Picker) versions(members []report.Member) []report.Version {
	versions := make([]report.Version, len(p.Table.Versions))
	for i, v := range p.Table.Versions {
		versions[i] = report.Version{Name: v.Name, Percent: v.Percent, Requests: p.VersionCounts[i].Requests.Load(), Errors: errorsOf(p.VersionCounts[i])}
	}
	for member, version := range p.Table.VersionOf {
		m, v := members[member], &versions[version]
		v.Members++
		v.Share += m.Share
		v.Users += m.AllPins()
		if m.State == "drained" {
			v.Drained++
		} else if !m.OffRing() {
			v.Up++
		}
	}
	return slices.DeleteFunc(versions, func(v report.Version) bool { return v.Members == 0 })
}
