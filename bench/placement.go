package main

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

const placedKeys, addressSets = 1_000_000, 5

func placementQuality(settings) error {
	random, keys := rand.New(rand.NewPCG(1, 1)), [2][]string{}
	for i := range placedKeys {
		keys[0], keys[1] = append(keys[0], fmt.Sprintf("%016x", random.Uint64())), append(keys[1], fmt.Sprintf("%016x", i))
	}
	for _, n := range []int{10, 100} {
		rows := [][]string{{"", "busiest over mean", "moved by a join", "moved by a leave", "lookup", "memory"}}
		for _, s := range schemes {
			progress.Printf("placement: %s, %d members", s.name, n)
			a, b := s.measure(n, keys[0]), s.measure(n, keys[1])
			rows = append(rows, []string{
				s.name, fmt.Sprintf("%.3f / %.3f", a.busiest, b.busiest), percent(a.join) + " / " + percent(b.join), percent(a.leave) + " / " + percent(b.leave),
				fmt.Sprintf("%.0f ns", a.lookup), s.memory(n),
			})
		}
		printTable(fmt.Sprintf("Placement on %d members, for random / sequential keys", n), rows)
	}
	printExactFigures()
	return nil
}

type quality struct{ busiest, join, leave, lookup float64 }

// measure returns medians over the address sets.
func (s scheme) measure(n int, keys []string) quality {
	var busiest, join, leave, lookup []float64
	owners := make([]int, len(keys))
	moved := func(place placer) float64 {
		count := 0
		for i, key := range keys {
			if place(key) != owners[i] {
				count++
			}
		}
		return float64(count) / float64(len(keys))
	}
	for set := range addressSets {
		place, counts := s.build(set, n, unchanged), make([]int, n)
		start := time.Now()
		for i, key := range keys {
			owners[i] = place(key)
			counts[owners[i]]++
		}
		lookup = append(lookup, float64(time.Since(start))/float64(len(keys)))
		busiest = append(busiest, float64(slices.Max(counts)*n)/float64(len(keys)))
		join, leave = append(join, moved(s.build(set, n, joined))), append(leave, moved(s.build(set, n, left)))
	}
	return quality{median(busiest), median(join), median(leave), median(lookup)}
}

// memory returns what a placer holds once it is in use. A small ring arranges its points only for its first key.
func (s scheme) memory(n int) string {
	return heldBy(func() placer {
		place := s.build(0, n, unchanged)
		place("0000000000000000")
		return place
	})
}

func heap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// heldBy averages over several copies, so that the runtime's own allocations do not show.
func heldBy[T any](build func() T) string {
	copies, before := make([]T, 16), heap()
	for i := range copies {
		copies[i] = build()
	}
	bytes := max(heap()-before, 0) / float64(len(copies))
	runtime.KeepAlive(copies)
	if bytes >= 1e6 {
		return fmt.Sprintf("%.1f MB", bytes/1e6)
	}
	return fmt.Sprintf("%.1f kB", bytes/1e3)
}

func printExactFigures() {
	rows := [][]string{{"", "measured", "reference"}}
	for i, n := range []int{10, 100} {
		var busiest []float64
		for set := range 101 {
			busiest = append(busiest, float64(n)*slices.Max(newRing(ring.Native(2048), set, unchanged.members(n)).Shares()))
		}
		rows = append(rows, []string{
			fmt.Sprintf("busiest over mean, %d members, median of 101 pools", n), fmt.Sprintf("%.3f", median(busiest)), []string{"at most 1.05", "at most 1.07"}[i],
		})
	}
	thousand := unchanged.members(1000)
	for i, points := range []int{100, 1000} {
		const pools = 10
		variance := 0.0
		for set := range pools {
			for _, share := range newRing(ring.Native(points), set, thousand).Shares() {
				variance += (1000*share - 1) * (1000*share - 1) / 1000 / pools
			}
		}
		rows = append(rows, []string{
			fmt.Sprintf("relative standard deviation, %d points, 10 pools of 1,000", points), fmt.Sprintf("%.4f", math.Sqrt(variance)),
			[]string{"0.0997", "0.0316"}[i] + " in arXiv 1406.2294",
		})
	}
	var builds []float64
	held := heldBy(func() *ring.Ring {
		start := time.Now()
		defer func() { builds = append(builds, float64(time.Since(start))) }()
		return newRing(ring.Native(2048), 0, thousand)
	})
	printTable("The native layout, from exact shares", append(rows,
		[]string{"building 1,000 members, median of 16", duration(time.Duration(median(builds))), "about 100 ms"},
		[]string{"holding 1,000 members", held, "at most 20 MB"}))
}
