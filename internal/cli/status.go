package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/render"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/state"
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
			printMembers(out, status.Members)
			printHotKeys(out, status.HotKeys)
			printTransitions(out, status.Transitions)
		}
		return nil
	})
	poolFlag(cmd, &pool)
	htmlFlag(cmd, &page)
	return cmd
}

func printSummary(out *terminal, s state.Status) {
	rows := [][]string{{"Ring", s.Name}}
	if s.Pool != "" {
		rows = append(rows, []string{"Pool", s.Pool}, []string{"All pools", placement.Summary(s.Pools)})
	}
	if s.Error != "" {
		rows = append(rows, []string{"Problem", s.Error})
	}
	out.table(append(rows,
		[]string{"Fingerprint", cmp.Or(s.Fingerprint, "none")},
		[]string{"Settings", render.Settings(s)},
		[]string{"Requests", fmt.Sprintf("%d, of which %d keyless", s.Requests.Total, s.Requests.Keyless)},
		[]string{"On owner", render.OwnerShare(s.Requests)},
		[]string{"Elsewhere", render.Reasons(s.Requests)},
	))
}

func printMembers(out *terminal, members []state.MemberStatus) {
	rows := [][]string{{"UPSTREAM", "IDENTITY", "STATE", "SINCE", "WEIGHT", "SHARE", "IN FLIGHT", "CAP"}}
	for _, m := range members {
		loadCap := "-"
		if m.Cap > 0 {
			loadCap = strconv.Itoa(m.Cap)
		}
		rows = append(rows, []string{
			m.Upstream, render.Alias(m), m.State, render.Clock(m.Since), fmt.Sprint(m.Weight), render.Percent(m.Share), strconv.Itoa(m.InFlight), loadCap,
		})
	}
	printSection(out, rows)
}

func printHotKeys(out *terminal, keys []state.HotKey) {
	rows := [][]string{{"HOT KEY HASH", "OF REQUESTS", "KEY"}}
	for _, k := range keys[:min(len(keys), render.HotKeysShown)] {
		rows = append(rows, []string{k.KeyHash, render.Percent(k.Share), k.Key})
	}
	printSection(out, rows)
}

func printTransitions(out *terminal, transitions []state.Transition) {
	rows := [][]string{{"TRANSITION AT", "POOL", "UPSTREAM", "CHANGE", "SHARE"}}
	for _, t := range slices.Backward(transitions) {
		rows = append(rows, []string{render.Clock(t.Time), t.Pool, t.Upstream, render.Change(t), render.Percent(t.Share)})
	}
	printSection(out, rows)
}

// printSection prints a table that has more than its headings.
func printSection(out *terminal, rows [][]string) {
	if len(rows) > 1 {
		out.line("")
		out.table(rows)
	}
}
