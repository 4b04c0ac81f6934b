package main

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// storeMeter reads a server's own statistics.
type storeMeter struct {
	rig.Redis
	err error
}

func (m *storeMeter) read(field string) float64 {
	info, err := m.Do("INFO", "everything").ToString()
	m.err = errors.Join(m.err, err)
	match := regexp.MustCompile(field + `([\d.]+)`).FindStringSubmatch(info)
	if match == nil {
		return 0
	}
	value, _ := strconv.ParseFloat(match[1], 64)
	return value
}

type storeUse struct{ trips, writes, cpu, bytes float64 }

// now leaves heartbeats, which each run three HINCRBYs, out of the round trips.
func (m *storeMeter) now() storeUse {
	return storeUse{
		m.read("cmdstat_evalsha:calls=") - m.read("cmdstat_hincrby:calls=")/3,
		// Every call has one SET of its own, which finds out whether the server is full.
		m.read("cmdstat_set:calls=") - m.read("cmdstat_evalsha:calls="),
		m.read("used_cpu_user:") + m.read("used_cpu_sys:"), m.read("used_memory:"),
	}
}

func (m *storeMeter) during(work func()) storeUse {
	before := m.now()
	work()
	after := m.now()
	return storeUse{after.trips - before.trips, after.writes - before.writes, after.cpu - before.cpu, after.bytes - before.bytes}
}

func storeCost(s settings) error {
	if _, err := rig.Find("redis-server"); err != nil {
		fmt.Printf("\nLeft out: the store, because %v\n", err)
		return nil
	}
	server := rig.Redis{Program: "redis-server", Address: rig.FreeAddress(), Dir: s.dir}
	if err := server.Start(`save ""`); err != nil {
		return err
	}
	defer server.Stop()
	address := server.Address
	farm, err := rig.StartFarm(10, clients, func(int, *http.Request) {})
	if err != nil {
		return err
	}
	defer farm.Kill()
	meter, client := &storeMeter{Redis: server}, rig.NewClient()
	start := func(idle string) (*rig.Caddy, error) {
		return startCaddy(s, fmt.Sprintf("reverse_proxy %s {\n%s\n}", strings.Join(farm.Addresses(), " "),
			ours.policyLine(fmt.Sprintf("name idle%s\npin %[1]s {\nstore redis redis://%s\n}", idle, address))))
	}
	ask := func(caddy *rig.Caddy, key int) {
		if meter.err == nil {
			_, meter.err = rig.Ask(client, caddy.Site, strconv.Itoa(key), 0)
		}
	}

	const keys = 20_000
	caddy, err := start("30m")
	if err != nil {
		return err
	}
	pass := func() {
		for key := range keys {
			ask(caddy, key)
		}
		time.Sleep(time.Second)
	}
	ask(caddy, -1)
	first, second, third := meter.during(pass), meter.during(pass), meter.during(pass)
	idle := meter.during(func() { time.Sleep(s.length) })
	caddy.Stop()
	rows := [][]string{
		{"", "measured"},
		{"A new key: round trips; the server's CPU; its memory", fmt.Sprintf("%.2f; %.0f µs; %.0f bytes", first.trips/keys, 1e6*first.cpu/keys, first.bytes/keys)},
		{"A key's second request: round trips, all in the background; the server's CPU", fmt.Sprintf("%.3f; %.0f µs", second.trips/keys, 1e6*second.cpu/keys)},
		{"A known key after that: round trips", fmt.Sprintf("%.3f", third.trips/keys)},
		{"One Caddy's heartbeats, with 10 members: share of the server's core", percent(idle.cpu / s.length.Seconds())},
	}

	if caddy, err = start("16s"); err != nil {
		return err
	}
	defer caddy.Stop()
	for _, c := range []struct {
		keys int
		gap  time.Duration
	}{{100, 5 * time.Millisecond}, {100, 0}, {1000, 0}} {
		requests := 0
		use := meter.during(func() {
			for begun := time.Now(); time.Since(begun) < s.length; requests++ {
				ask(caddy, requests%c.keys)
				time.Sleep(c.gap)
			}
		})
		rows = append(rows, []string{
			fmt.Sprintf("Pins written a second, with idle 16s: %d keys, %.0f requests a second", c.keys, float64(requests)/s.length.Seconds()),
			fmt.Sprintf("%.0f", use.writes/s.length.Seconds()),
		})
	}
	printTable("A shared store", rows)
	return meter.err
}
