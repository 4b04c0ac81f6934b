package keeper

import (
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/filestore"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// Ring is the ring that pins belong to, or the rings that share them.
type Ring interface {
	// Local returns what the store is to be told, and the number of the last edit of a drain in it. Only a shared store needs the Peer.
	Local(withPeer bool) (own pin.Local, lastEdit int)
	// Hear takes in what the store has said. It returns the names of the members whose pins are to be dropped, and of the other Caddys.
	Hear(news pin.News, lastEdit int, answered bool) (cleared, peers []string)
	// CountPins gives each backend its number of pins, so that "place fewest" need not count them for a request.
	CountPins(k *Keeper)
}

// Config is what one config says about a ring's pins.
type Config struct {
	Ring string
	// Group is set for a file store. If it goes by its sites, Ring is only the first of its rings.
	Group *filestore.Group
	Options
	Log *zap.Logger
	// Running is false while the config may still be refused.
	Running bool
}

func (c *Config) sameStore(other *Config) bool {
	if c.Group.IsBySite() || other.Group.IsBySite() {
		return c.Group.HasFileOf(other.Group)
	}
	return c.Ring == other.Ring && c.StoreOptions == other.StoreOptions
}

// Keeper is a pin table with its store. A goroutine of its own talks to the store, so that I/O holds up nothing else.
type Keeper struct {
	*pin.Table
	sharing
	// Late counts the requests that went on without a shared store's answer.
	Late atomic.Uint64

	ring   Ring
	config atomic.Pointer[Config]
	state  atomic.Pointer[report.Store]
	// open is replaced in tests.
	open func(*Config, *pin.Table) pin.Store

	// opened is used only by the goroutine.
	opened
	// superseded is set if the keeper is stopped while another config goes on.
	superseded atomic.Bool
	nextSave   atomic.Pointer[save]

	isLoaded                 atomic.Bool
	markLoaded               func()
	loaded, woken, stop, end chan struct{}
}

// New returns pins that stay in memory until Run is called.
func New(ring Ring, c Config) *Keeper {
	k := &Keeper{
		Table: pin.NewTable(c.limits()), ring: ring, open: (*Config).open,
		loaded: make(chan struct{}), woken: make(chan struct{}, 1), stop: make(chan struct{}), end: make(chan struct{}),
	}
	k.markLoaded = sync.OnceFunc(func() {
		k.isLoaded.Store(true)
		close(k.loaded)
	})
	k.config.Store(&c)
	k.state.Store(&report.Store{Kind: c.Store})
	k.isLoaded.Store(true)
	close(k.end)
	return k
}

// Run opens the store and looks after the pins until Stop is called.
func (k *Keeper) Run() {
	k.isLoaded.Store(false)
	k.end = make(chan struct{})
	go k.keep()
}

// Configure applies a later config.
func (k *Keeper) Configure(c Config) {
	k.Table.Configure(c.limits())
	k.config.Store(&c)
	k.Wake()
}

// stopLimit keeps a hung volume from hanging a reload.
const stopLimit = 10 * time.Second

// Stop returns a function that waits for the last save.
func (k *Keeper) Stop() (saved func()) {
	close(k.stop)
	return func() {
		select {
		case <-k.end:
		case <-time.After(stopLimit):
			k.config.Load().Log.Warn("pin store could not save the last changes", zap.String("error", "no answer in "+stopLimit.String()))
		}
	}
}

// Discard is Stop for pins that a running config has no more use for. A group's file is removed.
func (k *Keeper) Discard() (saved func()) {
	k.superseded.Store(true)
	return k.Stop()
}

// Loaded reports whether AwaitLoad would return at once.
func (k *Keeper) Loaded() bool { return k.isLoaded.Load() }

// AwaitLoad waits for the store's first answer, before which no key can be placed safely.
func (k *Keeper) AwaitLoad() {
	if !k.isLoaded.Load() {
		<-k.loaded
	}
}

// Wake has the store told of a change without delay.
func (k *Keeper) Wake() {
	select {
	case k.woken <- struct{}{}:
	default:
	}
}

// State describes the store.
func (k *Keeper) State() report.Store { return *k.state.Load() }
