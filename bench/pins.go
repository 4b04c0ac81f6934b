package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin/filestore"
)

const million = 1_000_000

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc) / 1e6
}

var pinMembers = []pin.Member{pin.Named("10.0.0.1:8080"), pin.Named("10.0.0.2:8080"), pin.Named("10.0.0.3:8080")}

// visit is what one request does to a table. It reports whether the key had a pin.
func visit(table *pin.Table, key int) bool {
	digest := pin.DigestOf("", strconv.Itoa(key))
	var use pin.Use
	home, _ := table.Find(digest)
	found := home != pin.Member{}
	if found {
		use, _ = table.Open(digest)
	} else {
		use, _ = table.Swap(pin.Record{Digest: digest, Member: pinMembers[key%len(pinMembers)]})
	}
	use.Release()
	return found
}

// waitsDuring times a request every 50 µs or so while work runs.
func waitsDuring(table *pin.Table, work func()) string {
	var done atomic.Bool
	go func() {
		work()
		done.Store(true)
	}()
	var waits []time.Duration
	for key := 0; key == 0 || !done.Load(); key++ {
		start := time.Now()
		visit(table, key%1000)
		for waits = append(waits, time.Since(start)); time.Since(start) < 50*time.Microsecond; {
			runtime.Gosched()
		}
	}
	slices.Sort(waits)
	return fmt.Sprintf("%v, %v", waits[len(waits)*99/100].Round(time.Microsecond), slices.Max(waits).Round(100*time.Microsecond))
}

func pinCost(s settings) error {
	o, folder, own := pin.Limits{Idle: time.Hour, Max: million, Saved: true}, filepath.Join(s.dir, "pins"), pin.Local{Running: true}
	empty, table := liveHeap(), pin.NewTable(o)
	for key := range million {
		visit(table, key)
	}
	store := filestore.Open(table, "bench", folder)
	var saved error
	saving := waitsDuring(table, func() { _, saved = store.Sync(own) })
	held := liveHeap() - empty
	file, err := os.Stat(filepath.Join(folder, "bench.pins"))
	if err := errors.Join(saved, err, store.Close(own)); err != nil {
		return err
	}

	table = pin.NewTable(o)
	store = filestore.Open(table, "bench", folder)
	start := time.Now()
	_, err = store.Sync(own)
	loading := time.Since(start)
	if err := errors.Join(err, store.Close(own)); err != nil {
		return err
	}
	const users = million / 2
	o.Saved = false
	table.Configure(o)
	for key := range users {
		if !visit(table, key) {
			return fmt.Errorf("key %d was not loaded", key)
		}
	}
	for key := range 10 * million {
		visit(table, million+key)
	}
	flooded, lost := liveHeap()-empty, 0
	for key := range users {
		if !visit(table, key) {
			lost++
		}
	}
	o.Idle = time.Millisecond
	table.Configure(o)
	expiring := waitsDuring(table, table.Sweep)

	rates, err := saturateBoth(s, 10, pinned, ours)
	if err != nil {
		return err
	}
	printTable("Pins", [][]string{
		{"", "measured"},
		{"A million pins: heap; file; time to load", fmt.Sprintf("%.0f MB; %d MB; %s", held, file.Size()/1e6, duration(loading))},
		{"After ten million one-off keys: heap; users lost of 500,000 who had come back", fmt.Sprintf("%.0f MB; %d", flooded, lost)},
		{"A request's wait while a million are saved: p99, longest", saving},
		{"The same while a million expire at once", expiring},
		{"Requests a second with pin, over those without", percent(median(rates[0]) / median(rates[1]))},
	})
	return nil
}
