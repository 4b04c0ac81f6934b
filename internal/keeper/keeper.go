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

// Ring is the ring that pins belong to.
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
	// Site and Sites are set for a ring with the browser source and no name of its own, whose store is a file.
	Site  string
	Sites *filestore.Sites
	Options
	Log *zap.Logger
	// Running is false while the config may still be refused.
	Running bool
}

func (c *Config) sameStore(other *Config) bool {
	return c.Ring == other.Ring && c.StoreOptions == other.StoreOptions && c.Site == other.Site && (c.Sites == nil || !other.Sites.MayMove(c.Ring, c.Sites))
}

// Keeper is a ring's pin table with its store. A goroutine of its own talks to the store, so that I/O holds up nothing else.
// That goroutine ends while there is nothing to keep.
type Keeper struct {
	*pin.Table
	Counts
	sharing

	ring   Ring
	config atomic.Pointer[Config]
	state  atomic.Pointer[report.Store]
	// open is replaced in tests.
	open func(*Config, *pin.Table) pin.Store

	// opened is used only by the goroutine, and handed from one to the next through asleep.
	opened
	asleep   atomic.Bool
	nextSave atomic.Pointer[save]

	isLoaded                 atomic.Bool
	markLoaded               func()
	loaded, woken, stop, end chan struct{}
}

// Counts says what has happened to a ring's pins.
type Counts struct {
	Made, Learned, Moved atomic.Uint64
	// Late counts the requests that went on without a shared store's answer.
	Late atomic.Uint64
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
	go k.start()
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
	k.Wake()
	return func() {
		select {
		case <-k.end:
		case <-time.After(stopLimit):
			k.config.Load().Log.Warn("pin store could not save the last changes", zap.String("error", "no answer in "+stopLimit.String()))
		}
	}
}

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
	k.endSleep()
}

func (k *Keeper) endSleep() {
	if k.asleep.Load() && k.asleep.CompareAndSwap(true, false) {
		go k.keep()
	}
}

// Swap is that of the table, and has the keeper look after the pin.
func (k *Keeper) Swap(r pin.Record) (u pin.Use, changed bool) {
	u, changed = k.Table.Swap(r)
	k.endSleep()
	return u, changed
}

// State describes the store.
func (k *Keeper) State() report.Store { return *k.state.Load() }
