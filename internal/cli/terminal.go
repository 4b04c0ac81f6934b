package cli

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// terminal prints text so that no key, name or identity can act as a control
// sequence. A failed write shows at Flush.
type terminal struct {
	*bufio.Writer
	progress io.Writer
}

func newTerminal(out, progress io.Writer) *terminal { return &terminal{bufio.NewWriter(out), progress} }

func (t *terminal) raw(text string) { _, _ = t.WriteString(text) }

func (t *terminal) line(text string) { t.raw(report.Printable(text) + "\n") }

// tell reports progress at once, apart from the answer.
func (t *terminal) tell(text string) { _, _ = fmt.Fprintln(t.progress, report.Printable(text)) }

// table leaves out the columns that are empty below their heading.
func (t *terminal) table(rows [][]string) {
	used := make([]bool, len(rows[0]))
	for _, row := range rows[min(1, len(rows)-1):] {
		for column, cell := range row {
			used[column] = used[column] || cell != ""
		}
	}
	var aligned strings.Builder
	w := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for column, cell := range row {
			if used[column] {
				_, _ = io.WriteString(w, report.Printable(cell)+"\t")
			}
		}
		_, _ = io.WriteString(w, "\n")
	}
	_ = w.Flush()
	for row := range strings.Lines(aligned.String()) {
		t.raw(strings.TrimRight(row, " \n") + "\n")
	}
}

func printJSON[T any](t *terminal, value T) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err == nil {
		t.json(text)
		t.raw("\n")
	}
	return err
}

// json also escapes the controls above U+001F, which JSON allows and terminals obey.
func (t *terminal) json(text []byte) {
	for _, r := range string(text) {
		if r == '\n' || unicode.IsGraphic(r) {
			_, _ = t.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			t.raw(fmt.Sprintf(`\u%04x`, unit))
		}
	}
}
