package copies

import (
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// condition is how a cache stands with the broadcasts.
type condition uint8

const (
	upToDate condition = iota
	behind
	// stale is for a cache that cannot catch up by itself.
	stale
)

var behindWarning = cluster.NewCondition()

func (b *backlog) condition() condition {
	switch {
	case b.needsEmptying():
		return stale
	case b.isBehind():
		return behind
	}
	return upToDate
}

// fields names the cache for the log.
func (b *backlog) fields() []zap.Field {
	fields := []zap.Field{zap.String("upstream", b.address)}
	if b.pool != "" {
		fields = append(fields, zap.String("pool", report.Printable(b.pool)))
	}
	return fields
}

// describe adds to the status of a pool's caches that are behind.
func (s *backlogs) describe(p *route.Pool, status *report.Pool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for member := range status.Members {
		if b := s.of(p, member); b != nil && b.isBehind() {
			status.Members[member].Behind = &report.Behind{Since: b.since, Broadcasts: len(b.kept), NeedsEmptying: b.needsEmptying()}
		}
	}
}

// reportBacklogs logs the caches whose condition has changed, and has status warn of those that are behind.
func (f *Feature) reportBacklogs() {
	changed, catchingUp := f.state.backlogs.takeChanges()
	log := f.revision.Log()
	for _, b := range changed {
		switch b.condition() {
		case behind:
			log.Warn("upstream has missed broadcasts", append(b.fields(), zap.Int("broadcasts", len(b.kept)))...)
		case stale:
			cause := "it has missed more broadcasts than can be kept"
			if !b.isIncomplete {
				cause = "it keeps failing a broadcast that others have taken: " + b.failure
			}
			log.Error("upstream cannot catch up; empty it, and then undrain it", append(b.fields(), zap.String("cause", cause))...)
		case upToDate:
			log.Info("upstream is no longer behind", append(b.fields(), zap.Duration("after", time.Since(b.since)))...)
		}
	}
	text := ""
	if catchingUp != nil {
		text = "broadcasts are kept for " + placement.Summary(catchingUp) + "; a backend that has missed some gets them on its return, and then its keys"
	}
	f.revision.Warn(behindWarning, catchingUp != nil, text)
}

// takeChanges returns a copy of each listed cache's backlog whose condition is not yet logged, and the addresses of those that can catch up.
func (s *backlogs) takeChanges() (changed []backlog, catchingUp []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range s.all {
		if !b.isListed {
			continue
		}
		if b.logged != b.condition() {
			b.logged = b.condition()
			changed = append(changed, *b)
		}
		if b.logged == behind {
			catchingUp = append(catchingUp, b.address)
		}
	}
	slices.Sort(catchingUp)
	return changed, slices.Compact(catchingUp)
}
