package state

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// A drain outlasts a gap in DNS, but is not left for the next holder of the address.
const absentDrainLife = 10 * time.Minute

// ErrLastMember refuses a drain that would leave requests nowhere to go.
var ErrLastMember = errors.New("it is the last usable member; undrain, add or repair another first")

// DrainState says how far a drain has come.
type DrainState struct {
	Ring     string `json:"ring"`
	Upstream string `json:"upstream"`
	Drained  bool   `json:"drained"`
	InFlight int    `json:"in_flight"`
}

// SetDrained takes a member, given by address or identity, off the ring or puts it back.
func (r *Ring) SetDrained(upstream string, drained bool) (DrainState, error) {
	r.watchMu.Lock()
	defer r.watchMu.Unlock()
	pools := r.observe(time.Now())
	state, err := r.drainState(pools, upstream)
	if err != nil {
		return state, err
	}
	address, drains := placement.Canonical(state.Upstream), maps.Clone(*r.drains.Load())
	if !drained {
		delete(drains, address)
	} else if drains[address] = true; !state.Drained && slices.ContainsFunc(pools, func(p *pool) bool { return p.view.Load().dependsOn(address) }) {
		return state, fmt.Errorf("cannot drain %s: %w", state.Upstream, ErrLastMember)
	}
	r.storeDrains(drains)
	r.observe(time.Now())
	state.Drained = drained
	return state, nil
}

// DrainState finds a member by address or identity.
func (r *Ring) DrainState(upstream string) (DrainState, error) {
	return r.drainState(r.currentPools(time.Now()), upstream)
}

func (r *Ring) drainState(pools []*pool, upstream string) (DrainState, error) {
	drains, known := *r.drains.Load(), map[string]bool{}
	for _, p := range pools {
		v := p.view.Load()
		if i, found := v.Table.Find(upstream); found {
			return DrainState{r.Name, v.Table.Addresses[i], drains[v.Table.Canonicals[i]], (*v.upstreams.Load())[i].NumRequests()}, nil
		}
		for _, address := range v.Table.Addresses {
			known[address] = true
		}
	}
	if address := placement.Canonical(upstream); drains[address] {
		return DrainState{Ring: r.Name, Upstream: address, Drained: true}, nil
	}
	if len(pools) == 0 {
		return DrainState{}, r.errNoPool()
	}
	return DrainState{}, fmt.Errorf("ring %q has no upstream %q; it has %s", r.Name, upstream, placement.Summary(slices.Sorted(maps.Keys(known))))
}

// dependsOn reports whether the view has this member and no usable other.
func (v *View) dependsOn(address string) bool {
	for i, m := range v.members {
		if m.standing == balance.Owner && v.Table.Members[i].Weight > 0 && v.Table.Canonicals[i] != address {
			return false
		}
	}
	return slices.Contains(v.Table.Canonicals, address)
}

// storeDrains holds cacheMu, so that no view is published with the earlier set afterwards.
func (r *Ring) storeDrains(drains map[string]bool) {
	r.cacheMu.Lock()
	defer r.cacheMu.Unlock()
	r.drains.Store(&drains)
}

func (r *Ring) forgetDrains(pools []*pool, now time.Time) {
	for address := range *r.drains.Load() {
		since, wasAbsent := r.absentSince[address]
		switch {
		case slices.ContainsFunc(pools, func(p *pool) bool { return slices.Contains(p.view.Load().Table.Canonicals, address) }):
			delete(r.absentSince, address)
		case r.Static != nil || wasAbsent && now.Sub(since) >= absentDrainLife:
			drains := maps.Clone(*r.drains.Load())
			delete(drains, address)
			delete(r.absentSince, address)
			r.storeDrains(drains)
		case !wasAbsent:
			r.absentSince[address] = now
		}
	}
}
