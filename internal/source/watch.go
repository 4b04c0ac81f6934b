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
	// NoLearner means that a backend has issued the ring's key in an answer that no ring_learn saw.
	NoLearner
	// NeverLearned means that ids keep coming which were issued in answers that this Caddy did not see.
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

func (r *recent) slot(hash uint64) (*atomic.Uint32, uint32) {
	return &r[hash%uint64(len(r))], uint32(hash>>32) | 1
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

func (a *Response) noteIssue(rule *Rule, id string) {
	if rule.source == anySource {
		a.issuing.Store(^uint64(0))
	} else {
		a.issuing.Or(1 << rule.source)
		a.report(Working)
	}
	if a.Key == "" || rule.source != anySource && rule.source != a.Source {
		a.issued.Add(1)
		slot, mark := a.newIDs.slot(xxhash.Sum64String(id))
		slot.Store(mark)
		slot, mark = a.clients.slot(clientOf(a.Request, a.Sent))
		slot.Store(mark)
	}
}

// Returned notes a request with an id that was learned.
func (r *Learner) Returned(id string) {
	if !r.anyReturned.Load() {
		r.anyReturned.Store(true)
		r.report(Working)
	}
	if slot, mark := r.newIDs.slot(xxhash.Sum64String(id)); slot.Load() != mark || !slot.CompareAndSwap(mark, 0) || r.returns.Add(1)%roundOfReturns != 0 {
		return
	}
	if r.strangers.Swap(0) < manyStrangers {
		r.badRounds.Store(0)
	} else if r.badRounds.Add(1) > 1 {
		r.report(NeverLearned)
	}
}

// Unknown notes a request with a key that no Caddy had a pin for.
func (r *Learner) Unknown(request *http.Request, sent http.Header, source int) {
	if r.issuing.Load()&(1<<source) == 0 {
		return
	}
	if slot, mark := r.clients.slot(clientOf(request, sent)); slot.Load() != mark {
		return
	}
	if r.strangers.Add(1) >= leastEvidence && r.issued.Load() >= leastEvidence && !r.anyReturned.Load() {
		r.report(NeverReturned)
	}
}
