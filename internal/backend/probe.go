package backend

import (
	"context"
	"time"
)

const (
	// probeGap is the least time between two probes of one backend.
	probeGap = time.Second
	// maxProbeTime is the longest that a probe stays open. A late answer counts.
	maxProbeTime = 2 * time.Minute
	// After a probe that took longer than probeGap, the next waits slowProbeFactor times as long, up to maxProbePause.
	// Otherwise probes would keep a backend with one worker and a slow front page busy.
	slowProbeFactor = 10
	maxProbePause   = time.Minute
)

// ProbeResult is how a probe has ended.
type ProbeResult uint8

// The results.
const (
	// Undecided is a probe that was refused or lost its connection.
	Undecided ProbeResult = iota
	Passed
	// Failed is one that got a response which does not pass.
	Failed
	// Unanswered is one that a timeout has ended.
	Unanswered
)

// Prober sends one HTTP probe for a site, which may be the zero value. status is 0 without a response.
type Prober func(ctx context.Context, site Site) (result ProbeResult, status int)

// Probe is one HTTP request of the ring's own, which asks whether a backend works.
type Probe struct {
	Site Site
	// Began is when it was sent, and GiveUpAt when a fresh one is to take its place if the backend is silent.
	Began, GiveUpAt time.Time
	// Done is closed when it has ended. Result and Status may be read from then on.
	Done   chan struct{}
	Result ProbeResult
	Status int

	cancel context.CancelFunc
}

// IsOpen reports whether the probe has yet to end.
func (p *Probe) IsOpen() bool {
	select {
	case <-p.Done:
		return false
	default:
		return true
	}
}

// StartProbe returns the backend's open probe, or else begins one. It returns nil, and the time of the next, if none is due.
//
// The probe of a silent backend is given up after the time in patience, which doubles with each that goes unanswered. A backend that has
// recovered may never answer the probe that met its fault, and one that is only busy should not find a pile of them.
func (b *Backend) StartProbe(site Site, patience time.Duration, send Prober) (probe *Probe, due time.Time) {
	b.mu.Lock()
	defer b.unlock()
	c, now := &b.probeCase, time.Now()
	if c.probe != nil && c.probe.IsOpen() {
		return c.probe, now
	}
	if now.Before(c.nextProbe) {
		return nil, c.nextProbe
	}
	c.patience = max(c.patience, patience)
	ctx, cancel := context.WithTimeout(context.Background(), maxProbeTime)
	probe = &Probe{Site: site, Began: now, GiveUpAt: now.Add(c.patience), Done: make(chan struct{}), cancel: cancel}
	c.probe = probe
	b.suspicion.isRaised.Store(false)
	go func() {
		defer cancel()
		result, status := send(ctx, site)
		b.endProbe(probe, result, status)
	}()
	return probe, now
}

// LastProbe returns the backend's latest probe, or nil.
func (b *Backend) LastProbe() *Probe {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.probeCase.probe
}

func (b *Backend) endProbe(probe *Probe, result ProbeResult, status int) {
	b.mu.Lock()
	defer b.unlock()
	c, now := &b.probeCase, time.Now()
	probe.Result = result
	probe.Status = status
	close(probe.Done)
	if result == Unanswered {
		c.patience = min(2*c.patience, maxProbeTime)
	} else {
		b.suspicion.endSilence()
		c.isSharedStall = false
		// A page that is slow gets the time that it needs.
		c.patience = min(2*now.Sub(probe.Began), maxProbeTime)
	}
	// A client may have got its answer, and ended the verdict, a moment before the probe did.
	wasSilent := c.verdict == Silent || c.acquittedAt.After(probe.Began)
	if result == Passed {
		c.passedAt = now
		c.judgedAt = probe.Began
		b.acquit(now)
	}
	c.nextProbe = probe.Began.Add(probeGap)
	// A backend that is off the ring, or still silent, has no better use for its time.
	took := now.Sub(probe.Began)
	isSlow := took > probeGap && result != Unanswered && c.verdict == NoVerdict
	// One late answer from a silent backend may be the end of a freeze, and the next freeze must be found as quickly.
	if isSlow && (c.wasSlow || !wasSilent) {
		c.nextProbe = now.Add(min(slowProbeFactor*took, maxProbePause))
	}
	c.wasSlow = isSlow
}
