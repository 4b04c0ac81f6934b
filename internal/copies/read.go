package copies

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Route implements route.Router, for a replicated read.
func (r *request) Route(t *route.Try) { r.router.Route(t) }

// Next implements route.Router. A read that gets no response goes to another replica.
func (r *request) Next(t *route.Try, f route.Failure) route.Step {
	f.AnyWillDo = f.AnyWillDo || f.Result == backend.ConnectionLost
	return r.router.Next(t, f)
}

// readWithTimeout gives up on a backend that hangs, and does so soon while there is another replica to try.
func (r *request) readWithTimeout(sent *http.Request, next func(*http.Request) proxy.Outcome) proxy.Outcome {
	timeout := progressTimeout
	if r.Tried == nil && r.Pool.Rule.Replicas > 1 && len(r.Pool.Backends) > 1 && r.Budget().HasRetry() {
		timeout = proxy.SpareTimeout
		if deadline := r.Budget().Deadline(); !deadline.IsZero() {
			// Once lb_try_duration is over, the other replica cannot be asked any more.
			timeout = min(timeout, time.Until(deadline)/2)
		}
	}
	// The context has to outlast this call for the body's sake, and ends with the request.
	ctx, cancel := context.WithCancel(sent.Context())
	watchdog := time.AfterFunc(timeout, cancel)
	o := next(sent.WithContext(ctx))
	if watchdog.Stop() {
		return o
	}
	o.Discard()
	return proxy.Outcome{Err: fmt.Errorf("no response in %s: %w", timeout, os.ErrDeadlineExceeded), IsOwn: true, TimedOut: true}
}

// Rescue implements proxy.Rescuer. It asks the other replicas for an entry that the key's backend lacks, or has failed to give.
func (r *request) Rescue(response *http.Response) *http.Response {
	if response.StatusCode != http.StatusNotFound && response.StatusCode < http.StatusInternalServerError {
		return nil
	}
	return r.AskOthers(r.otherHolders(), true, func(other *http.Response) bool { return other.StatusCode < http.StatusBadRequest })
}

// otherHolders returns the backends that may have the key's entry, apart from those that the request has been to.
func (r *request) otherHolders() (others []backend.Upstream) {
	p := r.Pool
	placing := *r.Placing()
	placing.Upstreams = p.Upstreams()
	placing.Tried = nil
	// The backend after the replicas has what was written before the pool grew.
	count := p.Rule.Replicas + 1
	members := p.Balancer.Holders(&placing, count)
	if p.Table.Ring != nil {
		// Drained backends have what was written before their drain, however many have taken their place.
		members = append(members, p.Table.Ring.Preferred(nil, r.Key, count, func(member int) bool {
			b := p.Backends[member]
			return b.Has(backend.Draining) && b.IsCurrent(placing.Upstreams[member]) && !slices.Contains(members, member)
		})...)
	}
	for _, member := range members {
		u := placing.Upstreams[member]
		if member != r.Member && u.String() != r.History().LostBy && !p.Backends[member].IsOutdated() {
			others = append(others, u)
		}
	}
	return others
}
