package render

import (
	"fmt"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/plan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

type statusView struct {
	report.Status
	Dial   dial
	Window window
	Arcs   []block
	// Attention has the members that are not simply up, when the table is too long to take in.
	Attention []report.Member

	mostShare, mostLoad float64
}

// WriteStatus writes a page about running rings.
func WriteStatus(file string, statuses []report.Status, now time.Time) error {
	p := page{Title: "Ring status", Time: now}
	for _, status := range statuses {
		p.Statuses = append(p.Statuses, newStatusView(status))
	}
	return p.write(file)
}

func newStatusView(s report.Status) statusView {
	s.HotKeys, s.Transitions = s.HotKeys[:min(len(s.HotKeys), report.HotKeysShown)], slices.Clone(s.Transitions)
	slices.Reverse(s.Transitions)
	onRing := len(slices.DeleteFunc(slices.Clone(s.Members), report.Member.OffRing))
	v := statusView{Status: s, Dial: newDial(len(s.Members), fmt.Sprintf("%d of %d", onRing, len(s.Members)), "members on the ring")}
	start := 0.0
	for i, m := range s.Members {
		v.Dial.add(start, m.Share, outerRadius+14, sector{Colour: colour(i), Title: m.Upstream + ": " + report.Percent(m.Share)})
		v.Dial.number(start, m.Share, labelRadius-4, i)
		start += m.Share
		v.mostShare, v.mostLoad = max(v.mostShare, m.Share), max(v.mostLoad, float64(m.Work()), float64(m.Cap))
		if v.Crowded() && (m.State != "up" || m.Slow || m.Cap > 0 && m.Work() >= m.Cap) {
			v.Attention = append(v.Attention, m)
		}
	}
	// A pool that forms no ring has its error on the page already.
	if table, usable, err := plan.Running(s).Build(); err == nil && usable.Points() > 0 {
		v.Window = windowFrom(usable, 0)
		v.Arcs = v.Window.blocks(usable.Arcs(), func(row int) string { return table.Addresses[row] })
	}
	return v
}

// crowdedFrom is the number of members at which the table no longer fits beside the dial.
const crowdedFrom = 15

func (v statusView) Crowded() bool { return len(v.Members) >= crowdedFrom }

func (v statusView) ShareBar(share float64) float64 { return barWidth(share, v.mostShare) }

func (v statusView) LoadBar(load int) float64 { return barWidth(float64(load), v.mostLoad) }
