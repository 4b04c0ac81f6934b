package keeper

import (
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

func fileConfig(folder string) Config {
	c := Config{Ring: "sessions", Log: zap.NewNop(), Running: true}
	c.Options = Options{Idle: time.Hour, Max: 1000, StoreOptions: StoreOptions{Store: "file", Folder: folder}}
	return c
}

func runWith(t *testing.T, c Config) *Keeper {
	k := New(loneRing{}, c)
	k.Run()
	t.Cleanup(func() {
		select {
		case <-k.stop:
		default:
			k.Stop()()
		}
	})
	k.AwaitLoad()
	synctest.Wait()
	return k
}

func login(n int) pin.Record {
	return pin.Record{Digest: pin.DigestOf("", strconv.Itoa(n)), Member: pin.Named("a:1"), From: pin.AnyMember, Flags: pin.Learned}
}

func logIn(k *Keeper, n int) {
	use, _ := k.SwapEverywhere(login(n), 0)
	use.Release()
}

func exists(path ...string) bool {
	_, err := os.Stat(filepath.Join(path...))
	return err == nil
}

func TestARingHasAFileOnlyWhileItHasPins(t *testing.T) {
	for _, store := range []string{"file", "memory"} {
		bubble.Test(t, func(t *testing.T) {
			c := fileConfig(filepath.Join(t.TempDir(), "pins"))
			c.Store = store
			k := runWith(t, c)
			if exists(c.Folder) {
				t.Fatalf("%s: a ring with no pin has a folder", store)
			}
			for n := range 2 {
				use, _ := k.Swap(login(n))
				use.Release()
				time.Sleep(2 * calmRounds)
				if exists(c.Folder, "sessions.pins") != (store == "file") {
					t.Fatalf("%s: the pin is not kept", store)
				}
				time.Sleep(c.Idle + 2*time.Minute)
				if exists(c.Folder, "sessions.pins") || k.State().Error != "" {
					t.Fatalf("%s: it has not gone quiet, with %+v", store, k.State())
				}
			}
		})
	}
}

func TestAnIdleProcessSeesWhatAnotherWritesLaterAndTakesOver(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		c := fileConfig(filepath.Join(t.TempDir(), "pins"))
		first, second := runWith(t, c), runWith(t, c)
		time.Sleep(time.Hour)
		logIn(first, 0)
		time.Sleep(2 * calmRounds)
		if second.Size() != 1 {
			t.Fatal("the second process has not seen the pin")
		}
		first.Stop()()
		time.Sleep(time.Second)
		logIn(second, 1)
		second.Stop()()
		if size := runWith(t, c).Size(); size != 2 {
			t.Errorf("the file has %d pins", size)
		}
	})
}

func TestAnUpgradeLosesNoPinWhicheverProcessHasTheLock(t *testing.T) {
	for leaving := range 2 {
		bubble.Test(t, func(t *testing.T) {
			c := fileConfig(t.TempDir())
			both := []*Keeper{runWith(t, c), runWith(t, c)}
			logIn(both[0], 0)
			logIn(both[1], 1)
			both[leaving].Stop()()
			time.Sleep(2 * calmRounds)
			staying, later := both[1-leaving].Size(), runWith(t, c).Size()
			if staying != 2 || later != 2 || exists(c.Folder, "sessions.pins.handover") {
				t.Errorf("process %d has left: the other has %d pins, and the file %d", leaving, staying, later)
			}
		})
	}
}

func TestAStopSavesAPinThatNoRoundHasSeen(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		c := fileConfig(t.TempDir())
		k := runWith(t, c)
		k.Swap(login(0))
		k.Stop()()
		if runWith(t, c).Size() != 1 {
			t.Error("the pin is lost")
		}
	})
}

func TestALearnedIDIsInTheFileBeforeItsResponseGoesOn(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		c, start := fileConfig(t.TempDir()), time.Now()
		k := runWith(t, c)
		for _, total := range []int{100, 200} {
			var requests sync.WaitGroup
			for n := range 100 {
				requests.Go(func() { logIn(k, total+n) })
			}
			requests.Wait()
			if size := runWith(t, c).Size(); size != int64(total) || time.Since(start) > 0 {
				t.Errorf("the file has %d of %d pins after %v", size, total, time.Since(start))
			}
		}
	})
}

// hangingFile is no shared store.
type hangingFile struct{ pin.Store }

func TestAVolumeThatHangsHoldsLoginsUpOnlyAtFirst(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		store := new(sharedStore)
		k := New(loneRing{}, fileConfig(""))
		k.open = func(*Config, *pin.Table) pin.Store { return hangingFile{store} }
		k.Run()
		synctest.Wait()
		store.hung.Store(true)
		start := time.Now()
		for n := range 100 {
			logIn(k, n)
		}
		if waited := time.Since(start); waited != 2*saveLimit {
			t.Errorf("100 logins waited %v", waited)
		}
		store.hung.Store(false)
		k.Stop()()
	})
}
