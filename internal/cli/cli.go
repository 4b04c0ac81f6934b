// Package cli is the "caddy ring" command.
package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/caddyserver/caddy/v2"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// common holds the flags that every subcommand has.
type common struct {
	address, config, adapter, ring string
	json                           bool
}

// Register adds the command to Caddy.
func Register(define Definer) {
	caddycmd.RegisterCommand(caddycmd.Command{
		Name:  "ring",
		Usage: "status|lookup|plan|drain|undrain|switch",
		Short: "Shows and steers the rings of lb_policy consistent_ring",
		Long: `
Shows and steers the rings of a running Caddy. The admin API is found as by
"caddy reload": from --address, else from the config file, else at its default.`,
		CobraFunc: func(cmd *cobra.Command) {
			c, flags := new(common), cmd.PersistentFlags()
			flags.StringVar(&c.address, "address", "", "Address of the admin API, if it differs from the config's")
			flags.StringVarP(&c.config, "config", "c", "", "Config file that names the admin API; for plan, the new config")
			flags.StringVarP(&c.adapter, "adapter", "a", "", "Name of the config adapter")
			flags.StringVar(&c.ring, "ring", "", "Name of the ring, or a host of its site, where there are several")
			flags.BoolVar(&c.json, "json", false, "Print JSON")
			cmd.AddCommand(statusCommand(c), lookupCommand(c), planCommand(c, define), drainCommand(c), undrainCommand(c), switchCommand(c))
			// Without these, cobra answers a mistyped subcommand with help and success.
			cmd.Args = cobra.NoArgs
			cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
		},
	})
}

// command makes a subcommand that takes the arguments named in use, and fails with one line.
func command(use, short string, run func(out *terminal, args []string) error) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short,
		RunE: func(cmd *cobra.Command, args []string) error {
			wanted := strings.Count(use, " ")
			if len(args) < wanted || len(args) > wanted && !strings.HasSuffix(use, "...") {
				return fmt.Errorf("wrong number of arguments; write \"caddy ring %s\"", use)
			}
			for i := range args {
				args[i] = strings.TrimSpace(args[i])
			}
			// Loading a config logs its progress, which would bury the answer.
			caddy.BufferedLog()
			out := newTerminal(cmd.OutOrStdout(), cmd.ErrOrStderr())
			err := run(out, args)
			if flushErr := out.Flush(); err != nil {
				return errors.New(report.Printable(err.Error()))
			} else if flushErr != nil {
				return fmt.Errorf("writing the answer: %w", flushErr)
			}
			return nil
		},
	}
}

func poolFlag(cmd *cobra.Command, pool *string) {
	cmd.Flags().StringVar(pool, "pool", "", "Pool of a dynamic name with placeholders (default: the one used last)")
}

func htmlFlag(cmd *cobra.Command, file *string) {
	cmd.Flags().StringVar(file, "html", "", "Also write a page with a picture to this file")
}
