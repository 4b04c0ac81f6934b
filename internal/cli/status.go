package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/render"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

func statusCommand(c *common) *cobra.Command {
	var pool, page string
	cmd := command("status", "Shows each ring's trouble, backends, moves and changes", func(out *terminal, _ []string) error {
		statuses, err := get[admin.Statuses](c, "status", url.Values{"pool": {pool}})
		if err != nil {
			return err
		}
		if len(statuses.Rings) == 0 {
			return errors.New("the running config has no lb_policy consistent_ring")
		}
		if page != "" {
			if err := render.WriteStatus(page, statuses.Rings, time.Now()); err != nil {
				return err
			}
		}
		if c.json {
			return printJSON(out, statuses)
		}
		for i, status := range statuses.Rings {
			if i > 0 {
				out.line("")
			}
			printStatus(out, render.NewStatusView(status))
		}
		return nil
	})
	poolFlag(cmd, &pool)
	htmlFlag(cmd, &page)
	return cmd
}

func printStatus(out *terminal, v render.StatusView) {
	printSummary(out, v)
	printVersions(out, v)
	printMembers(out, v)
	printMoves(out, v.Moves)
	printTransitions(out, v.Transitions)
	printHotKeys(out, v.HotKeys)
}

func printSummary(out *terminal, v render.StatusView) {
	rows := [][]string{{"Ring", v.Name}}
	if v.Sites != nil {
		rows = append(rows, []string{"Sites", strings.Join(v.Sites, ", ")})
	}
	if v.ID != "" {
		rows = append(rows, []string{"Pool", v.ID}, []string{"All pools", placement.Summary(v.Pools)})
	}
	for _, problem := range v.Problems {
		rows = append(rows, []string{"Problem", problem})
	}
	for _, warning := range v.Warnings {
		rows = append(rows, []string{"Warning", warning})
	}
	if v.IsFine() {
		rows = append(rows, []string{"Health", "No trouble"})
	}
	for _, fact := range v.Facts() {
		rows = append(rows, []string{fact.Name, fact.Value})
	}
	out.table(rows)
}

func printVersions(out *terminal, v render.StatusView) {
	rows := [][]string{{"VERSION", "BACKENDS", "SET TO", strings.ToUpper(v.ShareHeading()), "USERS", "REQUESTS", "ERRORS"}}
	for _, version := range v.Versions {
		rows = append(rows, []string{
			report.VersionName(version), report.VersionState(version), report.SetShare(version), report.Percent(version.Share),
			countIf(v.Pins != nil, version.Users), fmt.Sprint(version.Requests), report.ErrorCounts(version.Errors, version.Requests),
		})
	}
	printSection(out, rows)
}

func printMembers(out *terminal, v render.StatusView) {
	rows := [][]string{{
		"BACKEND", "IDENTITY", "VERSION", "STATE", "SINCE", "WEIGHT", strings.ToUpper(v.ShareHeading()), "USERS",
		strings.ToUpper(v.LoadHeading()), "STREAMS", "DELAY", "ERRORS", "NOTE",
	}}
	hasWeights := v.HasWeights()
	for _, m := range v.Members {
		weight := ""
		if hasWeights {
			weight = fmt.Sprint(m.Weight)
		}
		rows = append(rows, []string{
			m.Upstream, report.Alias(m), m.Version, report.State(m), report.Clock(m.Since), weight, report.Percent(m.Share),
			countIf(v.Pins != nil, m.AllPins()), v.Load(m), strconv.Itoa(m.Streams), cmp.Or(report.Delay(m), "-"),
			report.ErrorCounts(m.Errors, m.Requests), report.Remarks(m),
		})
	}
	printSection(out, rows)
}

func printMoves(out *terminal, moves []report.Move) {
	rows := [][]string{{"MOVE AT", "FROM", "TO", "CAUSE", "CLIENT", "KEY HASH"}}
	for _, m := range moves {
		rows = append(rows, []string{report.Clock(m.Time), m.From, m.To, report.Why(m), m.Client, m.KeyHash})
	}
	printSection(out, rows)
}

func printTransitions(out *terminal, transitions []report.Transition) {
	rows := [][]string{{"CHANGE AT", "POOL", "BACKEND", "CHANGE", "SHARE"}}
	for _, t := range transitions {
		rows = append(rows, []string{report.Clock(t.Time), t.Pool, t.Upstream, report.Change(t), report.Percent(t.Share)})
	}
	printSection(out, rows)
}

func printHotKeys(out *terminal, keys []report.HotKey) {
	rows := [][]string{{"HOT KEY HASH", "OF REQUESTS", "IN FLIGHT", "OVERFLOWS FIRST", "KEY"}}
	for _, k := range keys {
		overflowsFirst := map[bool]string{true: "yes", false: "no"}[k.OverflowsFirst]
		rows = append(rows, []string{k.KeyHash, report.Percent(k.Share), strconv.Itoa(k.InFlight), overflowsFirst, k.Key})
	}
	printSection(out, rows)
}

// countIf leaves a cell empty, and so a column out, where its count does not apply.
func countIf(applies bool, count int) string {
	if !applies {
		return ""
	}
	return strconv.Itoa(count)
}

// printSection prints a table that has more than its headings.
func printSection(out *terminal, rows [][]string) {
	if len(rows) > 1 {
		out.line("")
		out.table(rows)
	}
}
