// Package pin is the table in memory of which member has a key. It knows stores only by interface.
package pin

import (
	"crypto/sha256"
	"strings"
	"time"
	"unique"
)

// Digest stands for a key, which may be a secret. It is a stored format.
type Digest [16]byte

// DigestOf gives one key a digest of its own in each pool. The prefix keeps it
// from equalling a hash that the application itself accepts or stores.
func DigestOf(pool, key string) Digest {
	const prefix = "consistent_ring pin 1\x00"
	var buffer [256]byte
	if len(prefix)+len(pool)+1+len(key) <= len(buffer) {
		text := append(buffer[:0], prefix...)
		text = append(text, pool...)
		text = append(text, 0)
		sum := sha256.Sum256(append(text, key...))
		return Digest(sum[:])
	}
	// A key may be as long as a body, and is not copied whole.
	var sum [sha256.Size]byte
	hash := sha256.New()
	for _, text := range [...]string{prefix, pool, "\x00", key} {
		for text != "" {
			n := copy(buffer[:], text)
			hash.Write(buffer[:n])
			text = text[n:]
		}
	}
	return Digest(hash.Sum(sum[:0]))
}

// Member is a member's name. The zero value is no member.
type Member unique.Handle[string]

// Named returns the member with a name, or none for "".
func Named(name string) Member {
	if name == "" {
		return Member{}
	}
	return Member(unique.Make(name))
}

func (m Member) String() string {
	if m == (Member{}) {
		return ""
	}
	return unique.Handle[string](m).Value()
}

// AnyMember, as a record's From, overrules whatever a store holds.
var AnyMember = Named("\x00")

const standInSuffix = " (uncounted)"

// StandIn returns the name of pins that stand for a member's uncounted users. They hold up its drain and end with it.
func StandIn(name string) string { return name + standInSuffix }

// StoodFor undoes StandIn, and leaves any other name as it is.
func StoodFor(name string) string { return strings.TrimSuffix(name, standInSuffix) }

// IsStandIn reports whether a name comes from StandIn.
func IsStandIn(name string) bool { return strings.HasSuffix(name, standInSuffix) }

// Limits is what a config says about a table.
type Limits struct {
	Idle time.Duration
	// IdleOnly is set if no pin is to outlast the idle time, whatever its Life.
	IdleOnly bool
	Max      int
	// Saved is set if a store takes the table's changes.
	Saved bool
}

// Flags is what is known of a pin besides its member.
type Flags uint8

// The first three are stored in the pin file, with these values.
const (
	// Returning marks a key that has come back since its pin was made.
	Returning Flags = 1 << iota
	// Learned marks an id that a backend has issued. For any other key the ring has guessed a member.
	Learned
	// Retired marks an id that was replaced or deleted. It still routes, holds up no drain, and is the first to be dropped.
	Retired
	// Firm marks a pin that is more than this process's guess: it was learned or moved, or a store has held it.
	Firm
	// Moved marks a pin whose member this process has changed.
	Moved
	// Unanswered marks a guess whose member has yet to answer, so that there is no session to wait for.
	Unanswered
	// Resting marks a pin that has been idle for the idle time, and lasts only by its Life. It still
	// routes, but holds up no drain and counts for no member until it is used again.
	Resting
)

// Has reports whether any of the flags is set.
func (f Flags) Has(flags Flags) bool { return f&flags != 0 }

// Record is a pin as it goes to a store or comes from one.
type Record struct {
	Digest Digest
	// Member is none for a pin that has ended, and From is what the store is taken to hold.
	Member, From Member
	// Used is no earlier than the pin's last use, in Unix milliseconds.
	Used int64
	// Life is how long from now a learned pin lasts even if it is idle, such as the Max-Age of the app's cookie.
	Life time.Duration
	// Until is the end of that life as stores have it, in Unix milliseconds, or 0.
	Until int64
	Flags
}
