package cli

import (
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

const drainPoll = 250 * time.Millisecond

func drainCommand(c *common) *cobra.Command {
	var wait, now bool
	var timeout time.Duration
	cmd := command("drain ADDR", "Takes a member off the ring and lets its requests and pins run out", func(out *terminal, args []string) error {
		if timeout <= 0 {
			return errors.New("--timeout must be above 0, as in --timeout 30s")
		}
		drain, err := post[report.Drain](c, "drain", admin.DrainRequest{Ring: c.ring, Upstream: args[0], Now: now})
		if err == nil && wait {
			drain, err = awaitIdle(c, out, drain, timeout)
		}
		if err != nil {
			return err
		}
		return printDrain(c, out, drain)
	})
	cmd.Flags().BoolVar(&wait, "wait", false, "Return only when the member has no request and no pin left")
	cmd.Flags().BoolVar(&now, "now", false, "Also drop the member's pins, so that their keys move")
	cmd.Flags().DurationVar(&timeout, "timeout", 5*time.Minute, "How long --wait waits before it fails")
	return cmd
}

func undrainCommand(c *common) *cobra.Command {
	return command("undrain ADDR", "Puts a drained member back on the ring", func(out *terminal, args []string) error {
		drain, err := post[report.Drain](c, "undrain", admin.DrainRequest{Ring: c.ring, Upstream: args[0]})
		if err != nil {
			return err
		}
		return printDrain(c, out, drain)
	})
}

// awaitIdle asks again even after a count of 0, since a request that was routed just before the drain is counted a moment later.
func awaitIdle(c *common, out *terminal, drain report.Drain, timeout time.Duration) (_ report.Drain, err error) {
	for deadline, told := time.Now().Add(timeout), report.Remaining(report.Drain{}); ; {
		if remaining := report.Remaining(drain); remaining != told {
			out.tell("waiting for " + drain.Upstream + ": " + remaining)
			told = remaining
		}
		time.Sleep(min(drainPoll, timeout))
		switch drain, err = get[report.Drain](c, "drain", url.Values{"upstream": {drain.Upstream}}); {
		case err != nil:
			return drain, err
		case !drain.Drained:
			return drain, fmt.Errorf("%s was undrained meanwhile", drain.Upstream)
		case drain.Done():
			return drain, nil
		case time.Now().After(deadline):
			return drain, fmt.Errorf("%s still has %s after %s, and stays drained; wait again or raise --timeout", drain.Upstream, report.Remaining(drain), timeout)
		}
	}
}

func printDrain(c *common, out *terminal, drain report.Drain) error {
	if c.json {
		return printJSON(out, drain)
	}
	standing := "undrained"
	if drain.Drained {
		standing = "drained"
	}
	out.table([][]string{
		{"RING", "UPSTREAM", "STATE", "IN FLIGHT", "PINS", "NOTE"},
		{drain.Ring, drain.Upstream, standing, strconv.Itoa(drain.InFlight), countIf(drain.Pins > 0, drain.Pins), drain.Unconfirmed},
	})
	return nil
}
