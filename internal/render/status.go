package render

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

type statusView struct {
	report.Status
	Problems []string
}

// WriteStatus writes a page about running rings, those in trouble first.
func WriteStatus(file string, statuses []report.Status, now time.Time) error {
	p := page{Title: "Ring status", Time: now}
	for _, status := range statuses {
		p.Statuses = append(p.Statuses, newStatusView(status))
	}
	slices.SortStableFunc(p.Statuses, func(a, b statusView) int {
		return cmp.Or(cmp.Compare(len(b.Problems), len(a.Problems)), cmp.Compare(len(b.Warnings), len(a.Warnings)))
	})
	return p.write(file)
}

func newStatusView(s report.Status) statusView {
	v := statusView{Status: s, Problems: report.Problems(s)}
	v.HotKeys = s.HotKeys[:min(len(s.HotKeys), report.RowsShown)]
	v.Moves, v.Transitions = latest(s.Moves), latest(s.Transitions)
	v.Members = slices.Clone(s.Members)
	slices.SortStableFunc(v.Members, func(a, b report.Member) int { return cmp.Compare(urgency(b), urgency(a)) })
	return v
}

// latest returns the newest first.
func latest[T report.Move | report.Transition](all []T) []T {
	shown := slices.Clone(all[max(len(all)-report.RowsShown, 0):])
	slices.Reverse(shown)
	return shown
}

func urgency(m report.Member) int {
	if m.State == "up" && (m.Slow || m.Cap > 0 && m.Work() >= m.Cap) {
		return 1
	}
	return slices.Index([]string{"up", "slow_start", "drained", "erring", "unhealthy"}, m.State)
}
