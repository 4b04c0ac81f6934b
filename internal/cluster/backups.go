package cluster

import (
	"fmt"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// Counting pins takes every shard's lock, so it is not done at every round.
const backupsInterval = time.Second

// checkBackups warns of pins that an outage has left on a backup. Nothing moves them by itself, as that would end sessions.
func (c *Cluster) checkBackups(r *Revision, now time.Time) {
	if now.Sub(c.warnings.backupsChecked) < backupsInterval {
		return
	}
	c.warnings.backupsChecked = now
	var backups []string
	for _, p := range c.lockedPickers() {
		if p.Pin != nil && backups == nil && p.Table.Backups != nil {
			backups = p.needlessBackups(p.PinsOf(p.Pins.ByMember()))
		}
	}
	c.warn(r, pinsOnBackup, backups != nil, fmt.Sprintf("pins sit on the backup %s though other upstreams are usable; they stay until their users are idle. "+
		`To move them at the cost of their sessions, run "caddy ring drain ADDR --now" and then undrain it`, placement.Summary(backups)))
}

// needlessBackups lists the backups that have pins, unless no other member takes new keys.
func (p *Picker) needlessBackups(pins []int) (backups []string) {
	anyUsable := false
	for i, weight := range p.Balancer.Weights {
		if p.Table.Backup[i] && pins[i] > 0 {
			backups = append(backups, p.Table.Addresses[i])
		}
		anyUsable = anyUsable || !p.Table.Backup[i] && weight > 0 && p.Balancer.Standing(i, p.Upstreams()) == balance.NoObstacle
	}
	if !anyUsable {
		return nil
	}
	return backups
}
