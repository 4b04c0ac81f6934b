package affinity

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// Ring is the ring that pins belong to.
type Ring interface {
	// Local returns what the store is to be told, and the number of the last edit of a drain in it. Only a shared store needs the Peer.
	Local(withPeer bool) (own pin.Local, lastEdit int)
	// Hear takes in what the store has said. It returns the names of the members whose pins are to be dropped, and of the other Caddys.
	Hear(news pin.News, lastEdit int, answered bool) (cleared, peers []string)
	// Pools returns the pools in use.
	Pools() []*Pool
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

// Pins is a ring's pin table with its store. A goroutine of its own talks to the store, so that I/O holds up nothing else.
type Pins struct {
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
	// otherCaddy is when a cookie last came that another running Caddy had set, in Unix milliseconds.
	otherCaddy atomic.Int64
}

// NewPins returns pins that stay in memory until Run is called.
func NewPins(ring Ring, c Config) *Pins {
	p := &Pins{
		Table: pin.NewTable(c.limits()), ring: ring, open: StoreOptions.open,
		loaded: make(chan struct{}), woken: make(chan struct{}, 1), stop: make(chan struct{}), end: make(chan struct{}),
	}
	p.markLoaded = sync.OnceFunc(func() {
		p.isLoaded.Store(true)
		close(p.loaded)
	})
	p.config.Store(&c)
	p.state.Store(&report.Store{Kind: c.Store})
	p.isLoaded.Store(true)
	close(p.end)
	return p
}

// Run opens the store and looks after the pins until Stop is called.
func (p *Pins) Run() {
	p.isLoaded.Store(false)
	p.end = make(chan struct{})
	go p.keep()
}

// Configure applies a later config.
func (p *Pins) Configure(c Config) {
	p.Table.Configure(c.limits())
	p.config.Store(&c)
	p.Wake()
}

// stopLimit keeps a hung volume from hanging a reload.
const stopLimit = 10 * time.Second

// Stop returns a function that waits for the last save.
func (p *Pins) Stop() (saved func()) {
	close(p.stop)
	return func() {
		select {
		case <-p.end:
		case <-time.After(stopLimit):
			p.config.Load().Log.Warn("pin store could not save the last changes", zap.String("error", "no answer in "+stopLimit.String()))
		}
	}
}

// AwaitLoad waits for the store's first answer, before which no key can be placed safely.
func (p *Pins) AwaitLoad() {
	if !p.isLoaded.Load() {
		<-p.loaded
	}
}

// Wake has the store told of a change without delay.
func (p *Pins) Wake() {
	select {
	case p.woken <- struct{}{}:
	default:
	}
}

// State describes the store.
func (p *Pins) State() report.Store { return *p.state.Load() }

func (p *Pins) keep() {
	defer close(p.end)
	ticker := time.NewTicker(balance.Round)
	defer ticker.Stop()
	c, inherited := p.config.Load(), false
	first := *c
	overdue := time.AfterFunc(first.loadLimit(), func() {
		if first.Store == "file" {
			p.report(&first, report.Store{Kind: first.Store}, fmt.Errorf("%s has not been read after %s; check its volume", first.Folder, first.loadLimit()))
		}
		p.markLoaded()
	})
	for store := p.openStore(c); ; {
		next := p.config.Load()
		if !next.sameStore(c) {
			p.closeStore(store, c, inherited)
			store, inherited = p.openStore(next), true
		}
		c = next
		news, state, err := p.exchange(store, c, inherited)
		overdue.Stop()
		p.report(c, state, err)
		if news.Damage != nil {
			c.Log.Warn("pin file was damaged", zap.Error(news.Damage))
		}
		if news.Lost {
			c.Log.Warn("pin store has lost data; refilling it", zap.String("store", c.Store))
		}
		p.Sweep()
		if c.Fewest {
			p.countForPlacement()
		}
		select {
		case <-ticker.C:
		case <-p.woken:
		case <-p.stop:
			if last := p.config.Load(); last.sameStore(c) {
				p.closeStore(store, last, inherited)
				return
			}
			// The store that the config names now has yet to get the pins.
		}
	}
}

func (p *Pins) openStore(c *Config) pin.Store {
	store := p.open(c.StoreOptions, p.Table, c.Ring)
	shared, _ := store.(pin.Shared)
	p.share(shared)
	p.state.Store(&report.Store{Kind: c.Store})
	p.ring.Hear(pin.News{}, 0, true)
	return store
}

func (p *Pins) local(c *Config, inherited bool) (own pin.Local, lastEdit int) {
	own, lastEdit = p.ring.Local(p.Shared() != nil)
	own.Running, own.Inherited = c.Running, inherited
	return own, lastEdit
}

func (p *Pins) closeStore(store pin.Store, c *Config, inherited bool) {
	own, _ := p.local(c, inherited)
	p.share(nil)
	if store == nil {
		return
	}
	if err := store.Close(own); err != nil {
		c.Log.Warn("pin store could not save the last changes", zap.Error(err))
	}
}

// exchange does one round with the store, which is nil for "memory".
func (p *Pins) exchange(store pin.Store, c *Config, inherited bool) (news pin.News, state report.Store, err error) {
	own, lastEdit := p.local(c, inherited)
	if news.Drains = own.Drains; store != nil {
		news, err = store.Sync(own)
	}
	cleared, peers := p.ring.Hear(news, lastEdit, err == nil)
	if len(cleared) > 0 {
		if ended := p.EndAll(cleared); ended > 0 {
			c.Log.Info("pins ended by a drain", zap.Strings("upstreams", cleared), zap.Int("pins", ended))
		}
	}
	refilling := !p.checkComplete() && err == nil
	state = report.Store{Kind: c.Store, Latency: news.Latency.Seconds(), Peers: peers, Full: news.Full, Refilling: refilling}
	return news, state, err
}

// report lets go of those who wait for the store's first answer: after status has it, and before the log, which may be slow.
func (p *Pins) report(c *Config, state report.Store, err error) {
	if err != nil {
		state.Error = err.Error()
	}
	wasAway := p.state.Swap(&state).Error != ""
	p.markLoaded()
	switch {
	case err != nil && !wasAway:
		c.Log.Error("pin store is away; keeping pins in memory meanwhile", zap.String("store", state.Kind), zap.Error(err))
	case err == nil && wasAway:
		c.Log.Info("pin store is back", zap.String("store", state.Kind), zap.Duration("latency", time.Duration(state.Latency*float64(time.Second))))
	}
}

// countForPlacement gives each member its number of pins, so that no request has to count them.
func (p *Pins) countForPlacement() {
	own := p.ByMember()
	for _, pool := range p.ring.Pools() {
		counts, fleet := pool.PinsOf(own), pool.PinsOf(p.CountFleet(pool))
		for member, backend := range pool.Backends {
			backend.pins.Store(int64(max(counts[member], fleet[member])))
		}
	}
}
