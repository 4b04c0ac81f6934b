package keeper

import (
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/filestore"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// Rounds are brisk while other processes or "place fewest" depend on them.
const (
	briskRounds = 200 * time.Millisecond
	calmRounds  = time.Second
)

// opened is the store that the keeper uses.
type opened struct {
	// current is nil for "memory".
	current pin.Store
	// under is the config of the last round.
	under *Config
	// inherited is set if the pins were live before the store was opened.
	inherited bool
	// overdue lets requests go on if the store's first answer takes too long.
	overdue *time.Timer
}

// start opens the store and does the first round.
func (k *Keeper) start() {
	c := k.config.Load()
	k.overdue = time.AfterFunc(c.loadLimit(), func() {
		if c.Store == "file" {
			err := fmt.Errorf("%s has not been read after %s; check its volume", c.Folder, c.loadLimit())
			k.report(c, report.Store{Kind: c.Store}, err)
		}
		k.markLoaded()
	})
	k.openStore(c)
	k.round()
	k.tidy()
}

// keep does rounds until the keeper is stopped.
func (k *Keeper) keep() {
	k.start()
	upkeep := time.NewTimer(k.interval())
	defer upkeep.Stop()
	for {
		select {
		case <-upkeep.C:
			k.tidy()
			upkeep.Reset(k.interval())
		case <-k.woken:
		case <-k.stop:
			last := k.config.Load()
			// Otherwise the store that the config names now has yet to get the pins.
			if last.sameStore(k.under) {
				k.follow(last)
				k.closeStore(last, k.superseded.Load())
				close(k.end)
				return
			}
		}
		k.round()
	}
}

func (k *Keeper) interval() time.Duration {
	if k.Shared() != nil || k.under.Fewest || k.State().Error != "" {
		return briskRounds
	}
	return calmRounds
}

func (k *Keeper) tidy() {
	k.Sweep()
	if k.under.Fewest {
		k.ring.CountPins(k)
	}
}

// round exchanges changes with the store.
func (k *Keeper) round() {
	if awaited := k.nextSave.Swap(nil); awaited != nil {
		defer close(awaited.done)
	}
	c := k.config.Load()
	if !c.sameStore(k.under) {
		k.closeStore(k.under, true)
		k.openStore(c)
		k.inherited = true
	}
	k.follow(c)
	news, state, err := k.exchange()
	k.overdue.Stop()
	k.report(c, state, err)
	if news.Damage != nil {
		c.Log.Warn("pin file was damaged", zap.Error(news.Damage))
	}
	if news.Lost {
		c.Log.Warn("pin store has lost data; refilling it", zap.String("store", c.Store))
	}
	if news.Idle {
		k.inherited = false
	}
}

// follow goes on with the open store under a later config.
func (k *Keeper) follow(c *Config) {
	k.under = c
	if file, is := k.current.(*filestore.Store); is {
		file.Regroup(c.Group)
	}
}

func (k *Keeper) openStore(c *Config) {
	k.current = k.open(c, k.Table)
	k.under = c
	shared, _ := k.current.(pin.Shared)
	k.share(shared)
	k.state.Store(&report.Store{Kind: c.Store})
	k.ring.Hear(pin.News{}, 0, true)
}

func (k *Keeper) local(c *Config) (own pin.Local, lastEdit int) {
	own, lastEdit = k.ring.Local(k.Shared() != nil)
	own.Running, own.Inherited = c.Running, k.inherited
	return own, lastEdit
}

func (k *Keeper) closeStore(c *Config, superseded bool) {
	own, _ := k.local(c)
	own.Superseded = superseded && c.Running
	k.share(nil)
	if k.current == nil {
		return
	}
	if err := k.current.Close(own); err != nil {
		c.Log.Warn("pin store could not save the last changes", zap.Error(err))
	}
}

func (k *Keeper) exchange() (news pin.News, state report.Store, err error) {
	c := k.under
	own, lastEdit := k.local(c)
	if k.current == nil {
		news = pin.News{Drains: own.Drains, Idle: k.Size() == 0}
	} else {
		news, err = k.current.Sync(own)
	}
	cleared, peers := k.ring.Hear(news, lastEdit, err == nil)
	k.EndByDrain(cleared)
	refilling := !k.checkComplete() && err == nil
	state = report.Store{Kind: c.Store, Latency: news.Latency.Seconds(), Peers: peers, Full: news.Full, Refilling: refilling}
	state.Evicted, state.Warning = news.Evicted, news.Warning
	return news, state, err
}

// EndByDrain ends the pins of the members with some names.
func (k *Keeper) EndByDrain(names []string) {
	if len(names) == 0 {
		return
	}
	if ended := k.EndAll(names); ended > 0 {
		k.config.Load().Log.Info("pins ended by a drain", zap.Strings("upstreams", names), zap.Int("pins", ended))
	}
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
