package cli

import (
	"cmp"
	"errors"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

func lookupCommand(c *common) *cobra.Command {
	var pool string
	cmd := command("lookup KEY", "Shows a key's owner, where it would go now, and why", func(out *terminal, args []string) error {
		if !utf8.ValidString(args[0]) {
			return errors.New("the key is not UTF-8, and the admin API's JSON would alter it")
		}
		found, err := post[report.Lookup](c, "lookup", admin.LookupRequest{Ring: c.ring, Pool: pool, Key: args[0]})
		if err != nil {
			return err
		}
		if c.json {
			return printJSON(out, found)
		}
		printLookup(out, found)
		return nil
	})
	poolFlag(cmd, &pool)
	return cmd
}

func printLookup(out *terminal, found report.Lookup) {
	var rows [][]string
	add := func(name, value string) {
		if value != "" {
			rows = append(rows, []string{name, value})
		}
	}
	add("ring", found.Ring)
	add("pool", found.Pool)
	add("unknown", found.Unknown)
	add("owner", found.Owner)
	if found.Owner != "" {
		add("goes to", cmp.Or(found.Upstream, "nowhere"))
	} else {
		add("went to", found.Upstream)
	}
	add("version", found.Version)
	add("reason", found.Reason)
	if found.Pin != "" {
		add("pin", found.Pin+", "+report.Seconds(found.PinLeft)+" left")
	}
	if e := found.Earlier; e != nil {
		add("earlier", e.Upstream+", until "+report.Clock(e.Time)+", cause "+e.Cause)
	}
	if len(found.Replicas) > 1 {
		add("replicas", strings.Join(found.Replicas, ", "))
	}
	if found.Owner != "" {
		add("next", cmp.Or(strings.Join(found.Next, ", "), "none"))
	}
	add("key_hash", found.KeyHash)
	out.table(rows)
}
