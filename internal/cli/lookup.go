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
		rows := [][]string{{"ring", found.Ring}}
		if found.Pool != "" {
			rows = append(rows, []string{"pool", found.Pool})
		}
		rows = append(rows, []string{"owner", found.Owner}, []string{"goes to", cmp.Or(found.Upstream, "nowhere")}, []string{"reason", found.Reason})
		if found.Pin != "" {
			rows = append(rows, []string{"pin", found.Pin + ", " + report.Seconds(found.PinLeft) + " left"})
		}
		if e := found.Earlier; e != nil {
			rows = append(rows, []string{"earlier", e.Upstream + ", until " + report.Clock(e.Time) + ", cause " + e.Cause})
		}
		if len(found.Replicas) > 1 {
			rows = append(rows, []string{"replicas", strings.Join(found.Replicas, ", ")})
		}
		out.table(append(rows, []string{"next", cmp.Or(strings.Join(found.Next, ", "), "none")}, []string{"key_hash", found.KeyHash}))
		return nil
	})
	poolFlag(cmd, &pool)
	return cmd
}
