package cluster

import (
	"maps"
	"os"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// keeper looks after a ring's pins and talks to their store, on a goroutine of its own, so that I/O holds up nothing else.
type keeper struct {
	*pin.Table
	// revision says which store to use, and running is set once that is a running config's.
	revision atomic.Pointer[Revision]
	running  atomic.Bool
	state    atomic.Pointer[report.Store]

	isLoaded                 atomic.Bool
	loaded, woken, stop, end chan struct{}
}

// newKeeper needs mu. Without withStore, the pins stay in memory and nothing runs.
func (c *Cluster) newKeeper(r *Revision, withStore bool) *keeper {
	k := &keeper{
		Table:  pin.NewTable(*r.Pin),
		loaded: make(chan struct{}), woken: make(chan struct{}, 1), stop: make(chan struct{}), end: make(chan struct{}),
	}
	k.revision.Store(r)
	if k.state.Store(&report.Store{Kind: r.Pin.Store}); withStore {
		go c.keep(k)
	} else {
		k.isLoaded.Store(true)
		close(k.end)
	}
	return k
}

// keepFor gives the keeper a running revision, or stops it and waits for its last save if that has no pins.
func (c *Cluster) keepFor(r *Revision) {
	c.mu.Lock()
	k := c.keeper
	if r.Pin == nil {
		c.keeper, c.fleet = nil, fleet{}
		c.judgeFleet(time.Now())
	}
	c.mu.Unlock()
	switch {
	case k == nil:
	case r.Pin == nil:
		close(k.stop)
		<-k.end
	default:
		k.Configure(*r.Pin)
		k.revision.Store(r)
		k.running.Store(true)
		k.wake()
	}
}

func (k *keeper) awaitLoad() {
	if !k.isLoaded.Load() {
		<-k.loaded
	}
}

func (k *keeper) wake() {
	select {
	case k.woken <- struct{}{}:
	default:
	}
}

func (c *Cluster) keep(k *keeper) {
	defer close(k.end)
	ticker := time.NewTicker(balance.Round)
	defer ticker.Stop()
	var store pin.Store
	var opened [4]string
	closeStore := func(r *Revision) {
		if own, _ := c.local(k); store != nil {
			if err := store.Close(own); err != nil {
				r.log.Warn("pin store could not save the last changes", zap.Error(err))
			}
		}
	}
	for {
		r := k.revision.Load()
		if wanted := [...]string{r.Name, r.Pin.Store, r.Pin.Folder, r.Pin.URL}; wanted != opened {
			closeStore(r)
			store, opened = pin.Open(k.Table, r.Name, *r.Pin), wanted
			k.state.Store(&report.Store{Kind: r.Pin.Store})
			c.mu.Lock()
			for address := range c.activeDrains() {
				c.edit(address)
			}
			c.fleet = fleet{}
			c.mu.Unlock()
		}
		tell := c.exchange(k, r, store)
		if !k.isLoaded.Swap(true) {
			close(k.loaded)
		}
		tell()
		k.Sweep()
		select {
		case <-ticker.C:
		case <-k.woken:
		case <-k.stop:
			closeStore(r)
			return
		}
	}
}

// exchange does one round with the store, which is nil for "memory". It returns what to log, since requests may be waiting for it.
func (c *Cluster) exchange(k *keeper, r *Revision, store pin.Store) (tell func()) {
	own, lastEdit := c.local(k)
	news, state := pin.News{Drains: own.Drains}, report.Store{Kind: r.Pin.Store}
	var err error
	if store != nil {
		news, err = store.Sync(own)
		if state.Latency = store.Latency().Seconds(); err != nil {
			state.Error = err.Error()
		}
	}
	c.mu.Lock()
	cleared := c.mirrorDrains(news.Drains, lastEdit)
	now := time.Now()
	c.fleet.hear(news.Peers, err == nil, now)
	c.judgeFleet(now)
	for _, peer := range c.fleet.peers {
		state.Peers = append(state.Peers, peer.Name)
	}
	c.mu.Unlock()
	if len(cleared) > 0 && r.Pin.Store == "redis" {
		k.EndAll(cleared)
	}
	wasAway := k.state.Swap(&state).Error != ""
	return func() {
		if news.Damage != nil {
			r.log.Warn("pin file was damaged", zap.Error(news.Damage))
		}
		if err != nil && !wasAway {
			r.log.Error("pin store is away; keeping pins in memory meanwhile", zap.String("store", state.Kind), zap.Error(err))
		} else if err == nil && wasAway {
			r.log.Info("pin store is back", zap.String("store", state.Kind), zap.Duration("latency", store.Latency()))
		}
	}
}

// processName tells the Caddys of a fleet apart in status.
var processName = func() string {
	host, _ := os.Hostname()
	return host + "/" + strconv.Itoa(os.Getpid())
}()

// local returns what the store is to be told, and the number of the last edit in it.
func (c *Cluster) local(k *keeper) (own pin.Local, lastEdit int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	own = pin.Local{Running: k.running.Load(), Drains: c.activeDrains(), Edited: slices.Collect(maps.Keys(c.edits))}
	if k.revision.Load().Pin.Store == "redis" {
		own.Peer = c.presence(time.Now())
	}
	return own, c.lastEdit
}

// mirrorDrains takes over a store's drains, but for those edited here after lastEdit.
// It returns the names of the members whose pins are newly to be dropped. The caller holds mu.
func (c *Cluster) mirrorDrains(stored map[string]pin.Drain, lastEdit int) (cleared []string) {
	if stored == nil {
		return nil
	}
	maps.DeleteFunc(c.edits, func(_ string, edit int) bool { return edit <= lastEdit })
	before := len(c.drains)
	maps.DeleteFunc(c.drains, func(address string, d *drain) bool {
		_, kept := stored[address]
		return !kept && !d.ended && c.edits[address] == 0
	})
	changed := len(c.drains) != before
	for address, theirs := range stored {
		if c.edits[address] != 0 {
			continue
		}
		if !c.isDrained(address) {
			c.drains[address], changed = &drain{}, true
		}
		if theirs.Cleared > c.drains[address].Cleared {
			cleared = append(cleared, theirs.Names...)
		}
		c.drains[address].Drain = theirs
	}
	if changed {
		c.applyDrains()
	}
	return cleared
}
