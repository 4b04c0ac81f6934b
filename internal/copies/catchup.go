package copies

import (
	"context"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// This file has the waits of requests for a cache that is behind.

// stuckAfter is how long a cache may pass probes and leave a broadcast unanswered, before requests stop waiting for that.
const stuckAfter = 3 * time.Second

// awaitReplays waits for those of a pool's caches that are taking their missed broadcasts right now.
func (s *backlogs) awaitReplays(ctx context.Context, p *route.Pool, deadline time.Time) {
	for member, b := range p.Backends {
		if !b.IsOutdated() {
			continue
		}
		if state := s.replayOf(p, member); state.isTaking {
			route.Sleep(ctx, deadline, state.ended, nil, nil)
		}
	}
}

func (s *backlogs) replayOf(p *route.Pool, member int) replayState {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b := s.of(p, member); b != nil {
		return b.replayState
	}
	return replayState{}
}

// catchUp is for a request that goes to a cache which may be behind, as when there is no other. It replays at once, and waits for that.
// It returns an error if that takes too long. A frozen cache would answer the request when it wakes, before it has caught up.
func (b *backlog) catchUp(ctx context.Context) error {
	began := time.Now()
	var firstPassedAt time.Time
	for {
		state, target := b.joinReplay()
		if state.ended == nil {
			return nil
		}
		if !route.Sleep(ctx, time.Now().Add(checkInterval), state.ended, nil, nil) {
			return ctx.Err()
		}
		state, isBehind := b.progress()
		hasFailed := !state.failedAt.Before(began) && !state.hasHung
		// If a cache keeps passing probes while it does not take one broadcast, it is only that which hangs.
		if time.Since(state.sentAt) >= briefWait {
			target.Suspect()
		}
		passedAt := target.ProbeReport().PassedAt
		if !firstPassedAt.After(state.sentAt) {
			firstPassedAt = passedAt
		}
		isStuck := passedAt.Sub(firstPassedAt) >= stuckAfter
		switch {
		case !isBehind, hasFailed, isStuck:
			return nil
		case time.Since(began) >= progressTimeout:
			return errHung
		}
	}
}

// joinReplay starts one unless one runs, and returns its state and the backend that it goes to. Both are zero for a cache that is not listed.
func (b *backlog) joinReplay() (replayState, *backend.Backend) {
	b.owner.mu.Lock()
	defer b.owner.mu.Unlock()
	if !b.isListed() {
		return replayState{}, nil
	}
	b.startReplay()
	return b.replayState, b.listing.backend()
}

func (b *backlog) progress() (state replayState, isBehind bool) {
	b.owner.mu.Lock()
	defer b.owner.mu.Unlock()
	return b.replayState, b.isBehind()
}
