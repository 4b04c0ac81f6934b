// Package render puts statuses and plans into words, and draws them as pages that need no other file.
package render

import (
	_ "embed"
	"fmt"
	"html/template"
	"os"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

//go:embed page.html
var pageSource string

type page struct {
	Title    string
	Time     time.Time
	Statuses []StatusView
	Plans    []planView
	Skipped  []string
}

// write parses the template each time, so that a Caddy that only serves never pays for it.
func (p page) write(file string) error {
	parsed, err := template.New("page").Funcs(template.FuncMap{
		"percent": report.Percent, "clock": report.Clock, "alias": report.Alias, "change": report.Change, "why": report.Why,
		"beforeAfter": BeforeAfter, "precision": Precision, "keyCounts": KeyCounts, "brokenPins": PinCounts,
		"state": report.State, "delay": report.Delay, "errors": report.ErrorCounts, "remarks": report.Remarks,
		"versionName": report.VersionName, "versionState": report.VersionState, "setShare": report.SetShare,
		"colour": colour, "bar": barWidth, "row": func(index int) int { return index + 1 },
	}).Parse(pageSource)
	if err != nil {
		return err
	}
	var html strings.Builder
	if err := parsed.Execute(&html, p); err != nil {
		return err
	}
	// HTML has no escape for controls, and one that reverses the text's direction could disguise a row.
	lines := strings.FieldsFunc(html.String(), func(r rune) bool { return r == '\n' || r == '\r' })
	for i, line := range lines {
		lines[i] = report.Printable(line)
	}
	// With log_keys the page holds keys, which may be secrets.
	if err := os.WriteFile(file, []byte(strings.Join(lines, "\n")), 0o600); err != nil {
		return fmt.Errorf("--html: %w", err)
	}
	return nil
}
