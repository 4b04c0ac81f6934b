package route

import (
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// These are the causes of a move that a request finds. The table has further ones.
const (
	FailedAttempt pin.Cause = "failed_attempt"
	Refused       pin.Cause = "refused"
	Failing       pin.Cause = "failing"
	ActiveChecks  pin.Cause = "active_checks"
	PassiveChecks pin.Cause = "passive_checks"
	LeftPool      pin.Cause = "left_pool"
	PageLoad      pin.Cause = "page_load"
)

func reasonFor(cause pin.Cause) balance.Outcome {
	switch cause {
	case FailedAttempt:
		return balance.Retry
	case pin.Cleared, pin.Lapsed, PageLoad:
		return balance.Drained
	}
	return balance.Unhealthy
}

// Fate is what a request does to its key's pin.
type Fate uint8

// Unconfirmed is for a pin that this Caddy has guessed, and that its shared store has not answered for.
const (
	NoPin Fate = iota
	Kept
	Made
	Moved
	Unconfirmed
)

func (f Fate) String() string { return [...]string{"", "kept", "made", "moved", "unconfirmed"}[f] }

// Fate takes it that the attempt will be answered.
func (a *Attempt) Fate() Fate {
	switch {
	case a.to == nobody || a.Basis == ByChance || a.Basis == ByPrompt:
		return NoPin
	case a.Basis == ByKey && !a.moves && a.cleared == nobody && !a.flags.Has(pin.Firm) && a.Pool.Pins.Shared() != nil:
		return Unconfirmed
	case a.madePin && a.cleared == nobody:
		return Made
	case a.moves || a.cleared != nobody:
		return Moved
	case a.pinned || a.isOn(a.home):
		return Kept
	}
	return Made
}
