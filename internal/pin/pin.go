// Package pin remembers which member has a key, in memory and in a store.
package pin

import (
	"crypto/sha256"
	"time"
	"unique"
)

// Digest stands for a key, which may be a secret. It is a stored format.
type Digest [16]byte

// DigestOf gives one key a digest of its own in each pool. The prefix keeps it
// from equalling a hash that the application itself accepts or stores.
func DigestOf(pool, key string) Digest {
	text := append(make([]byte, 0, 192), "consistent_ring pin 1\x00"...)
	text = append(append(append(text, pool...), 0), key...)
	sum := sha256.Sum256(text)
	return Digest(sum[:len(Digest{})])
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

// Options is what a config says about a ring's pins.
type Options struct {
	Idle time.Duration
	Max  int
	// Store is "memory", "file" or "redis".
	Store  string
	Folder string
	// URL may hold a password.
	URL string `json:"-"`
}

// record is a pin as a store gets it.
type record struct {
	digest Digest
	// member is none for a pin that has ended, and from is what the store is taken to hold.
	member, from Member
	// used is no earlier than the pin's last use, in Unix milliseconds.
	used            int64
	returning, firm bool
}
