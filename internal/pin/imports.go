package pin

import "crypto/subtle"

// Scope sets one site's pins apart in a table that several share.
type Scope Digest

// ScopeOf returns the scope of a site. It is a stored format.
func ScopeOf(site string) Scope { return Scope(DigestOf("site", site)) }

// Within returns the digest that a key has in a scope.
func (d Digest) Within(scope Scope) (scoped Digest) {
	subtle.XORBytes(scoped[:], d[:], scope[:])
	return scoped
}

// Import takes in a pin that another table or its file has held, and has it saved.
// It reports false if the key is pinned here to a member that is neither the record's Member nor its From.
func (t *Table) Import(r Record) (taken bool) {
	now, s := t.Now(), t.lock(r.Digest)
	defer t.evict()
	defer s.mu.Unlock()
	if t.hasLapsed(r, now) {
		return true
	}
	var was Member
	if i, found := s.find(r.Digest); found {
		was = s.entries[i].member
	}
	if was != (Member{}) && was != r.Member && was != r.From {
		return false
	}
	t.restore(s, r, now)
	t.noteChange(s, r.Digest, was)
	return true
}

// CopyFrom imports the other table's pins to the backends that keep holds for. The pins that this table has stay.
func (t *Table) CopyFrom(other *Table, keep func(backend Member) bool) {
	now, copied := other.Now(), 0
	for s := range other.eachShard {
		var records []Record
		s.each(func(i int32) {
			e := &s.entries[i]
			r := Record{Digest: e.digest, Member: e.member, Used: e.used, Until: other.until(e), Flags: e.Flags &^ Resting}
			if e.open > 0 {
				r.Used = now
			}
			records = append(records, r)
		})
		for _, r := range records {
			if keep(Named(StoodFor(r.Member.String()))) && t.Import(r) {
				copied++
			}
		}
	}
	if copied > 0 {
		t.Reorder()
	}
}
