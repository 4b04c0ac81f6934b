package pin

import (
	"cmp"
	"runtime"
	"slices"
)

// Sweep expires idle pins, and renews the leases of those with an open request.
func (t *Table) Sweep() {
	for i := range t.shards {
		for t.sweepBatch(&t.shards[i]) {
			// A request that waits for the lock would otherwise lose it to the next batch.
			runtime.Gosched()
		}
	}
	for t.evict() {
	}
}

func (t *Table) sweepBatch(s *shard) (more bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, expired := t.now(), 0
	for _, list := range [...]int32{seenOnce, cameBack} {
		for front := s.entries[list].next; front != list && s.entries[front].used+t.idle.Load() <= now; front = s.entries[list].next {
			t.forget(s, front)
			t.Expired.Add(1)
			if expired++; expired == batch {
				return true
			}
		}
	}
	for i := s.entries[inUse].next; i != inUse && t.saved.Load(); i = s.entries[i].next {
		if e := &s.entries[i]; e.leased < now && e.member != (Member{}) {
			t.noteChange(s, e.digest, e.member)
		}
	}
	return false
}

// each visits the pins of a shard, with the lock held for a batch at a time.
func (s *shard) each(visit func(i int32)) {
	for i, done := lists, false; !done; {
		s.mu.Lock()
		for end := min(i+batch, int32(len(s.entries))); i < end; i++ {
			if s.entries[i].member != (Member{}) {
				visit(i)
			}
		}
		done = int(i) == len(s.entries)
		s.mu.Unlock()
	}
}

// EndAll ends the pins of a member that goes by any of the names.
func (t *Table) EndAll(names []string) {
	for i := range t.shards {
		s := &t.shards[i]
		s.each(func(i int32) {
			if e := &s.entries[i]; slices.Contains(names, e.member.String()) {
				t.noteChange(s, e.digest, e.member)
				t.end(s, i)
			}
		})
	}
}

// noteChange keeps the first from, which is what the store still holds.
func (t *Table) noteChange(s *shard, d Digest, from Member) {
	// Pins that end while the store is away must not pile up beyond the table's own size.
	if _, noted := s.unsaved[d]; !noted && t.saved.Load() && len(s.unsaved) < 2*len(s.entries)+batch {
		s.unsaved[d] = from
	}
}

// changes takes what the store has yet to hear of one shard, or with all every pin of it too.
func (t *Table) changes(s *shard, all bool) (records []record) {
	s.mu.Lock()
	unsaved := s.unsaved
	if len(unsaved) == 0 {
		unsaved = nil
	} else {
		s.unsaved = map[Digest]Member{}
	}
	s.mu.Unlock()

	now := t.now()
	leased := func(e *entry, from Member) record {
		used := e.used
		if e.open > 0 {
			used = now
		}
		e.leased = used + t.lease()
		return record{e.digest, e.member, from, e.leased, e.returning, e.firm}
	}
	for d, from := range unsaved {
		s.mu.Lock()
		if i, found := s.find(d); found {
			records = append(records, leased(&s.entries[i], from))
		} else {
			records = append(records, record{digest: d, from: from})
		}
		s.mu.Unlock()
	}
	if all {
		s.each(func(i int32) {
			if _, taken := unsaved[s.entries[i].digest]; !taken {
				records = append(records, leased(&s.entries[i], s.entries[i].member))
			}
		})
	}
	return records
}

// adopt makes a known pin what a shared store says it is, unless this process has changed it meanwhile.
func (t *Table) adopt(d Digest, stored Member) {
	s := t.lock(d)
	defer s.mu.Unlock()
	i, found := s.find(d)
	if from, unsaved := s.unsaved[d]; !found || unsaved && from != s.entries[i].member {
		return
	}
	switch s.entries[i].firm = true; stored {
	case s.entries[i].member:
	case Member{}:
		delete(s.unsaved, d)
		t.end(s, i)
	default:
		delete(s.unsaved, d)
		s.assign(i, stored)
	}
}

// restore takes in a record from a file, unless this process has used its key since it started.
func (t *Table) restore(r record, now int64) {
	s := t.lock(r.digest)
	defer s.mu.Unlock()
	i, exists := s.index[r.digest]
	if _, newer := s.unsaved[r.digest]; newer || exists && s.entries[i].open > 0 {
		return
	}
	if exists {
		t.remove(s, i)
	}
	if r.member == (Member{}) || r.used+t.idle.Load() <= now {
		return
	}
	i = s.add(r.digest, min(r.used, now))
	t.size.Add(1)
	s.assign(i, r.member)
	s.unlink(i)
	s.entries[i].leased, s.entries[i].returning, s.entries[i].firm = r.used, r.returning, true
	s.link(i)
}

// reorder puts the idle lists in the order of last use, which a file's records are not in.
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
		s.unlink(u.entry)
		s.link(u.entry)
	}
}
