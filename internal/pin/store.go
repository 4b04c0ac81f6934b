package pin

import "time"

// Store keeps the pins and drains of one ring. Sync and Close are for one goroutine; Latency is for any.
type Store interface {
	// Sync exchanges changes, and is called several times a second. What it returns with an error still counts.
	Sync(own Local) (News, error)
	// Close saves what is left.
	Close(own Local) error
	// Latency is how long the last exchange took.
	Latency() time.Duration
}

// Open returns the store of a table, or nil for "memory". It does no I/O.
func Open(t *Table, ring string, o Options) Store {
	switch o.Store {
	case "file":
		return newFileStore(t, ring, o.Folder)
	case "redis":
		return newRedisStore(t, ring, o.URL)
	}
	return nil
}

// Drain is a stored format.
type Drain struct {
	// Names are those that the member's pins know it by.
	Names []string `json:"names"`
	// Cleared is when its pins were last dropped on an operator's word, in Unix milliseconds.
	Cleared int64 `json:"cleared,omitempty"`
}

// Local is what this process has to tell.
type Local struct {
	// Running is false while the config may still be refused. Nothing is written until it is true.
	Running bool
	// Drains go by address. Edited lists the addresses that were drained or undrained here since the last News of drains.
	Drains map[string]Drain
	Edited []string
	Peer
}

// Peer is what a Caddy tells its fleet about itself. It is a stored format.
type Peer struct {
	Name string `json:"name"`
	// Pools has the pools that it would not look up again for its next request.
	Pools map[string]Listing `json:"pools,omitempty"`
	// Draining has the requests in flight on each address that it knows to be drained.
	Draining map[string]int `json:"draining,omitempty"`
}

// Listing has the members of one pool, by the name that pins know them by.
type Listing struct {
	Usable    []string `json:"usable"`
	Unhealthy []string `json:"unhealthy,omitempty"`
}

// News is what a store has to tell.
type News struct {
	// Drains is nil if there is no news of them. Otherwise it has them all, with the edits that were given.
	Drains map[string]Drain
	// Peers has the other live Caddys.
	Peers []Peer
	// Damage describes a file that was set aside.
	Damage error
}
