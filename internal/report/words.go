package report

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

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// RowsShown is how many hot keys and moves a table or page shows. JSON has more.
const RowsShown = 10

// FormatHash gives the key_hash of logs, placeholders and reports.
func FormatHash(hash uint64) string { return fmt.Sprintf("%016x", hash) }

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
func Settings(s Status) string {
	settings := "key " + strings.Join(s.Placement.Key, ", else ") + "; layout " + s.Placement.Layout
	if s.Placement.Replicas > 1 {
		settings += fmt.Sprintf("; replicas %d", s.Placement.Replicas)
	}
	if p := s.Pins; p != nil {
		settings += when(p.Hold > 0, "; hold "+Seconds(p.Hold)) + when(p.Linger > 0, "; linger "+Seconds(p.Linger)) + when(p.Strict, "; strict") + when(p.Fewest, "; place fewest")
	}
	if s.BalanceFactor == 0 {
		return settings + "; balance_factor off"
	}
	headroom := strconv.Itoa(s.Headroom)
	if s.AutoHeadroom {
		headroom = "auto"
	}
	return settings + fmt.Sprintf("; balance_factor %v; headroom %s", s.BalanceFactor, headroom)
}

func when(holds bool, text string) string {
	if holds {
		return text
	}
	return ""
}

// Sources says how many requests each key source has decided.
func Sources(sources []Source) string {
	var parts []string
	for _, s := range sources {
		parts = append(parts, fmt.Sprintf("%s: %d", s.Source, s.Requests))
	}
	return strings.Join(parts, ", ")
}

// Lingers describes a member on its way out.
func Lingers(l Lingering) string {
	return fmt.Sprintf("%s until %s, with %d pinned and %d in flight", l.Upstream, Clock(l.Until), l.Pins, l.InFlight)
}

// Resolves says what a DNS name gives.
func Resolves(n Name) string {
	addresses := english.Plural(n.Addresses, "address", "addresses")
	switch {
	case n.Error == "":
		return n.Name + " has " + addresses
	case n.KeptUntil.IsZero():
		return fmt.Sprintf("%s has no address (%s)", n.Name, n.Error)
	}
	return fmt.Sprintf("%s has no address (%s), and keeps the %s of its last answer until %s", n.Name, n.Error, addresses, Clock(n.KeptUntil))
}

// StayedPut says how many of the requests with a key did not move a user.
func StayedPut(r Requests) string {
	if r.Total == r.Keyless {
		return "no request with a key yet"
	}
	return Percent(r.StayedPut)
}

// MoveReasons lists why requests moved a user, the commonest first.
func MoveReasons(r Requests) string { return cmp.Or(listReasons(r.Moved, r), "none") }

// OtherReasons lists why requests missed their owner without moving anyone, as a newcomer's does. It may be empty.
func OtherReasons(r Requests) string {
	others := map[string]uint64{}
	for reason, count := range r.Outcomes {
		isUsual := slices.Contains([]string{"owner", "replica", "pinned", "cached", "fewest", "keyless"}, reason)
		if !isUsual && count > r.Moved[reason] {
			others[reason] = count - r.Moved[reason]
		}
	}
	return listReasons(others, r)
}

func listReasons(counts map[string]uint64, r Requests) string {
	commonestFirst := func(a, b string) int { return cmp.Or(cmp.Compare(counts[b], counts[a]), cmp.Compare(a, b)) }
	var parts []string
	for _, reason := range slices.SortedFunc(maps.Keys(counts), commonestFirst) {
		share := float64(counts[reason]) / float64(max(r.Total-r.Keyless, 1))
		parts = append(parts, fmt.Sprintf("%s %d (%s)", reason, counts[reason], Percent(share)))
	}
	return strings.Join(parts, ", ")
}

// Alias returns a member's identity if it differs from its address.
func Alias(m Member) string {
	if m.Identity == m.Upstream {
		return ""
	}
	return m.Identity
}

// Change names a transition.
func Change(t Transition) string {
	if t.Joined {
		return "joined: " + t.Reason
	}
	return "left: " + t.Reason
}

// Seconds gives a duration to about three digits.
func Seconds(seconds float64) string {
	d, unit := time.Duration(seconds*float64(time.Second)), time.Microsecond
	for unit < time.Second && d >= 1000*unit {
		unit *= 10
	}
	return d.Round(unit).String()
}

// Delay gives a member's measured delay, or "" if it has none.
func Delay(m Member) string {
	if m.Delay == 0 {
		return ""
	}
	return Seconds(m.Delay)
}

// ErrorCounts says how many of some tries have failed, and how.
func ErrorCounts(e Errors, requests uint64) string {
	var kinds []string
	for i, count := range [...]uint64{e.Erred, e.Cut, e.Refused} {
		if count > 0 {
			kinds = append(kinds, fmt.Sprint(count, " ", [...]string{"erred", "cut", "refused"}[i]))
		}
	}
	if kinds == nil {
		return "0"
	}
	return fmt.Sprintf("%s of %d", strings.Join(kinds, ", "), requests)
}

// WithVersion names a backend.
func WithVersion(address, version string) string {
	return address + when(version != "", " of version "+version)
}

// VersionName also names the backends that are in no version.
func VersionName(v Version) string { return cmp.Or(v.Name, "(none)") }

// VersionState sums up a version's backends.
func VersionState(v Version) string {
	switch {
	case v.IsDrained:
		return "drained"
	case v.Members == 0:
		return "none"
	}
	return fmt.Sprintf("%d of %d up", v.Up, v.Members)
}

// SetShare is a version's share as the config has it.
func SetShare(v Version) string {
	if v.Percent == nil {
		return "the rest"
	}
	return fmt.Sprint(*v.Percent, "%")
}

// Why gives the cause of a move, or else its reason.
func Why(m Move) string { return cmp.Or(m.Cause, m.Reason) }

// Remarks says what else bears on the requests that a member gets.
func Remarks(m Member) string {
	var remarks []string
	if m.Probe != nil {
		remarks = append(remarks, ProbeResult(m.Probe))
	}
	if m.Kept {
		remarks = append(remarks, "no longer in DNS")
	}
	if m.Backup {
		remarks = append(remarks, "backup")
	}
	if !m.Deadline.IsZero() {
		remarks = append(remarks, TimeLeft(m.Deadline))
	}
	if len(m.Awaits) > 0 {
		remarks = append(remarks, "awaits "+strings.Join(m.Awaits, ", "))
	}
	if m.WaitedFor || m.Waiting > 0 {
		remarks = append(remarks, fmt.Sprintf("%d requests wait for it", m.Waiting))
	}
	if p := m.Prompts; p != nil {
		remarks = append(remarks, fmt.Sprintf("%s queued, %s from cache", humanize.Bytes(uint64(p.Queued)), Percent(float64(p.Cached)/float64(max(p.Sent, 1)))))
		if p.Slots > 0 {
			remarks = append(remarks, fmt.Sprintf("%d of %d slots taken", p.Running, p.Slots))
		}
		if p.Models != nil {
			remarks = append(remarks, "has "+placement.Summary(p.Models))
		}
	}
	return strings.Join(remarks, "; ")
}

// QueueState sums up the waits for a slot.
func QueueState(q *Queue) string {
	return fmt.Sprintf("%d waiting; %d have waited, for %s on average", q.Waiting, q.Waits, Seconds(q.Waited/float64(max(q.Waits, 1))))
}

// PinCounts sums up a ring's pins.
func PinCounts(p *Pins) string {
	counts := fmt.Sprintf("%d of at most %d, idle %s; %d made, %d learned, %d moved, %d expired, %d dropped",
		p.Live, p.Max, Seconds(p.Idle), p.Made, p.Learned, p.Moved, p.Expired, p.Dropped)
	if p.Unreadable > 0 {
		counts += fmt.Sprintf("; %d answers unreadable", p.Unreadable)
	}
	return counts
}

// StoreState says whether a store works, and with whom it is shared.
func StoreState(s Store) string {
	switch {
	case s.Error != "":
		return s.Kind + ", away: " + s.Error
	case s.Kind == "memory":
		return s.Kind
	}
	return s.Kind + when(s.Full, ", full") + when(s.Refilling, ", being refilled") + ", latency " + Seconds(s.Latency) +
		when(len(s.Peers) > 0, ", shared with "+placement.Summary(s.Peers))
}
