package backend

import (
	"context"
	"time"
)

const (
	// probeGap is the least time between two probes of one backend.
	probeGap = time.Second
	// maxProbeTime is how long a probe stays open. A late answer counts.
	maxProbeTime = 2 * time.Minute
	// After two probes in a row that took longer than probeGap, the next waits slowProbeFactor times as long, up to maxProbePause.
	// Otherwise probes would keep a backend with one worker and a slow front page busy. A single one may have met a freeze.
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

// Prober sends one HTTP probe with a Host header, which may be "". status is 0 without a response.
type Prober func(ctx context.Context, host string) (result ProbeResult, status int)

// Probe is one HTTP request of the ring's own, which asks whether a backend works.
type Probe struct {
	Host  string
	Began time.Time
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
func (b *Backend) StartProbe(host string, send Prober) (probe *Probe, due time.Time) {
	b.mu.Lock()
	defer b.unlock()
	c, now := &b.probeCase, time.Now()
	if c.probe != nil && c.probe.IsOpen() {
		return c.probe, now
	}
	if now.Before(c.nextProbe) {
		return nil, c.nextProbe
	}
	ctx, cancel := context.WithTimeout(context.Background(), maxProbeTime)
	probe = &Probe{Host: host, Began: now, Done: make(chan struct{}), cancel: cancel}
	c.probe = probe
	b.suspicion.isRaised.Store(false)
	go func() {
		defer cancel()
		result, status := send(ctx, host)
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
	if result != Unanswered {
		b.suspicion.endSilence()
	}
	if result == Passed {
		c.passedAt = now
		c.judgedAt = probe.Began
		b.acquit(now)
	}
	c.nextProbe = probe.Began.Add(probeGap)
	// A backend that is off the ring, or still silent, has no better use for its time.
	took := now.Sub(probe.Began)
	isSlow := took > probeGap && result != Unanswered && c.verdict == NoVerdict
	if isSlow && c.wasSlow {
		c.nextProbe = now.Add(min(slowProbeFactor*took, maxProbePause))
	}
	c.wasSlow = isSlow
}
