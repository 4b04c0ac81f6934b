package caddyhost

import (
	"errors"
	"math"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Only Caddy's loop of tries can reach another upstream with its own header_up, TLS and counts. So the ring borrows
// that loop: it takes the operator's retry options out of the proxy, lets the loop run freely, and ends it by itself.

const (
	// roundsUnderAnotherPolicy bounds the loop where one of Caddy's policies, which cannot end it, has the ring as its fallback.
	roundsUnderAnotherPolicy = 32
	// defaultTryInterval is Caddy's, which applies with lb_try_duration.
	defaultTryInterval = 250 * time.Millisecond
	// noAddress is the dial address of a stand-in for no backend at all.
	noAddress = "none.invalid:0"
)

// loop has the operator's retry options, beside the limits.
type loop struct {
	interval time.Duration
	// match is lb_retry_match, or nil.
	match caddyhttp.MatcherSets
	// ownsLoop is false if Caddy still applies the limits, because they are also for the tries of another policy.
	ownsLoop bool
	// isOutermost is false if the proxy's first ring is the fallback of one of Caddy's policies.
	isOutermost bool
}

// borrowLoop is called while the proxy is being provisioned.
func (p *Proxy) borrowLoop(ctx caddy.Context, config *Config) error {
	lb := p.LoadBalancing
	p.Limits = route.Limits{Retries: lb.Retries, Duration: time.Duration(lb.TryDuration)}
	if err := p.installMatchers(ctx, config); err != nil {
		return err
	}
	ancestors := ctx.Modules()
	p.isOutermost = ancestors[len(ancestors)-2] == caddy.Module(p.Handler)
	p.ownsLoop = p.isOutermost || !p.Limits.AreWritten()
	if !p.ownsLoop {
		return nil
	}
	if p.Limits.AreWritten() {
		p.interval = time.Duration(lb.TryInterval)
	}
	if p.Limits.Duration > 0 && p.interval == 0 {
		p.interval = defaultTryInterval
	}
	lb.TryDuration = 0
	lb.TryInterval = 0
	lb.Retries = math.MaxInt
	if !p.isOutermost {
		lb.Retries = roundsUnderAnotherPolicy
	}
	return nil
}

// stage is where a request stands in the present round of Caddy's loop.
type stage uint8

const (
	// unselected is a round in which Select has given Caddy no upstream.
	unselected stage = iota
	// selected is one that the transport is to send, and givingUp one in which it only gives the client the last result.
	selected
	givingUp
	// over is a round after which Caddy is to stop.
	over
	// retrying is one after which it is to go round again. With retryingBlank, it has been given a blank response for that.
	retrying
	retryingBlank
	// overtaken is for a request whose latest try another policy has routed.
	overtaken
)

// loopState is a request's part in Caddy's loop.
type loopState struct {
	rounds int32
	stage  stage
	// isOwnRetry is set if the next round is a retry that the operator has not asked for.
	isOwnRetry bool
	// wasSent is set once any try has reached the transport.
	wasSent bool
	// hasSpentFailures is set once the request has caused all the passive failures that it would under a policy of Caddy's.
	hasSpentFailures bool
}

// passOf returns the pass of a request whose latest try one of the proxy's rings has routed, or nil.
func (p *Proxy) passOf(r *http.Request) *pass {
	latest := latestPass(r.Context())
	if latest == nil || latest.policy.Proxy != p || latest.stage == overtaken {
		return nil
	}
	return latest
}

// steersLoop is false for a ring that is another ring's fallback, or has no proxy.
func (p *pass) steersLoop() bool { return p.policy.Proxy != nil && p.Outer() == nil }

func (p *pass) beginRound() {
	if p.stage == retryingBlank {
		forgetBlankResponse(ReplacerOf(p.Context))
	}
	p.rounds++
	p.stage = unselected
}

// beginRetry waits for lb_try_interval, and begins the next try. It reports false if the request cannot go on.
func (p *pass) beginRetry() bool {
	if p.steersLoop() && p.policy.Proxy.interval > 0 && !p.isOwnRetry {
		if !route.Sleep(p.Context, time.Now().Add(p.policy.Proxy.interval), nil, nil, nil) {
			return false
		}
	}
	return p.Retry()
}

// findNone is for a round in which no backend is available. Caddy asks again if the operator's limits allow that.
func (p *pass) findNone() *reverseproxy.Upstream {
	if !p.steersLoop() {
		return nil
	}
	host := p.policy.Proxy
	// Caddy too stops waiting for a backend when its config ends.
	isCutShort := p.Context.Err() != nil || host.interval > 0 && host.isRetired()
	// The ring's own retry of a request that has arrived somewhere does not wait for a backend.
	isCutShort = isCutShort || p.isOwnRetry && p.Budget().HasArrived()
	if !host.Limits.AreWritten() || !p.Budget().HasRetry() || isCutShort || !p.loopHasRoom() {
		return p.giveUp()
	}
	p.Budget().Spend()
	p.stage = retrying
	p.isOwnRetry = false
	return nil
}

// giveUp ends Caddy's loop. That takes one more call of the transport, since Caddy would ask again after nil.
func (p *pass) giveUp() *reverseproxy.Upstream {
	if !p.steersLoop() {
		return nil
	}
	p.stage = givingUp
	if !p.wasSent {
		return StandIn(noAddress)
	}
	last, _ := ReplacerOf(p.Context).GetString(proxyPrefix + "upstream.address")
	return StandIn(last)
}

// loopHasRoom reports whether Caddy would go round again if it were told to.
func (p *pass) loopHasRoom() bool {
	lb := p.policy.Proxy.LoadBalancing
	if lb.Retries > 0 && int(p.rounds) > lb.Retries {
		return false
	}
	return lb.TryDuration == 0 || time.Since(p.Budget().Began()) < time.Duration(lb.TryDuration)
}

// roundTrip sends the try that Select has decided, and gives Caddy what makes it stop or go round again.
func (p *pass) roundTrip(r *http.Request) (*http.Response, error) {
	if p.stage == givingUp {
		if !p.wasSent {
			// They describe the stand-in.
			ReplacerOf(p.Context).DeleteByPrefix(proxyPrefix + "upstream.")
		}
		return p.stop(p.GiveUp())
	}
	p.wasSent = true
	if p.usesStandIn() && p.Upstream != nil {
		p.OnEnd(p.countOnUpstream())
	}
	var began time.Time
	if p.Ring.LatencyLimit > 0 {
		began = time.Now()
	}
	o, step := p.Send(r)
	if step.To == route.Done {
		return p.stop(o)
	}
	isSlow := p.Ring.LatencyLimit > 0 && time.Since(began) >= p.Ring.LatencyLimit
	return p.goRound(o, step, isSlow)
}

func (p *pass) stop(o proxy.Outcome) (*http.Response, error) {
	p.stage = over
	if o.Rejected {
		markRejected(o.Response)
	}
	return o.Response, final(o.Err)
}

// goRound ends a failed try that another follows. isSlow is set if it has reached unhealthy_latency, and so counts as a failure in any case.
func (p *pass) goRound(o proxy.Outcome, step route.Step, isSlow bool) (*http.Response, error) {
	p.isOwnRetry = step.IsOwn
	// A backend that may yet serve the request has not failed it.
	isNoFailure := o.IsOwn || step.To == route.Again && step.IsOwn
	if isNoFailure && !o.Rejected && !isSlow && p.policy.Proxy.ownsLoop {
		p.stage = retryingBlank
		return blankResponse(), nil
	}
	p.stage = retrying
	// Only a retry that the operator has asked for makes up for the failure that Caddy is about to count.
	p.hasSpentFailures = p.hasSpentFailures || step.IsOwn
	if o.Err != nil || o.Rejected {
		return o.Response, o.Err
	}
	// The exchange keeps the response, and Caddy closes the one that it gets.
	headOnly := *o.Response
	headOnly.Body = http.NoBody
	return &headOnly, nil
}

// final hides that an error is a failed dial, which Caddy would retry without asking.
func final(err error) error {
	if isDialError(err) {
		return errors.New(err.Error())
	}
	return err
}
