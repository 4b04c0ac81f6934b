package main

import (
	"fmt"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/workload"
)

// result has one contender's scores, in the order of workload.Kinds.
type result struct {
	name   string
	scores []*workload.Score
}

func kindHeadings(first ...string) []string {
	for _, kind := range workload.Kinds {
		first = append(first, string(kind))
	}
	return first
}

func stickiness(s settings) error {
	var results []result
	rows := [][]string{kindHeadings("")}
	for _, c := range installed(ours, header, haproxy, nginx) {
		r, row := result{name: c.name}, []string{c.name}
		for _, kind := range workload.Kinds {
			progress.Printf("stickiness: %s, %s", c.name, kind)
			score, err := play(s, c, workload.Standard(kind))
			if err != nil {
				return fmt.Errorf("%s, %s: %w", c.name, kind, err)
			}
			r.scores, row = append(r.scores, score), append(row, percent(score.OffOwner())+", "+duration(score.P99()))
		}
		results, rows = append(results, r), append(rows, row)
	}
	printTable("Ordinary requests off their owner, and p99 of all requests", rows)
	if s.chart == "" {
		return nil
	}
	return drawChart(s.chart, results)
}

func play(s settings, c contender, w workload.Workload) (*workload.Score, error) {
	farm, err := rig.StartWorkloadFarm(w)
	if err != nil {
		return nil, err
	}
	defer farm.Kill()
	proxy, err := c.start(s.dir, farm.Addresses())
	if err != nil {
		return nil, err
	}
	defer proxy.Stop()
	return rig.RunWorkload(w, proxy.Address, w.Schedule(1, s.length), 1)
}

// rule checks the bound away from the one case that the real runs have.
func rule(settings) error {
	const requests = 200_000
	textbook := balance.Rule{Factor: 1.25, Replicas: 1}
	rows := [][]string{kindHeadings("backends", "in flight each")}
	for _, backends := range []int{3, 10, 100} {
		progress.Printf("rule: %d backends", backends)
		for _, inFlight := range []float64{0.5, 4, 16, 64} {
			row := []string{fmt.Sprint(backends), fmt.Sprint(inFlight)}
			for _, kind := range workload.Kinds {
				w := workload.Workload{Kind: kind, Backends: backends, InFlight: inFlight}
				a, b := w.Simulate(balance.DefaultRule(), 1, requests), w.Simulate(textbook, 1, requests)
				row = append(row, fmt.Sprintf("%s (%s), %.2f×", percent(a.OffOwner()), percent(b.OffOwner()), float64(a.P99())/float64(b.P99())))
			}
			rows = append(rows, row)
		}
	}
	printTable("In virtual time: off their owner by default (and with headroom 0), and the default's p99 over that of headroom 0", rows)
	return nil
}
