package cluster

import (
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// isDrained, applyDrains and markDrained need mu.
func (c *Cluster) isDrained(address string) bool {
	_, drained := c.ledger.drains.Of(address)
	return drained
}

func (c *Cluster) applyDrains() {
	c.hasDeadline.Store(c.nextDeadlines() != nil)
	for _, p := range c.allPools() {
		for _, picker := range [...]*Picker{p.picker.Load(), p.guest.Load()} {
			if picker != nil {
				c.markDrained(picker)
			}
		}
	}
}

func (c *Cluster) markDrained(p *Picker) {
	for i, m := range p.Backends {
		drain, drained := c.ledger.drains.Of(p.Table.Canonicals[i])
		m.Set(backend.Draining, drained)
		m.Set(backend.Cleared, drain.Cleared != 0)
	}
	for _, d := range p.Lingering(time.Now()) {
		drain, _ := c.ledger.drains.Of(placement.Canonical(d.Upstream.String()))
		d.Set(backend.Cleared, drain.Cleared != 0)
	}
}

func (c *Cluster) progress(s subject) report.Drain {
	r := c.current.Load()
	c.mu.Lock()
	drain, active := c.ledger.drains.Of(s.address)
	// Each Caddy meets a deadline by its own clock, and the first to do so takes everyone's pins out of the store.
	overdue := !drain.Pending().IsZero() && time.Now().After(drain.Pending())
	inFlight, unaware := c.peers.Draining(s.address, overdue || drain.Cleared != 0)
	if overdue && c.peers.Names() != nil {
		unaware = append(unaware, fleet.ProcessName)
	}
	// A pin to a member that nobody lists moves with its next request.
	countPins := r.Pins != nil && (s.listed || c.peers.List(s.pinNames))
	state := report.Drain{Ring: r.Name, Upstream: s.dial, Drained: active || !s.listed && c.ledger.drains.Knows(s.address), InFlight: inFlight, Deadline: drain.Pending()}
	c.mu.Unlock()
	state.Sites, state.SharedWith = r.Sites, r.sharesWith()
	if s.load != nil {
		state.InFlight += s.load.NumRequests()
	}
	if active && len(unaware) > 0 {
		state.Unconfirmed = "no word yet from " + placement.Summary(unaware)
	}
	// Whoever has a pin to it after that goes elsewhere at their next request.
	if !countPins || drain.Cleared != 0 && time.Since(time.UnixMilli(drain.Cleared)) > fleet.ReportTime {
		return state
	}
	var standIns []string
	for _, name := range s.pinNames {
		standIns = append(standIns, pin.StandIn(name))
	}
	own := r.Pins.ByMember()
	state.Pins = sum(own, s.pinNames)
	uncounted := sum(own, standIns) > 0 || r.Browser != nil && drain.Cleared == 0 && r.Pins.HasDropped(s.pinNames)
	if store := r.Pins.Shared(); store != nil {
		stored, partial, err := store.Count(slices.Concat(s.pinNames, standIns))
		state.Pins = max(state.Pins, sum(stored, s.pinNames))
		uncounted = uncounted || sum(stored, standIns) > 0
		switch {
		case err != nil:
			state.Unconfirmed = "the store is away, so the rest of the fleet is not counted and may not know"
		case partial:
			state.Unconfirmed = "the store is new or being refilled, so the rest of the fleet may have more pins"
		}
	}
	if uncounted && state.Unconfirmed == "" {
		state.Unconfirmed = "it has users who are not counted, as they have sent only one request, came from another ring, or the ring is at its max"
	}
	return state
}

func sum(pins map[string]int, names []string) (total int) {
	for _, name := range names {
		total += pins[name]
	}
	return total
}

// nextDeadlines returns those of the drains by address, or nil. It needs mu.
func (c *Cluster) nextDeadlines() (deadlines map[string]time.Time) {
	for _, address := range c.ledger.drains.Addresses() {
		drain, _ := c.ledger.drains.Of(address)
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
	l := r.group.ledger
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
			drain, _ := c.ledger.drains.Of(s.address)
			if drain.Pending().IsZero() || drain.Pending().After(moment) {
				return false
			}
			c.ledger.drains.Clear(s.address, time.Now())
			return true
		})
	}()
}
