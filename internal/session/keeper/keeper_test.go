package keeper

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

// sharedStore has one pin, on b:1, once it is complete.
type sharedStore struct {
	pin.Shared
	complete, hung atomic.Bool
	news           pin.News
	err            error
}

func (s *sharedStore) Complete() bool      { return s.complete.Load() }
func (*sharedStore) Close(pin.Local) error { return nil }

func (s *sharedStore) Sync(pin.Local) (pin.News, error) {
	for s.hung.Load() {
		time.Sleep(time.Second)
	}
	return s.news, s.err
}

func (s *sharedStore) Swap(_ context.Context, r pin.Record) (pin.Record, bool, error) {
	if !s.complete.Load() {
		return r, false, errors.New("away")
	}
	return pin.Record{Digest: r.Digest, Member: pin.Named("b:1")}, false, nil
}

const hold = 10 * time.Second

type loneRing struct{}

func (loneRing) Local(bool) (pin.Local, int)                   { return pin.Local{}, 0 }
func (loneRing) Hear(pin.News, int, bool) ([]string, []string) { return nil, nil }
func (loneRing) CountPins(*Keeper)                             {}

func run(t *testing.T, store *sharedStore, log *zap.Logger) *Keeper {
	k := New(loneRing{}, Config{Options: Options{Idle: time.Hour, Max: 100}, Log: log})
	k.open = func(*Config, *pin.Table) pin.Store { return store }
	k.Run()
	t.Cleanup(func() { k.Stop()() })
	k.AwaitLoad()
	return k
}

func TestAnUnknownKeyWaitsForTheStoreFromTheStartOfItsOutage(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		store, start := new(sharedStore), time.Now()
		k := run(t, store, zap.NewNop())
		time.Sleep(2 * time.Second)
		until, back := k.AwaitStore(hold, time.Now())
		if until.Sub(start) != hold {
			t.Errorf("the wait ends after %v", until.Sub(start))
		}
		store.complete.Store(true)
		<-back
		if stored, _, err := k.Ask(pin.Record{}, hold); err != nil || stored.Member != pin.Named("b:1") {
			t.Errorf("the store gave %+v, %v", stored, err)
		}

		store.complete.Store(false)
		time.Sleep(hold + time.Second)
		if until, _ := k.AwaitStore(hold, time.Now()); !until.IsZero() {
			t.Error("a key waits though the outage has lasted hold")
		}
	})
}

func TestAStoreThatHangsHoldsRequestsUpOnlySoLong(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		store, start := new(sharedStore), time.Now()
		store.hung.Store(true)
		run(t, store, zap.NewNop())
		if time.Since(start) != 5*time.Second {
			t.Errorf("requests waited %v", time.Since(start))
		}
		store.hung.Store(false)
	})
}

func TestStatusHasTheStoresFirstAnswerOnceRequestsGoOnEvenIfTheLogIsSlow(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		slowly := zap.Hooks(func(zapcore.Entry) error {
			time.Sleep(time.Second)
			return nil
		})
		start := time.Now()
		k := run(t, &sharedStore{news: pin.News{Lost: true}, err: errors.New("refused")}, zaptest.NewLogger(t).WithOptions(slowly))
		if k.State().Error != "refused" || time.Since(start) > 0 {
			t.Errorf("after %v the store is %+v", time.Since(start), k.State())
		}
	})
}
