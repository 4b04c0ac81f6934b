package main

import (
	"fmt"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/selection"
)

func selectCost(settings) error {
	for _, keys := range []string{"UUID", "short"} {
		rows := [][]string{{"upstreams", "3", "10", "100", "1,000"}, {"Caddy header"}}
		cases := slices.DeleteFunc(selection.Cases(), func(c selection.Case) bool { return c.Keys() != keys })
		for sizes := range slices.Chunk(cases, len(rows[0])-1) {
			progress.Printf("select: %s, %s keys", sizes[0].Variant(), keys)
			row := []string{sizes[0].Variant()}
			for _, c := range sizes {
				ring, caddys, err := timeBoth(c, "header")
				if err != nil {
					return fmt.Errorf("%s: %w", c, err)
				}
				row = append(row, fmt.Sprintf("%.0f, %.1f×", ring, caddys/ring))
				if len(rows) == 2 {
					rows[1] = append(rows[1], fmt.Sprintf("%.0f", caddys))
				}
			}
			rows = append(rows, row)
		}
		printTable("From Select to the end of a request, with "+keys+" keys: nanoseconds, and how many times as fast as Caddy's header policy in the same case", rows)
	}
	return nil
}

// timeBoth takes turns, so that a change in the machine's speed meets both alike.
func timeBoth(c selection.Case, peer string) (ring, caddys float64, err error) {
	var subjects [2]*selection.Subject
	for i, policy := range []string{"consistent_ring", peer} {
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

func browserCost(settings) error {
	rows := [][]string{{"upstreams"}, {"Caddy cookie"}, {"browser"}}
	for _, upstreams := range []int{3, 10, 100, 1000} {
		ring, caddys, err := timeBoth(selection.Case{Upstreams: upstreams, Source: "browser", Options: `"secret": "s3cret"`, Pinned: true, Retries: true}, "cookie")
		if err != nil {
			return err
		}
		rows[0], rows[1], rows[2] = append(rows[0], fmt.Sprint(upstreams)), append(rows[1], fmt.Sprintf("%.0f", caddys)), append(rows[2], fmt.Sprintf("%.0f, %.1f×", ring, caddys/ring))
	}
	printTable("From Select to the end of a request, with a valid cookie: nanoseconds, and how many times as fast as Caddy's cookie policy", rows)

	subject, err := selection.Case{Upstreams: 10, Source: "browser", Pinned: true}.Provision()
	if err != nil {
		return err
	}
	defer subject.Close()
	before := liveHeap()
	if err := subject.SendWithoutCookies(million); err != nil {
		return err
	}
	fmt.Printf("\nA million requests without a cookie, through the proxy, leave %.2f MB of heap\n", liveHeap()-before)
	return nil
}
