package balance

import "github.com/caddyconsistentring/caddy-consistent-ring/ring"

// KeepInVersion refuses a choice that has left the request's version only because that is full.
func (b *Balancer) KeepInVersion(choice Choice, r *Request) Choice {
	if !r.InVersion || choice.Member == ring.None || b.VersionOf[choice.Member] == r.Version {
		return choice
	}
	for member, version := range b.VersionOf {
		if reason, _ := b.Obstacle(member, r); version == r.Version && reason == Full && !b.Backup[member] {
			return NoChoice
		}
	}
	return choice
}
