package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// notReady says why a version cannot take the users yet.
type notReady string

func (reason notReady) Error() string { return string(reason) }

func switchCommand(c *common) *cobra.Command {
	var flags drainFlags
	cmd := command("switch VERSION", "Waits until a version works, sends new users there, and drains all others", func(out *terminal, args []string) (err error) {
		request := admin.SwitchRequest{Ring: c.ring, Version: args[0], Now: flags.now}
		if request.Within, err = flags.check(); err != nil {
			return err
		}
		drain, err := switchWhenReady(c, out, request, flags.timeout)
		if err != nil {
			return err
		}
		out.tell("new users now go to " + request.Version)
		if drain.InMemory {
			out.tell("a restart of Caddy undoes this switch, since the ring stores no pins; to keep it, also give " + request.Version + " the share in the config")
		}
		return flags.finish(c, out, drain)
	})
	flags.addTo(cmd, "How long to wait for the version, and how long --wait waits after any deadline")
	return cmd
}

// switchWhenReady asks until the switch is made. It outlasts a restart of Caddy, once that has answered.
func switchWhenReady(c *common, out *terminal, request admin.SwitchRequest, timeout time.Duration) (report.Drain, error) {
	limit := time.Now().Add(timeout)
	var reason, told notReady
	var answeredAt, toldAt time.Time
	for {
		drain, err := post[report.Drain](c, "switch", request)
		if latest, isWaiting := errors.AsType[notReady](err); isWaiting {
			reason = latest
			answeredAt = time.Now()
		} else if !isRestarting(err) || time.Since(answeredAt) >= restartLimit {
			return drain, err
		}
		if time.Now().After(limit) {
			return drain, fmt.Errorf("gave up after %s, and nothing has changed: %w; repair it, or raise --timeout", timeout, reason)
		}
		if quiet := time.Since(toldAt); reason != told && quiet >= leastQuiet || quiet >= mostQuiet {
			out.tell(fmt.Sprintf("waiting for %s; times out in %s", reason, time.Until(limit).Round(time.Second)))
			told = reason
			toldAt = time.Now()
		}
		time.Sleep(min(drainPoll, timeout))
	}
}
