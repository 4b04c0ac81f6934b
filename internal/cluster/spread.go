package cluster

import (
	"fmt"
	"math"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

const (
	// Counting pins takes every shard's lock, so it is not done at every round.
	spreadInterval = time.Second
	// A member has too many pins only from leastCrowd, and chanceMargin standard deviations above its share, which chance does not reach.
	leastCrowd   = 20
	chanceMargin = 5
)

// checkSpread warns of pins that an outage or growth has left where they are not wanted. Nothing moves them by itself, as that would end sessions.
func (c *Cluster) checkSpread(r *Revision, now time.Time) {
	if now.Sub(c.warnings.spreadChecked) < spreadInterval {
		return
	}
	c.warnings.spreadChecked = now
	var backups, crowded []string
	if r.Pins != nil {
		byName := r.Pins.ByMember()
		for _, p := range c.lockedPickers() {
			if p.Pin != nil && backups == nil && crowded == nil {
				backups, crowded = p.misplacedPins(p.PinsOf(byName))
			}
		}
	}
	c.warn(r, pinsOnBackup, backups != nil, fmt.Sprintf("pins sit on the backup %s though other upstreams are usable; they stay until their users are idle. "+
		`To move them at the cost of their sessions, run "caddy ring drain ADDR --now" and then undrain it`, placement.Summary(backups)))
	remedy := `add "place fewest" to the pin block, so that new users go to the others`
	if r.Pins != nil && r.Pin.Fewest {
		remedy = "new users go to the others"
	}
	c.warn(r, unevenPins, crowded != nil, fmt.Sprintf("an upstream has over twice its share of pins: %s; %s. "+
		`To move its users at the cost of their sessions, run "caddy ring drain ADDR --now" and then undrain it`, placement.Summary(crowded), remedy))
}

// misplacedPins compares only the members that take new keys now.
func (p *Picker) misplacedPins(pins []int) (backups, crowded []string) {
	upstreams, usable := p.Upstreams(), make([]bool, len(pins))
	var allPins, allWeight float64
	for i, weight := range p.Balancer.Weights {
		if usable[i] = !p.Table.Backup[i] && weight > 0 && p.Balancer.Standing(i, upstreams) == balance.NoObstacle; usable[i] {
			allPins, allWeight = allPins+float64(pins[i]), allWeight+weight
		}
	}
	for i, count := range pins {
		switch share := allPins * p.Balancer.Weights[i] / allWeight; {
		case allWeight == 0:
		case p.Table.Backup[i] && count > 0:
			backups = append(backups, p.Table.Addresses[i])
		case usable[i] && count >= leastCrowd && float64(count) > max(2*share, share+chanceMargin*math.Sqrt(share)):
			crowded = append(crowded, p.Table.Addresses[i])
		}
	}
	return backups, crowded
}
