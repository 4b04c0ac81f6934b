package session

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session/keeper"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

const hold = 10 * time.Second

// addPins gives a ring pins in memory, with no hold. The test may change the feature's options until the config is loaded.
func addPins(c *fakeproxy.Config) *Feature {
	options := keeper.Options{Idle: time.Hour, Max: 1000, StoreOptions: keeper.StoreOptions{Store: "memory"}}
	newUpstream := func(dial string) backend.Upstream { return &fakeproxy.Backend{Address: dial} }
	f := New(Config{Options: options}, c.Sources, newUpstream, &c.Definition)
	c.Read = f.Reader(c.Read)
	return f
}

func withPins(c *fakeproxy.Config) { addPins(c) }

func withHold(c *fakeproxy.Config) { addPins(c).Hold = hold }
