package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// NoneAnswers begins the warning about a pool in which no backend passes the probe.
// No member is blamed then, so that warning is the only sign of the outage.
const NoneAnswers = "no backend answers the ring's probe"

// Trouble says what is wrong with a ring, the worst first. A problem fails requests or loses pins now.
// A warning is about something that still works.
func Trouble(s Status) (problems, warnings []string) {
	if s.Error != "" {
		problems = append(problems, s.Error)
	}
	for _, warning := range s.Warnings {
		if strings.HasPrefix(warning, NoneAnswers) {
			problems = append(problems, warning)
		}
	}
	problems = append(problems, describeAilments(s.Members, "stale", "silent", "failing", "down", "erring")...)
	if s.Pins != nil && s.Pins.Store.Error != "" {
		problems = append(problems, "the pin store is away: "+s.Pins.Store.Error)
	}

	warnings = describeAilments(s.Members, "slow")
	for _, warning := range s.Warnings {
		if !slices.Contains(problems, warning) {
			warnings = append(warnings, warning)
		}
	}
	return problems, warnings
}

// describeAilments returns a line for each of the given ailments that some member has.
func describeAilments(members []Member, ailments ...string) (lines []string) {
	sufferers := map[string][]string{}
	for _, m := range members {
		if name, evidence := ailmentOf(m); name != "" {
			sufferers[name] = append(sufferers[name], WithVersion(m.Upstream, m.Version)+" "+evidence)
		}
	}
	for _, name := range ailments {
		if found := sufferers[name]; found != nil {
			lines = append(lines, fmt.Sprintf("%d of %d backends %s: %s", len(found), len(members), name, placement.Summary(found)))
		}
	}
	return lines
}

// ailmentOf names the worst that is wrong with a member, or gives "", and says how that is known.
// A drained backend may be stopped at will once it has no users.
func ailmentOf(m Member) (name, evidence string) {
	isRetired := m.State == "drained" && m.AllPins() == 0
	switch {
	case m.Behind != nil && m.Behind.NeedsEmptying:
		// This holds for a drained backend too, since an undrain would put it back as it is.
		return "stale", "(it cannot catch up on missed broadcasts; empty it, and then undrain it)"
	case isRetired:
		return "", ""
	case m.Probe != nil:
		return m.Probe.Verdict, "(" + ProbeResult(m.Probe) + ")"
	case m.State == "unhealthy":
		return "down", "since " + Clock(m.Since)
	case m.State == "erring":
		return "erring", "(requests of many users fail)"
	case m.Slow:
		return "slow", "(" + when(m.Delay > 0, Delay(m)+" a request, ") + "much slower than the others)"
	}
	return "", ""
}

// ProbeResult says what the probe of a backend gets, and since when.
func ProbeResult(p *Probe) string {
	got := "no response"
	if p.Verdict != "silent" && p.Status != 0 {
		got = fmt.Sprint("status ", p.Status)
	}
	return "the probe has got " + got + " since " + Clock(p.Since)
}

// State gives a member's state, with the word that a problem or warning has for it, and whether it has missed broadcasts.
func State(m Member) string {
	behind := when(m.Behind != nil, ", behind")
	if m.Probe != nil {
		return m.State + ", " + m.Probe.Verdict + behind
	}
	if m.State == "unhealthy" {
		return m.State + cmp.Or(behind, ", down")
	}
	return m.State + when(m.Slow, ", slow") + behind
}
