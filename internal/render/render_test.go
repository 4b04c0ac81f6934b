package render

import (
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/plan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

func sampleStatus() report.Status {
	return report.Status{
		Name: "<b>\u202e", Placement: placement.Spec{Layout: "native", Replicas: 1}, Warnings: []string{"mind the gap"},
		Pins:  &report.Pins{Live: 41, Store: report.Store{Kind: "redis", Error: "refused"}},
		Moves: []report.Move{{From: "c:1", To: "a:1", Reason: "drained", Cause: "page_load"}},
		Pool: report.Pool{Versions: []report.Version{{Name: "green", Members: 2, Up: 1}}, Members: []report.Member{
			{Upstream: "a:1", State: "up", Share: 0.5, InFlight: 30, Streams: 23, Cap: 24, Delay: 0.25, Slow: true, Pins: 41},
			{Upstream: "b:1", State: "up", Share: 0.5}, {Upstream: "c:1", State: "drained"},
		}},
	}
}

func wantInPage(t *testing.T, write func(file string) error, parts ...string) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "page.html")
	if err := write(file); err != nil {
		t.Fatal(err)
	}
	page, _ := os.ReadFile(file)
	for _, part := range append(parts, `&lt;b&gt;\u202e`) {
		if !strings.Contains(string(page), part) {
			t.Errorf("the page lacks %q", part)
		}
	}
	if info, err := os.Stat(file); err != nil || info.Mode().Perm() != 0o600 || strings.Contains(string(page), "ZgotmplZ") {
		t.Errorf("others can read the page, or the template refused a value: %v", err)
	}
}

func TestStatusPage(t *testing.T) {
	wantInPage(t, func(file string) error { return WriteStatus(file, []report.Status{sampleStatus()}, time.Now()) },
		`down">Problem: the pin store is away: refused`, "<td>41</td><td>7 / 24</td><td>23</td><td>250ms</td>", "up, slow", "mind the gap", "<td>green</td><td>1 of 2 up</td>", "<td>page_load</td>")
}

func TestMembersInTroubleComeFirst(t *testing.T) {
	status := sampleStatus()
	status.Members = append(status.Members, report.Member{Upstream: "d:1", State: "unhealthy"})
	view := NewStatusView(status)
	var order []string
	for _, m := range view.Members {
		order = append(order, m.Upstream)
	}
	if !slices.Equal(order, []string{"d:1", "c:1", "a:1", "b:1"}) || !strings.HasPrefix(view.Problems[0], "1 of 4 backends down: d:1") {
		t.Error(order, view.Problems)
	}
}

func TestPlanPageDrawsExactlyTheArcsThatMove(t *testing.T) {
	status := sampleStatus()
	status.Members[1].Pins, status.Placement.Key = 9, []string{"path"}
	from := plan.Running(status)
	to, _ := from.Edited([]string{"a:1"}, []string{"d:1"})
	made, err := plan.New(from, to, true)
	if err != nil {
		t.Fatal(err)
	}
	drawn := 0.0
	for arc := range (&planView{Plan: made}).movingArcs() {
		drawn += arc.End - arc.Start
	}
	if math.Abs(drawn-made.Moved) > 1e-9 {
		t.Errorf("%v of the ring is drawn as moving, and %v moves", drawn, made.Moved)
	}
	wantInPage(t, func(file string) error { return WritePlans(file, []*plan.Plan{made}, []string{"a reason"}, time.Now()) },
		report.Percent(made.Moved), "41 of 50 would break", "a:1 to d:1", "Not planned: a reason")
}

func TestBlocksFillTheirStrip(t *testing.T) {
	side := plan.Running(sampleStatus())
	made, err := plan.New(side, side, true)
	if err != nil {
		t.Fatal(err)
	}
	view, end := planView{Plan: made}, 0.0
	view.drawArcs()
	for _, b := range view.Before {
		if math.Abs(b.X-end) > 0.02 || b.Title == "c:1" {
			t.Fatalf("%+v follows %v", b, end)
		}
		end = b.X + b.Width
	}
	if math.Abs(end-stripWidth) > 0.02 {
		t.Errorf("the blocks end at %v", end)
	}
}

func TestSmallFlowsAreSummed(t *testing.T) {
	flows := make([]plan.Flow, flowsShown+2)
	flows[flowsShown].Share, flows[flowsShown+1].Share = 0.02, 0.01
	if shown, rest := LargestFlows(flows); len(shown) != flowsShown || !strings.Contains(rest, "2 smaller flows with 3.00%") {
		t.Error(rest)
	}
}
