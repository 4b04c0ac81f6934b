package pin

import (
	"context"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
)

// Store keeps the pins and drains of one ring. It takes changes from a Table and puts its own into it. One goroutine uses it.
type Store interface {
	// Sync exchanges changes, and is called every second at least. What it returns with an error still counts.
	Sync(own Local) (News, error)
	// Close saves what is left.
	Close(own Local) error
}

// Shared is a store that several Caddys use at once. Its own methods are for any goroutine, and fail at once while it is away.
type Shared interface {
	Store
	// Swap sets a pin if the store has none, or has the record's From. It returns the pin that the store has then.
	// A record with neither Member nor From only asks.
	Swap(ctx context.Context, r Record) (stored Record, changed bool, err error)
	// Lookup returns a pin's member and the time that it has left.
	Lookup(d Digest) (Member, time.Duration, error)
	// Count returns the live pins of each member. With partial, some Caddy may have pins that the store has yet to get.
	Count(names []string) (pins map[string]int, partial bool, err error)
	// Complete reports whether the store answers, and every Caddy has given it the pins from an outage or a loss of data.
	Complete() bool
}

// Local is what this process has to tell.
type Local struct {
	// Running is false while the config may still be refused. Nothing is written until it is true.
	Running bool
	// Inherited is set if the pins and drains were live before this store was opened. They then outrank what it has from earlier.
	Inherited bool
	// Superseded is set for Close if the pins and drains live on in another store, or their rings have left the config.
	Superseded bool
	// Drains go by address. Edited lists the addresses that were drained or undrained here since the last News of drains.
	Drains map[string]fleet.Drain
	Edited []string
	// Undrained has when other addresses were lately undrained, in Unix milliseconds.
	Undrained map[string]int64
	fleet.Peer
}

// News is what a store has to tell.
type News struct {
	// Drains is nil if there is no news of them. Otherwise it has them all, with the edits that were given.
	Drains map[string]fleet.Drain
	// Peers has the other live Caddys.
	Peers []fleet.Peer
	// Latency is how long the last exchange took.
	Latency time.Duration
	// Damage describes a file that was set aside.
	Damage error
	// Lost is set when the store is found to have lost data, and Full while it has no room for new pins.
	Lost, Full bool
	// Evicted counts the keys that the server has evicted since the store was opened, and Warning is set if it may evict.
	Evicted uint64
	Warning string
	// Idle is set if the store holds nothing, has nothing to write, and has nothing open.
	Idle bool
}
