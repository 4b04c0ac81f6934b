package balance

// Outcome says why a request went where it did.
type Outcome uint8

// From Unhealthy to Backup, an outcome is a reason for leaving the key's owner.
const (
	Owner Outcome = iota
	Replica
	Pinned
	Cached
	Fewest
	Unhealthy
	Drained
	Full
	Overloaded
	HotKey
	ShorterQueue
	Retry
	SlowStart
	Backup
	Keyless
	BadPool
	Unavailable

	Outcomes
)

// NoObstacle is the reason that is given for a member that has nothing against it.
const NoObstacle = Owner

func (o Outcome) String() string {
	return [Outcomes]string{
		"owner", "replica", "pinned", "cached", "fewest", "unhealthy", "drained", "full", "overloaded", "hot_key", "shorter_queue", "retry", "slow_start", "backup",
		"keyless", "bad_pool", "unavailable",
	}[o]
}

// Reassigned reports whether a request with a key went to a member other than its own.
func (o Outcome) Reassigned() bool { return o >= Unhealthy && o <= Backup }

// Sticky reports whether a request went where its key belongs.
func (o Outcome) Sticky() bool { return o < Unhealthy }
