package main

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/rig"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/rig/selection"
)

func selectCost(settings) error {
	for _, keys := range []string{"UUID", "short"} {
		rows := [][]string{{"upstreams", "3", "10", "100", "1,000"}, {"Caddy header"}}
		cases := slices.DeleteFunc(selection.Cases(), func(c selection.Case) bool { return c.Keys() != keys })
		for sizes := range slices.Chunk(cases, len(rows[0])-1) {
			progress.Printf("select: %s, %s keys", sizes[0].Variant(), keys)
			row := []string{sizes[0].Variant()}
			for _, c := range sizes {
				ring, caddys, err := timeBoth(c)
				if err != nil {
					return fmt.Errorf("%s: %w", c, err)
				}
				if row = append(row, fmt.Sprintf("%.0f, %.1f×", ring, caddys/ring)); len(rows) == 2 {
					rows[1] = append(rows[1], fmt.Sprintf("%.0f", caddys))
				}
			}
			rows = append(rows, row)
		}
		printTable("Select with "+keys+" keys: nanoseconds, and how many times as fast as Caddy's header policy in the same case", rows)
	}
	return nil
}

// timeBoth takes turns, so that a change in the machine's speed meets both alike.
func timeBoth(c selection.Case) (ring, caddys float64, err error) {
	var subjects [2]*selection.Subject
	for i, policy := range []string{"consistent_ring", "header"} {
		c.Policy = policy
		if subjects[i], err = c.Provision(); err != nil {
			return 0, 0, err
		}
		defer subjects[i].Close()
		subjects[i].Time(1)
	}
	var costs [2][]float64
	for range 60 {
		costs[0] = append(costs[0], subjects[0].Time(60)...)
		costs[1] = append(costs[1], subjects[1].Time(min(max(600/c.Upstreams, 2), 60))...)
	}
	return selection.Mean(costs[0]), selection.Mean(costs[1]), nil
}

func throughput(s settings) error {
	rows := [][]string{{"upstreams", ours.name, header.name}}
	for _, upstreams := range []int{10, 1000} {
		progress.Printf("throughput: %d upstreams", upstreams)
		rates, err := saturateBoth(s, upstreams)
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

func saturateBoth(s settings, upstreams int) (rates [2][]float64, err error) {
	farm, err := rig.StartFarm(upstreams, clients, func(int, *http.Request) {})
	if err != nil {
		return rates, err
	}
	defer farm.Kill()
	var proxies [2]*rig.Process
	for i, c := range []contender{ours, header} {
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
