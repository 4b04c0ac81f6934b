package affinity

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

// awaitStore returns the wait of a key that this Caddy does not know, which is none while the store is complete.
func (s *sharing) awaitStore(hold time.Duration, begun time.Time) Wait {
	if store := s.Shared(); hold == 0 || store == nil || store.Complete() {
		return Wait{}
	}
	since, ended := s.outage()
	if until := earliest(since, begun).Add(hold); ended != nil && time.Now().Before(until) {
		return Wait{Until: until, Changed: ended}
	}
	return Wait{}
}

var errNotShared = errors.New("there is no shared store")

// ask is the one round trip that a request may make for a key. With hold it waits as long as the store counts as there.
func (p *Pins) ask(r pin.Record, hold time.Duration) (stored pin.Record, changed bool, err error) {
	store := p.Shared()
	if store == nil {
		return stored, false, errNotShared
	}
	ctx, cancel := context.WithTimeout(context.Background(), max(hold, requestWait))
	defer cancel()
	// What a store says while it is being refilled must not overrule another Caddy's offer later.
	trusted := store.Complete()
	if stored, changed, err = store.Swap(ctx, r); err != nil && ctx.Err() != nil {
		p.Late.Add(1)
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

// swapEverywhere is Swap for the whole fleet, as far as that can be reached.
func (p *Pins) swapEverywhere(r pin.Record, hold time.Duration) (u pin.Use, changed bool) {
	if stored, changed, err := p.ask(r, hold); err == nil {
		return p.Accept(stored), changed
	}
	return p.Swap(r)
}

// CountFleet returns a shared store's pins for the members of a pool, or nil if there is no such store, or no answer.
func (p *Pins) CountFleet(pool *Pool) map[string]int {
	store := p.Shared()
	if store == nil {
		return nil
	}
	names := make([]string, 0, len(pool.ByName))
	for name := range pool.ByName {
		names = append(names, name.String())
	}
	pins, _, _ := store.Count(names)
	return pins
}

// Lookup finds a key's pin, also in a shared store, and changes nothing. It takes the value of a browser's cookie as well.
func (p *Pool) Lookup(text string) (key string, member pin.Member, left time.Duration) {
	if p.Browser != nil {
		if c, valid := p.Browser.parse(text, time.Now()); valid {
			return c.ID, p.byCookie[c.member], p.Idle - time.Since(c.set)
		}
	}
	d := pin.DigestOf(p.ID, text)
	known, left := p.Pins.Peek(d)
	if store := p.Pins.Shared(); store != nil && known.Member == nobody {
		known.Member, left, _ = store.Lookup(d)
	}
	return text, known.Member, left
}

// earliest passes over a zero time.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
