package cluster

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

const nextMembers = 5

// keyHash matches a hash as it stands in the log, with or without its name.
var keyHash = regexp.MustCompile(`^("?key_hash"?\s*[=:]\s*)?"?([0-9a-f]{16})"?$`)

// Lookup routes a key without counting it, and without making or moving a pin.
func (c *Cluster) Lookup(poolID, text string) (report.Lookup, error) {
	r := c.current.Load()
	r.readyForOperator()
	p, err := c.choose(c.lockedPickers(), poolID)
	if err != nil {
		return report.Lookup{}, err
	}
	if p.Table.Err != nil {
		return report.Lookup{}, fmt.Errorf("ring %q cannot place keys: %w", r.Name, p.Table.Err)
	}
	lookup := p.lookUpKey(text)
	hash := keyHash.FindStringSubmatch(strings.ToLower(text))
	if hash == nil || lookup.Pin != "" || lookup.Earlier != nil {
		return lookup, nil
	}
	byHash := report.Lookup{Ring: r.Name, Pool: p.ID, KeyHash: hash[2], Replicas: []string{}, Next: []string{}}
	move, found := c.lastMoveOf(hash[2])
	switch {
	case found:
		byHash.Upstream, byHash.Reason = move.To, move.Reason
		byHash.Earlier = &report.Departure{Upstream: move.From, Time: move.Time, Cause: cmp.Or(move.Cause, move.Reason)}
	case hash[1] != "" || r.CookiesOnly:
		byHash.Unknown = "this Caddy remembers no move with that key_hash; search the log, and in a fleet ask the others"
	default:
		// A key may look just so.
		return lookup, nil
	}
	return byHash, nil
}

func (p *Picker) lookUpKey(typed string) report.Lookup {
	text := typed
	var pinned pin.Member
	var left time.Duration
	if p.Pin != nil {
		text, pinned, left = p.Lookup(typed)
	}
	key := ring.NewKey(text)
	lookup := report.Lookup{Ring: p.revision.Name, Pool: p.ID, KeyHash: report.FormatHash(key.Hash()), Replicas: []string{}, Next: []string{}}
	if p.Pin != nil {
		lookup.Pin, lookup.PinLeft = p.AddressOf(pinned), left.Seconds()
		// A pin that has lapsed here may live on in a shared store, or have been made again on the same member.
		last := p.Pins.Earlier(p.DigestOf(text))
		harmless := last.From == pinned && (last.Cause == pin.Lapsed || last.Cause == pin.Dropped)
		if last.Cause != "" && !harmless {
			lookup.Earlier = &report.Departure{Upstream: cmp.Or(p.AddressOf(last.From), "unknown"), Time: time.UnixMilli(last.At), Cause: string(last.Cause)}
		}
	}
	switch {
	case p.Pin == nil || lookup.Pin != "" || lookup.Earlier != nil:
	case !p.revision.CookiesOnly:
		lookup.Unknown = "this Caddy has no pin for that key and remembers none; the rest is where a new key would go"
	case text == typed:
		lookup.Unknown = fmt.Sprintf("that is no cookie of the ring; give the value of %s, or a key_hash from the log", p.Browser.Name)
		return lookup
	default:
		lookup.Unknown = "the cookie names no backend of this ring, or has another secret, and this Caddy does not know its user"
		return lookup
	}
	preview := p.Preview(key, pinned)
	lookup.Owner, lookup.Reason = p.Table.Addresses[p.Table.Owner(key)], preview.Outcome.String()
	lookup.Replicas, lookup.Next = p.Table.Preferred(key, p.Rule.Replicas), p.Table.Preferred(key, 1+nextMembers)[1:]
	if preview.Upstream != nil {
		lookup.Upstream, lookup.Version = preview.Upstream.String(), p.Table.VersionName(preview.Member)
	}
	return lookup
}
