package balance

// Outcome says why a request went where it did.
type Outcome uint8

// From Unhealthy to SlowStart, an outcome is a reason for leaving the key's owner.
const (
	Owner Outcome = iota
	Replica
	Unhealthy
	Drained
	Full
	Overloaded
	HotKey
	Retry
	SlowStart
	Keyless
	BadPool
	Unavailable

	Outcomes
)

func (o Outcome) String() string {
	return [Outcomes]string{
		"owner", "replica", "unhealthy", "drained", "full", "overloaded", "hot_key", "retry", "slow_start",
		"keyless", "bad_pool", "unavailable",
	}[o]
}

// Reassigned reports whether a request with a key went to a member other than its own.
func (o Outcome) Reassigned() bool { return o >= Unhealthy && o <= SlowStart }
