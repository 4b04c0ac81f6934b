package catalog

import (
	"net/http"
	"slices"
	"sync"
	"time"
)

// Asker is a salted hash of all in a request that a server's list may depend on, such as its API key.
type Asker uint64

// Reply sorts a server's reply to the question for its models.
type Reply uint8

// The replies.
const (
	// NoReply is that of a server which is down or loading, or has yet to be asked.
	NoReply Reply = iota
	// TimedOut is that of a server which has taken the question and not answered it, as a frozen one does.
	TimedOut
	// Failed is a 429 or an error of the server's, which may pass.
	Failed
	// Unclear is a refusal, or an answer that cannot be read.
	Unclear
	// NoList is that of a server which has said that it has no list.
	NoList
	// Listed is a list.
	Listed
)

// Refusal is a server's response to credentials that it does not accept.
type Refusal struct {
	Status int
	Header http.Header
	Text   string
}

// Catalog is what one server has said of itself. Its zero value is ready for use.
type Catalog struct {
	mu sync.RWMutex
	// views has what the server has told each asker, since its list may depend on the API key.
	views map[Asker]*view
	// latest is the last list that any asker has got, and reply the best reply so far. They stand in for a missing view.
	latest *sharedList
	reply  Reply
	slots  Slots
	// isAway is set if the last inquiry got no reply, and isSlow if it took longer than ListWait.
	isAway, isSlow bool
	// agreeing counts the new askers in a row who have got the latest list, or the answer that there is none. agreedAt is when that last came.
	agreeing int
	agreedAt time.Time
	// askedAt is when the last inquiry began.
	askedAt time.Time
	// hasBeenDown is set if the server has been down since it gave the latest list.
	hasBeenDown bool
	// askedNames has when each unlisted name has last caused an inquiry.
	askedNames map[askedName]time.Time
	// running has the inquiries that have not ended.
	running []*Inquiry
}

// view is what a server has told one asker.
type view struct {
	// list and refusal may be nil.
	list    *sharedList
	refusal *Refusal
	// inquiry is nil between inquiries.
	inquiry *Inquiry
	// repliedAt is zero if the view is out of date whatever its age.
	askedAt, repliedAt, slotsToldAt time.Time
}

// sharedList is a list that all askers who have got it have in common, so that one inquiry refreshes it for them all.
type sharedList struct {
	*List
	askedAt, confirmedAt time.Time
}

// Knowledge is what is known of a server for one asker.
type Knowledge struct {
	// List is nil if the server has never given one. IsOwn is set if it has given it to this asker.
	List  *List
	IsOwn bool
	Reply Reply
	// Refusal is nil unless the server has refused the asker's credentials.
	Refusal *Refusal
	// IsAway is set if the last inquiry found the server down or loading.
	IsAway bool
}

// For returns what is known for one asker.
func (c *Catalog) For(a Asker) Knowledge {
	c.mu.RLock()
	defer c.mu.RUnlock()
	k := Knowledge{Reply: c.reply, IsAway: c.isAway}
	list := c.latest
	if v := c.views[a]; v != nil {
		k.Refusal = v.refusal
		k.IsOwn = v.list != nil
		if k.IsOwn {
			list = v.list
		}
	}
	if list != nil {
		k.List = list.List
	}
	return k
}

// Latest returns the last list that the server has given to anyone, or nil.
func (c *Catalog) Latest() *List {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.latest == nil {
		return nil
	}
	return c.latest.List
}

// BestReply returns the best reply that the server has given to anyone.
func (c *Catalog) BestReply() Reply {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.reply
}

// Listed returns the names that the server shows to any asker, sorted. It is nil for a server with no list.
func (c *Catalog) Listed() []string { return c.union(func(l *List) []string { return l.Listed }) }

// Names is like Listed, for all names that the server takes.
func (c *Catalog) Names() []string { return c.union((*List).Names) }

func (c *Catalog) union(namesOf func(*List) []string) []string {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.latest == nil {
		return nil
	}
	names := append([]string{}, namesOf(c.latest.List)...)
	seen := map[*sharedList]bool{c.latest: true}
	for _, v := range c.views {
		if v.list != nil && !seen[v.list] {
			seen[v.list] = true
			names = append(names, namesOf(v.list.List)...)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Slots returns what the server has told of its slots.
func (c *Catalog) Slots() Slots {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.slots
}

// IsNew reports whether the server is being asked for the first time.
func (c *Catalog) IsNew() bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.isNew()
}

func (c *Catalog) isNew() bool {
	return slices.ContainsFunc(c.running, func(i *Inquiry) bool { return i.isFirst })
}

// Expire has the next request wait for a fresh list. It is for a server that has been down, and may return with another model.
func (c *Catalog) Expire() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.agreeing = 0
	c.hasBeenDown = true
	for _, v := range c.views {
		v.repliedAt = time.Time{}
	}
}
