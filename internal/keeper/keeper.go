package keeper

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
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
	Options
	Log *zap.Logger
	// Running is false while the config may still be refused.
	Running bool
}

func (c *Config) sameStore(other *Config) bool {
	return c.Ring == other.Ring && c.StoreOptions == other.StoreOptions
}

// Keeper is a ring's pin table with its store. A goroutine of its own talks to the store, so that I/O holds up nothing else.
type Keeper struct {
	*pin.Table
	Counts
	sharing

	ring   Ring
	config atomic.Pointer[Config]
	state  atomic.Pointer[report.Store]
	// open is replaced in tests.
	open func(StoreOptions, *pin.Table, string) pin.Store

	isLoaded                 atomic.Bool
	markLoaded               func()
	loaded, woken, stop, end chan struct{}
}

// Counts says what has happened to a ring's pins.
type Counts struct {
	Made, Learned, Moved atomic.Uint64
	// Late counts the requests that went on without a shared store's answer, and Hasty
	// the times that a member which had just lost pins was found to be back.
	Late, Hasty atomic.Uint64
}

// New returns pins that stay in memory until Run is called.
func New(ring Ring, c Config) *Keeper {
	k := &Keeper{
		Table: pin.NewTable(c.limits()), ring: ring, open: StoreOptions.open,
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

const syncInterval = 200 * time.Millisecond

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

func (k *Keeper) keep() {
	defer close(k.end)
	ticker := time.NewTicker(syncInterval)
	defer ticker.Stop()
	c, inherited := k.config.Load(), false
	first := *c
	overdue := time.AfterFunc(first.loadLimit(), func() {
		if first.Store == "file" {
			k.report(&first, report.Store{Kind: first.Store}, fmt.Errorf("%s has not been read after %s; check its volume", first.Folder, first.loadLimit()))
		}
		k.markLoaded()
	})
	for store := k.openStore(c); ; {
		next := k.config.Load()
		if !next.sameStore(c) {
			k.closeStore(store, c, inherited)
			store, inherited = k.openStore(next), true
		}
		c = next
		news, state, err := k.exchange(store, c, inherited)
		overdue.Stop()
		k.report(c, state, err)
		if news.Damage != nil {
			c.Log.Warn("pin file was damaged", zap.Error(news.Damage))
		}
		if news.Lost {
			c.Log.Warn("pin store has lost data; refilling it", zap.String("store", c.Store))
		}
		k.Sweep()
		if c.Fewest {
			k.ring.CountPins(k)
		}
		select {
		case <-ticker.C:
		case <-k.woken:
		case <-k.stop:
			if last := k.config.Load(); last.sameStore(c) {
				k.closeStore(store, last, inherited)
				return
			}
			// The store that the config names now has yet to get the pins.
		}
	}
}

func (k *Keeper) openStore(c *Config) pin.Store {
	store := k.open(c.StoreOptions, k.Table, c.Ring)
	shared, _ := store.(pin.Shared)
	k.share(shared)
	k.state.Store(&report.Store{Kind: c.Store})
	k.ring.Hear(pin.News{}, 0, true)
	return store
}

func (k *Keeper) local(c *Config, inherited bool) (own pin.Local, lastEdit int) {
	own, lastEdit = k.ring.Local(k.Shared() != nil)
	own.Running, own.Inherited = c.Running, inherited
	return own, lastEdit
}

func (k *Keeper) closeStore(store pin.Store, c *Config, inherited bool) {
	own, _ := k.local(c, inherited)
	k.share(nil)
	if store == nil {
		return
	}
	if err := store.Close(own); err != nil {
		c.Log.Warn("pin store could not save the last changes", zap.Error(err))
	}
}

// exchange does one round with the store, which is nil for "memory".
func (k *Keeper) exchange(store pin.Store, c *Config, inherited bool) (news pin.News, state report.Store, err error) {
	own, lastEdit := k.local(c, inherited)
	news.Drains = own.Drains
	if store != nil {
		news, err = store.Sync(own)
	}
	cleared, peers := k.ring.Hear(news, lastEdit, err == nil)
	if len(cleared) > 0 {
		ended := k.EndAll(cleared)
		if ended > 0 {
			c.Log.Info("pins ended by a drain", zap.Strings("upstreams", cleared), zap.Int("pins", ended))
		}
	}
	refilling := !k.checkComplete() && err == nil
	state = report.Store{Kind: c.Store, Latency: news.Latency.Seconds(), Peers: peers, Full: news.Full, Refilling: refilling}
	return news, state, err
}

// report lets go of those who wait for the store's first answer: after status has it, and before the log, which may be slow.
func (k *Keeper) report(c *Config, state report.Store, err error) {
	if err != nil {
		state.Error = err.Error()
	}
	wasAway := k.state.Swap(&state).Error != ""
	k.markLoaded()
	switch {
	case err != nil && !wasAway:
		c.Log.Error("pin store is away; keeping pins in memory meanwhile", zap.String("store", state.Kind), zap.Error(err))
	case err == nil && wasAway:
		c.Log.Info("pin store is back", zap.String("store", state.Kind), zap.Duration("latency", time.Duration(state.Latency*float64(time.Second))))
	}
}
