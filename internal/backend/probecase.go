package backend

import "time"

const (
	// failedProbes is how many probes in a row must fail for a verdict.
	failedProbes = 2
	// caseLife is how long a finding of the probes lasts if no later probe confirms it.
	caseLife = 30 * time.Second
	// maxProgressGap is the longest pause in a body that still counts as that body moving.
	maxProgressGap = 10 * time.Second
	// unwatchedLimit is how long an examination goes on for a backend that no pool has any more.
	unwatchedLimit = 15 * time.Second
)

// ProbeVerdict is what the probes have found against a backend, while another has passed them.
type ProbeVerdict uint8

// The verdicts.
const (
	NoVerdict ProbeVerdict = iota
	// Silent is for a backend that gives no response, and Failing for one that gives errors.
	Silent
	Failing
)

func (v ProbeVerdict) String() string { return [...]string{"", "silent", "failing"}[v] }

// probeCase is all that the probes have found of a backend. The backend's mutex guards it.
type probeCase struct {
	// probe is the latest, or nil. nextProbe is when another may begin.
	probe     *Probe
	nextProbe time.Time
	// patience is how long the next probe stays open at least.
	patience time.Duration
	// wasSlow is set if the last probe that ended had a late response.
	wasSlow bool
	// isExamined is set while a goroutine examines the backend, and watchedAt is when a pool last had it.
	isExamined bool
	watchedAt  time.Time
	// isByOperator is set if the probe is a health check that the ring runs for the operator, which no other response overrules.
	isByOperator bool

	verdict ProbeVerdict
	// since is when the verdict began, and status is that of the last probe's response, or 0.
	since  time.Time
	status int
	// failures counts the probes in a row that got an error while a control passed. The first of them ended at failingSince.
	failures     int
	failingSince time.Time
	// silentSince is when a silent backend's users began to wait for it. Time in which a body moves pushes it on.
	silentSince, movedAt time.Time
	// sharedAt is when no control has last passed either, or zero. isOverdue is set while a late probe awaits its control.
	sharedAt  time.Time
	isOverdue bool
	// isSharedStall is set if the backend's own probe had no response at sharedAt, and none has had one since.
	isSharedStall bool

	// confirmedAt is when a probe has last backed any of this up.
	confirmedAt time.Time
	// judgedAt is when the last probe began about which nothing is left to decide.
	judgedAt time.Time
	// passedAt is when a probe has last passed, answeredAt when a client has last
	// got a good response during a case, and acquittedAt when a finding has last ended.
	passedAt, answeredAt, acquittedAt time.Time
}

// isAgainst reports whether the backend has failed a probe that another has passed.
func (c *probeCase) isAgainst() bool { return c.verdict != NoVerdict || c.failures > 0 }

// sharesStall reports whether its probe is late, and no other backend is known to do better.
func (c *probeCase) sharesStall() bool {
	return c.isOverdue || !c.sharedAt.IsZero() && c.isSharedStall
}

// ProbeReport is a snapshot of what the probes have found.
type ProbeReport struct {
	Verdict ProbeVerdict
	Since   time.Time
	// Status is that of the last probe's response, or 0.
	Status int
	// PassedAt is when a probe has last passed, or zero.
	PassedAt time.Time
	// IsUnexplained is set if neither it nor any control passes, and it has answered no client since.
	IsUnexplained bool
}

// ProbeReport takes a snapshot.
func (b *Backend) ProbeReport() ProbeReport {
	b.mu.Lock()
	defer b.mu.Unlock()
	c := &b.probeCase
	return ProbeReport{
		Verdict:       c.verdict,
		Since:         c.since,
		Status:        c.status,
		PassedAt:      c.passedAt,
		IsUnexplained: !c.sharedAt.IsZero() && c.answeredAt.Before(c.probe.Began),
	}
}

// BeginExamination reports whether the caller is to examine the backend, as nobody does yet.
func (b *Backend) BeginExamination(isByOperator bool) bool {
	b.mu.Lock()
	defer b.unlock()
	c := &b.probeCase
	if c.isExamined {
		return false
	}
	c.isExamined = true
	c.isByOperator = isByOperator
	c.watchedAt = time.Now()
	return true
}

// ContinueExamination reports whether there is still something to find out. If not, or without canProbe, the examination has ended.
func (b *Backend) ContinueExamination(canProbe bool) bool {
	b.mu.Lock()
	defer b.unlock()
	c, now := &b.probeCase, time.Now()
	isOpen := c.probe != nil && c.probe.IsOpen()
	if !canProbe || now.Sub(c.watchedAt) > unwatchedLimit {
		if isOpen {
			c.probe.cancel()
		}
		b.acquit(now)
		b.suspicion.isRaised.Store(false)
		c.isExamined = false
		return false
	}
	if isOpen && c.verdict == Silent && !now.Before(c.probe.GiveUpAt) {
		c.probe.cancel()
	}
	c.isOverdue = c.isOverdue && isOpen
	c.isExamined = isOpen || c.sharesStall() || c.isAgainst() || b.IsSuspected(now)
	return c.isExamined
}

// NoteOverdue is called when a probe is late, before its control is asked.
func (b *Backend) NoteOverdue() {
	b.mu.Lock()
	defer b.unlock()
	b.probeCase.isOverdue = b.probeCase.probe.IsOpen()
}

// NoteControl records whether a control has passed while the backend's probe is late or has failed.
func (b *Backend) NoteControl(probe *Probe, controlPassed bool) {
	b.mu.Lock()
	defer b.unlock()
	b.noteControl(probe, controlPassed, time.Now())
}

// noteControl reports false if the probe has passed meanwhile, or has decided nothing. It needs mu.
func (b *Backend) noteControl(probe *Probe, controlPassed bool, now time.Time) bool {
	c := &b.probeCase
	c.isOverdue = false
	if !probe.IsOpen() && (probe.Result == Passed || probe.Result == Undecided) {
		return false
	}
	c.confirmedAt = now
	c.sharedAt = time.Time{}
	if !controlPassed {
		// The fault may be Caddy's own, so no user's time runs.
		c.sharedAt = now
		c.isSharedStall = probe.IsOpen() || probe.Result == Unanswered
		c.silentSince = now
		c.failingSince = now
	}
	return true
}

// Judge gives the verdict on a probe that has ended, or that is still open after its time.
func (b *Backend) Judge(probe *Probe, controlPassed bool) {
	b.mu.Lock()
	defer b.unlock()
	c, now := &b.probeCase, time.Now()
	isOpen := probe.IsOpen()
	if !isOpen {
		c.judgedAt = probe.Began
		defer b.wakeWaiters()
	}
	if !b.noteControl(probe, controlPassed, now) {
		return
	}
	hasAnsweredSince := !c.answeredAt.Before(probe.Began) && !c.isByOperator
	switch {
	case !controlPassed && c.verdict == NoVerdict:
		c.failures = 0
	case !controlPassed:
	case isOpen || probe.Result == Unanswered:
		// A backend that has answered a client meanwhile is silent only if it has stopped doing so.
		if !hasAnsweredSince || b.suspicion.isSilent(now) {
			c.convict(Silent, 0, now)
		}
	case !hasAnsweredSince:
		c.countFailure(probe.Status, now)
	}
}

func (c *probeCase) countFailure(status int, now time.Time) {
	if c.failures == 0 {
		c.failingSince = now
	}
	c.failures++
	if c.failures >= failedProbes {
		c.convict(Failing, status, now)
	}
}

func (c *probeCase) convict(verdict ProbeVerdict, status int, now time.Time) {
	if c.verdict == NoVerdict {
		c.since = now
	}
	if verdict == Silent && c.verdict != Silent {
		c.silentSince = now
		c.movedAt = now
		c.failures = 0
	}
	c.verdict = verdict
	c.status = status
}

// acquit ends all findings of the probes. It needs mu.
func (b *Backend) acquit(now time.Time) {
	c := &b.probeCase
	c.sharedAt = time.Time{}
	c.isOverdue = false
	b.clearVerdict(now)
	b.wakeWaiters()
}

func (b *Backend) clearVerdict(now time.Time) {
	c := &b.probeCase
	if c.isAgainst() {
		c.acquittedAt = now
		// Its errors may have ended with the fault that the probes saw.
		b.trialPause = 0
		b.nextTrial = Earlier(b.nextTrial, now)
		b.wakeWaiters()
	}
	c.verdict = NoVerdict
	c.failures = 0
	b.suspicion.triedAt.Store(0)
}

// acquitByResponse is for a good response to a client. It leaves a shared fault standing,
// since a cache whose origin is down still answers what it has.
func (b *Backend) acquitByResponse() {
	b.mu.Lock()
	defer b.unlock()
	now := time.Now()
	b.probeCase.answeredAt = now
	if !b.probeCase.isByOperator {
		b.clearVerdict(now)
	}
}

// NoteProgress is called when a body moves to or from the backend. One that is silent may only be busy with that request.
// began is when an upload began, and zero for a response. So the small bodies that a frozen backend's kernel takes count for nothing.
func (b *Backend) NoteProgress(began time.Time) {
	if !b.Has(FailsProbe) {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	c, now := &b.probeCase, time.Now()
	c.silentSince = Earlier(c.silentSince.Add(min(now.Sub(Later(c.movedAt, began)), maxProgressGap)), now)
	c.movedAt = now
}

// lapseCase ends the findings that no probe backs up any more. It needs mu.
func (b *Backend) lapseCase(now time.Time) {
	c := &b.probeCase
	c.watchedAt = now
	if !c.isAgainst() && c.sharedAt.IsZero() {
		return
	}
	// A port that refuses is an outage, which has rules of its own.
	if now.Sub(c.confirmedAt) > caseLife || !b.outage.since.IsZero() {
		b.acquit(now)
	}
}
