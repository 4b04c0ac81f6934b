package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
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
	cmd := command("status", "Shows each ring's members, stickiness, hot keys and transitions", func(out *terminal, _ []string) error {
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
			printSummary(out, status)
			printVersions(out, status.Versions, status.Pins != nil)
			printMembers(out, status.Members, status.Pins != nil)
			printMoves(out, status.Moves)
			printHotKeys(out, status.HotKeys)
			printTransitions(out, status.Transitions)
		}
		return nil
	})
	poolFlag(cmd, &pool)
	htmlFlag(cmd, &page)
	return cmd
}

func printSummary(out *terminal, s report.Status) {
	rows := [][]string{{"Ring", s.Name}}
	if s.Sites != nil {
		rows = append(rows, []string{"Sites", strings.Join(s.Sites, ", ")})
	}
	if s.ID != "" {
		rows = append(rows, []string{"Pool", s.ID}, []string{"All pools", placement.Summary(s.Pools)})
	}
	for _, problem := range report.Problems(s) {
		rows = append(rows, []string{"Problem", problem})
	}
	for _, warning := range s.Warnings {
		rows = append(rows, []string{"Warning", warning})
	}
	rows = append(rows,
		[]string{"Fingerprint", cmp.Or(s.Fingerprint, "none")},
		[]string{"Settings", report.Settings(s)},
		[]string{"Requests", fmt.Sprintf("%d, of which %d keyless", s.Requests.Total, s.Requests.Keyless)},
		[]string{"Decided by", report.Sources(s.Sources)},
		[]string{"On owner", report.OwnerShare(s.Requests)},
		[]string{"Elsewhere", report.Reasons(s.Requests)},
	)
	if s.Requests.UnreadBodies > 0 {
		rows = append(rows, []string{"Unread bodies", fmt.Sprint(s.Requests.UnreadBodies)})
	}
	if s.Queue != nil {
		rows = append(rows, []string{"Queue", report.QueueState(s.Queue)})
	}
	if s.Requests.Copies > 0 {
		rows = append(rows, []string{"Copies", fmt.Sprintf("%d, of which %d failed", s.Requests.Copies, s.Requests.FailedCopies)})
	}
	if s.Pins != nil {
		rows = append(rows, []string{"Pins", report.PinCounts(s.Pins)}, []string{"Store", report.StoreState(s.Pins.Store)})
	}
	if s.Pins != nil && s.Pins.SharedWith != "" {
		rows = append(rows, []string{"Shared", "pins and drains, in the group of ring " + s.Pins.SharedWith})
	}
	for _, l := range s.Lingering {
		rows = append(rows, []string{"Lingering", report.Lingers(l)})
	}
	out.table(rows)
}

func printVersions(out *terminal, versions []report.Version, pinned bool) {
	rows := [][]string{{"VERSION", "BACKENDS", "SET TO", "SHARE", "USERS", "REQUESTS", "ERRORS"}}
	for _, v := range versions {
		rows = append(rows, []string{
			report.VersionName(v), report.VersionState(v), report.SetShare(v), report.Percent(v.Share),
			countIf(pinned, v.Users), fmt.Sprint(v.Requests), report.ErrorCounts(v.Errors, v.Requests),
		})
	}
	printSection(out, rows)
}

func printMoves(out *terminal, moves []report.Move) {
	rows := [][]string{{"MOVE AT", "FROM", "TO", "CAUSE", "CLIENT", "KEY HASH"}}
	for _, m := range slices.Backward(moves[max(len(moves)-report.RowsShown, 0):]) {
		rows = append(rows, []string{report.Clock(m.Time), m.From, m.To, report.Why(m), m.Client, m.KeyHash})
	}
	printSection(out, rows)
}

func printMembers(out *terminal, members []report.Member, pinned bool) {
	rows := [][]string{{"UPSTREAM", "IDENTITY", "VERSION", "STATE", "SINCE", "WEIGHT", "SHARE", "IN FLIGHT", "CAP", "STREAMS", "DELAY", "ERRORS", "PINS", "NOTE"}}
	for _, m := range members {
		loadCap := "-"
		if m.Cap > 0 {
			loadCap = strconv.Itoa(m.Cap)
		}
		rows = append(rows, []string{
			m.Upstream, report.Alias(m), m.Version, m.State, report.Clock(m.Since), fmt.Sprint(m.Weight), report.Percent(m.Share), strconv.Itoa(m.InFlight), loadCap,
			strconv.Itoa(m.Streams), cmp.Or(report.Delay(m), "-"), report.ErrorCounts(m.Errors, m.Requests), countIf(pinned, m.AllPins()), report.Remarks(m),
		})
	}
	printSection(out, rows)
}

func printHotKeys(out *terminal, keys []report.HotKey) {
	rows := [][]string{{"HOT KEY HASH", "OF REQUESTS", "IN FLIGHT", "OVERFLOWS FIRST", "KEY"}}
	for _, k := range keys[:min(len(keys), report.RowsShown)] {
		rows = append(rows, []string{k.KeyHash, report.Percent(k.Share), strconv.Itoa(k.InFlight), map[bool]string{true: "yes", false: "no"}[k.OverflowsFirst], k.Key})
	}
	printSection(out, rows)
}

func printTransitions(out *terminal, transitions []report.Transition) {
	rows := [][]string{{"TRANSITION AT", "POOL", "UPSTREAM", "CHANGE", "SHARE"}}
	for _, t := range slices.Backward(transitions) {
		rows = append(rows, []string{report.Clock(t.Time), t.Pool, t.Upstream, report.Change(t), report.Percent(t.Share)})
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
