package main

import (
	"fmt"
	"math"
	"os"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/workload"
)

const (
	barHeight, groupGap = 17, 14
	panelWidth          = 250.0
	movedX, latencyX    = 230, 560
)

// logWidth puts 50 ms at the left of a panel and 60 s at its right.
func logWidth(d time.Duration) float64 {
	const least, most = 50 * time.Millisecond, time.Minute
	return panelWidth * min(max(math.Log(float64(d)/float64(least))/math.Log(float64(most/least)), 0), 1)
}

func drawChart(file string, results []result) error {
	var body strings.Builder
	text := func(x, y float64, attributes, words string) {
		fmt.Fprintf(&body, `<text x="%.0f" y="%.0f"%s>%s</text>`+"\n", x, y, attributes, words)
	}
	const bold = ` font-weight="600"`
	text(movedX, 24, bold, "Ordinary requests sent off their owner")
	text(latencyX, 24, bold, "p99 latency (log scale)")
	y := 38.0
	for i, kind := range workload.Kinds {
		text(12, y+12, bold, string(kind))
		for _, r := range results {
			colour, weight := "#98a2b3", ""
			if r.name == ours.name {
				colour, weight = "#1570cd", bold
			}
			bar := func(x, width float64, label string) {
				fmt.Fprintf(&body, `<rect x="%.0f" y="%.0f" width="%.1f" height="%d" fill="%s"/>`+"\n", x, y+2, max(width, 1), barHeight-4, colour)
				text(x+width+6, y+12, weight, strings.ReplaceAll(label, "<", "&lt;"))
			}
			score := r.scores[i]
			text(movedX-8, y+12, weight+` text-anchor="end"`, r.name)
			bar(movedX, panelWidth*score.OffOwner()/0.65, percent(score.OffOwner()))
			bar(latencyX, logWidth(score.P99()), duration(score.P99()))
			y += barHeight
		}
		y += groupGap
	}
	text(12, y+4, ` fill="#5b6472"`, "Ten backends with about 4 requests in flight each, 800 requests a second. Shorter is better.")
	return os.WriteFile(file, fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 870 %.0f" width="870" font-family="sans-serif" font-size="12" fill="#1d2433">
<rect width="100%%" height="100%%" fill="#fff"/>
%s</svg>
`, y+16, body.String()), 0o644)
}
