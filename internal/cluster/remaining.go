package cluster

import (
	"fmt"
	"iter"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// This file checks that a drain leaves requests somewhere to go.

// maxTried is how many of a pool's backends are checked at once.
const maxTried = 32

// checkRemaining requires of each pool with one of the subjects that another of its backends passes the probe now.
// With answering, one whose app errs will not do.
func (c *Cluster) checkRemaining(subjects []subject, answering bool) error {
	addresses := addressesOf(subjects)
	hasName := slices.ContainsFunc(subjects, func(s subject) bool { return s.isName })
	for _, p := range c.lockedSnapshots() {
		leaving := p.membersAmong(addresses)
		if leaving == nil && !hasName {
			continue
		}
		if obstacles := p.obstaclesOfOthers(leaving, answering); obstacles != nil {
			return fmt.Errorf("cannot drain %s in ring %q: %w (%s); undrain, start, repair or add one first",
				placement.Summary(addresses), c.Name(), ErrNoneRemains, placement.Summary(obstacles))
		}
	}
	return nil
}

// membersAmong returns those that some canonical addresses and DNS names stand for.
func (p *Snapshot) membersAmong(upstreams []string) (members []int) {
	for member := range p.Backends {
		if slices.ContainsFunc(upstreams, func(typed string) bool { return p.Table.IsMeantBy(member, typed) }) {
			members = append(members, member)
		}
	}
	return members
}

// describe puts a member's name before a sentence about it.
func (p *Snapshot) describe(member int, obstacle string) string {
	return report.WithVersion(p.Table.Addresses[member], p.Table.VersionName(member)) + " " + obstacle
}

// obstaclesOfOthers returns nil if one of the members that are not leaving is usable.
func (p *Snapshot) obstaclesOfOthers(leaving []int, answering bool) (obstacles []string) {
	var likely, unlikely []int
	for member, finding := range p.poll() {
		switch b := p.Backends[member]; {
		case slices.Contains(leaving, member):
		case b.Has(backend.Draining):
			obstacles = append(obstacles, p.describe(member, "is drained"))
		case p.Table.Members[member].Weight == 0:
			obstacles = append(obstacles, p.describe(member, "has weight 0"))
		case finding != backend.Healthy:
			obstacles = append(obstacles, p.describe(member, "fails its health checks"))
		case b.IsOutdated():
			obstacles = append(obstacles, p.describe(member, "is behind the others"))
		case answering && b.Has(backend.Erring):
			obstacles = append(obstacles, p.describe(member, "errs"))
		case b.Has(backend.Refusing | backend.FailsProbe | backend.Unproven):
			unlikely = append(unlikely, member)
		default:
			likely = append(likely, member)
		}
	}
	isAnyListening := false
	for member, found := range p.checkEach(firstTried(slices.Concat(likely, unlikely))) {
		if found.Obstacle == "" {
			return nil
		}
		isAnyListening = isAnyListening || found.IsListening
		obstacles = append(obstacles, p.describe(member, found.Obstacle))
	}
	// The probe may be wrong for this app, or the fault one that all share.
	if isAnyListening && leaving != nil && !p.passesAny(leaving) {
		return nil
	}
	if obstacles == nil {
		return []string{"the pool has no other"}
	}
	slices.Sort(obstacles)
	return obstacles
}

func firstTried(members []int) []int { return members[:min(len(members), maxTried)] }

func (p *Snapshot) passesAny(members []int) bool {
	for _, found := range p.checkEach(firstTried(members)) {
		if found.Obstacle == "" {
			return true
		}
	}
	return false
}

// checkEach checks some members at once, and gives each one's readiness as soon as that is known.
func (p *Snapshot) checkEach(members []int) iter.Seq2[int, route.Readiness] {
	type result struct {
		member int
		found  route.Readiness
	}
	return func(yield func(int, route.Readiness) bool) {
		results := make(chan result, len(members))
		for _, member := range members {
			go func() { results <- result{member, p.CheckReadiness(member)} }()
		}
		for range members {
			if r := <-results; !yield(r.member, r.found) {
				return
			}
		}
	}
}
