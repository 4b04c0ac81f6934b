package session

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// These are the causes of a move that a request finds. The table of pins has further ones.
const (
	FailedAttempt pin.Cause = "failed_attempt"
	Refused       pin.Cause = "refused"
	Failing       pin.Cause = "failing"
	Silent        pin.Cause = "silent"
	ActiveChecks  pin.Cause = "active_checks"
	PassiveChecks pin.Cause = "passive_checks"
	LeftPool      pin.Cause = "left_pool"
	PageLoad      pin.Cause = "page_load"
)

const (
	// minFailures is how many of a user's requests must fail before their own clock can move them.
	minFailures = 3
	// silenceGrace is how long the users of a silent backend stay. Its one worker may be busy with a long request, and it still has its sessions.
	silenceGrace = time.Minute
	// returnTime is how long it may take to notice that a backend is back from a long outage.
	returnTime = 1200 * time.Millisecond
)

// ruling is what becomes of a request whose session is on a backend. The zero value sends it there.
type ruling struct {
	// leave is why the session is given up, or "".
	leave pin.Cause
	wait  Wait
	// futile is set if the backend is away, and there is nothing to wait for and nowhere to go.
	futile bool
}

// rule is one row of the rules for moving a user.
type rule struct {
	name string
	when func(*situation) bool
	then func(*situation) ruling
}

// rules decide about a request whose user's backend is in trouble. The first that applies wins, and if none does,
// the request goes to that backend. A user who leaves has moved only once another backend has answered them.
var rules = [...]rule{
	{"without hold, a failed try ends the session", (*situation).hasFailedWithoutHold, leaveFor(FailedAttempt)},
	{"the backend has refused connections for hold", (*situation).hasOutlastedOutage, leaveFor(Refused)},
	{"it has refused for hold, and so have all others", (*situation).isInBlackout, func(*situation) ruling { return ruling{futile: true} }},
	{"it refuses connections", (*situation).mustWaitForPort, (*situation).waitForPort},
	{"without hold, it fails passive checks", (*situation).failsPassiveChecksWithoutHold, leaveFor(PassiveChecks)},
	{"without hold, it fails active checks", (*situation).failsActiveChecksWithoutHold, leaveFor(ActiveChecks)},
	{"it has just begun to fail active checks", (*situation).hasBegunToFailChecks, (*situation).waitForChecks},
	{"it has failed active checks for hold", (*situation).hasOutlastedChecks, leaveFor(ActiveChecks)},
	{"it has been silent for a minute", (*situation).hasOutlastedSilence, leaveFor(Silent)},
	{"it has failed this request, and its probes for hold", (*situation).hasOutlastedFailedProbes, leaveFor(Failing)},
	{"it has failed this request, and has just begun to fail its probes", (*situation).hasFailedWithProbes, (*situation).waitForProbes},
	{"it has failed this user's requests for hold", (*situation).hasFailedUserForHold, leaveFor(Failing)},
}

func leaveFor(cause pin.Cause) func(*situation) ruling {
	return func(*situation) ruling { return ruling{leave: cause} }
}

// situation is what the rules know of one request and its user's backend.
type situation struct {
	visit    *Visit
	pool     *Pool
	options  *Config
	backend  *backend.Backend
	upstream backend.Upstream
	trouble  backend.Trouble
	now      time.Time
	// failedHere is set if this backend is the last that has failed the request.
	failedHere bool
	// outage is the zero value unless the backend refuses connections.
	outage outage
}

// outage goes by the backend's clock and not the request's, so that only the first users wait.
type outage struct {
	isOn bool
	// due is when it will have lasted hold, and overdue is set from then on.
	due     time.Time
	overdue bool
	// witnessed is set if another backend has been up meanwhile.
	witnessed bool
	// met is set if a connection has been refused since the request came. Nobody moves for what only others have met.
	met bool
	// portIsOpen is set if a port check has found that since then.
	portIsOpen bool
}

// judge applies the rules to a visit whose user is on a backend of a pool.
func (v *Visit) judge(p *Pool, b *backend.Backend, u backend.Upstream) ruling {
	s := v.situationOn(p, b, u)
	if applied := s.firstRule(); applied != nil {
		return applied.then(s)
	}
	return ruling{}
}

func (s *situation) firstRule() *rule {
	for i := range rules {
		if rules[i].when(s) {
			return &rules[i]
		}
	}
	return nil
}

func (v *Visit) situationOn(p *Pool, b *backend.Backend, u backend.Upstream) *situation {
	s := &situation{
		visit:      v,
		pool:       p,
		options:    &p.Sessions.Config,
		backend:    b,
		upstream:   u,
		trouble:    b.Trouble(v.Key.Hash()),
		now:        time.Now(),
		failedHere: v.History().FailedOn == b,
	}
	if !s.trouble.RefusingSince.IsZero() {
		s.outage = s.describeOutage()
	}
	return s
}

func (s *situation) describeOutage() outage {
	arrival := s.visit.request.Arrival()
	start, witnessed := s.pool.clockStart(s.backend, s.trouble.RefusingSince, ofPort, s.now)
	due := start.Add(s.options.Hold)
	if !witnessed && len(s.pool.Backends) > 1 {
		// If another backend has just come back, this one may be about to.
		due = backend.Later(due, arrival.Add(min(returnTime, s.options.Hold)))
	}
	openAt := s.trouble.OpenAt
	return outage{
		isOn:       true,
		due:        due,
		overdue:    !s.now.Before(due),
		witnessed:  witnessed,
		met:        s.failedHere || !s.trouble.RefusedAt.Before(arrival),
		portIsOpen: !openAt.IsZero() && (!s.failedHere || !openAt.Before(s.visit.History().FailedAt)),
	}
}

func (s *situation) hasFailedWithoutHold() bool {
	return s.options.Hold == 0 && !s.options.Strict && slices.Contains(s.visit.Tried, s.upstream.String())
}

func (s *situation) hasOutlastedOutage() bool {
	if !s.outage.overdue || !s.outage.witnessed {
		return false
	}
	// A port that has just opened deserves a try, unless the request has had a connection to it already.
	isPromising := s.outage.portIsOpen && !s.visit.Budget().HasArrived()
	return s.trouble.User.Leaving || s.visit.request.givenUp == s.backend || s.outage.met && !isPromising
}

// isClosed reports whether the request cannot be sent to the backend now.
func (s *situation) isClosed() bool {
	return s.outage.isOn && (!s.outage.portIsOpen || !s.visit.Budget().MayResend())
}

func (s *situation) isInBlackout() bool {
	return s.isClosed() && s.outage.overdue && (s.outage.met || s.visit.DryRun)
}

// mustWaitForPort takes a trial for a backend whose port cannot be checked, if one is due: only a request can find that one back.
func (s *situation) mustWaitForPort() bool {
	if !s.isClosed() {
		return false
	}
	if s.visit.DryRun || s.pool.Dialer(s.upstream.String()) != nil {
		return true
	}
	isTrial := s.outage.overdue || !s.visit.Budget().HasTimedOut() && s.backend.TakeTrial(false)
	return !isTrial
}

// waitForPort also starts a port check, if the request has yet to meet the outage itself.
func (s *situation) waitForPort() ruling {
	until := s.outage.due
	dial := s.pool.Dialer(s.upstream.String())
	switch {
	case s.visit.DryRun:
	case dial == nil:
		until = backend.Earlier(until, s.now.Add(time.Second))
	case s.outage.overdue:
		until = s.now.Add(backend.PortCheckLimit)
		s.backend.CheckPort(dial)
	case !s.outage.met:
		s.backend.CheckPort(dial)
	}
	return s.waitUntil(until)
}

func (s *situation) waitUntil(until time.Time) ruling {
	return ruling{wait: Wait{Until: until, changed: s.trouble.Changed, backend: s.backend}}
}

func (s *situation) failsPassiveChecksWithoutHold() bool {
	return s.options.Hold == 0 && s.pool.Checks.Poll(s.upstream) == backend.FailsPassiveChecks
}

func (s *situation) failsActiveChecksWithoutHold() bool {
	if s.options.Hold > 0 {
		return false
	}
	since := s.trouble.FailsChecksSince
	lingers := s.options.Linger > 0 && (since.IsZero() || s.now.Sub(since) < s.options.Linger)
	fails := s.pool.Checks.Poll(s.upstream) == backend.FailsActiveChecks || s.backend.Has(backend.Suspect)
	return fails && !lingers
}

// failsChecks reports whether a ring with hold has to heed the backend's active checks.
func (s *situation) failsChecks() bool {
	since := s.trouble.FailsChecksSince
	return s.options.Hold > 0 && !since.IsZero() && s.now.Sub(since) >= s.options.Linger
}

func (s *situation) hasBegunToFailChecks() bool {
	return s.failsChecks() && s.now.Sub(s.trouble.FailsChecksSince) < s.options.Hold
}

func (s *situation) waitForChecks() ruling {
	return s.waitUntil(s.trouble.FailsChecksSince.Add(s.options.Hold))
}

func (s *situation) hasOutlastedChecks() bool {
	return s.failsChecks() && s.trouble.ChecksConfirmed && s.pool.hasLastedHold(s.backend, s.trouble.FailsChecksSince, s.now)
}

// hasOutlastedSilence goes by response_header_timeout in place of the minute, if the operator has written that.
func (s *situation) hasOutlastedSilence() bool {
	if s.trouble.SilentSince.IsZero() || s.pool.Probes == nil {
		return false
	}
	grace := max(cmp.Or(s.pool.Probes.ResponseTimeout, silenceGrace), s.options.Hold)
	return s.now.Sub(s.trouble.SilentSince) >= grace
}

// hasFailedWithProbes reports whether the probes show that the request's failure was the backend's, as when an app restarts behind its web server.
func (s *situation) hasFailedWithProbes() bool {
	return s.failedHere && !s.trouble.FailsProbeSince.IsZero()
}

func (s *situation) hasOutlastedFailedProbes() bool {
	since := s.trouble.FailsProbeSince
	hasFailed := s.failedHere || s.trouble.User.Leaving
	return hasFailed && !since.IsZero() && s.now.Sub(since) >= s.options.Hold
}

func (s *situation) waitForProbes() ruling {
	return s.waitUntil(s.trouble.FailsProbeSince.Add(s.options.Hold))
}

func (s *situation) hasFailedUserForHold() bool {
	user := s.trouble.User
	if user.Failures < minFailures || !s.failedHere && !user.Leaving {
		return false
	}
	// A stream that is still open shows that the backend has the session.
	s.visit.OpenPin()
	return !s.visit.Pin.Streaming() && s.pool.hasLastedHold(s.backend, user.Since, s.now)
}

// judgeGuess is for a pin whose backend has never answered the key, so that there is no session to wait for.
// It returns why the key leaves, or "".
func (v *Visit) judgeGuess(member int) pin.Cause {
	b, u := v.Pool.Backends[member], v.Upstreams[member]
	switch {
	case slices.Contains(v.Tried, u.String()), b.Has(backend.Erring), b.Trouble(v.Key.Hash()).User.Failures > 0:
		return FailedAttempt
	case b.Has(backend.Refusing):
		return Refused
	case b.Has(backend.FailsProbe):
		return Failing
	case v.Pool.Checks.Poll(u) == backend.FailsPassiveChecks:
		return PassiveChecks
	case !u.Healthy() || b.Has(backend.Suspect):
		return ActiveChecks
	}
	return ""
}
