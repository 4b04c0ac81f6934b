package source

import (
	"net/http"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"
)

// Finding is a sign of whether a ring's learning works.
type Finding uint8

// The findings.
const (
	// Working means that the backends do issue the ring's key, so that requests without one are no sign of a mistake.
	Working Finding = iota
	CompressedBody
	NothingToLearn
	// NeverLearned means that ids keep coming which were issued in responses that this Caddy did not see.
	NeverLearned
	// NeverReturned means that clients come back with other ids than those that were learned.
	NeverReturned
)

const (
	// Each time that so many newcomers have come back, the strangers among them are counted.
	roundOfReturns, manyStrangers = 6, 3
	// It takes so many ids and so many strangers to say that no id returns.
	leastEvidence = 10
)

// recent remembers some of the latest hashes, each until another takes its slot.
type recent [1024]atomic.Uint32

func (r *recent) slot(hash uint64) (slot *atomic.Uint32, mark uint32) {
	return &r[hash%uint64(len(r))], uint32(hash>>32) | 1
}

func (r *recent) add(hash uint64) {
	slot, mark := r.slot(hash)
	slot.Store(mark)
}

func (r *recent) has(hash uint64) bool {
	slot, mark := r.slot(hash)
	return slot.Load() == mark
}

// remove reports whether the hash was there. It reads first, so that most requests write no shared memory.
func (r *recent) remove(hash uint64) bool {
	slot, mark := r.slot(hash)
	return slot.Load() == mark && slot.CompareAndSwap(mark, 0)
}

// watch tells a wrong config from a right one that also sees unknown ids: those from before it was switched on, lapsed
// ones, and made-up ones. It goes by strangers: unknown ids from a client that has lately been issued its first id here.
type watch struct {
	// issuing has a bit for each source whose ids are being learned.
	issuing         atomic.Uint64
	newIDs, clients recent

	issued, returns, strangers, badRounds atomic.Int64
	anyReturned                           atomic.Bool
}

func clientOf(r *http.Request, sent http.Header) uint64 {
	return xxhash.Sum64String(ClientIP(r) + " " + sent.Get("User-Agent"))
}

func (r *Response) noteIssue(rule *Rule, id string) {
	if rule.source == anySource {
		r.issuing.Store(^uint64(0))
	} else {
		r.issuing.Or(1 << rule.source)
		r.report(Working)
	}
	if r.Key == "" || rule.source != anySource && rule.source != r.Source {
		r.issued.Add(1)
		r.newIDs.add(xxhash.Sum64String(id))
		r.clients.add(clientOf(r.Request, r.Sent))
	}
}

// Returned notes a request with an id that was learned.
func (l *Learner) Returned(id string) {
	if !l.anyReturned.Load() {
		l.anyReturned.Store(true)
		l.report(Working)
	}
	if !l.newIDs.remove(xxhash.Sum64String(id)) {
		return
	}
	returns := l.returns.Add(1)
	if returns%roundOfReturns != 0 {
		return
	}
	if l.strangers.Swap(0) < manyStrangers {
		l.badRounds.Store(0)
	} else if l.badRounds.Add(1) > 1 {
		l.report(NeverLearned)
	}
}

// Unknown notes a request with a key that no Caddy had a pin for.
func (l *Learner) Unknown(request *http.Request, sent http.Header, source int) {
	if l.issuing.Load()&(1<<source) == 0 || !l.clients.has(clientOf(request, sent)) {
		return
	}
	strangers := l.strangers.Add(1)
	if strangers >= leastEvidence && l.issued.Load() >= leastEvidence && !l.anyReturned.Load() {
		l.report(NeverReturned)
	}
}
