package affinity

import "github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"

// These are the causes of a move that a request finds. The table has further ones.
const (
	FailedAttempt pin.Cause = "failed_attempt"
	Refused       pin.Cause = "refused"
	Failing       pin.Cause = "failing"
	ActiveChecks  pin.Cause = "active_checks"
	PassiveChecks pin.Cause = "passive_checks"
	LeftPool      pin.Cause = "left_pool"
)

// Move is a pin leaving a member. From is none for a member that only a browser's cookie knows.
type Move struct {
	From  pin.Member
	Cause pin.Cause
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
func (s *Stay) Fate() Fate {
	switch hasPin := s.use.Member != nobody; {
	case s.moves, s.cleared != nobody:
		return Moved
	case hasPin && !s.use.Has(pin.Firm) && s.pool.Pins.Shared() != nil:
		return Unconfirmed
	case hasPin && !s.Fresh, !hasPin && s.isOn(s.home):
		return Kept
	case s.to != nobody:
		return Made
	}
	return NoPin
}
