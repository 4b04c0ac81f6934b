package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Drain says how far a drain has come. With a shared store its counts are the fleet's.
type Drain struct {
	Ring     string `json:"ring"`
	Upstream string `json:"upstream"`
	Drained  bool   `json:"drained"`
	InFlight int    `json:"in_flight"`
	Pins     int    `json:"pins"`
	// Sites has the ring's. The rings with one SharedWith count the same pins.
	Sites      []string `json:"sites,omitempty"`
	SharedWith string   `json:"shared_with,omitempty"`
	// Unconfirmed says why the counts may fall short.
	Unconfirmed string `json:"unconfirmed,omitempty"`
	// Deadline is when the remaining users are moved, if that is still to come.
	Deadline time.Time `json:"deadline,omitzero"`
	// InMemory is set if a restart of Caddy ends the drain, because the ring has no store.
	InMemory bool `json:"in_memory,omitempty"`
	// Parts has each backend in each ring, if there are several. The other fields then sum them up.
	Parts []Drain `json:"parts,omitempty"`
}

// SumOf makes one report of several.
func SumOf(parts []Drain) (sum Drain) {
	if len(parts) == 1 {
		return parts[0]
	}
	sum.Drained, sum.Parts = true, parts
	var rings, upstreams []string
	counted := map[[2]string]bool{}
	for _, p := range parts {
		// Caddy counts a backend's requests once for all rings.
		if !slices.Contains(upstreams, p.Upstream) {
			upstreams, sum.InFlight = append(upstreams, p.Upstream), sum.InFlight+p.InFlight
		}
		rings = append(rings, p.Ring)
		if pins := [2]string{cmp.Or(p.SharedWith, p.Ring), p.Upstream}; !counted[pins] {
			counted[pins] = true
			sum.Pins += p.Pins
		}
		sum.Drained = sum.Drained && p.Drained
		sum.InMemory = sum.InMemory || p.InMemory
		sum.Unconfirmed = cmp.Or(sum.Unconfirmed, p.Unconfirmed)
		if p.Deadline.After(sum.Deadline) {
			sum.Deadline = p.Deadline
		}
	}
	sum.Ring, sum.Upstream = strings.Join(slices.Compact(rings), ", "), strings.Join(upstreams, ", ")
	return sum
}

// Each returns the parts, or the drain itself if it has none.
func (d Drain) Each() []Drain {
	if d.Parts == nil {
		return []Drain{d}
	}
	return d.Parts
}

// Done reports whether the backends can be stopped.
func (d Drain) Done() bool { return d.InFlight == 0 && d.Pins == 0 && d.Unconfirmed == "" }

// Remaining says what a drain still waits for.
func Remaining(d Drain) string {
	return fmt.Sprintf("%d in flight", d.InFlight) + when(d.Pins > 0, fmt.Sprintf(" and %d pinned", d.Pins)) + when(d.Unconfirmed != "", " ("+d.Unconfirmed+")")
}

// TimeLeft is empty without a deadline.
func TimeLeft(deadline time.Time) string {
	left := time.Until(deadline)
	switch {
	case deadline.IsZero():
		return ""
	case left < -2*time.Second:
		return "past its deadline, until another backend answers"
	}
	return max(left, 0).Round(time.Second).String() + " left"
}
