package main

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func throughput(s settings) error {
	rows := [][]string{{"upstreams", ours.name, header.name}}
	for _, upstreams := range []int{10, 1000} {
		progress.Printf("throughput: %d upstreams", upstreams)
		rates, err := saturateBoth(s, upstreams, ours, header)
		if err != nil {
			return err
		}
		row := []string{fmt.Sprint(upstreams)}
		for _, r := range rates {
			row = append(row, fmt.Sprintf("%.0f (%.0f to %.0f)", median(r), slices.Min(r), slices.Max(r)))
		}
		rows = append(rows, row)
	}
	printTable("Requests a second through a whole Caddy: the median of 9 turns, and their range", rows)
	return nil
}

func saturateBoth(s settings, upstreams int, first, second contender) (rates [2][]float64, err error) {
	farm, err := rig.StartFarm(upstreams, clients, func(int, *http.Request) {})
	if err != nil {
		return rates, err
	}
	defer farm.Kill()
	var proxies [2]*rig.Process
	for i, c := range []contender{first, second} {
		if proxies[i], err = c.start(s.dir, farm.Addresses()); err != nil {
			return rates, err
		}
		defer proxies[i].Stop()
	}
	for turn := range 10 {
		for i, proxy := range proxies {
			rate, err := saturate(proxy.Address, s.length/10)
			if err != nil {
				return rates, err
			}
			// The first turn opens the connections.
			if turn > 0 {
				rates[i] = append(rates[i], rate)
			}
		}
	}
	return rates, nil
}

const clients = 32

func saturate(proxy string, length time.Duration) (rate float64, err error) {
	client, start := rig.NewClient(), time.Now()
	defer client.CloseIdleConnections()
	var running sync.WaitGroup
	var counts [clients]int
	var failures [clients]error
	for i := range clients {
		running.Go(func() {
			for ; failures[i] == nil && time.Since(start) < length; counts[i]++ {
				_, failures[i] = rig.Ask(client, proxy, fmt.Sprintf("%036d", counts[i]*clients+i), 0)
			}
		})
	}
	running.Wait()
	for _, count := range counts {
		rate += float64(count) / time.Since(start).Seconds()
	}
	return rate, cmp.Or(failures[:]...)
}
