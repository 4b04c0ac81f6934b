package llm

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// Slots is the option "slots": how many prompts a server runs at once, by canonical address.
type Slots map[string]int

const maxSlots = 1_000_000

// CheckSlotCount refuses a number of slots that no server has.
func CheckSlotCount(count int) (int, error) {
	if count < 1 || count > maxSlots {
		return 0, fmt.Errorf("%d is out of range; use 1 to %d", count, maxSlots)
	}
	return count, nil
}

// ErrSlotsNeedPrompt is the error for the option in a ring that counts no prompts.
var ErrSlotsNeedPrompt = errors.New(`only the prompt source uses slots; add "key prompt", or remove the line`)

// Check refuses an upstream that a pool which is listed in the config lacks.
func (s Slots) Check(listed *placement.Table) error {
	for _, typed := range slices.Sorted(maps.Keys(s)) {
		isMeant := func(address string) bool { return placement.Means(typed, address) }
		if !slices.ContainsFunc(listed.Canonicals, isMeant) {
			err := fmt.Errorf("no such upstream; the pool has %s", placement.Summary(listed.Addresses))
			return &placement.OptionError{Option: "slots", Upstream: typed, Err: err}
		}
	}
	return nil
}

// of returns the number that is written for a member, or 0. It is the one place that matches the option to a backend.
func (s Slots) of(table *placement.Table, member int) int {
	address := table.Canonicals[member]
	if count, written := s[address]; written {
		return count
	}
	for typed, count := range s {
		if table.IsMeantBy(member, typed) {
			return count
		}
	}
	return 0
}

// slotsOf returns how many prompts a member runs at once, or 0 if that is not known.
func (p *pool) slotsOf(member int, upstreams []backend.Upstream) int {
	return cmp.Or(p.configuredSlots(member, upstreams), p.servers[member].Slots())
}

// configuredSlots returns the lower of a member's "slots" and unhealthy_request_count, or 0 if the config has neither.
func (p *pool) configuredSlots(member int, upstreams []backend.Upstream) int {
	written := p.writtenSlots[member]
	limit := p.feature.RequestLimit(upstreams[member])
	if written > 0 && limit > 0 {
		return min(written, limit)
	}
	return cmp.Or(written, limit)
}
