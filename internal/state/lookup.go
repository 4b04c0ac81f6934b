package state

import (
	"fmt"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Lookup says where a key belongs and where it would go now.
type Lookup struct {
	Ring    string `json:"ring"`
	Pool    string `json:"pool,omitempty"`
	KeyHash string `json:"key_hash"`
	Owner   string `json:"owner"`
	// Upstream is empty if no member is available.
	Upstream string   `json:"upstream"`
	Reason   string   `json:"reason"`
	Replicas []string `json:"replicas"`
	// Next has the members that follow the owner in the key's order of preference.
	Next []string `json:"next"`
}

const nextMembers = 5

// Lookup routes a key without counting it.
func (r *Ring) Lookup(poolID, text string) (Lookup, error) {
	p, err := r.choosePool(r.currentPools(time.Now()), poolID)
	if err != nil {
		return Lookup{}, err
	}
	v, key := p.view.Load(), ring.NewKey(text)
	if v.Balancer == nil {
		return Lookup{}, fmt.Errorf("ring %q cannot place keys: %w", r.Name, v.Table.Err)
	}
	choice := v.Balancer.Pick(&balance.Request{Key: key, Upstreams: *v.upstreams.Load(), DryRun: true})
	lookup := Lookup{
		Ring: r.Name, Pool: p.id, KeyHash: FormatHash(key.Hash()), Owner: v.Table.Addresses[choice.Owner], Reason: choice.Outcome.String(),
		Replicas: v.Table.Preferred(key, r.Rule.Replicas), Next: v.Table.Preferred(key, 1+nextMembers)[1:],
	}
	if choice.Member != ring.None {
		lookup.Upstream = v.Table.Addresses[choice.Member]
	}
	return lookup, nil
}
