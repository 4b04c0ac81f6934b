// Bench measures the policy beside its peers on loopback, and prints Markdown tables.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// progress is a logger of its own, since Caddy takes over the standard one.
var progress = log.New(os.Stderr, "", log.Ltime)

type settings struct {
	// dir holds the proxies' files.
	dir, chart string
	length     time.Duration
	// chats and documents name traces of LLM traffic, or are empty.
	chats, documents string
}

type part struct {
	name string
	run  func(settings) error
}

var parts = []part{
	{"stickiness", stickiness}, {"rule", rule}, {"cache", cacheTier}, {"select", selectCost}, {"throughput", throughput}, {"placement", placementQuality},
	{"scale", scale}, {"pins", pinCost}, {"store", storeCost}, {"body", bodyCost}, {"outages", outages}, {"browser", browserCost},
	{"faults", faults}, {"trace", replayTraces}, {"agents", agents}, {"llm", llmServers},
}

func main() {
	rig.ActAsCaddy()
	if err := run(); err != nil {
		progress.Fatal(err)
	}
}

func run() (err error) {
	var s settings
	var names []string
	for _, p := range parts {
		names = append(names, p.name)
	}
	flag.StringVar(&s.chart, "chart", "docs/stickiness.svg", "file for the chart of the stickiness part, or empty for none")
	flag.DurationVar(&s.length, "length", 15*time.Second, "length of each run in real time, from 1s to 1m")
	flag.StringVar(&s.chats, "chats", "", "a trace of chats in Mooncake's format for the trace part, which otherwise makes one up")
	flag.StringVar(&s.documents, "documents", "", "the same for questions on shared documents")
	flag.Usage = func() {
		fmt.Fprintf(os.Stderr, "usage: go run ./bench [flags] [%s]...\n", strings.Join(names, "|"))
		flag.PrintDefaults()
	}
	flag.Parse()
	for _, name := range flag.Args() {
		if !slices.Contains(names, name) {
			return fmt.Errorf("there is no part %q; the parts are %s, and flags go before them", name, strings.Join(names, ", "))
		}
	}
	if s.length < time.Second || s.length > time.Minute {
		return fmt.Errorf("-length %s is out of range; use 1s to 1m", s.length)
	}
	if s.dir, err = os.MkdirTemp("", "ring-bench"); err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(s.dir) }()
	fmt.Printf("%s, %s/%s, %d cores, runs of %s\n", runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.GOMAXPROCS(0), s.length)
	for _, p := range parts {
		if flag.NArg() > 0 && !slices.Contains(flag.Args(), p.name) {
			continue
		}
		if err := p.run(s); err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
	}
	return nil
}

func printTable(title string, rows [][]string) {
	fmt.Printf("\n%s\n\n", title)
	for i, row := range rows {
		fmt.Println("| " + strings.Join(row, " | ") + " |")
		if i == 0 {
			fmt.Println("|" + strings.Repeat("---|", len(row)))
		}
	}
}

func percent(share float64) string {
	switch {
	case share == 0:
		return "0%"
	case share < 0.0001:
		return "<0.01%"
	case share < 0.01:
		return fmt.Sprintf("%.2f%%", 100*share)
	}
	return fmt.Sprintf("%.1f%%", 100*share)
}

func duration(d time.Duration) string {
	if d >= time.Second {
		return fmt.Sprintf("%.1f s", d.Seconds())
	}
	return fmt.Sprintf("%d ms", d.Round(time.Millisecond).Milliseconds())
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
