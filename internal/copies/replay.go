package copies

import (
	"bytes"
	"io"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

const (
	// replayPause is the time between a failed replay and the next.
	replayPause = time.Second
	// maxRejections is how often a cache that works may fail one broadcast, before it is taken to do so for ever.
	maxRejections = 3
)

// replayState says how the sending of a backlog is going. The mutex of the backlogs guards it.
type replayState struct {
	// ended is closed when the running replay ends. It is nil while none runs.
	ended chan struct{}
	// isTaking is set once the cache has taken a broadcast of the running replay, and sentAt is when the latest was sent.
	isTaking bool
	sentAt   time.Time

	// The rest is about the oldest kept broadcast. failedAt is when it has last failed, or zero, and failure says how.
	failedAt time.Time
	failure  string
	// hasHung is set if that was by a timeout.
	hasHung bool
	// rejections counts the failures for which the cache's being away is no explanation.
	rejections int
}

// isUnreachable reports whether a member is known to give no response. One that only fails a check or a probe may still take a purge.
func isUnreachable(p *route.Pool, member int) bool {
	b := p.Backends[member]
	// Where the port cannot be checked, only a request can find out that it is open again.
	isRefusing := b.Has(backend.Refusing) && p.DialerOf(member) != nil
	return isRefusing || b.Has(backend.FailsProbe) && b.ProbeReport().Verdict == backend.Silent
}

// startDueReplays begins a replay for each cache that is behind and may be back.
func (s *backlogs) startDueReplays(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range s.all {
		isDue := len(b.kept) > 0 && b.isListed() && now.Sub(b.failedAt) >= replayPause
		if isDue && !isUnreachable(b.listing.pool, b.listing.member) {
			b.startReplay()
		}
	}
}

// startReplay begins a replay, unless one runs or nothing is kept. It needs the mutex of the backlogs, and a cache that is listed.
func (b *backlog) startReplay() {
	if b.ended == nil && len(b.kept) > 0 {
		b.ended = make(chan struct{})
		go b.runReplay()
	}
}

// replay is the sending of one kept broadcast to a cache.
type replay struct {
	*listing
	backlog *backlog
}

// runReplay sends a cache the broadcasts that it has missed, one after another, until all are done or one fails.
func (b *backlog) runReplay() {
	s := b.owner
	s.mu.Lock()
	defer s.mu.Unlock()
	for goesOn := true; goesOn && len(b.kept) > 0 && b.isListed(); {
		// A reload may have given the cache another listing since the last one.
		r := &replay{listing: b.listing, backlog: b}
		k := b.kept[0]
		b.sentAt = time.Now()
		lastFailedAt := b.failedAt
		s.mu.Unlock()
		o := r.send(k)
		isRejection := r.isRejection(k, o, lastFailedAt)
		s.mu.Lock()
		if len(b.kept) == 0 || b.kept[0] != k {
			// The backlog was dropped meanwhile.
			break
		}
		goesOn = r.settle(k, o, isRejection)
		b.isTaking = goesOn
	}
	close(b.ended)
	b.ended = nil
	b.isTaking = false
}

// send sends the broadcast to the cache, and returns an outcome whose response is closed.
func (r *replay) send(k *keptBroadcast) proxy.Outcome {
	subrequest := proxy.NewLateSubrequest(r.feature.proxyFor(k), k.request, k.origin, r.backlog.address)
	if len(k.body) > 0 {
		subrequest.Request.Body = io.NopCloser(bytes.NewReader(k.body))
		subrequest.Request.ContentLength = int64(len(k.body))
	}
	began := time.Now()
	watchdog := time.AfterFunc(progressTimeout, subrequest.Cancel)
	o := subrequest.Run()
	if o.Err == nil {
		// A response that is read to its end leaves its connection open for the next.
		_, _ = io.CopyN(io.Discard, o.Response.Body, 64<<10)
	}
	o.Discard()
	if !watchdog.Stop() && o.Err != nil {
		o = proxy.Outcome{Err: errHung, TimedOut: true, Result: backend.ConnectionLost}
	}
	r.pool.ReportSubrequest(r.pool.Upstreams()[r.member], o.Blame(), began)
	return o
}

// proxyFor returns this config's reverse proxy that is like the one which a broadcast came through, or else its first.
func (f *Feature) proxyFor(k *keptBroadcast) proxy.Resender {
	isAlike := func(p proxy.Resender) bool { return p.Name() == k.proxyName }
	return f.proxies[max(slices.IndexFunc(f.proxies, isAlike), 0)]
}

// isRejection reports whether a broadcast has failed although the cache works. lastFailedAt is zero at its first replay.
func (r *replay) isRejection(k *keptBroadcast, o proxy.Outcome, lastFailedAt time.Time) bool {
	b := r.backend()
	switch {
	case isDone(o):
		return false
	case !isMissed(o):
		return true
	case o.Unsent:
		return false
	case r.pool.Probes == nil:
		// Nothing tells whether the cache works. A broadcast that no cache may ever take must not hold up all later ones.
		return !k.isProven
	}
	b.Suspect()
	return !lastFailedAt.IsZero() && b.ProbeReport().PassedAt.After(lastFailedAt)
}

// settle records the outcome of the oldest kept broadcast, and reports whether the next one may follow. It needs the mutex of the backlogs.
func (r *replay) settle(k *keptBroadcast, o proxy.Outcome, isRejection bool) bool {
	s, b := r.backlog.owner, r.backlog
	if isDone(o) {
		s.drop(b, 1)
		return true
	}
	b.failedAt = time.Now()
	b.failure = describeOutcome(o)
	b.hasHung = o.TimedOut && !o.Unsent
	if isRejection {
		b.rejections++
	}
	if k.isProven || isMissed(o) && b.rejections < maxRejections {
		return false
	}
	s.drop(b, 1)
	// No log is written under the mutex.
	fields := append(b.fields(), zap.String("method", k.request.Method), zap.String("error", b.failure))
	go r.feature.revision.Log().Warn("dropped a broadcast that no upstream has taken", fields...)
	return true
}
