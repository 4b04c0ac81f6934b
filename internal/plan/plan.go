// Package plan works out what a change to a ring would move, without making it.
package plan

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Plan is what one change would do to one ring. Shares run from 0 to 1.
type Plan struct {
	Ring string   `json:"ring"`
	From Endpoint `json:"from"`
	To   Endpoint `json:"to"`

	Moved float64 `json:"moved"`
	// Least is what any scheme must move to give the members their new shares.
	Least float64 `json:"least_possible"`
	// Modulo is what hash % N would move.
	Modulo float64 `json:"hash_mod_n"`
	// Samples is 0 if Moved and Flows are exact, else the number of keys that they are estimated from.
	Samples int `json:"samples"`
	// Keys is nil unless the operator's own keys were placed.
	Keys *KeyCounts `json:"keys,omitempty"`
	// Pins is nil unless the running ring has pins. Moved then holds for new keys alone.
	Pins *PinCounts `json:"pins,omitempty"`
	// EndedDrains lists the addresses that are drained now and would not be afterwards.
	EndedDrains []string `json:"ended_drains,omitempty"`

	Members []Member `json:"members"`
	// Flows has the keys that move, the largest share first.
	Flows []Flow   `json:"flows"`
	Notes []string `json:"notes"`

	flowIndex map[[2]int]int
}

// Endpoint is the ring on one side of the change.
type Endpoint struct {
	Layout      string `json:"layout"`
	Fingerprint string `json:"fingerprint"`

	// Ring lacks the members that are away, and Rows gives each of its members' index in Plan.Members.
	Ring *ring.Ring `json:"-"`
	Rows []int      `json:"-"`

	table     *placement.Table
	away      []bool
	normalize func(string) string
	// slots has the members that hash % N would count.
	slots []int
}

// Member is one backend of either side.
type Member struct {
	Upstream string `json:"upstream"`
	// Change is "added", "removed", "readdressed", "reweighted", "demoted" to a backup, "promoted" from one, or empty.
	Change string  `json:"change,omitempty"`
	Before float64 `json:"before"`
	After  float64 `json:"after"`
}

// Flow is the keys that one backend hands to another.
type Flow struct {
	From  string  `json:"from"`
	To    string  `json:"to"`
	Share float64 `json:"share"`
	Keys  int     `json:"keys,omitempty"`

	// FromRow and ToRow are indexes in Plan.Members.
	FromRow int `json:"-"`
	ToRow   int `json:"-"`
}

// KeyCounts counts the operator's own keys.
type KeyCounts struct {
	Total  int `json:"total"`
	Moved  int `json:"moved"`
	Modulo int `json:"hash_mod_n"`
}

// PinCounts counts pinned keys.
type PinCounts struct {
	Total  int `json:"total"`
	Broken int `json:"broken"`
	// Lingering counts those whose backend leaves the pool, and keeps them for the linger time.
	Lingering int `json:"lingering,omitempty"`
}

// New compares two sides. With carried, a reload hands the old one's state on, so members that are away stay away.
func New(from, to Side, carried bool) (*Plan, error) {
	p := &Plan{Ring: to.Name, Flows: []Flow{}, Notes: []string{}, flowIndex: map[[2]int]int{}}
	to.Away = maps.Clone(from.Away)
	for _, address := range from.Drains {
		if !carried || !to.Dynamic && !to.has(address) {
			p.EndedDrains = append(p.EndedDrains, address)
			delete(to.Away, address)
		}
	}
	if err := cmp.Or(p.From.build(from), p.To.build(to)); err != nil {
		return nil, err
	}
	p.listMembers(p.From.table, p.To.table)
	p.measure()
	p.annotate(from, to, carried)
	if from.Pinned && from.Pins != nil {
		sharesSource := slices.ContainsFunc(from.Key, func(source string) bool { return slices.Contains(to.Key, source) })
		keepsBrowsers := from.HasBrowser() && to.HasBrowser()
		p.countPins(from, to, carried && to.Pinned && sharesSource || keepsBrowsers, carried && to.Linger > 0)
	}
	return p, nil
}

// countPins takes a pin to hold if the ring keeps its pins, and still has a member of that name or lets it linger.
func (p *Plan) countPins(from, to Side, kept, lingers bool) {
	p.Pins = new(PinCounts)
	names := p.To.table.ByPinName()
	count := func(name string, pins int) {
		_, stays := names[name]
		p.Pins.Total += pins
		switch {
		case !kept, !stays && !lingers:
			p.Pins.Broken += pins
		case !stays:
			p.Pins.Lingering += pins
		}
	}
	for i, address := range p.From.table.Addresses {
		count(p.From.table.PinNames(i)[0], from.Pins[address])
	}
	for address, pins := range from.Lingering {
		count(placement.Canonical(address), pins)
	}
	if p.Pins.Lingering > 0 {
		p.Notes = append(p.Notes, fmt.Sprintf("%d pinned keys stay on backends that linger, so keep those running for %s.", p.Pins.Lingering, to.Linger))
	}
}

func (e *Endpoint) build(s Side) (err error) {
	e.table, e.away, err = s.build()
	if err != nil {
		return err
	}
	e.Ring = e.table.Without(e.away)
	e.Layout, e.Fingerprint, e.normalize = s.Spec.Layout, e.table.Fingerprint, source.Normalizer(s.Spec.Key)
	for i, m := range e.Ring.Members() {
		if m.Weight > 0 {
			e.slots = append(e.slots, i)
		}
	}
	if len(e.slots) == 0 {
		return fmt.Errorf("ring %q would have no usable backend, since %s are unhealthy, drained or of weight 0", s.Name, placement.Summary(s.Dials))
	}
	return nil
}

// listMembers keeps the old members' indexes as their rows, so a key stays if its new owner's row is its old owner.
func (p *Plan) listMembers(from, to *placement.Table) {
	predecessors := to.Predecessors(from)
	for i, share := range from.Shares(p.From.away) {
		p.From.Rows = append(p.From.Rows, i)
		p.Members = append(p.Members, Member{Upstream: from.Addresses[i], Change: "removed", Before: share})
	}
	for i, share := range to.Shares(p.To.away) {
		row, change := predecessors[i], ""
		switch {
		case row == ring.None:
			row, change = len(p.Members), "added"
			p.Members = append(p.Members, Member{})
		case from.Canonicals[row] != to.Canonicals[i]:
			change = "readdressed"
			p.Notes = append(p.Notes, fmt.Sprintf("%s takes over the identity of %s, so those keys count as staying.", to.Addresses[i], from.Addresses[row]))
		case to.Backup[i] && !from.Backup[row]:
			change = "demoted"
		case from.Backup[row] && !to.Backup[i]:
			change = "promoted"
		case from.Members[row].Weight != to.Members[i].Weight:
			change = "reweighted"
		}
		p.To.Rows = append(p.To.Rows, row)
		p.Members[row] = Member{to.Addresses[i], change, p.Members[row].Before, share}
	}
}

func (p *Plan) measure() {
	difference := placement.Diff(p.From.table, p.From.away, p.To.table, p.To.away)
	p.Samples = difference.Samples
	slices.SortStableFunc(difference.Flows, func(a, b ring.Flow) int { return cmp.Compare(b.Share, a.Share) })
	for _, flow := range difference.Flows {
		if p.To.Rows[flow.To] != flow.From {
			p.flow(flow.From, flow.To).Share = flow.Share
			p.Moved += flow.Share
		}
	}
	for _, m := range p.Members {
		p.Least += max(m.After-m.Before, 0)
	}
	// A sample can fall a little short of the exact minimum.
	p.Least = min(p.Least, p.Moved)

	// Remainders repeat after this many hashes.
	period, moved := len(p.From.slots)*len(p.To.slots), 0
	for hash := range uint64(period) {
		if p.moduloMoves(hash, hash) {
			moved++
		}
	}
	p.Modulo = float64(moved) / float64(period)
}

func (p *Plan) moduloMoves(before, after uint64) bool {
	return p.To.Rows[p.To.slots[after%uint64(len(p.To.slots))]] != p.From.slots[before%uint64(len(p.From.slots))]
}

func (p *Plan) flow(from, to int) *Flow {
	i, found := p.flowIndex[[2]int{from, to}]
	if !found {
		i, p.flowIndex[[2]int{from, to}] = len(p.Flows), len(p.Flows)
		row := p.To.Rows[to]
		p.Flows = append(p.Flows, Flow{From: p.Members[from].Upstream, To: p.Members[row].Upstream, FromRow: from, ToRow: row})
	}
	return &p.Flows[i]
}

func (p *Plan) annotate(from, to Side, carried bool) {
	note := func(applies bool, text string) {
		if applies {
			p.Notes = append(p.Notes, text)
		}
	}
	note(!slices.Equal(from.Spec.Key, to.Spec.Key), fmt.Sprintf(
		"The key source changes from %s to %s. These figures hold only for requests whose key stays the same text; the others are placed afresh.",
		strings.Join(from.Spec.Key, ", "), strings.Join(to.Spec.Key, ", ")))
	note(max(from.Spec.Replicas, to.Spec.Replicas) > 1, "Only each key's owner is compared, not its further replicas.")
	note(from.Stock, "The old side is one of Caddy's own hash policies, with all its backends taken to be healthy.")
	note(!carried && !from.Stock, fmt.Sprintf("A reload takes this for another ring than %q, and hands on none of its state; to keep that, keep the name.", from.Name))
	note(len(p.EndedDrains) > 0, "This change ends the drain of "+placement.Summary(p.EndedDrains)+".")
	note(to.Spec.Versions != nil, "Shares of versions: "+p.versionShares()+".")
	note(len(to.Spec.Backup) > 0, "Backups have keys only while no other backend is available: "+placement.Summary(to.Spec.Backup)+".")
	away := slices.DeleteFunc(slices.Clone(from.Dials), func(dial string) bool { return !to.Away[placement.Canonical(dial)] })
	note(len(away) > 0, "Unhealthy or drained now, and left off both sides: "+placement.Summary(away)+".")
}

func (p *Plan) versionShares() string {
	before, after := map[string]float64{}, map[string]float64{}
	for member, row := range p.From.Rows {
		before[p.From.table.VersionName(member)] += p.Members[row].Before
	}
	for member, row := range p.To.Rows {
		after[p.To.table.VersionName(member)] += p.Members[row].After
	}
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(after)) {
		parts = append(parts, fmt.Sprintf("%s from %.0f%% to %.0f%%", report.VersionName(report.Version{Name: name}), 100*before[name], 100*after[name]))
	}
	return strings.Join(parts, ", ")
}

// Place counts one of the operator's keys, and returns its flow if it moves.
func (p *Plan) Place(text string) (flow *Flow) {
	before, after := ring.NewKey(p.From.normalize(text)), ring.NewKey(p.To.normalize(text))
	p.Keys.Total++
	if p.moduloMoves(before.Hash(), after.Hash()) {
		p.Keys.Modulo++
	}
	from, to := p.From.table.Holder(before, p.From.away), p.To.table.Holder(after, p.To.away)
	if p.To.Rows[to] != from {
		flow = p.flow(from, to)
		flow.Keys++
		p.Keys.Moved++
	}
	return flow
}
