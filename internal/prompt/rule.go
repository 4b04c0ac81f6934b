package prompt

import (
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// The cost of a member is in bytes of its queue.
const (
	// uncachedCost is above 1 because reading a prompt again also holds up those that come after it.
	uncachedCost = 16
	requestCost  = 4000
	// ownersShare of the cost of reading counts on the key's owner, so that Caddys which share nothing mostly agree.
	ownersShare = 0.85
)

// Pick chooses the cheapest member. servers is in the balancer's order, and the request's key is the prompt's.
func Pick(b *balance.Balancer, servers []*Server, p *Prompt, r *balance.Request) balance.Choice {
	heaviest := 0.0
	for _, weight := range b.Weights {
		heaviest = max(heaviest, weight)
	}
	choice := b.PickCheapest(r, balance.ShorterQueue, func(member int, owner bool) float64 {
		reading := float64(uncachedCost * (p.Size - servers[member].cached(p)))
		if owner {
			reading *= ownersShare
		}
		busy := float64(servers[member].queued.Load() + int64(requestCost*b.Work(member, r)))
		return reading + busy*heaviest/b.Weights[member]
	})
	if choice.Outcome == balance.ShorterQueue && choice.Member != ring.None && servers[choice.Member].cached(p) > servers[choice.Owner].cached(p) {
		choice.Outcome = balance.Cached
	}
	return choice
}
