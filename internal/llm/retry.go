package llm

import (
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Next implements route.Router. A call that changes nothing on its server may go to another, unless its session is there.
func (r *request) Next(t *route.Try, f route.Failure) route.Step {
	if !r.call.Repeatable || !f.Repeatable || t.AtHome {
		return r.byKey.Next(t, f)
	}
	return route.Step{To: r.nextForCall(t, f)}
}

func (r *request) nextForCall(t *route.Try, f route.Failure) route.Direction {
	budget := t.Budget()
	mayLeave := budget.MayGoElsewhere() && (!r.call.FollowsUp || !budget.HasArrived())
	if mayLeave && t.HasAlternative(t.Pool) {
		if !f.Throttled {
			t.Backend.CheckPort(t.Pool.Dialer(t.Upstream.String()))
		}
		return route.Elsewhere
	}
	if !budget.HasRetry() || !budget.MayResend() || f.TimedOut {
		return route.Done
	}
	// Servers close kept connections at any time, so one that has lost the call deserves another try.
	if f.Result == backend.ConnectionLost && !t.AwaitPortCheck() {
		return route.Again
	}
	if lostBy := t.History().LostBy; mayLeave && slices.Contains(t.Tried, lostBy) {
		t.Tried = slices.DeleteFunc(slices.Clone(t.Tried), func(dial string) bool { return dial == lostBy })
		return route.Elsewhere
	}
	return route.Done
}
