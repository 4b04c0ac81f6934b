package render

import (
	"fmt"
	"iter"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/plan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// heirsDrawn bounds the slices of a dial, since a switch of layout has a flow for every pair of members.
const heirsDrawn = 400

type planView struct {
	*plan.Plan
	Dial                  dial
	Window                window
	Before, After, Moving []block
	Shown                 []plan.Flow
	Rest                  string
	MostShare             float64
}

// WritePlans writes a page about a change. skipped says why other rings have no plan.
func WritePlans(file string, plans []*plan.Plan, skipped []string, now time.Time) error {
	p := page{Title: "Ring plan", Time: now, Skipped: skipped}
	for _, made := range plans {
		v := planView{Plan: made, Dial: newDial(len(made.Members), report.Percent(made.Moved), "of keys move")}
		v.Shown, v.Rest = LargestFlows(made.Flows)
		v.drawDial()
		if made.Samples == 0 {
			v.drawArcs()
		}
		p.Plans = append(p.Plans, v)
	}
	return p.write(file)
}

// crowdedFrom is the number of members at which the table no longer fits beside the dial.
const crowdedFrom = 15

func (v planView) Crowded() bool { return len(v.Members) >= crowdedFrom }

// drawDial shows the old ring, with what each member gives up standing out in its heir's colour.
func (v *planView) drawDial() {
	outflows := make([][]plan.Flow, len(v.Members))
	for _, flow := range v.Flows {
		outflows[flow.FromRow] = append(outflows[flow.FromRow], flow)
	}
	start := 0.0
	for row, m := range v.Members {
		v.MostShare = max(v.MostShare, m.Before, m.After)
		v.Dial.add(start, m.Before, outerRadius, sector{Colour: colour(row), Class: "stays", Title: m.Upstream + ": " + report.Percent(m.Before)})
		v.Dial.number(start, m.Before, labelRadius, row)
		at, others := start, 0.0
		for _, flow := range outflows[row] {
			if len(v.Flows) > heirsDrawn && flow.Share <= v.Flows[heirsDrawn].Share {
				others += flow.Share
				continue
			}
			title := fmt.Sprintf("%s to %s: %s", flow.From, flow.To, report.Percent(flow.Share))
			v.Dial.add(at, flow.Share, movedRadius, sector{Colour: colour(flow.ToRow), Class: "moves", Title: title})
			at += flow.Share
		}
		v.Dial.add(at, others, movedRadius, sector{Colour: "#667085", Class: "moves", Title: m.Upstream + " to many others: " + report.Percent(others)})
		start += m.Before
	}
}

// drawArcs magnifies the stretch around the first arc that moves.
func (v *planView) drawArcs() {
	position := 0.0
	for arc := range v.movingArcs() {
		position = arc.Start
		break
	}
	v.Window = windowFrom(v.From.Ring, position)
	upstream := func(row int) string { return v.Members[row].Upstream }
	v.Before = v.Window.blocks(rowArcs(v.From), upstream)
	v.After = v.Window.blocks(rowArcs(v.To), upstream)
	v.Moving = v.Window.blocks(v.movingArcs(), upstream)
}

// rowArcs yields a side's arcs with rows of the plan for members.
func rowArcs(side plan.Endpoint) iter.Seq[ring.Arc] {
	return func(yield func(ring.Arc) bool) {
		for arc := range side.Ring.Arcs() {
			arc.Member = side.Rows[arc.Member]
			if !yield(arc) {
				return
			}
		}
	}
}

// movingArcs yields the stretches that change owner, each with its new one.
func (v *planView) movingArcs() iter.Seq[ring.Arc] {
	return func(yield func(ring.Arc) bool) {
		nextOld, stop := iter.Pull(rowArcs(v.From))
		defer stop()
		old, more := nextOld()
		for arc := range rowArcs(v.To) {
			for start := arc.Start; more && start < arc.End; {
				end := min(arc.End, old.End)
				if old.Member != arc.Member && !yield(ring.Arc{Start: start, End: end, Member: arc.Member}) {
					return
				}
				start = end
				if end == old.End {
					old, more = nextOld()
				}
			}
		}
	}
}
