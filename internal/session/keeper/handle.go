package keeper

import (
	"sync/atomic"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// Handle is one ring's use of a Keeper, which several rings may share.
type Handle struct {
	*Keeper
	*Counts
	// AnyRingHas reports whether one of the rings that share the keeper has a backend. It is nil for a ring with pins of its own.
	AnyRingHas func(pin.Member) bool
	// Scope has the ring's pins for the browsers that another of those rings counts on a backend which this one lacks.
	Scope pin.Scope
	// Party stands for the ring among those, and is nil for a ring with pins of its own.
	Party *pin.Party
}

// Counts says what one ring has done with its pins.
type Counts struct {
	Made, Learned, Moved atomic.Uint64
}
