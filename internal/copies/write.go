package copies

import (
	"net/http"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Respond implements proxy.Responder, for a request whose method asks for copies.
func (r *request) Respond(t *route.Try) *proxy.Reply {
	methods, method := r.feature.methods, r.HTTP.Method
	replicate := slices.Contains(methods.replicate, method) && !t.Keyless
	// Any backend may have an entry from before the pool changed, and a read would find it there.
	r.isBroadcast = slices.Contains(methods.broadcast, method) || replicate && method == http.MethodDelete
	if !r.isBroadcast && !replicate {
		return nil
	}
	members := targetsOf(t, r.isBroadcast)
	if len(members) == 0 {
		return nil
	}
	t.Take(balance.Choice{Member: members[0], Owner: members[0], Outcome: balance.Owner})
	if t.Keyless {
		t.Outcome = balance.Keyless
	}
	var targets []target
	for _, member := range members {
		targets = append(targets, target{t.Upstreams[member], member, t.Pool.Backends[member]})
	}
	answer := r.replicate
	if r.isBroadcast {
		answer = r.broadcast
	}
	return &proxy.Reply{Address: targets[0].String(), Make: func() *http.Response { return answer(targets) }}
}

// target is a backend of the request's pool that is to get a copy.
type target struct {
	backend.Upstream
	member  int
	backend *backend.Backend
}

// targetsOf returns the members that get a copy, the key's own first: all of the pool, or else the key's usable replicas.
func targetsOf(t *route.Try, all bool) []int {
	t.Narrow()
	members := t.Pool.Balancer.Holders(t.Placing(), t.Pool.Rule.Replicas)
	if !all {
		return members
	}
	members = members[:min(len(members), 1)]
	for member := range t.Upstreams {
		if len(members) == 0 || member != members[0] {
			members = append(members, member)
		}
	}
	return members
}

// replicate sends a write to a key's replicas, and returns the client's response.
func (r *request) replicate(targets []target) *http.Response {
	var copies []*transfer
	for _, to := range targets {
		// A delete that it has missed must not arrive after this write.
		if err := to.backend.UpdateContent(r.Context); err != nil {
			copies = append(copies, unsentTransfer(to, err))
		} else {
			copies = append(copies, r.newTransfer(r.Context, to))
		}
	}
	r.runCopies(copies, nil)
	if areAlike(copies) {
		// A refusal that all agree on, such as 403, is the client's to see.
		return r.conclude(copies, copies[0], nil)
	}
	return r.conclude(copies, copies[0], describeFailures(copies, (*transfer).succeeded))
}

// runCopies returns once each copy has a response or has failed. body is nil unless the request's is to be recorded.
func (r *request) runCopies(copies []*transfer, body *recording) {
	began := time.Now()
	sent := slices.DeleteFunc(slices.Clone(copies), func(c *transfer) bool { return c.subrequest == nil })
	if r.Body != nil {
		go feed(sent, r.Body.Open(nil), body)
	}
	runTransfers(sent)
	for _, c := range sent {
		if c.isCut.Load() && c.Err != nil {
			c.Result = backend.ClientsFault
		}
		r.Pool.ReportSubrequest(c.target.Upstream, c.Blame(), began)
	}
}
