package cluster

import (
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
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

func (c *Cluster) markDrained(p *Snapshot) {
	for i, m := range p.Backends {
		drain, drained := c.ledger.Drains.Of(p.Table.Canonicals[i])
		m.Set(backend.Draining, drained)
		m.Set(backend.Cleared, drain.Cleared != 0)
	}
	for _, d := range p.Lingering(time.Now()) {
		drain, _ := c.ledger.Drains.Of(placement.Canonical(d.Upstream.String()))
		d.Set(backend.Cleared, drain.Cleared != 0)
	}
}

// progress says how far the drain of one backend has come.
func (c *Cluster) progress(s subject) report.Drain {
	r := c.current.Load()
	c.mu.Lock()
	drain, active := c.ledger.Drains.Of(s.address)
	wasDrained := !s.listed && c.ledger.Drains.Knows(s.address)
	c.mu.Unlock()
	state := report.Drain{
		Ring:       r.Name,
		Sites:      r.Sites,
		SharedWith: r.SharesWith(),
		Upstream:   s.dial,
		Drained:    active || wasDrained,
		Deadline:   drain.Pending(),
	}
	if s.load != nil {
		state.InFlight = s.load.NumRequests()
	}
	if r.Users != nil {
		r.Users.DescribeDrain(Draining{Drain: drain, Address: s.address, Names: s.pinNames, IsActive: active, IsListed: s.listed}, &state)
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
			due, moment = append(due, c.find(address)...), backend.Later(moment, deadline)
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
			c.ledger.Drains.Clear(s.address, time.Now())
			return true
		})
	}()
}
