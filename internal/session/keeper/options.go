// Package keeper looks after a ring's pins: it joins their table to a store, and asks a shared store for them.
package keeper

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/filestore"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/redisstore"
)

// Options is what a config says about a ring's pins.
type Options struct {
	Idle time.Duration
	// IdleOnly is set if the config has an idle time, which then also ends pins whose cookie lasts longer.
	IdleOnly bool
	Max      int
	StoreOptions
	// Hold is how long a request waits for its session, and Linger how long a member on its way out keeps its pins.
	Hold, Linger   time.Duration
	Strict, Fewest bool
	// Cookie is set if the ring has the browser source. Secret signs it.
	Cookie string
	Secret string `json:"-"`
}

// StoreOptions says where pins and drains are kept.
type StoreOptions struct {
	// Store is "memory", "file" or "redis".
	Store  string
	Folder string
	redisstore.Server
}

func (o *Options) limits() pin.Limits {
	return pin.Limits{Idle: o.Idle, IdleOnly: o.IdleOnly, Max: o.Max, Saved: o.Store != "memory"}
}

// open returns nil for "memory".
func (c *Config) open(t *pin.Table) pin.Store {
	switch {
	case c.Group != nil:
		return c.Group.Open(t)
	case c.Store == "file":
		return filestore.Open(t, c.Ring, c.Folder)
	case c.Store == "redis":
		return redisstore.Open(t, c.Ring, c.Server)
	}
	return nil
}

// loadLimit is how long after a ring's start its requests wait for the store's first answer.
func (o StoreOptions) loadLimit() time.Duration {
	if o.Store == "redis" {
		return redisstore.CallLimit
	}
	return 5 * time.Second
}
