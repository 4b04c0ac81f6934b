package cluster

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

const nextMembers = 5

// keyHash matches a hash as it stands in the log, with or without its name.
var keyHash = regexp.MustCompile(`^("?key_hash"?\s*[=:]\s*)?"?([0-9a-f]{16})"?$`)

// Lookup routes a key without counting it, and without making or moving a pin.
func (c *Cluster) Lookup(poolID, text string) (report.Lookup, error) {
	r := c.current.Load()
	r.readyForOperator()
	c.lookUpForOperator(discovery.Gap)
	p, err := c.findSnapshot(c.lockedSnapshots(), poolID)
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
	case hash[1] != "" || r.IssuesAllKeys:
		byHash.Unknown = "this Caddy remembers no move with that key_hash; search the log, and in a fleet ask the others"
	default:
		// A key may look just so.
		return lookup, nil
	}
	return byHash, nil
}

func (p *Snapshot) lookUpKey(text string) report.Lookup {
	lookup := report.Lookup{Ring: p.Revision.Name, Pool: p.ID, Replicas: []string{}, Next: []string{}}
	key := ring.NewKey(text)
	var preview *route.Try
	if users := p.Revision.Users; users != nil {
		key, preview = users.LookUp(p.Pool, text, &lookup)
	} else {
		preview = p.Preview(key)
		preview.Take(preview.Place())
	}
	lookup.KeyHash = report.FormatHash(key.Hash())
	if preview == nil {
		return lookup
	}
	lookup.Owner = p.Table.Addresses[p.Table.Owner(key)]
	lookup.Reason = preview.Outcome.String()
	lookup.Replicas = p.Table.Preferred(key, p.Rule.Replicas)
	lookup.Next = p.Table.Preferred(key, 1+nextMembers)[1:]
	if preview.Upstream != nil {
		lookup.Upstream = preview.Upstream.String()
		lookup.Version = p.Table.VersionName(preview.Member)
	}
	return lookup
}
