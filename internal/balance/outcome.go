package balance

// Outcome says why a request went where it did.
type Outcome uint8

// From Unhealthy to Backup, an outcome is a reason for leaving the key's owner.
const (
	Owner Outcome = iota
	Replica
	Pinned
	Unhealthy
	Drained
	Full
	Overloaded
	HotKey
	Retry
	SlowStart
	Backup
	Keyless
	BadPool
	Unavailable

	Outcomes
)

func (o Outcome) String() string {
	return [Outcomes]string{
		"owner", "replica", "pinned", "unhealthy", "drained", "full", "overloaded", "hot_key", "retry", "slow_start", "backup",
		"keyless", "bad_pool", "unavailable",
	}[o]
}

// Reassigned reports whether a request with a key went to a member other than its own.
func (o Outcome) Reassigned() bool { return o >= Unhealthy && o <= Backup }
