package pin

import "slices"

// Cause is why a pin has left its member. Logs and lookups show it as it is.
type Cause string

// These are the causes that the table sees by itself.
const (
	Lapsed  Cause = "lapsed"
	Dropped Cause = "dropped"
	Cleared Cause = "drain_now"
	// Overruled is for a pin that the store, another Caddy or a newly learned id has given to another member.
	Overruled Cause = "overruled"
)

// Departure is a pin leaving a member, At a time in Unix milliseconds.
type Departure struct {
	digest Digest
	From   Member
	At     int64
	Cause  Cause
}

// historySize is for one shard, so a table remembers about 8,000 moves and as many ends.
const historySize = 256

// history forgets its oldest departure to make room.
type history struct {
	departures []Departure
	// oldest is 0 until the history is full.
	oldest int
}

func (h *history) add(d Departure) {
	if len(h.departures) < historySize {
		h.departures = append(h.departures, d)
		return
	}
	h.departures[h.oldest], h.oldest = d, (h.oldest+1)%historySize
}

func (h *history) latest(d Digest) *Departure {
	for _, part := range [...][]Departure{h.departures[:h.oldest], h.departures[h.oldest:]} {
		for i := range slices.Backward(part) {
			if part[i].digest == d {
				return &part[i]
			}
		}
	}
	return nil
}

// noteMove is called before an entry's member changes.
func (s *shard) noteMove(e *entry, cause Cause, now int64) {
	s.moves.add(Departure{e.digest, e.member, now, cause})
}

// noteEnd leaves out the pins that nobody will miss, which are most.
func (s *shard) noteEnd(e *entry, cause Cause, now int64) {
	if e.live() && e.Has(Returning|Learned) {
		s.ends.add(Departure{e.digest, e.member, now, cause})
	}
}

// ExplainMove gives the cause of a move that this process has just made.
func (t *Table) ExplainMove(d Digest, from Member, cause Cause) {
	s := t.lock(d)
	defer s.mu.Unlock()
	if noted := s.moves.latest(d); noted != nil && noted.From == from && noted.Cause == Overruled {
		noted.Cause = cause
	} else {
		s.moves.add(Departure{d, from, t.Now(), cause})
	}
}

// Earlier returns the last time that a key's pin left a member. It has no Cause if none is remembered.
func (t *Table) Earlier(d Digest) (last Departure) {
	s := t.lock(d)
	defer s.mu.Unlock()
	for _, h := range [...]*history{&s.ends, &s.moves} {
		if found := h.latest(d); found != nil && found.At >= last.At {
			last = *found
		}
	}
	return last
}
