package route

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// mostQueueTime is how long a request waits for a slot without lb_try_duration. It then goes to a server's own queue.
const mostQueueTime = 10 * time.Minute

// mostServers is how many may answer a call with an error before the client gets that.
const mostServers = 3

// closeByModel keeps the request from the servers that lack its model. A model that none lists may go to any.
func (a *Attempt) closeByModel() {
	servers, model := a.Pool.Servers, a.Call.Model
	a.Closed = nil
	if model == "" || !a.Pool.lists(model) {
		return
	}
	for member, s := range servers {
		if !s.MayHave(model) {
			a.close(member, balance.Unavailable)
		}
	}
}

// lists reports whether any server has a model in its list.
func (p *Pool) lists(model string) bool {
	return slices.ContainsFunc(p.Servers, func(s *prompt.Server) bool { return s.Lists(model) })
}

func (a *Attempt) close(member int, reason balance.Outcome) {
	if a.Closed == nil {
		a.Closed = make([]balance.Outcome, len(a.Pool.Backends))
	}
	a.Closed[member] = reason
}

// NeedsOwnServers reports whether some servers lack the request's model.
func (a *Attempt) NeedsOwnServers() bool { return a.Closed != nil }

// AwaitsModel reports whether no server lists the request's model, while one that is away has never given its list.
func (a *Attempt) AwaitsModel() bool {
	p, model := a.Pool, a.Call.Model
	if model == "" || p.Servers == nil || a.Member == ring.None || a.Call.FollowsUp || p.Servers[a.Member].Models() == nil || p.lists(model) {
		return false
	}
	for member, s := range p.Servers {
		if s.Models() == nil && (!s.MayHave(model) || p.Backends[member].IsAway(p.Upstreams()[member])) {
			return true
		}
	}
	return false
}

// slotsOf returns 0 if a server's slots are not known.
func (p *Pool) slotsOf(member int, upstreams []backend.Upstream) int {
	return cmp.Or(p.RequestLimit(upstreams[member]), p.Servers[member].Slots())
}

// Slots is for reports.
func (p *Pool) Slots(member int) int { return p.slotsOf(member, p.Upstreams()) }

// usesQueue is false for a config with a request limit and no lb_try_duration, which asks for a 503.
func (a *Attempt) usesQueue() (uses bool) {
	for member, u := range a.Upstreams {
		if a.Pool.RequestLimit(u) > 0 && a.Budget.Deadline().IsZero() {
			return false
		}
		uses = uses || a.Pool.slotsOf(member, a.Upstreams) > 0
	}
	return uses
}

// routePrompt waits for a slot if it has to.
func (a *Attempt) routePrompt() {
	if !a.usesQueue() {
		a.takeServer(false)
		return
	}
	queue := a.Pool.Queue
	ticket := &prompt.Ticket{Client: a.Caller.ClientMark(), Model: a.Call.Model, Bytes: a.Caller.BodySize(), Urgent: a.failedOn != nil || a.Tried != nil}
	ticket.Take = func() bool {
		last := a.Pool
		a.followReloads()
		if a.Pool != last {
			a.Caller.AskServers(a.Upstreams)
		}
		return a.takeServer(!a.Pool.Exiting())
	}
	served := queue.Enter(ticket)
	if served == nil || !a.awaitSlot(served) && queue.Withdraw(ticket) {
		a.takeServer(false)
		return
	}
	a.releases = append(a.releases, func() { queue.Leave(ticket) })
}

// awaitSlot touches nothing that a ticket's Take may change meanwhile.
func (a *Attempt) awaitSlot(served <-chan struct{}) bool {
	select {
	case <-served:
		return true
	default:
	}
	limit := mostQueueTime
	if deadline := a.Budget.Deadline(); !deadline.IsZero() {
		limit = time.Until(deadline)
	}
	select {
	case <-served:
		return true
	case <-time.After(limit):
	case <-a.Context.Done():
	case <-a.Caller.Waiting():
	}
	return false
}

// takeServer routes a prompt, and counts it on its server at once so that the next one sees it.
// With needsSlot it does nothing if all servers that the request could have are busy.
func (a *Attempt) takeServer(needsSlot bool) bool {
	if a.Context.Err() != nil {
		a.take(balance.NoChoice)
		return true
	}
	p := a.Pool
	a.closeByModel()
	a.chooseVersion()
	a.HasSlot, a.Free, a.Trial = needsSlot, p.FailsOver(), nil
	for member, b := range p.Backends {
		// A conversation is no free choice, and stays through the errors of others.
		if b.Has(backend.Erring) && !b.Has(backend.Refusing) && p.Servers[member].Knows(a.Call.Prompt) {
			a.Trial = b
		}
	}
	best := a.bestMembers()
	wanted := best
	if a.Call.Model != "" {
		wanted = prompt.SpareLoads(p.Servers, slices.Clone(best), a.Call.Model)
	}
	isBusy := func(member int) bool {
		slots := p.slotsOf(member, a.Upstreams)
		if slots == 0 {
			return needsSlot && p.Servers[member].IsNew()
		}
		return needsSlot && p.Servers[member].Running() >= slots
	}
	if len(wanted) > 0 && !slices.ContainsFunc(wanted, func(member int) bool { return !isBusy(member) }) {
		return false
	}
	for _, member := range best {
		if !slices.Contains(wanted, member) {
			a.close(member, balance.Unavailable)
		} else if isBusy(member) {
			a.close(member, balance.ShorterQueue)
		}
	}
	a.take(a.choose())
	a.closeByModel()
	a.startJob()
	return true
}

// bestMembers returns those of the best rank.
func (a *Attempt) bestMembers() (members []int) {
	best := balance.Barred
	for member, weight := range a.Pool.Balancer.Weights {
		_, rank := a.Pool.Balancer.Obstacle(member, &a.Request.Request)
		if weight == 0 || rank == balance.Barred || rank > best {
			continue
		}
		if rank < best {
			best, members = rank, members[:0]
		}
		members = append(members, member)
	}
	return members
}

func (a *Attempt) startJob() {
	if a.Call.Prompt != nil && a.Pool.Servers != nil && a.Member != ring.None && a.job == (prompt.Job{}) {
		a.job = a.Pool.Servers[a.Member].Start(a.Call.Prompt, a.Call.Model)
	}
}

// SeesToken takes the pieces of a response's body until it holds. The backend has then read the prompt.
func (a *Attempt) SeesToken(piece []byte) bool {
	if a.Call.Prompt == nil {
		return true
	}
	if !a.tokens.Sees(piece) {
		return false
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.job.Read()
	return true
}

// nextForCall decides about a call that may be sent again.
func (a *Attempt) nextForCall(f Failure) Direction {
	mayLeave := a.Budget.MayGoElsewhere() && (!a.Call.FollowsUp || !a.Budget.HasArrived())
	if mayLeave && a.hasAlternative() {
		if !f.Throttled {
			a.backend.Probe(a.Pool.Dialer(a.Upstream.String()))
		}
		return Elsewhere
	}
	if !a.Budget.HasRetry() || !a.Budget.MayResend() || f.TimedOut {
		return Done
	}
	// Servers close kept connections at any time, so one that has cut the call deserves another try.
	if f.Result == backend.ConnectionLost {
		a.awaitProbe()
	}
	if f.Result == backend.ConnectionLost && !a.backend.Has(backend.Refusing) {
		return Again
	}
	if mayLeave && a.cutBy != "" && slices.Contains(a.Tried, a.cutBy) {
		a.Tried = slices.DeleteFunc(slices.Clone(a.Tried), func(dial string) bool { return dial == a.cutBy })
		return Elsewhere
	}
	return Done
}
