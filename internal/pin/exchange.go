package pin

import (
	"cmp"
	"math"
	"slices"
)

// noteChange keeps the first from, which is what the store still holds.
func (t *Table) noteChange(s *shard, d Digest, from Member) {
	// Pins that end while the store is away must not pile up beyond the table's own size.
	if _, noted := s.unsaved[d]; !noted && t.saved.Load() && len(s.unsaved) < 2*len(s.entries)+batch {
		s.unsaved[d] = from
	}
}

// renew has a pin written again if its lease has run out, or dates from a longer idle time.
func (t *Table) renew(s *shard, e *entry, now int64) {
	if e.leased < now || e.leased > now+2*t.lease() {
		t.noteChange(s, e.digest, e.member)
	}
}

// Changes takes what the store has yet to hear of one shard, or with all every pin of it too.
func (t *Table) Changes(shard int, all bool) (records []Record) {
	s := t.shards[shard].Load()
	if s == nil {
		return nil
	}
	s.mu.Lock()
	unsaved := s.unsaved
	if len(unsaved) == 0 {
		unsaved = nil
	} else {
		s.unsaved = map[Digest]Member{}
	}
	s.mu.Unlock()
	if unsaved == nil && !all {
		return nil
	}

	now := t.Now()
	for d, from := range unsaved {
		s.mu.Lock()
		if i, found := s.find(d); found {
			records = append(records, t.leasedRecord(&s.entries[i], from, now))
		} else {
			records = append(records, Record{Digest: d, From: from})
		}
		s.mu.Unlock()
	}
	if all {
		s.each(func(i int32) {
			if _, taken := unsaved[s.entries[i].digest]; !taken {
				records = append(records, t.leasedRecord(&s.entries[i], s.entries[i].member, now))
			}
		})
	}
	return records
}

// PinsWith returns the pins of one shard that have any of the flags and are not retired, for a store that may have lost them.
func (t *Table) PinsWith(shard int, flags Flags) (records []Record) {
	s := t.shards[shard].Load()
	if s == nil {
		return nil
	}
	now := t.Now()
	s.each(func(i int32) {
		if e := &s.entries[i]; e.live() && e.Has(flags) {
			records = append(records, t.leasedRecord(e, e.member, now))
		}
	})
	return records
}

// leasedRecord is an entry as it is written to a store, which begins a new lease.
func (t *Table) leasedRecord(e *entry, from Member, now int64) Record {
	used := e.used
	if e.open > 0 {
		used = now
	}
	e.leased = used + t.lease()
	return Record{Digest: e.digest, Member: e.member, From: from, Used: e.leased, Until: t.until(e), Flags: e.Flags}
}

// Resend has a pin written again at its next use.
func (t *Table) Resend(d Digest) {
	s := t.lock(d)
	defer s.mu.Unlock()
	if i, found := s.find(d); found {
		s.entries[i].leased = 0
	}
}

// Adopt makes a known pin what a shared store says it is, unless this process has changed it meanwhile.
func (t *Table) Adopt(r Record) {
	s := t.lock(r.Digest)
	defer s.mu.Unlock()
	i, found := s.find(r.Digest)
	from, unsaved := s.unsaved[r.Digest]
	e := &s.entries[i]
	if found {
		t.prolong(e, r, t.Now())
	}
	switch {
	case !found, unsaved && from != e.member:
	case unsaved && r.Member == e.member:
		// It was retired or revived here, and the store will hear of that.
		e.Flags |= Firm
	case r.Member == Member{}:
		delete(s.unsaved, r.Digest)
		s.noteMove(e, Cleared, t.Now())
		s.end(i)
	case r.Member == e.member:
		s.set(i, r.Member, e.Flags&^Retired|r.Flags|Firm)
	default:
		delete(s.unsaved, r.Digest)
		s.noteMove(e, Overruled, t.Now())
		s.set(i, r.Member, e.Flags&(Returning|Learned|Resting)|r.Flags|Firm)
	}
}

// Origin tells the pins that one store has restored from all others.
type Origin uint8

// NewOrigin is for a store that is being opened.
func (t *Table) NewOrigin() Origin { return Origin(t.origins.Add(1)%math.MaxUint8 + 1) }

// Restore takes in a record from a file. It overrules the file's earlier records, and a learned one
// overrules a guess. Whatever else this process holds is newer.
func (t *Table) Restore(r Record, origin Origin, now int64) {
	s := t.lock(r.Digest)
	defer t.evict()
	defer s.mu.Unlock()
	i, found := s.find(r.Digest)
	_, unsaved := s.unsaved[r.Digest]
	e := &s.entries[i]
	lapsed := t.hasLapsed(r, now)
	switch {
	case !found && (unsaved || lapsed):
	case found && e.origin != origin && (lapsed || e.Has(Firm) || !r.Has(Learned)):
	case r.Member == Member{}:
		s.end(i)
	default:
		t.restore(s, r, now).origin = origin
	}
}

func (t *Table) hasLapsed(r Record, now int64) bool {
	return r.Member == (Member{}) || max(r.Used+t.idle.Load(), t.Until(r)) <= now
}

// restore makes a key's entry what a stored record says.
func (t *Table) restore(s *shard, r Record, now int64) *entry {
	i := s.findOrAdd(r.Digest, 0)
	e := &s.entries[i]
	e.used, e.leased = max(e.used, min(r.Used, now)), r.Used
	t.prolong(e, r, now)
	flags := e.Flags&Returning | r.Flags | Firm
	if e.open == 0 && e.used+t.idle.Load() <= now && t.Until(r) > now {
		flags |= Resting
	}
	s.set(i, r.Member, flags)
	s.relink(i)
	return e
}

// Reorder puts the pins in the order of last use, which a file's records are not in.
func (t *Table) Reorder() {
	for s := range t.eachShard {
		s.reorder()
	}
}

func (s *shard) reorder() {
	s.mu.Lock()
	defer s.mu.Unlock()
	type use struct {
		at    int64
		entry int32
	}
	uses := make([]use, 0, len(s.index))
	for i := range s.entries {
		if e := &s.entries[i]; e.member != (Member{}) {
			uses = append(uses, use{e.used, int32(i)})
		}
	}
	slices.SortFunc(uses, func(a, b use) int { return cmp.Compare(a.at, b.at) })
	for _, u := range uses {
		s.relink(u.entry)
	}
}
