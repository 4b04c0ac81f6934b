package copies

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// guard ties one ring's backends to their caches, whichever ring broadcasts to those. It takes no part in requests.
type guard struct {
	caches *caches
	source string
}

// Follow implements route.Feature.
func (g *guard) Follow(next *route.Pool, _ []*route.Pool) route.Part {
	for member, address := range next.Table.Addresses {
		next.Backends[member].SetContent(content{g.caches.at(address), g.source})
	}
	return noPart{}
}

// Bind implements cluster.Feature.
func (*guard) Bind(*cluster.Revision) {}

// Round implements cluster.Feature.
func (*guard) Round([]*cluster.Snapshot, time.Time) {}

// Readmit implements cluster.Readmitter.
func (g *guard) Readmit(address string) {
	for _, m := range g.caches.at(address).allMarks() {
		m.backlog.readmit()
	}
}

// Describe implements cluster.Feature.
func (g *guard) Describe(d *cluster.Description) {
	for p, status := range d.Pools {
		for member, address := range p.Table.Addresses {
			status.Members[member].Behind = content{g.caches.at(address), g.source}.describe()
		}
	}
}

// noPart is for a feature that keeps nothing in a snapshot.
type noPart struct{}

// Round implements route.Part.
func (noPart) Round(time.Time) (busy bool) { return false }

// IsOptional implements route.OptionalPart.
func (noPart) IsOptional() {}
