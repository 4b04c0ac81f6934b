package prompt

import (
	"cmp"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// askInterval is how often a server is asked for its models at most.
	askInterval = 3 * time.Second
	// ListWait is how long a request waits for that. A server that has taken longer is not waited for the next time.
	ListWait = 500 * time.Millisecond
	// A server that has told no slots is asked for them again after slotsInterval.
	slotsInterval = 5 * time.Minute
	// maxRefusals bounds the memory of the askers that a server has refused.
	maxRefusals = 256
)

// Catalog is what a server has said of itself.
type Catalog struct {
	facts atomic.Pointer[Facts]

	mu sync.Mutex
	// asking is closed when the running inquiry ends, which began at askedAt. It is nil between inquiries.
	asking                chan struct{}
	askedAt, slotsAskedAt time.Time
	slow                  bool
	// delayed has when each asker or path may be tried again. Its keys are salted hashes.
	delayed map[uint64]time.Time
}

// Facts is the result of an inquiry.
type Facts struct {
	// Models is sorted, and nil for a server with no list. Slots is 0 if it is not known.
	Models []string
	Slots  int
	// Away is set if the server was loading, or gave no response.
	Away bool
}

func (c *Catalog) known() Facts {
	if f := c.facts.Load(); f != nil {
		return *f
	}
	return Facts{}
}

// Models returns the server's list, or nil if it has none.
func (c *Catalog) Models() []string { return c.known().Models }

// Slots returns how many requests it runs at once, or 0 if that is not known.
func (c *Catalog) Slots() int { return c.known().Slots }

// Lists reports whether its list has a model.
func (c *Catalog) Lists(model string) bool {
	_, listed := slices.BinarySearch(c.Models(), model)
	return listed
}

// MayHave also holds for a server with no list, unless that may be about to have one.
func (c *Catalog) MayHave(model string) bool {
	f := c.known()
	return c.Lists(model) || f.Models == nil && !f.Away && !c.IsNew()
}

// IsNew reports whether its first inquiry is still running.
func (c *Catalog) IsNew() bool {
	if c.facts.Load() != nil {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.asking != nil
}

// Asker is a request that needs to know. Both fields are salted hashes, since clients choose paths and own their credentials.
type Asker struct{ Path, Credentials uint64 }

// Inquiry is one round of questions to a server.
type Inquiry struct {
	catalog *Catalog
	asker   Asker
	// WithSlots is set if it is to ask for those too.
	WithSlots bool
}

// Inquire returns an inquiry that the caller is to carry out, or nil. done is nil unless one is worth waiting for.
func (c *Catalog) Inquire(a Asker, now time.Time) (own *Inquiry, done <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.asking == nil && now.After(c.delayed[a.Path]) && now.After(c.delayed[a.Credentials]) && c.hasRoom(now) {
		c.asking, c.askedAt = make(chan struct{}), now
		own = &Inquiry{c, a, c.Slots() > 0 || c.known().Away || now.Sub(c.slotsAskedAt) > slotsInterval}
	}
	if c.slow || now.Sub(c.askedAt) >= ListWait {
		return own, nil
	}
	return own, c.asking
}

func (c *Catalog) hasRoom(now time.Time) bool {
	if len(c.delayed) >= maxRefusals {
		maps.DeleteFunc(c.delayed, func(_ uint64, until time.Time) bool { return now.After(until) })
	}
	return len(c.delayed) < maxRefusals
}

// End takes the status of the answer about models, which is 0 if there was none. Only a list replaces a list.
// It reports whether the server has just become ready.
func (i *Inquiry) End(status int, found Facts) (ready bool) {
	c, now := i.catalog, time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	before, delayed := c.known(), i.asker.Path
	found.Away = status == 0 || status == http.StatusServiceUnavailable
	refused := status/100 == 4 && status != http.StatusNotFound
	if refused {
		delayed = i.asker.Credentials
	} else if i.WithSlots && (status == http.StatusOK || status == http.StatusNotFound) {
		// A server that has erred has not been asked for its slots.
		c.slotsAskedAt = now
	}
	if found.Models == nil {
		found.Models = before.Models
	}
	found.Slots = cmp.Or(found.Slots, before.Slots)
	c.facts.Store(&found)
	if c.delayed == nil {
		c.delayed = map[uint64]time.Time{}
	}
	c.delayed[delayed], c.slow = now.Add(askInterval), now.Sub(c.askedAt) > ListWait
	close(c.asking)
	c.asking = nil
	return before.Away && !found.Away
}
