package render

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// StatusView is what the terminal and the page show of a status. Both take their words from it.
// Its members have those in trouble first, and its moves and transitions the newest.
type StatusView struct {
	report.Status
	// Problems and Warnings divide the ring's trouble by its severity.
	Problems, Warnings []string
	// isBrowser is set if cookies place the users. Hot keys, caps and the fingerprint then explain little.
	isBrowser bool
}

// WriteStatus writes a page about running rings, those in trouble first.
func WriteStatus(file string, statuses []report.Status, now time.Time) error {
	p := page{Title: "Ring status", Time: now}
	for _, status := range statuses {
		p.Statuses = append(p.Statuses, NewStatusView(status))
	}
	slices.SortStableFunc(p.Statuses, func(a, b StatusView) int {
		return cmp.Or(cmp.Compare(len(b.Problems), len(a.Problems)), cmp.Compare(len(b.Warnings), len(a.Warnings)))
	})
	return p.write(file)
}

// NewStatusView chooses and orders what is shown of a status.
func NewStatusView(s report.Status) StatusView {
	v := StatusView{Status: s, isBrowser: slices.Contains(s.Placement.Key, "browser")}
	v.Problems, v.Warnings = report.Trouble(s)
	v.HotKeys = s.HotKeys[:min(len(s.HotKeys), report.RowsShown)]
	if v.isBrowser {
		v.HotKeys = nil
	}
	v.Moves = latest(s.Moves)
	v.Transitions = latest(s.Transitions)
	v.Members = slices.Clone(s.Members)
	slices.SortStableFunc(v.Members, func(a, b report.Member) int { return cmp.Compare(urgency(b), urgency(a)) })
	return v
}

// IsFine reports whether there is neither a problem nor a warning.
func (v StatusView) IsFine() bool { return len(v.Problems) == 0 && len(v.Warnings) == 0 }

// HasWeights reports whether any member has another weight than the default.
func (v StatusView) HasWeights() bool {
	return slices.ContainsFunc(v.Members, func(m report.Member) bool { return m.Weight != 1 })
}

// HasRemarks reports whether any member has a note.
func (v StatusView) HasRemarks() bool {
	return slices.ContainsFunc(v.Members, func(m report.Member) bool { return report.Remarks(m) != "" })
}

// ShareHeading names the column of shares.
func (v StatusView) ShareHeading() string {
	if v.Pins != nil {
		return "Share of new users"
	}
	return "Share of keys"
}

// LoadHeading names the column of Load.
func (v StatusView) LoadHeading() string {
	if v.isBrowser {
		return "Working"
	}
	return "Working / cap"
}

// Load gives a member's requests in flight that are not streams, and its cap if that is shown.
func (v StatusView) Load(m report.Member) string {
	if v.isBrowser || m.Cap == 0 {
		return strconv.Itoa(m.Work())
	}
	return fmt.Sprintf("%d / %d", m.Work(), m.Cap)
}

// Fact is one line about a whole ring.
type Fact struct{ Name, Value string }

// Facts lists the ring's totals and settings.
func (v StatusView) Facts() (facts []Fact) {
	add := func(name, value string) {
		if value != "" {
			facts = append(facts, Fact{name, value})
		}
	}
	requests := v.Requests
	add("Requests", fmt.Sprintf("%d, of which %d keyless", requests.Total, requests.Keyless))
	add("Stayed put", report.StayedPut(requests))
	add("Moved", report.MoveReasons(requests))
	add("Other outcomes", report.OtherReasons(requests))
	if requests.UnreadBodies > 0 {
		add("Unread bodies", fmt.Sprint(requests.UnreadBodies))
	}
	if v.Queue != nil {
		add("Queue", report.QueueState(v.Queue))
	}
	if requests.Copies > 0 {
		add("Copies", fmt.Sprintf("%d, of which %d failed", requests.Copies, requests.FailedCopies))
	}
	if v.Pins != nil {
		add("Pins", report.PinCounts(v.Pins))
		add("Store", report.StoreState(v.Pins.Store))
	}
	if v.Pins != nil && v.Pins.SharedWith != "" {
		add("Shared", "pins and drains, in the group of ring "+v.Pins.SharedWith)
	}
	for _, name := range v.Names {
		add("DNS", report.Resolves(name))
	}
	for _, l := range v.Lingering {
		add("Lingering", report.Lingers(l))
	}
	add("Decided by", report.Sources(v.Sources))
	add("Settings", report.Settings(v.Status))
	if !v.isBrowser {
		add("Fingerprint", v.Fingerprint)
	}
	return facts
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
