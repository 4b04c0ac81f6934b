package render

import (
	"fmt"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/plan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// flowsShown is how many a table or page shows. JSON has all of them.
const flowsShown = 20

// BeforeAfter shows a value that may have changed.
func BeforeAfter(before, after string) string {
	if before == after {
		return before + " (unchanged)"
	}
	return before + " -> " + after
}

// Precision says whether a plan is exact.
func Precision(p *plan.Plan) string {
	if p.Samples == 0 {
		return "exact"
	}
	return fmt.Sprintf("sampled from %d keys", p.Samples)
}

// KeyCounts says what becomes of the operator's own keys.
func KeyCounts(k *plan.KeyCounts) string {
	return fmt.Sprintf("%d of %d move (%s); hash %% N would move %d", k.Moved, k.Total, report.Percent(float64(k.Moved)/float64(k.Total)), k.Modulo)
}

// LargestFlows returns the flows to show, and a line about the rest.
func LargestFlows(flows []plan.Flow) (shown []plan.Flow, rest string) {
	if len(flows) <= flowsShown {
		return flows, ""
	}
	share := 0.0
	for _, flow := range flows[flowsShown:] {
		share += flow.Share
	}
	return flows[:flowsShown], fmt.Sprintf("and %d smaller flows with %s in all, which --json lists", len(flows)-flowsShown, report.Percent(share))
}

// PinCounts says what becomes of the keys that are pinned.
func PinCounts(p *plan.PinCounts) string {
	return fmt.Sprintf("%d of %d would break; the others stay, and the shares are those of new keys", p.Broken, p.Total)
}
