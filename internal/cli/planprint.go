package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strconv"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/plan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/render"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// move is one of the operator's keys that changes owner.
type move struct {
	Key  string `json:"key"`
	From string `json:"from"`
	To   string `json:"to"`
}

func (p *planner) print(out *terminal, result planReport) error {
	if p.keys != "" {
		if err := p.printMoves(out, result.Rings[0]); err != nil {
			return err
		}
	}
	if p.page != "" {
		if err := render.WritePlans(p.page, result.Rings, result.Skipped, time.Now()); err != nil {
			return err
		}
	}
	switch {
	case p.json && p.keys != "":
		// The moves have opened the object.
		text, err := json.MarshalIndent(result, "", "  ")
		out.json(bytes.TrimPrefix(text, []byte("{\n")))
		out.raw("\n")
		return err
	case p.json:
		return printJSON(out, result)
	}
	for i, made := range result.Rings {
		if i > 0 {
			out.line("")
		}
		printPlan(out, made)
	}
	for _, reason := range result.Skipped {
		out.line("")
		out.line("Not planned: " + reason)
	}
	return nil
}

// printMoves prints each key that moves as it is read, so that a file of any size takes no memory.
func (p *planner) printMoves(out *terminal, made *plan.Plan) error {
	file, err := openKeys(p.keys)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	made.Keys = new(plan.KeyCounts)
	width := len("FROM")
	for _, m := range made.Members {
		width = max(width, len(m.Upstream))
	}
	const jsonStart = `{"moves": [`
	err = readKeys(file, func(key string) {
		flow := made.Place(key)
		switch first := made.Keys.Moved == 1; {
		case flow == nil:
			return
		case p.json && first:
			out.raw(jsonStart + "\n  ")
		case p.json:
			out.raw(",\n  ")
		case first:
			out.line(fmt.Sprintf("%-*s  %-*s  KEY", width, "FROM", width, "TO"))
		}
		if p.json {
			text, _ := json.Marshal(move{key, flow.From, flow.To})
			out.json(text)
		} else {
			out.line(fmt.Sprintf("%-*s  %-*s  %s", width, flow.From, width, flow.To, key))
		}
	})
	switch {
	case err != nil:
		return fmt.Errorf("--keys %s: %w", p.keys, err)
	case p.json && made.Keys.Moved == 0:
		out.raw(jsonStart + "],\n")
	case p.json:
		out.raw("\n],\n")
	case made.Keys.Moved > 0:
		out.line("")
	}
	return nil
}

func printPlan(out *terminal, p *plan.Plan) {
	rows := [][]string{{"Ring", p.Ring}, {"Fingerprint", render.BeforeAfter(p.From.Fingerprint, p.To.Fingerprint)}}
	if p.From.Layout != p.To.Layout {
		rows = append(rows, []string{"Layout", render.BeforeAfter(p.From.Layout, p.To.Layout)})
	}
	rows = append(rows,
		[]string{"Keys that move", report.Percent(p.Moved) + " (" + render.Precision(p) + ")"},
		[]string{"Least possible", report.Percent(p.Least)},
		[]string{"With hash % N", report.Percent(p.Modulo)})
	if p.Keys != nil {
		rows = append(rows, []string{"Of your keys", render.KeyCounts(p.Keys)})
	}
	if p.Pins != nil {
		rows = append(rows, []string{"Pinned keys", render.PinCounts(p.Pins)})
	}
	for _, note := range p.Notes {
		rows = append(rows, []string{"Note", note})
	}
	out.table(rows)

	rows = [][]string{{"BACKEND", "BEFORE", "AFTER", "CHANGE"}}
	for _, m := range p.Members {
		rows = append(rows, []string{m.Upstream, report.Percent(m.Before), report.Percent(m.After), m.Change})
	}
	printSection(out, rows)

	shown, rest := render.LargestFlows(p.Flows)
	rows = [][]string{{"FROM", "TO", "SHARE", "YOUR KEYS"}}
	for _, flow := range shown {
		count := ""
		if p.Keys != nil {
			count = strconv.Itoa(flow.Keys)
		}
		rows = append(rows, []string{flow.From, flow.To, report.Percent(flow.Share), count})
	}
	printSection(out, rows)
	if rest != "" {
		out.line(rest)
	}
}
