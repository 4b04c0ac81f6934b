package route

import (
	"context"
	"strconv"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// Readiness is what a check for an operator's command has found of a backend.
type Readiness struct {
	// IsListening is set if it takes a connection.
	IsListening bool
	// Obstacle is empty if it also passes the probe, or the ring sends none. Otherwise it completes a sentence about the backend.
	Obstacle string
}

// maxReadinessWait keeps a command from waiting for all of a long health_timeout. The probe goes on, and the next check counts it.
const maxReadinessWait = 5 * time.Second

// CheckReadiness finds out now whether a member could take users.
func (p *Pool) CheckReadiness(member int) Readiness {
	b, address := p.Backends[member], p.Table.Addresses[member]
	if p.AwaitListing(context.Background(), b, address) != nil || !b.TakesConnection(p.Dialer(address)) {
		return Readiness{Obstacle: "is not listening"}
	}
	found := Readiness{IsListening: true}
	if p.Probes == nil || p.VariesByRequest(address) {
		return found
	}
	probe := p.freshProbe(b, address)
	switch {
	case !endsBy(probe, probe.Began.Add(min(p.Probes.Silence, maxReadinessWait))), probe.Result == backend.Unanswered:
		found.Obstacle = "does not answer the probe"
	case probe.Result == backend.Failed:
		found.Obstacle = "answers the probe with " + strconv.Itoa(probe.Status)
	case probe.Result == backend.Undecided:
		found.Obstacle = "drops the probe's connection"
	default:
		// Its outage is over, if it has only just started.
		b.ServedFile(probe.Began)
		return found
	}
	// The examination shows the fault in status, and gives up a probe that will never be answered.
	b.Suspect()
	p.examine(b, address)
	return found
}

// freshProbe returns a backend's open probe, or a new one. For one whose probes are slow, and so rare, it returns the last.
func (p *Pool) freshProbe(b *backend.Backend, address string) *backend.Probe {
	site := b.NextSite(p.Counters.LatestSite.Get())
	probe, due := p.startProbe(b, address, site)
	if probe == nil && time.Until(due) <= promptly {
		time.Sleep(time.Until(due))
		probe, _ = p.startProbe(b, address, site)
	}
	if probe == nil {
		return b.LastProbe()
	}
	return probe
}
