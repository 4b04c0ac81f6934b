package llm

import (
	"slices"
	"strconv"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// maxQueueTime is how long a request waits for a slot without lb_try_duration. It then goes to a server's own queue.
const maxQueueTime = 10 * time.Minute

// Route implements route.Router.
func (r *request) Route(t *route.Try) {
	r.job = nil
	if r.byPrompt && r.call.TakesSlot() && t.Pool.Table.Ring != nil {
		r.routePrompt(t)
		return
	}
	if r.call.Counts {
		// Counting tokens takes no slot, so a server whose slots are all taken is not full for it.
		t.HasSlot = r.usesQueue(t)
	}
	r.byKey.Route(t)
	r.leavePinForModel(t)
	if r.call.TakesSlot() && t.Member != ring.None {
		r.holdJob(t)
	}
}

// leavePinForModel places a request anew if its user is pinned to a server that lacks its model. The pin stays where it is.
func (r *request) leavePinForModel(t *route.Try) {
	if t.Outcome != balance.Pinned || t.Member == ring.None || t.Plan.NeedsHome || !r.judge(t).rulesOut(t.Member) {
		return
	}
	t.AtHome = false
	t.Take(t.Place())
}

// routePrompt waits for a slot if it has to.
func (r *request) routePrompt(t *route.Try) {
	if !r.usesQueue(t) {
		r.takeServer(t, false, 0)
		return
	}
	queue := poolOf(t.Pool).queue
	ticket := &prompt.Ticket{Client: r.client(), Urgent: t.HasFailed() || t.Tried != nil}
	ticket.Bytes, _ = r.exchange.Body.Progress()
	ticket.Take = func(waiting int) bool {
		if t.FollowReloads() {
			r.askServers(t)
		}
		taken := r.takeServer(t, !t.Pool.Exiting(), waiting)
		if !taken {
			ticket.Line = r.lineOf(t)
			r.askForMoreSlots(t)
		}
		return taken
	}
	deadline := t.Budget().Deadline()
	served := queue.Enter(ticket)
	if served == nil || !awaitSlot(t.Request, served, deadline) && queue.Withdraw(ticket) {
		// The queue is full, or the wait is over. The prompt goes to a server's own queue.
		r.takeServer(t, false, 0)
		return
	}
	t.OnEnd(func() { queue.Leave(ticket) })
	t.EndWithRequest()
}

// lineOf returns a text that is equal for prompts which wait for the same slots. The try has been narrowed.
func (r *request) lineOf(t *route.Try) string {
	line := strconv.AppendInt(nil, int64(t.Version), 10)
	for _, reason := range t.Closed {
		line = append(line, byte(reason))
	}
	return string(line) + " " + r.call.Model
}

// usesQueue reports whether the request may wait for a slot. It may not if no slots are known,
// or if the config has unhealthy_request_count without lb_try_duration, which asks for a 503 instead.
func (r *request) usesQueue(t *route.Try) (uses bool) {
	p := poolOf(t.Pool)
	for member, u := range t.Upstreams {
		if p.feature.RequestLimit(u) > 0 && t.Budget().Deadline().IsZero() {
			return false
		}
		uses = uses || p.usageOf(member, r.call.Model, t.Upstreams).slots > 0
	}
	return uses
}

// awaitSlot reports whether served was closed in time. It leaves the try alone, which the queue may be routing meanwhile.
func awaitSlot(r *route.Request, served <-chan struct{}, deadline time.Time) bool {
	if isClosed(served) {
		return true
	}
	if deadline.IsZero() {
		deadline = time.Now().Add(maxQueueTime)
	}
	r.Wait(deadline, served, nil)
	return isClosed(served)
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// takeServer routes a prompt, and counts it on its server at once so that the next one sees it.
// With needsSlot it does nothing, and reports false, if all servers that the request could have are busy.
// waiting counts the prompts in the queue.
//
// Only the queue calls it with needsSlot, under its lock, so no two prompts can take the same slot.
func (r *request) takeServer(t *route.Try, needsSlot bool, waiting int) bool {
	if t.Context.Err() != nil {
		t.Take(balance.NoChoice)
		return true
	}
	p := poolOf(t.Pool)
	t.Narrow()
	t.HasSlot = needsSlot
	t.Free = p.FailsOver()
	t.Trial = r.erringHome(p)
	best := bestMembers(t)
	wanted := best
	if r.call.Model != "" {
		wanted = prompt.SpareLoads(p.servers, slices.Clone(best), r.call.Model)
	}
	free := wanted
	if needsSlot {
		free = p.withFreeSlot(wanted, r.call.Model, waiting, t.Upstreams)
	}
	if len(wanted) > 0 && len(free) == 0 {
		return false
	}
	for member := range p.servers {
		switch {
		case slices.Contains(free, member), t.Closed != nil && t.Closed[member] != balance.NoObstacle:
		case slices.Contains(wanted, member):
			t.Close(member, balance.ShorterQueue)
		case slices.Contains(best, member):
			t.Close(member, balance.Unavailable)
		case needsSlot && p.withFreeSlot([]int{member}, r.call.Model, waiting, t.Upstreams) == nil:
			// A server of a worse rank can be chosen too: for a trial, or because a better one fails in this very moment.
			t.Close(member, balance.ShorterQueue)
		}
	}
	t.Take(t.Choose())
	// From here on, a member is closed only if it lacks the model.
	t.Narrow()
	if t.Member == ring.None {
		// If the servers with a free slot have just failed, the prompt waits for one of the others.
		return !needsSlot || len(free) == 0
	}
	t.LeavesHistory = r.leavesHistory(p, t.Member)
	r.holdJob(t).start()
	t.EndWithRequest()
	return true
}

// leavesHistory reports whether a member is new to a conversation that another server has had.
func (r *request) leavesHistory(p *pool, member int) bool {
	knows := func(s *prompt.Server) bool { return s.Knows(r.call.Prompt) }
	return !knows(p.servers[member]) && slices.ContainsFunc(p.servers, knows)
}

// erringHome returns a server that errs and has had the conversation, or nil.
// A conversation is no free choice, and stays through the errors of others, unless the server has stalled for its client.
func (r *request) erringHome(p *pool) (home *backend.Backend) {
	for member, b := range p.Backends {
		server := p.servers[member]
		if b.Has(backend.Erring) && !b.Has(backend.Refusing) && !server.IsStalledFor(r.client()) && server.Knows(r.call.Prompt) {
			home = b
		}
	}
	return home
}

// bestMembers returns those of the best rank.
func bestMembers(t *route.Try) (members []int) {
	best := balance.Barred
	for member, weight := range t.Pool.Balancer.Weights {
		rank := t.RankOf(member)
		if weight == 0 || rank == balance.Barred || rank > best {
			continue
		}
		if rank < best {
			best = rank
			members = members[:0]
		}
		members = append(members, member)
	}
	return members
}
