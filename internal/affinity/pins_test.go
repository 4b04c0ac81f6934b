package affinity

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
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

func (s *site) share(store *sharedStore) {
	s.pins.open = func(StoreOptions, *pin.Table, string) pin.Store { return store }
	s.pins.Run()
	s.t.Cleanup(func() { s.pins.Stop()() })
}

func TestAnUnknownKeyWaitsForTheStoreFromTheStartOfItsOutage(t *testing.T) {
	withSite(t, Options{Hold: hold}, func(t *testing.T, s *site) {
		home, keys := s.users(1)
		store := new(sharedStore)
		s.share(store)
		s.pins.AwaitLoad()
		s.want(keys[0], home, true, 0)
		time.AfterFunc(3*time.Second, func() { store.complete.Store(true) })
		s.want("elsewhere", s.servers["b:1"], true, 3*time.Second)

		store.complete.Store(false)
		for i, wait := range []time.Duration{hold, 0} {
			if start := time.Now(); s.send(fmt.Sprint("new-", i)) == "" || time.Since(start) != wait {
				t.Errorf("a new key waited %v, want %v", time.Since(start), wait)
			}
		}
	})
}

func TestAStoreThatHangsHoldsRequestsUpOnlySoLong(t *testing.T) {
	withSite(t, Options{}, func(t *testing.T, s *site) {
		store, start := new(sharedStore), time.Now()
		store.hung.Store(true)
		s.share(store)
		if s.pins.AwaitLoad(); time.Since(start) != 5*time.Second {
			t.Errorf("requests waited %v", time.Since(start))
		}
		store.hung.Store(false)
	})
}

func TestStatusHasTheStoresFirstAnswerOnceRequestsGoOnEvenIfTheLogIsSlow(t *testing.T) {
	withSite(t, Options{}, func(t *testing.T, s *site) {
		slowly := zap.Hooks(func(zapcore.Entry) error {
			time.Sleep(time.Second)
			return nil
		})
		s.pins.Configure(Config{Options: s.options, Log: zaptest.NewLogger(t).WithOptions(slowly)})
		start := time.Now()
		s.share(&sharedStore{news: pin.News{Lost: true}, err: errors.New("refused")})
		if s.pins.AwaitLoad(); s.pins.State().Error != "refused" || time.Since(start) > 0 {
			t.Errorf("after %v the store is %+v", time.Since(start), s.pins.State())
		}
	})
}
