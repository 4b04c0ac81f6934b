package route

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

const (
	// promptly is the time in which a control has to pass, and after which a probe is late.
	promptly = time.Second
	// DefaultSilence is how long a probe may go without a response before its backend is silent.
	DefaultSilence = 3 * time.Second
	// lateAnswerTime is how much longer than that a first probe stays open.
	lateAnswerTime = 2 * time.Second
	// maxControls is how many other backends are asked in turn.
	maxControls = 3
	// controlInterval is how often the control is repeated while a verdict stands.
	controlInterval = 5 * time.Second
)

// Probes says how a ring asks its backends whether they work.
type Probes struct {
	// Send sends one probe to a dial address.
	Send func(ctx context.Context, address string, site backend.Site) (result backend.ProbeResult, status int)
	// Silence is how long a probe may go without a response.
	Silence time.Duration
	// Interval is 0 unless every backend is probed that often, whether it is suspected or not.
	Interval time.Duration
	// ResponseTimeout is response_header_timeout, or 0.
	ResponseTimeout time.Duration
}

// ExamineSuspects has the backends probed that have given cause for that. The watcher calls it in every round.
func (p *Pool) ExamineSuspects(now time.Time) {
	if p.Probes == nil {
		return
	}
	for member, b := range p.Backends {
		if p.isDueForCheck(b, now) || b.HasStalledUnderLoad(now) {
			b.Suspect()
		}
		if b.IsSuspected(now) {
			p.examine(b, p.Table.Addresses[member])
		}
	}
	for _, d := range p.Lingering(now) {
		if d.IsSuspected(now) {
			p.examine(d.Backend, d.Upstream.String())
		}
	}
	p.markUnproven()
}

// isDueForCheck reports whether the operator's health check has to be run on a backend now.
func (p *Pool) isDueForCheck(b *backend.Backend, now time.Time) bool {
	if p.Probes.Interval == 0 {
		return false
	}
	last := b.LastProbe()
	return last == nil || !last.IsOpen() && (now.Sub(last.Began) >= p.Probes.Interval || b.Has(backend.Unproven))
}

// markUnproven keeps keys from the backends that have joined and have yet to pass the operator's health check.
// While no backend has passed, it keeps them from none, since that check may be wrong.
func (p *Pool) markUnproven() {
	isChecked := p.Probes != nil && p.Probes.Interval > 0
	hasPassed := func(b *backend.Backend) bool { return !b.ProbeReport().PassedAt.IsZero() }
	anyPassed := isChecked && slices.ContainsFunc(p.Backends, hasPassed)
	for _, b := range p.Backends {
		b.Set(backend.Unproven, anyPassed && !b.Joined.IsZero() && !hasPassed(b))
	}
}

// examine has a goroutine probe a backend for as long as there is cause, unless one does already.
func (p *Pool) examine(b *backend.Backend, address string) {
	if p.Probes == nil || b.Has(backend.Refusing) || p.VariesByRequest(address) {
		return
	}
	if b.BeginExamination(p.Probes.Interval > 0) {
		go (&examination{pool: p, backend: b, address: address}).run()
	}
}

// examination finds out whether one backend works. A probe that fails proves nothing by itself, since
// the fault may be one that all backends share, or Caddy's own. So the same probe goes to another, as a control.
type examination struct {
	// pool is the latest snapshot that has been seen.
	pool    *Pool
	backend *backend.Backend
	address string
	// control is the backend that has last passed, or nil, and controlledAt when any was last asked.
	control      *backend.Backend
	controlledAt time.Time
}

func (x *examination) run() {
	for {
		x.pool = x.pool.newestOfAnyKind()
		if !x.backend.ContinueExamination(x.pool.Probes != nil && !x.backend.Has(backend.Refusing)) {
			return
		}
		site := x.backend.NextSite(x.pool.Counters.LatestSite.Get())
		probe, due := x.pool.startProbe(x.backend, x.address, site)
		if probe == nil {
			time.Sleep(min(time.Until(due), promptly))
			continue
		}
		x.follow(probe)
	}
}

// follow returns when a probe has been judged: at its end, or after one more control while it stays open.
func (x *examination) follow(probe *backend.Probe) {
	if !endsBy(probe, probe.Began.Add(promptly)) {
		silentAt := probe.Began.Add(x.pool.Probes.Silence)
		if time.Now().Before(silentAt) {
			x.backend.NoteOverdue()
			x.backend.NoteControl(probe, x.askControls(probe.Site))
		}
		if !endsBy(probe, silentAt) {
			// This control also gives an answer time to arrive, if Caddy itself has been paused.
			x.backend.Judge(probe, x.askControls(probe.Site))
			next := time.Now().Add(controlInterval)
			if time.Now().Before(probe.GiveUpAt) {
				next = backend.Earlier(next, probe.GiveUpAt)
			}
			if !endsBy(probe, next) {
				return
			}
		}
	}
	switch {
	case probe.Result == backend.Passed:
	case probe.Result == backend.Undecided:
		// If its port has closed, that is for the port's check to find.
		x.backend.CheckPort(x.pool.Dialer(x.address))
		x.backend.Judge(probe, false)
	case x.backend.Has(backend.FailsProbe) && time.Since(x.controlledAt) < controlInterval:
		x.backend.Judge(probe, x.control != nil)
	default:
		x.backend.Judge(probe, x.askControls(probe.Site))
	}
}

// endsBy waits for a probe until a time at most, and reports whether it has ended.
func endsBy(probe *backend.Probe, deadline time.Time) bool {
	if probe.IsOpen() {
		Sleep(context.Background(), deadline, probe.Done, nil, nil)
	}
	return !probe.IsOpen()
}

// askControls sends the probe to other backends in turn, and reports whether one has passed promptly.
func (x *examination) askControls(site backend.Site) bool {
	candidates := x.controls()
	x.control = nil
	for _, member := range candidates {
		if x.pool.passesPromptly(member, site) {
			x.control = x.pool.Backends[member]
			break
		}
	}
	x.controlledAt = time.Now()
	return x.control != nil
}

// controls returns the members that can vouch for the probe, with the one that has last done so first.
func (x *examination) controls() (members []int) {
	p := x.pool
	own := slices.Index(p.Backends, x.backend)
	first := slices.Index(p.Backends, x.control)
	if first < 0 {
		first = rand.IntN(max(len(p.Backends), 1))
	}
	for i := 0; i < len(p.Backends) && len(members) < maxControls; i++ {
		member := (first + i) % len(p.Backends)
		b := p.Backends[member]
		isOtherVersion := own != ring.None && p.Table.VersionName(member) != p.Table.VersionName(own)
		switch {
		case member == own, p.VariesByRequest(p.Table.Addresses[member]):
		case b.Has(backend.Refusing | backend.FailsProbe | backend.Unproven):
			// Passive checks rule out no control, since any client can make those fail.
		case p.Table.Backup[member]:
			// A backup may be a fixed page, which passes whatever is wrong.
		case (b.Has(backend.Draining) || p.Balancer.Weights[member] == 0) && !isOtherVersion:
		default:
			members = append(members, member)
		}
	}
	return members
}

// passesPromptly probes a member as a control. A probe for the same site that has only just begun will do.
func (p *Pool) passesPromptly(member int, site backend.Site) bool {
	b := p.Backends[member]
	probe := b.LastProbe()
	// It may have to wait for its turn, or for a probe for another site.
	turnBy := time.Now().Add(promptly)
	for probe == nil || probe.Site != site || time.Since(probe.Began) >= promptly {
		var due time.Time
		probe, due = p.startProbe(b, p.Table.Addresses[member], site)
		switch {
		case probe == nil && due.After(turnBy):
			return false
		case probe == nil:
			time.Sleep(time.Until(due))
		case time.Since(probe.Began) >= promptly, probe.Site != site && !endsBy(probe, turnBy):
			return false
		}
	}
	return endsBy(probe, probe.Began.Add(promptly)) && probe.Result == backend.Passed
}

func (p *Pool) startProbe(b *backend.Backend, address string, site backend.Site) (probe *backend.Probe, due time.Time) {
	send := func(ctx context.Context, site backend.Site) (backend.ProbeResult, int) {
		return p.Probes.Send(ctx, address, site)
	}
	return b.StartProbe(site, p.Probes.Silence+lateAnswerTime, send)
}

// NoteResponse tells the try's backend of a response with a status, to a request for a site. It follows Report.
func (t *Try) NoteResponse(status int, site backend.Site) {
	if t.Backend == nil || t.Pool.Probes == nil {
		return
	}
	t.Backend.NoteResponse(t.isForAsset, t.Result == backend.Answered)
	if status/100 == 2 {
		t.Backend.NoteSite(t.Pool.Counters.LatestSite.Set(site))
	}
}

// noteRequest is called when the try is sent.
func (t *Try) noteRequest() {
	if t.Backend == nil || t.Pool.Probes == nil {
		return
	}
	t.isForAsset = t.Caller.IsForAsset()
	t.Backend.NoteRequest(t.isForAsset, time.Now())
	if t.Outcome == balance.Overloaded || t.Outcome == balance.HotKey {
		t.Pool.Backends[t.Owner].NoteTurnedAway()
	}
}

// AwaitVerdict waits a moment for a fresh probe of the try's backend, and for its control.
func (t *Try) AwaitVerdict() { t.awaitVerdict(promptly + controlMargin) }

// isFailingProbes reports whether the try's backend has failed a probe that a control has passed. The request's
// error may be the app's own answer, so it waits only briefly, and not at all if the backend has just been probed.
func (t *Try) isFailingProbes() bool {
	if time.Since(t.Backend.Trouble(0).JudgedAt) >= promptly {
		t.awaitVerdict(controlMargin)
	}
	return !t.Backend.Trouble(0).FailsProbeSince.IsZero()
}

func (t *Try) awaitVerdict(limit time.Duration) {
	if t.Pool.Probes == nil || t.Pool.VariesByRequest(t.Upstream.String()) {
		return
	}
	failedAt := t.History().FailedAt
	deadline := failedAt.Add(limit)
	for time.Now().Before(deadline) {
		trouble := t.Backend.Trouble(0)
		isDecided := !trouble.FailsProbeSince.IsZero() || !trouble.JudgedAt.Before(failedAt) || trouble.SharesFault
		if isDecided || !Sleep(t.Context, deadline, trouble.Changed, nil, nil) {
			return
		}
	}
}

// controlMargin is the time that a probe and its control get, if the probe had to wait its turn.
const controlMargin = 100 * time.Millisecond
