package cluster

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/discovery"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// isDrained, applyDrains and markDrained need mu.
func (c *Cluster) isDrained(address string) bool {
	_, drained := c.ledger.Drains.Of(address)
	return drained
}

func (c *Cluster) applyDrains() {
	c.hasDeadline.Store(c.nextDeadlines() != nil)
	for _, p := range c.allPools() {
		for _, snapshot := range [...]*Snapshot{p.snapshot.Load(), p.staged.Load()} {
			if snapshot != nil {
				c.markDrained(snapshot)
			}
		}
	}
}

// drainOf returns the drain that is in force for a member: that of its address and those of its DNS names together. It needs mu.
func (c *Cluster) drainOf(p *Snapshot, member int) (drain fleet.Drain, drained bool) {
	drain, drained = c.ledger.Drains.Of(p.Table.Canonicals[member])
	if drained && p.isOfOtherName(member, drain) {
		drain, drained = fleet.Drain{}, false
	}
	for _, source := range p.Table.SourcesOf(member) {
		if ofName, is := c.ledger.Drains.Of(source); is {
			drain, drained = drain.With(ofName), true
		}
	}
	return drain, drained
}

// isOfOtherName reports whether a member's address has passed from one of the ring's DNS names to another since its drain.
func (p *Snapshot) isOfOtherName(member int, drain fleet.Drain) bool {
	sources := p.Table.SourcesOf(member)
	return sources != nil && p.Revision.DNS.Source(drain.Source) != nil && !slices.Contains(sources, drain.Source)
}

func (c *Cluster) markDrained(p *Snapshot) {
	for i, m := range p.Backends {
		drain, drained := c.drainOf(p, i)
		m.Set(backend.Draining, drained)
		m.Set(backend.Cleared, drain.Cleared != 0)
		m.EmptiedAt.Store(c.ledger.Drains.EmptiedAt(p.Table.Canonicals[i]))
		if !drained {
			m.Set(backend.Renewed, false)
		}
	}
	for _, d := range p.Lingering(time.Now()) {
		isCleared := func(key string) bool {
			drain, _ := c.ledger.Drains.Of(key)
			return drain.Cleared != 0
		}
		d.Set(backend.Cleared, isCleared(placement.Canonical(d.Upstream.String())) || slices.ContainsFunc(d.Sources, isCleared))
	}
	c.markRenewed(p)
}

// markRenewed finds the backends of drained versions that have joined or refused since their drain. It needs mu.
func (c *Cluster) markRenewed(p *Snapshot) {
	for member, b := range p.Backends {
		if !b.Has(backend.Draining) || p.Table.VersionName(member) == "" {
			continue
		}
		drain, _ := c.drainOf(p, member)
		b.Set(backend.Renewed, backend.Later(b.Joined, b.RefusedAt()).UnixMilli() > drain.Changed)
	}
}

// clear has the users of a drained subject moved now. It needs mu.
func (c *Cluster) clear(s subject, now time.Time) {
	drains := c.ledger.Drains
	drains.Clear(s.address, now)
	for _, b := range s.backends() {
		if _, drained := drains.Of(b.address); !drained && b.listed {
			// A store ends pins by the names in a drain, and a DNS name's drain has none: its addresses may pass to others.
			drains.Adopt(b.address, fleet.Drain{Names: b.pinNames, Source: b.source}, b.load)
		}
		if s.isName {
			drains.Clear(b.address, now)
		}
		if c.ledger.Store != nil {
			drains.NoteEmptied(b.address, b.pinNames, now)
		}
	}
}

// progress says how far the drain of one backend has come.
func (c *Cluster) progress(s subject) report.Drain {
	r := c.current.Load()
	c.mu.Lock()
	drain, active := c.ledger.Drains.Of(s.address)
	isCovered := !active && (!s.listed || s.isKept) && c.ledger.Drains.Knows(s.address)
	for _, source := range s.sources {
		if ofName, is := c.ledger.Drains.Of(source); is && !active {
			// The fleet reports on the name, and not on this address.
			drain, isCovered = drain.With(ofName), true
		}
	}
	c.mu.Unlock()
	state := report.Drain{
		Ring:       r.Name,
		Sites:      r.Sites,
		SharedWith: r.SharesWith(),
		Upstream:   s.dial,
		Drained:    active || isCovered,
		Deadline:   drain.Pending(),
		InMemory:   r.Users == nil,
	}
	if s.load != nil {
		state.InFlight = s.load.NumRequests()
	}
	if r.Users != nil {
		r.Users.DescribeDrain(Draining{Drain: drain, Address: s.address, Names: s.pinNames, IsActive: active, IsListed: s.listed && (active || !s.isKept)}, &state)
	}
	return state
}

// nextDeadlines returns those of the drains by address, or nil. It needs mu.
func (c *Cluster) nextDeadlines() (deadlines map[string]time.Time) {
	for _, address := range c.ledger.Drains.Addresses() {
		drain, _ := c.ledger.Drains.Of(address)
		if deadline := drain.Pending(); !deadline.IsZero() && c.concerns(address) {
			if deadlines == nil {
				deadlines = map[string]time.Time{}
			}
			deadlines[address] = deadline
		}
	}
	return deadlines
}

const (
	// The other backends are tried deadlineLead ahead, so that all Caddys of a fleet move their users at one moment.
	// A user who had logged in again through one would otherwise be sent back by another.
	deadlineLead = 500 * time.Millisecond
	// deadlineRetry is how often they are tried while none answers.
	deadlineRetry = time.Second
)

// checkDeadlines moves the users of the backends whose time is up, as soon as another backend answers.
func (c *Cluster) checkDeadlines(r *Revision, now time.Time) {
	if !c.hasDeadline.Load() || now.Sub(c.deadlinesChecked) < deadlineRetry {
		return
	}
	var due []subject
	moment := now
	c.mu.Lock()
	deadlines := c.nextDeadlines()
	c.hasDeadline.Store(deadlines != nil)
	for address, deadline := range deadlines {
		if deadline.Sub(now) <= deadlineLead {
			due, moment = append(due, c.findUpstream(address)...), backend.Later(moment, deadline)
		}
	}
	c.mu.Unlock()
	l := r.Group.Ledger
	if due == nil || l.meetingDeadline.Swap(true) {
		return
	}
	c.deadlinesChecked = now
	// A connection may take seconds, for which the watcher has no time.
	go func() {
		defer l.meetingDeadline.Store(false)
		var err error
		for _, p := range l.reach(addressesOf(due)) {
			if err == nil {
				p.lookUpForOperator(discovery.Gap)
				err = p.checkRemaining(p.subjects, true)
			}
		}
		time.Sleep(time.Until(moment))
		if err != nil {
			r.Note(lateDeadline)
			return
		}
		c.steer(due, func(s subject) (dropPins bool) {
			// It may have been undrained meanwhile, or given more time.
			drain, _ := c.ledger.Drains.Of(s.address)
			if drain.Pending().IsZero() || drain.Pending().After(moment) {
				return false
			}
			c.clear(s, time.Now())
			return true
		})
	}()
}
