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

	"github.com/caddyserver/caddy/v2"
	"github.com/spf13/cobra"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

const (
	drainPoll = 250 * time.Millisecond
	// Progress is told when it changes, but no oftener than leastQuiet. The time left is told every mostQuiet.
	leastQuiet, mostQuiet = time.Second, time.Minute
	// restartLimit is how long a wait outlasts a Caddy that does not answer.
	restartLimit = time.Minute
)

// drainFlags say how the users of drained backends leave, and whether the command waits for that.
type drainFlags struct {
	wait, now bool
	within    string
	timeout   time.Duration
}

func (f *drainFlags) addTo(cmd *cobra.Command, timeoutUsage string) {
	cmd.Flags().BoolVar(&f.wait, "wait", false, "Return only when the drained backends have no request and no user left")
	cmd.Flags().BoolVar(&f.now, "now", false, "Move their users at the next request, and close their sockets")
	cmd.Flags().StringVar(&f.within, "within", "", "Move their users after this time")
	cmd.Flags().DurationVar(&f.timeout, "timeout", 5*time.Minute, timeoutUsage)
}

// check returns the time of --within, or 0.
func (f *drainFlags) check() (caddy.Duration, error) {
	if f.timeout <= 0 {
		return 0, errors.New("--timeout must be above 0, as in --timeout 30s")
	}
	if f.within == "" {
		return 0, nil
	}
	within, err := caddy.ParseDuration(strings.ToLower(strings.TrimSpace(f.within)))
	if err != nil || within <= 0 || f.now {
		return 0, errors.New("--within takes a duration above 0, as in --within 1h, and does not go with --now")
	}
	return caddy.Duration(within), nil
}

// finish waits for a drain if that was asked for, and prints it.
func (f *drainFlags) finish(c *common, out *terminal, drain report.Drain) (err error) {
	if f.wait {
		if drain, err = awaitIdle(c, out, drain, f.timeout); err != nil {
			return err
		}
	}
	return printDrain(c, out, drain)
}

func drainCommand(c *common) *cobra.Command {
	var flags drainFlags
	cmd := command("drain BACKEND|VERSION...", "Takes backends off the ring and lets their requests and users run out", func(out *terminal, args []string) (err error) {
		request := orderFor(c, args)
		request.Now = flags.now
		if request.Within, err = flags.check(); err != nil {
			return err
		}
		drain, err := post[report.Drain](c, "drain", request)
		if err != nil {
			return err
		}
		return flags.finish(c, out, drain)
	})
	flags.addTo(cmd, "How long --wait waits, after any deadline, before it fails")
	return cmd
}

func orderFor(c *common, names []string) admin.DrainRequest {
	if len(names) == 1 {
		return admin.DrainRequest{Ring: c.ring, Upstream: names[0]}
	}
	return admin.DrainRequest{Ring: c.ring, Upstreams: names}
}

func undrainCommand(c *common) *cobra.Command {
	return command("undrain BACKEND|VERSION...", "Puts drained backends back on the ring", func(out *terminal, args []string) error {
		drain, err := post[report.Drain](c, "undrain", orderFor(c, args))
		if err != nil {
			return err
		}
		return printDrain(c, out, drain)
	})
}

// awaitIdle wants a count of 0 twice running, since a request that was routed just before its user had to move is counted a moment later.
func awaitIdle(c *common, out *terminal, drain report.Drain, timeout time.Duration) (report.Drain, error) {
	limit, answered := time.Now().Add(timeout), time.Now()
	var told string
	var toldAt time.Time
	for {
		if afterDeadline := drain.Deadline.Add(timeout); afterDeadline.After(limit) {
			limit = afterDeadline
		}
		remaining, quiet := report.Remaining(drain), time.Since(toldAt)
		if !drain.Done() && (remaining != told && quiet >= leastQuiet || quiet >= mostQuiet) {
			left := cmp.Or(report.TimeLeft(drain.Deadline), "times out in "+time.Until(limit).Round(time.Second).String())
			out.tell("waiting for " + drain.Upstream + ": " + remaining + "; " + left)
			told, toldAt = remaining, time.Now()
		}
		time.Sleep(min(drainPoll, timeout))
		latest, err := askAgain(c, drain)
		if isRestarting(err) && time.Since(answered) < restartLimit && time.Now().Before(limit) {
			continue
		}
		wasDone := drain.Done()
		drain, answered = latest, time.Now()
		switch {
		case err != nil:
			return drain, err
		case !drain.Drained:
			return drain, fmt.Errorf("%s was undrained meanwhile", drain.Upstream)
		case drain.Done() && wasDone:
			return drain, nil
		case !drain.Done() && time.Now().After(limit):
			advice := "wait again, raise --timeout, or set a deadline with --within"
			if !drain.Deadline.IsZero() {
				advice = "its deadline waits for another backend to answer, so repair one, or undrain it"
			}
			return drain, fmt.Errorf("%s still has %s after %s, and stays drained; %s", drain.Upstream, report.Remaining(drain), timeout, advice)
		}
	}
}

func isRestarting(err error) bool {
	return errors.Is(err, errUnreachable) || errors.Is(err, cluster.ErrNoRing)
}

// askAgain goes by addresses, since a reload may give a version other backends, and may add or rename rings.
func askAgain(c *common, drain report.Drain) (report.Drain, error) {
	query, awaited := url.Values{}, map[[2]string]bool{}
	for _, part := range drain.Each() {
		awaited[[2]string{part.Ring, part.Upstream}] = true
		if !slices.Contains(query["upstream"], part.Upstream) {
			query.Add("upstream", part.Upstream)
		}
	}
	latest, err := get[report.Drain](c, "drain", query)
	if err != nil {
		return drain, err
	}
	// Another ring may have the backend in another version, and so was never drained.
	parts := slices.DeleteFunc(slices.Clone(latest.Each()), func(p report.Drain) bool { return !p.Drained && !awaited[[2]string{p.Ring, p.Upstream}] })
	if len(parts) == 0 {
		return latest, nil
	}
	return report.SumOf(parts), nil
}

func printDrain(c *common, out *terminal, drain report.Drain) error {
	if c.json {
		return printJSON(out, drain)
	}
	rows := [][]string{{"RING", "BACKEND", "STATE", "IN FLIGHT", "USERS", "DEADLINE", "SITES", "NOTE"}}
	for _, d := range drain.Each() {
		standing := "undrained"
		if d.Drained {
			standing = "drained"
		}
		rows = append(rows, []string{
			d.Ring, d.Upstream, standing, strconv.Itoa(d.InFlight), countIf(d.Pins > 0, d.Pins),
			report.TimeLeft(d.Deadline), strings.Join(d.Sites, ", "), d.Unconfirmed,
		})
	}
	out.table(rows)
	return nil
}
