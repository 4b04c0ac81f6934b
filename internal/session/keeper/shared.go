package keeper

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// requestWait is the longest that a request waits for a shared store without hold.
const requestWait = 100 * time.Millisecond

// sharing is a ring's use of a shared store. All of it is idle for any other kind.
type sharing struct {
	store atomic.Pointer[pin.Shared]

	mu sync.Mutex
	// since is when the store's present outage began, and ended is closed when it is over. It is nil between outages.
	since time.Time
	ended chan struct{}
}

// Shared returns the store if other Caddys can use it too, else nil.
func (s *sharing) Shared() pin.Shared {
	if store := s.store.Load(); store != nil {
		return *store
	}
	return nil
}

func (s *sharing) share(store pin.Shared) {
	s.store.Store(&store)
	s.checkComplete()
}

// checkComplete begins or ends an outage, by whether the store can be trusted with a key that this Caddy does not know.
func (s *sharing) checkComplete() bool {
	_, ended := s.outage()
	return ended == nil
}

func (s *sharing) outage() (since time.Time, ended <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch store := s.Shared(); {
	case store != nil && !store.Complete():
		if s.ended == nil {
			s.since, s.ended = time.Now(), make(chan struct{})
		}
	case s.ended != nil:
		close(s.ended)
		s.ended = nil
	}
	return s.since, s.ended
}

// AwaitStore returns how long a key that this Caddy does not know has to wait, and a channel that ends the wait sooner.
// Both are zero while the store is complete. arrived is when the request came.
func (s *sharing) AwaitStore(hold time.Duration, arrived time.Time) (until time.Time, back <-chan struct{}) {
	if store := s.Shared(); hold == 0 || store == nil || store.Complete() {
		return time.Time{}, nil
	}
	since, ended := s.outage()
	if arrived.Before(since) {
		since = arrived
	}
	if ended == nil || time.Since(since) >= hold {
		return time.Time{}, nil
	}
	return since.Add(hold), ended
}

var errNotShared = errors.New("there is no shared store")

// Ask is the one round trip that a request may make for a key. With hold it waits as long as the store counts as there.
func (k *Keeper) Ask(r pin.Record, hold time.Duration) (stored pin.Record, changed bool, err error) {
	store := k.Shared()
	if store == nil {
		return stored, false, errNotShared
	}
	ctx, cancel := context.WithTimeout(context.Background(), max(hold, requestWait))
	defer cancel()
	// What a store says while it is being refilled must not overrule another Caddy's offer later.
	trusted := store.Complete()
	stored, changed, err = store.Swap(ctx, r)
	if err != nil && ctx.Err() != nil {
		k.Late.Add(1)
	}
	if changed || stored.Member == r.Member && r.Has(pin.Learned) {
		stored.Flags |= r.Flags
	} else {
		stored.Flags |= pin.Returning
	}
	if trusted {
		stored.Flags |= pin.Firm
	}
	return stored, changed, err
}

// SwapEverywhere is Swap for the whole fleet, as far as that can be reached, or else for the next process that reads the pin file.
func (k *Keeper) SwapEverywhere(r pin.Record, hold time.Duration) (u pin.Use, changed bool) {
	if stored, changed, err := k.Ask(r, hold); err == nil {
		return k.Accept(stored), changed
	}
	u, changed = k.Swap(r)
	k.awaitSave()
	return u, changed
}

// CountFleet returns a shared store's pins for backends of these names, or nil if there is no such store, or no answer.
func (k *Keeper) CountFleet(names []string) map[string]int {
	store := k.Shared()
	if store == nil {
		return nil
	}
	pins, _, _ := store.Count(names)
	return pins
}

// Lookup finds a pin, also in a shared store, and changes nothing.
func (k *Keeper) Lookup(d pin.Digest) (member pin.Member, left time.Duration) {
	known, left := k.Peek(d)
	if store := k.Shared(); store != nil && known.Member == (pin.Member{}) {
		known.Member, left, _ = store.Lookup(d)
	}
	return known.Member, left
}
