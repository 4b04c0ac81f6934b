package copies

import (
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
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

// describe sums up what a cache has missed of all rings' broadcasts. It returns nil if that is nothing.
func (c content) describe() (sum *report.Behind) {
	for _, b := range c.missed() {
		b.owner.mu.Lock()
		if sum == nil {
			sum = &report.Behind{Since: b.since}
		} else if b.since.Before(sum.Since) {
			sum.Since = b.since
		}
		sum.Broadcasts += len(b.kept)
		sum.NeedsEmptying = sum.NeedsEmptying || b.needsEmptying()
		b.owner.mu.Unlock()
	}
	return sum
}

// reportBacklogs logs the caches whose condition has changed, and has status warn of those that are behind.
func (f *Feature) reportBacklogs() {
	changed, catchingUp := f.backlogs.takeChanges()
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
		if !b.isListed() {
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
