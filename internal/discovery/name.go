package discovery

import (
	"cmp"
	"context"
	"maps"
	"sync"
	"time"
)

const (
	// Gap is the least time between two look-ups of a name, unless its refresh is shorter.
	Gap = time.Second
	// slowLookup is how long anyone waits for a look-up, if the name has had an answer.
	slowLookup = 2 * time.Second
	// maxLookup ends a look-up that the resolver's own timeouts have not.
	maxLookup = 30 * time.Second
	// defaultGrace is how long a name that gives no address keeps its last answer, after the refresh was due.
	defaultGrace = time.Minute
	// returnTime is how long an address may be missing from the answers and still not count as new.
	returnTime = time.Minute
)

// Answer is what is known of a name. It is immutable.
type Answer struct {
	// Dials has the addresses of the last look-up that found any, in the resolver's order.
	Dials []string
	// ListedAt is when that look-up began, and AskedAt when the last one did. AskedAt is zero until the first has ended.
	ListedAt, AskedAt time.Time
	// Err is why the last look-up found no address, or nil.
	Err error
	// KeptUntil is how long Dials counts after that.
	KeptUntil time.Time
	// DeniedSince is when DNS began to say that the name has no address, or zero. A failure of DNS says no such thing.
	DeniedSince time.Time
	// FirstAskedAt is when the name's first look-up began.
	FirstAskedAt time.Time

	sightings map[string]sighting
	wasSlow   bool
}

// sighting says when an address has been in the answers. first is zero if it came with the name's first answer.
type sighting struct{ first, last time.Time }

// HasLapsed reports whether the name has no address, and keeps none.
func (a *Answer) HasLapsed(now time.Time) bool { return a.Err != nil && !now.Before(a.KeptUntil) }

// Name is a source with its last answer.
type Name struct {
	Source
	expand Expander
	// onAnswer is called after each look-up, before those who wait for it go on.
	onAnswer func(n *Name, before *Answer)
	// hasTCP is set if the last question over TCP was answered. It belongs to the look-up that runs.
	hasTCP bool

	mu     sync.Mutex
	answer *Answer
	// pending is the look-up that runs or is about to, or nil.
	pending *lookup
}

type lookup struct {
	begins time.Time
	done   chan struct{}
}

// NewName returns a name that has not been looked up.
func NewName(s Source, expand Expander, onAnswer func(n *Name, before *Answer)) *Name {
	return &Name{Source: s, expand: expand, onAnswer: onAnswer, answer: new(Answer)}
}

// Answer returns what is known now.
func (n *Name) Answer() *Answer {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.answer
}

// Pending is a look-up that is worth waiting for. The zero value is none.
type Pending struct {
	Done <-chan struct{}
	// Until is when to stop waiting.
	Until time.Time
}

// LookUpSince has the name looked up, unless its answer is from a look-up that began at the given time or later.
// The look-up that it returns may be an earlier one, so a caller who waits for it asks again afterwards.
func (n *Name) LookUpSince(since time.Time) Pending {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.answer.AskedAt.Before(since) {
		return n.finishing()
	}
	return n.start(n.answer.AskedAt.Add(Gap))
}

// RefreshIfDue has the name looked up if its answer is as old as its refresh.
func (n *Name) RefreshIfDue(now time.Time) Pending {
	n.mu.Lock()
	defer n.mu.Unlock()
	if now.Sub(n.answer.AskedAt) < n.Refresh {
		return n.finishing()
	}
	return n.start(now)
}

// finishing returns the look-up that has given the present answer, while onAnswer has yet to return. It needs mu.
func (n *Name) finishing() Pending {
	if n.pending == nil || n.answer.AskedAt.Before(n.pending.begins) {
		return Pending{}
	}
	return Pending{Done: n.pending.done, Until: time.Now().Add(slowLookup)}
}

// start begins a look-up at a time, unless one is pending. It needs mu.
func (n *Name) start(at time.Time) Pending {
	now := time.Now()
	if n.pending == nil {
		n.pending = &lookup{begins: now.Add(max(at.Sub(now), 0)), done: make(chan struct{})}
		go n.run(n.pending)
	}
	until := n.pending.begins.Add(slowLookup)
	switch {
	case n.answer.AskedAt.IsZero():
		// There is nothing to go on with.
		until = now.Add(maxLookup)
	case n.answer.wasSlow, !now.Before(until):
		return Pending{}
	}
	return Pending{Done: n.pending.done, Until: until}
}

// IsOverdue reports whether a look-up has run for so long that DNS is taken to be away.
func (n *Name) IsOverdue(now time.Time) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.pending != nil && now.Sub(n.pending.begins) >= slowLookup
}

func (n *Name) run(l *lookup) {
	time.Sleep(time.Until(l.begins))
	ctx, cancel := context.WithTimeout(context.Background(), maxLookup)
	defer cancel()
	began := time.Now()
	dials, err := n.resolve(ctx)

	n.mu.Lock()
	before := n.answer
	n.answer = n.answerAfter(before, began, dials, err)
	n.mu.Unlock()
	n.onAnswer(n, before)

	n.mu.Lock()
	n.pending = nil
	n.mu.Unlock()
	close(l.done)
}

func (n *Name) answerAfter(before *Answer, began time.Time, dials []string, err error) *Answer {
	next := *before
	next.AskedAt = began
	next.Err = err
	next.wasSlow = time.Since(began) >= slowLookup
	if before.AskedAt.IsZero() {
		next.FirstAskedAt = began
	}
	if isNotFound(err) && before.DeniedSince.IsZero() {
		next.DeniedSince = began
	}
	hasEnded := before.Dials == nil || !before.DeniedSince.IsZero() && before.HasLapsed(began)
	if err == nil {
		next.DeniedSince = time.Time{}
		next.Dials = dials
		next.ListedAt = began
		next.KeptUntil = began.Add(n.Refresh + cmp.Or(n.Grace, defaultGrace))
		next.sightings = sightingsAfter(before, dials, began)
	} else if n.Grace > 0 && !isNotFound(err) && !hasEnded {
		// Under Caddy's own policies each failure renews the grace period, so such a pool outlasts any outage of DNS.
		next.KeptUntil = began.Add(n.Refresh + n.Grace)
	}
	return &next
}

func sightingsAfter(before *Answer, dials []string, now time.Time) map[string]sighting {
	sightings := map[string]sighting{}
	first := time.Time{}
	if before.Dials != nil && !before.HasLapsed(now) {
		first = now
		maps.Copy(sightings, before.sightings)
		for _, dial := range before.Dials {
			sightings[dial] = sighting{sightings[dial].first, now}
		}
		maps.DeleteFunc(sightings, func(_ string, s sighting) bool { return now.Sub(s.last) > returnTime })
	}
	for _, dial := range dials {
		if _, known := sightings[dial]; !known {
			sightings[dial] = sighting{first, now}
		}
	}
	return sightings
}
