package main

import (
	"container/list"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const (
	cachesBefore, cachesAfter = 8, 10
	cacheEntries, cacheKeys   = 500, 10_000
	cacheRate                 = 800
	hitTime, originTime       = 10 * time.Millisecond, 50 * time.Millisecond
	warmingRequests           = 20_000
)

type lru struct {
	order   list.List
	entries map[string]*list.Element
}

// use reports whether the key was there, and leaves it as the most recent.
func (c *lru) use(key string) (hit bool) {
	if entry, found := c.entries[key]; found {
		c.order.MoveToFront(entry)
		return true
	}
	c.entries[key] = c.order.PushFront(key)
	if c.order.Len() > cacheEntries {
		delete(c.entries, c.order.Remove(c.order.Back()).(string))
	}
	return false
}

// tier is the caches behind one proxy.
type tier struct {
	mu        sync.Mutex
	caches    [cachesAfter]lru
	addresses []string
	fetches   []time.Time
}

// serve takes no time for a request that asks for none, which is how the caches are warmed.
func (t *tier) serve(backend int, r *http.Request) {
	key := r.Header.Get("X-Key")
	if key == "" {
		return
	}
	work, _ := time.ParseDuration(r.Header.Get("X-Work"))
	t.mu.Lock()
	hit := t.caches[backend].use(key)
	// That cache fetches from the origin if it lacks the key too.
	if previous := slices.Index(t.addresses, r.Header.Get("X-Previous")); !hit && previous >= 0 {
		hit, work = t.caches[previous].use(key), 2*work
	}
	if !hit && work > 0 {
		t.fetches, work = append(t.fetches, time.Now()), work+originTime
	}
	t.mu.Unlock()
	time.Sleep(work)
}

// takeFetches returns how many there were since the last call, and the most within a second.
func (t *tier) takeFetches() (total, peak int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	first := 0
	for last, at := range t.fetches {
		for at.Sub(t.fetches[first]) >= time.Second {
			first++
		}
		peak = max(peak, last-first+1)
	}
	total, t.fetches = len(t.fetches), nil
	return total, peak
}

func cacheTier(s settings) error {
	ramped := func(c contender, option string) contender {
		c.name, c.slowStart = c.name+", "+option, fmt.Sprint((s.length/2).Milliseconds(), "ms")
		return c
	}
	filling := ours
	filling.name, filling.fills = ours.name+", filled from the previous owner", true
	rows := [][]string{{"", "steady", "8 grow to 10", "one fails", "failed requests"}}
	for _, c := range installed(filling, ours, ramped(ours, "slow_start"), header, haproxy, nginx) {
		progress.Printf("cache: %s", c.name)
		c.checked = true
		row, err := runCacheTier(s, c)
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		rows = append(rows, row)
	}
	printTable("A cache tier: origin fetches (the most in one second), and p99", rows)
	return nil
}

func runCacheTier(s settings, c contender) (row []string, err error) {
	t := new(tier)
	for i := range t.caches {
		t.caches[i].entries = map[string]*list.Element{}
	}
	farm, err := rig.StartFarm(cachesAfter, 10, t.serve)
	if err != nil {
		return nil, err
	}
	defer farm.Kill()
	t.addresses = farm.Addresses()
	farm[cachesBefore:].Kill()
	proxy, err := c.start(s.dir, farm.Addresses())
	if err != nil {
		return nil, err
	}
	defer proxy.Stop()
	// The first health checks find the caches that are not there yet.
	time.Sleep(time.Second)

	random := rand.New(rand.NewPCG(1, 1))
	load := cacheLoad{rig.NewClient(), proxy.Address, random, rand.NewZipf(random, 1.05, 1, cacheKeys-1)}
	defer load.client.CloseIdleConnections()
	for range warmingRequests {
		if _, err := rig.Ask(load.client, load.proxy, load.key(), 0); err != nil {
			return nil, err
		}
	}
	row, failures := []string{c.name}, 0
	phase := func() {
		p99, failed := load.run(s.length)
		total, peak := t.takeFetches()
		row, failures = append(row, fmt.Sprintf("%d (%d), %s", total, peak, duration(p99))), failures+failed
	}
	phase()
	for _, added := range farm[cachesBefore:] {
		if err := added.Start(); err != nil {
			return nil, err
		}
	}
	phase()
	farm[0].Kill()
	phase()
	return append(row, strconv.Itoa(failures)), nil
}

type cacheLoad struct {
	client *http.Client
	proxy  string
	random *rand.Rand
	zipf   *rand.Zipf
}

func (l cacheLoad) key() string { return "/item/" + strconv.FormatUint(l.zipf.Uint64(), 10) }

func (l cacheLoad) run(length time.Duration) (p99 time.Duration, failed int) {
	var requests sync.WaitGroup
	var mu sync.Mutex
	var latencies []time.Duration
	start := time.Now()
	for at := time.Duration(0); at < length; at += time.Duration(l.random.ExpFloat64() / cacheRate * float64(time.Second)) {
		due, key := start.Add(at), l.key()
		time.Sleep(time.Until(due))
		requests.Go(func() {
			_, err := rig.Ask(l.client, l.proxy, key, hitTime)
			mu.Lock()
			defer mu.Unlock()
			if latencies = append(latencies, time.Since(due)); err != nil {
				failed++
			}
		})
	}
	requests.Wait()
	slices.Sort(latencies)
	return latencies[len(latencies)*99/100], failed
}
