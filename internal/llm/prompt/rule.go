package prompt

import (
	"math"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// The cost of a member is in bytes of its queue.
const (
	// uncachedCost is above 1 because reading a prompt again also holds up those that come after it.
	uncachedCost = 16
	requestCost  = 4000
	// ownersShare of the cost of reading counts where the conversation has been, or else on its owner, so that Caddys which share nothing mostly agree.
	ownersShare = 0.85
)

const (
	// A start is worth reading on another server once herdSize requests with it are in flight on one.
	herdSize = 3
	// It is also worth that once it has begun minSharers conversations, and one for each bytesPerSharer of its length.
	minSharers, bytesPerSharer = 6, 512
)

// worth is how many bytes of a match draw the prompt to its server.
func (m match) worth(p *Prompt) int {
	// Less than half is most likely a system prompt that all requests share.
	if !m.own && (2*m.bytes < p.Size || m.sharers >= max(minSharers, m.bytes/bytesPerSharer)) {
		return 0
	}
	return m.bytes
}

// Pick chooses the cheapest member. servers is in the balancer's order, and the request's key is the prompt's.
func Pick(b *balance.Balancer, servers []*Server, p *Prompt, r *balance.Request) balance.Choice {
	matches, hasHistory := make([]match, len(servers)), false
	for member, s := range servers {
		matches[member] = s.match(p)
		if matches[member].own {
			_, rank := b.Obstacle(member, r)
			hasHistory = hasHistory || rank <= balance.Unshared
		}
	}
	// herd is the length of a start that too many requests on one server have, or 0.
	cached, herd := make([]int, len(servers)), 0
	for member, m := range matches {
		// A conversation's own history outranks a shared start.
		if !m.own && hasHistory {
			continue
		}
		cached[member] = m.worth(p)
		if m.inFlight >= herdSize && 2*m.bytes >= p.Size {
			herd = max(herd, m.bytes)
		}
	}
	heaviest := slices.Max(b.Weights)
	choice := b.PickCheapest(r, balance.ShorterQueue, func(member int, owner bool) float64 {
		reading := float64(uncachedCost * (p.Size - cached[member]))
		if matches[member].own || owner && !hasHistory {
			reading *= ownersShare
		}
		s, lightness := servers[member], heaviest/b.Weights[member]
		work := max(b.Work(member, r), s.Running())
		queued := int(s.queued.Load())
		if herd > 0 {
			// The start counts as read everywhere, so requests in flight decide, and the cache only between equals.
			return float64(max(queued-herd, 0)+(requestCost+herd)*work)*lightness + reading/float64(uncachedCost*p.Size)
		}
		return reading + float64(queued+requestCost*work)*lightness
	})
	if choice.Outcome == balance.ShorterQueue && choice.Member != ring.None && cached[choice.Member] > cached[choice.Owner] {
		choice.Outcome = balance.Cached
	}
	return choice
}

const (
	// A server is taken to keep a model loaded for as long as Ollama does.
	loadedTime = 5 * time.Minute
	// Loading a model in another's place is worth this many requests in flight.
	loadCost = 4
)

// loaded returns the model that a server which has several has last run, or "".
func (s *Server) loaded(now time.Time) string {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if !s.Latest().HasSeveralModels() || now.Sub(s.modelUsed) > loadedTime && len(s.running) == 0 {
		return ""
	}
	return s.model
}

// SpareLoads takes from some members those that would have to drop another model for this one, unless the rest are much busier.
func SpareLoads(servers []*Server, members []int, model string) []int {
	now, copies := time.Now(), map[string]int{}
	loaded := make([]string, len(servers))
	for member, s := range servers {
		loaded[member] = s.loaded(now)
		copies[loaded[member]]++
	}
	penalty := func(member int) int {
		switch other := loaded[member]; {
		case other == "" || other == servers[member].Latest().ModelOf(model):
			return 0
		case copies[other] > 1:
			return loadCost
		}
		// Its own model would have to be loaded somewhere else again.
		return 3 * loadCost
	}
	least := math.MaxInt
	for _, member := range members {
		least = min(least, penalty(member)+servers[member].Running())
	}
	return slices.DeleteFunc(members, func(member int) bool { return penalty(member) > 0 && penalty(member)+servers[member].Running() > least })
}
