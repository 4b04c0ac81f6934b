package cli

import (
	"html"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/render"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// bothViews returns a status as the terminal and the page have it, in lower case.
func bothViews(t *testing.T, status report.Status) map[string]string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "page.html")
	if err := render.WriteStatus(file, []report.Status{status}, time.Now()); err != nil {
		t.Fatal(err)
	}
	page, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	text := printed(t, func(out *terminal) { printStatus(out, render.NewStatusView(status)) })
	return map[string]string{"terminal": strings.ToLower(text), "page": strings.ToLower(html.UnescapeString(string(page)))}
}

func statusWithKey(source string) report.Status {
	return report.Status{
		Placement: placement.Spec{Key: []string{source}},
		Pins:      new(report.Pins),
		Requests:  report.Requests{Total: 4, StayedPut: 0.75, Moved: map[string]uint64{"unhealthy": 1}},
		Pool: report.Pool{
			Fingerprint: "0123456789ab",
			HotKeys:     []report.HotKey{{KeyHash: "feedfeedfeedfeed"}},
			Members:     []report.Member{{Upstream: "a:1", State: "up", InFlight: 7, Cap: 24}},
		},
	}
}

func TestTheTerminalAndThePageUseTheSameWords(t *testing.T) {
	status := statusWithKey("header X-Key")
	status.Members = append(status.Members,
		report.Member{Upstream: "b:1", State: "unhealthy", Probe: &report.Probe{Verdict: "failing", Status: 502}},
		report.Member{Upstream: "c:1", State: "up", Slow: true},
	)
	for view, text := range bothViews(t, status) {
		for _, words := range []string{
			"1 of 3 backends failing: b:1", "unhealthy, failing", "the probe has got status 502 since", "1 of 3 backends slow: c:1",
			"up, slow", "share of new users", "users", "working / cap", "stayed put", "75.00%", "unhealthy 1 (25.00%)",
		} {
			if !strings.Contains(text, words) {
				t.Errorf("the %s lacks %q", view, words)
			}
		}
	}
}

func TestAPoolThatHangsIsTrouble(t *testing.T) {
	for _, warnings := range [][]string{nil, {report.NoneAnswers}} {
		status := statusWithKey("browser")
		status.Warnings = warnings
		for view, text := range bothViews(t, status) {
			if isFine := strings.Contains(text, "no trouble"); isFine != (warnings == nil) {
				t.Errorf("with the warnings %q, the %s is:\n%s", warnings, view, text)
			}
		}
	}
}

func TestOnlyABrowserRingHidesHotKeysCapsAndFingerprint(t *testing.T) {
	for source, want := range map[string]bool{"browser": false, "cookie browser": true} {
		for view, text := range bothViews(t, statusWithKey(source)) {
			for _, detail := range []string{"feedfeedfeedfeed", "7 / 24", "0123456789ab"} {
				if shown := strings.Contains(text, detail); shown != want {
					t.Errorf("with %s, the %s shows %q: %t", source, view, detail, shown)
				}
			}
		}
	}
}
