package keeper

import "sync/atomic"

// Handle is one ring's use of a Keeper, which several rings may share.
type Handle struct {
	*Keeper
	*Counts
}

// Counts says what one ring has done with its pins.
type Counts struct {
	Made, Learned, Moved atomic.Uint64
}
