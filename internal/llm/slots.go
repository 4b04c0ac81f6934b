package llm

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// Slots is the option "slots": how many prompts a server runs at once for each of its models, by canonical address.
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

// usage is how many prompts a server runs at once, which is 0 if that is not known, and how many of those slots are taken.
type usage struct{ slots, taken int }

func (u usage) free() int { return u.slots - u.taken }

// usageOf returns a member's slots for a model.
func (p *pool) usageOf(member int, model string, upstreams []backend.Upstream) usage {
	server := p.servers[member]
	written, limit := p.writtenSlots[member], p.feature.RequestLimit(upstreams[member])
	inAll := usage{slots: limit, taken: server.Running()}
	switch {
	case written > 0:
		forModel := usage{slots: written, taken: server.RunningBeside(model)}
		if limit == 0 || forModel.free() < inAll.free() {
			return forModel
		}
		return inAll
	case limit > 0:
		return inAll
	}
	slots, taken := server.SlotsFor(model)
	return usage{slots: slots, taken: taken}
}

// withFreeSlot returns those of some members that can take a prompt now. waiting counts the prompts in the queue.
func (p *pool) withFreeSlot(members []int, model string, waiting int, upstreams []backend.Upstream) (free []int) {
	var unknown []int
	knownSlots := 0
	for _, member := range members {
		u := p.usageOf(member, model, upstreams)
		knownSlots += u.slots
		if u.slots == 0 {
			unknown = append(unknown, member)
		} else if u.taken < u.slots {
			free = append(free, member)
		}
	}
	known := len(members) - len(unknown)
	for _, member := range unknown {
		server := p.servers[member]
		// A server that is being asked for the first time is about to tell.
		if !server.IsNew() && (known == 0 || hasRoomBeside(server, known, knownSlots, waiting)) {
			free = append(free, member)
		}
	}
	return free
}

// hasRoomBeside reports whether a server whose slots are not known can take a prompt, beside some others whose slots are.
//
// If it always could, it would get all that the others have no slot for, though it may be the smallest. So it gets a little less
// than least_conn would give it, for which the waiting prompts would be in flight on the others. It gets more while it is seen
// to answer its prompts at once, since those that have had a token are in no queue of its own.
func hasRoomBeside(server *prompt.Server, others, theirSlots, waiting int) bool {
	// One is the prompt itself. The others give a tie to the servers that are known, also when one prompt has just ended here.
	const notCounted = 3
	theirLoad := theirSlots + max(waiting-notCounted, 0)
	return server.Running()*others < theirLoad || server.Unanswered()*others < theirSlots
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
