package catalog

import (
	"maps"
	"slices"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

const (
	// A list is refreshed in the background once it is askInterval old. Requests wait for that once it is staleAge old.
	askInterval = 3 * time.Second
	staleAge    = 10 * time.Second
	// ListWait is how long they wait. A server that has taken longer is not waited for the next time.
	ListWait = 500 * time.Millisecond
	// ownInterval is how often an asker checks a list that the inquiries of others keep fresh.
	ownInterval = time.Minute
	// awayInterval is how often a server that is down or loading is asked, unless a request depends on it.
	awayInterval = 250 * time.Millisecond
	// A server that has told no slots is asked for them again after slotsInterval.
	slotsInterval = 5 * time.Minute
	// busyInterval is how often a server that tells its slots is asked while prompts wait.
	busyInterval = time.Second
	// Once so many new askers in a row have got the same list, the next one does not wait for its own.
	minAgreeing = 8
)

// Clients choose their keys and names, so these bound what they can cost on one server.
const (
	maxViews      = 1024
	maxAskedNames = 256
	maxRunning    = 32
	viewLife      = 24 * time.Hour
)

// Question is what one request needs to know.
type Question struct {
	Asker Asker
	// Model is the name that the request asks for, or "". IsUnlisted is set if no server is known to have it.
	Model      string
	IsUnlisted bool
	// MayBeNew is set if the name is unlisted, and this server has yet to give its first list.
	MayBeNew bool
}

type askedName struct {
	asker Asker
	name  string
}

// Inquiry is one round of questions to a server.
type Inquiry struct {
	// Done is closed when it has ended.
	Done  chan struct{}
	Began time.Time
	// WithSlots is set if it is to ask for those too.
	WithSlots bool

	catalog *Catalog
	view    *view
	// isFirst is set if nothing was known of the server when it began, and isForStale if the view was out of date.
	isFirst, isForStale bool
}

// Inquire starts an inquiry if one is due, and returns it as own for the caller to carry out.
// awaited is the inquiry that the request should wait for, for up to ListWait. Either may be nil.
func (c *Catalog) Inquire(q Question, now time.Time) (own, awaited *Inquiry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	isNewAsker := c.views[q.Asker] == nil
	v := c.viewOf(q.Asker, now)
	if v == nil {
		return nil, nil
	}
	// A header that differs in each request makes each a new asker. So while all get the same answer, the first request asks nothing.
	if isNewAsker && !q.IsUnlisted && !c.isAway && !c.isStale(v, now) && now.Sub(c.agreedAt) <= askInterval {
		return nil, nil
	}
	// A server that is loading may be ready at any moment, and with another model under the same address.
	mayChange := c.isAway && (q.MayBeNew || c.latest != nil && c.latest.Has(q.Model))
	isNewName := q.IsUnlisted && c.noteName(askedName{q.Asker, q.Model}, now)
	if v.inquiry == nil && len(c.running) < maxRunning && (isNewName || mayChange || c.isDue(v, now)) {
		own = c.begin(v, now)
	}
	// A view that was out of date stays so until the slots have come too.
	isStale := c.isStale(v, now) || v.inquiry != nil && v.inquiry.isForStale
	// How long it took to find a server down says nothing of the one that returns, which may have gained or lost the model.
	mayHaveReturned := q.MayBeNew || c.hasBeenDown && c.latest != nil && c.latest.Has(q.Model)
	isSlow := !mayHaveReturned && (c.isSlow || len(c.running) > 0 && now.Sub(c.running[0].Began) > ListWait)
	if !isSlow && (q.IsUnlisted || mayChange || isStale) {
		awaited = c.runningFor(v)
	}
	return own, awaited
}

// InquireForSlots starts an inquiry for a prompt that waits for a slot, and returns it for the caller to carry out. It returns nil if none is due.
func (c *Catalog) InquireForSlots(a Asker, now time.Time) *Inquiry {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.slots.AreTold() || len(c.running) > 0 || now.Sub(c.askedAt) < busyInterval {
		return nil
	}
	v := c.viewOf(a, now)
	if v == nil {
		return nil
	}
	return c.begin(v, now)
}

// InquiryFor returns the inquiry that may change what is known for an asker, or nil.
func (c *Catalog) InquiryFor(a Asker) *Inquiry {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.runningFor(c.views[a])
}

// runningFor returns a view's own inquiry. If there was no room for that, the latest of another asker has to do.
func (c *Catalog) runningFor(v *view) *Inquiry {
	switch {
	case v != nil && v.inquiry != nil:
		return v.inquiry
	case len(c.running) >= maxRunning:
		return c.running[len(c.running)-1]
	}
	return nil
}

// viewOf returns nil for a new asker if all views are in use.
func (c *Catalog) viewOf(a Asker, now time.Time) *view {
	if v := c.views[a]; v != nil {
		return v
	}
	if c.views == nil {
		c.views = map[Asker]*view{}
	}
	if len(c.views) >= maxViews && !c.dropIdleView(now) {
		return nil
	}
	c.views[a] = new(view)
	return c.views[a]
}

func (c *Catalog) dropIdleView(now time.Time) (dropped bool) {
	for asker, v := range c.views {
		if v.inquiry == nil && now.Sub(v.askedAt) > askInterval {
			delete(c.views, asker)
			return true
		}
	}
	return false
}

// noteName reports whether an unlisted name may cause an inquiry, which it may once in each askInterval.
func (c *Catalog) noteName(name askedName, now time.Time) bool {
	hasLapsed := func(_ askedName, at time.Time) bool { return now.Sub(at) >= askInterval }
	if !hasLapsed(name, c.askedNames[name]) {
		return false
	}
	if len(c.askedNames) >= maxAskedNames {
		maps.DeleteFunc(c.askedNames, hasLapsed)
	}
	if len(c.askedNames) >= maxAskedNames {
		return false
	}
	if c.askedNames == nil {
		c.askedNames = map[askedName]time.Time{}
	}
	c.askedNames[name] = now
	return true
}

// checkedAt returns when the view was last known to be right.
func (v *view) checkedAt() time.Time {
	if v.list == nil || v.repliedAt.IsZero() {
		return v.repliedAt
	}
	return backend.Later(v.repliedAt, v.list.confirmedAt)
}

func (c *Catalog) isStale(v *view, now time.Time) bool {
	checkedAt := v.checkedAt()
	// The first inquiry has yet to bring the slots while it runs.
	if checkedAt.IsZero() && c.agreeing >= minAgreeing && !c.isNew() {
		checkedAt = c.agreedAt
	}
	return now.Sub(checkedAt) > staleAge
}

func (c *Catalog) isDue(v *view, now time.Time) bool {
	age := now.Sub(v.repliedAt)
	switch {
	case c.isAway:
		return age > awayInterval
	case v.list == nil:
		return age > askInterval
	}
	return age > ownInterval || c.isStale(v, now) || age > askInterval && now.Sub(v.list.askedAt) > askInterval
}

func (c *Catalog) begin(v *view, now time.Time) *Inquiry {
	v.inquiry = &Inquiry{
		Done:       make(chan struct{}),
		Began:      now,
		WithSlots:  c.slots.AreTold() || c.isAway || now.Sub(v.slotsToldAt) > slotsInterval,
		catalog:    c,
		view:       v,
		isFirst:    c.reply == NoReply && !c.isAway,
		isForStale: c.isStale(v, now),
	}
	c.askedAt = now
	v.askedAt = now
	if v.list != nil {
		v.list.askedAt = now
	}
	c.running = append(c.running, v.inquiry)
	return v.inquiry
}

// SetList takes the reply about models. list is nil unless that is Listed, and refusal may be nil.
// Only a list replaces a list. It reports whether the server has just become ready.
func (i *Inquiry) SetList(reply Reply, list *List, refusal *Refusal) (isReady bool) {
	c, v, now := i.catalog, i.view, time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	isReady = c.isAway && reply != NoReply
	c.isAway = reply == NoReply
	c.hasBeenDown = c.hasBeenDown || c.isAway
	c.isSlow = now.Sub(i.Began) > ListWait
	c.reply = max(c.reply, reply)
	switch {
	case list != nil:
		c.replaceList(v, list, now)
	case refusal != nil:
		v.list = nil
	case reply == NoList && c.latest == nil:
		c.agreeing++
		c.agreedAt = now
	}
	v.refusal = refusal
	v.repliedAt = now
	return isReady
}

func (c *Catalog) replaceList(v *view, list *List, now time.Time) {
	maps.DeleteFunc(c.views, func(_ Asker, other *view) bool { return other.inquiry == nil && now.Sub(other.askedAt) > viewLife })
	shared := c.share(list)
	switch old := v.list; {
	case old == nil && shared == c.latest:
		c.agreeing++
	case old == nil:
		c.agreeing = 0
	case old != shared:
		c.dropList(old)
	}
	// A new asker's list may differ for its key alone. But llama-server has one list for all, and a restart is the likelier cause.
	if shared.List == nil && c.latest != nil && (c.hasBeenDown || list.owner == llamaOwner) {
		c.dropList(c.latest)
	}
	c.hasBeenDown = false
	c.agreedAt = now
	shared.List = list
	shared.confirmedAt = now
	v.list = shared
	c.latest = shared
}

// share returns the equal list that another asker has, or else a new one.
func (c *Catalog) share(list *List) *sharedList {
	if c.latest != nil && c.latest.Digest == list.Digest {
		return c.latest
	}
	for _, v := range c.views {
		if v.list != nil && v.list.Digest == list.Digest {
			return v.list
		}
	}
	return new(sharedList)
}

// dropList takes a list that has changed for one asker from all the others, for whom it has most likely changed too.
func (c *Catalog) dropList(old *sharedList) {
	for _, v := range c.views {
		if v.list == old {
			v.list = nil
			v.repliedAt = time.Time{}
		}
	}
}

// SetSlots takes the answer about slots, which may be that the server tells none.
func (i *Inquiry) SetSlots(slots Slots) {
	c := i.catalog
	c.mu.Lock()
	defer c.mu.Unlock()
	c.slots = slots.after(c.slots)
	i.view.slotsToldAt = time.Now()
}

// SetRefusal is for a server that has given its list to anyone, and has then refused the asker's credentials.
func (i *Inquiry) SetRefusal(refusal *Refusal) {
	i.catalog.mu.Lock()
	defer i.catalog.mu.Unlock()
	i.view.refusal = refusal
}

// End wakes the requests that wait for the inquiry.
func (i *Inquiry) End() {
	c := i.catalog
	c.mu.Lock()
	defer c.mu.Unlock()
	i.view.inquiry = nil
	c.running = slices.DeleteFunc(c.running, func(other *Inquiry) bool { return other == i })
	close(i.Done)
}
