package render

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/plan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/state"
)

// How much of a long list a table or page shows. JSON has all of it.
const (
	HotKeysShown = 10
	flowsShown   = 20
)

// Printable spells out control characters and invalid bytes as Go escapes.
func Printable(text string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		return text
	}
	var escaped strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if character := text[:size]; unicode.IsGraphic(r) && r != utf8.RuneError {
			escaped.WriteString(character)
		} else {
			escaped.WriteString(strings.Trim(strconv.QuoteToGraphic(character), `"`))
		}
		text = text[size:]
	}
	return escaped.String()
}

// Percent never rounds some down to none, or nearly all up to all.
func Percent(share float64) string {
	switch {
	case share > 0 && share < 0.00005:
		return "<0.01%"
	case share >= 0.99995 && share < 1-1e-12:
		return ">99.99%"
	}
	return fmt.Sprintf("%.2f%%", 100*share)
}

// Clock gives a moment in local time.
func Clock(t time.Time) string { return t.Local().Format(time.DateTime) }

// Settings sums up a ring's options.
func Settings(s state.Status) string {
	settings := "key " + strings.Join(s.Placement.Key, ", else ") + "; layout " + s.Placement.Layout
	if s.Placement.Replicas > 1 {
		settings += fmt.Sprintf("; replicas %d", s.Placement.Replicas)
	}
	if s.BalanceFactor == 0 {
		return settings + "; balance_factor off"
	}
	return settings + fmt.Sprintf("; balance_factor %v; headroom %d", s.BalanceFactor, s.Headroom)
}

// OwnerShare says how many of the requests with a key stayed put.
func OwnerShare(r state.Requests) string {
	if r.Total == r.Keyless {
		return "no request with a key yet"
	}
	return Percent(r.OwnerShare)
}

// Reasons lists why the other requests with a key went elsewhere, the commonest first.
func Reasons(r state.Requests) string {
	var parts []string
	for _, reason := range slices.SortedFunc(maps.Keys(r.Outcomes), func(a, b string) int {
		return cmp.Or(cmp.Compare(r.Outcomes[b], r.Outcomes[a]), cmp.Compare(a, b))
	}) {
		if count := r.Outcomes[reason]; reason != "owner" && reason != "replica" && reason != "keyless" {
			parts = append(parts, fmt.Sprintf("%s %d (%s)", reason, count, Percent(float64(count)/float64(r.Total-r.Keyless))))
		}
	}
	return cmp.Or(strings.Join(parts, ", "), "none")
}

// Alias returns a member's identity if it differs from its address.
func Alias(m state.MemberStatus) string {
	if m.Identity == m.Upstream {
		return ""
	}
	return m.Identity
}

// Change names a transition.
func Change(t state.Transition) string {
	if t.Joined {
		return "joined: " + t.Reason
	}
	return "left: " + t.Reason
}

// BeforeAfter shows a value that may have changed.
func BeforeAfter(before, after string) string {
	if before == after {
		return before + " (unchanged)"
	}
	return before + " -> " + after
}

// Precision says whether a plan is exact.
func Precision(p *plan.Plan) string {
	if p.Samples == 0 {
		return "exact"
	}
	return fmt.Sprintf("sampled from %d keys", p.Samples)
}

// KeyCounts says what becomes of the operator's own keys.
func KeyCounts(k *plan.KeyCounts) string {
	return fmt.Sprintf("%d of %d move (%s); hash %% N would move %d", k.Moved, k.Total, Percent(float64(k.Moved)/float64(k.Total)), k.Modulo)
}

// LargestFlows returns the flows to show, and a line about the rest.
func LargestFlows(flows []plan.Flow) (shown []plan.Flow, rest string) {
	if len(flows) <= flowsShown {
		return flows, ""
	}
	share := 0.0
	for _, flow := range flows[flowsShown:] {
		share += flow.Share
	}
	return flows[:flowsShown], fmt.Sprintf("and %d smaller flows with %s in all, which --json lists", len(flows)-flowsShown, Percent(share))
}
