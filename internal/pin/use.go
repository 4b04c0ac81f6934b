package pin

// Use keeps a pin alive for one open request. The zero value keeps nothing.
type Use struct {
	// Member and Flags are as the request found them.
	Member Member
	Flags
	// hasTraffic is set if the key may have had streams open then.
	hasTraffic bool
	entry      int32
	table      *Table
	shard      *shard
}

func (t *Table) use(s *shard, i int32) Use {
	e := &s.entries[i]
	if e.Has(Resting) {
		s.set(i, e.member, e.Flags&^Resting)
	}
	e.open++
	if e.open == 1 {
		s.relink(i)
	}
	return Use{e.member, e.Flags, e.open > 1 && s.traffic[i] != nil, i, t, s}
}

// Release is called once for each Use.
func (u Use) Release() {
	if u.table == nil {
		return
	}
	t, s, now := u.table, u.shard, u.table.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	e := &s.entries[u.entry]
	e.open--
	if e.member != u.Member && e.strays > 0 {
		e.strays--
	}
	if e.open > 0 {
		return
	}
	delete(s.traffic, u.entry)
	if e.member == (Member{}) {
		s.remove(u.entry)
		return
	}
	e.used, e.strays = now, 0
	t.renew(s, e, now)
	s.relink(u.entry)
}

// Alone reports whether the key has no other request open on the member.
func (u Use) Alone() bool {
	u.shard.mu.Lock()
	defer u.shard.mu.Unlock()
	e := &u.shard.entries[u.entry]
	return e.member != u.Member || e.open-int32(e.strays) <= 1
}

// Streaming reports whether the key has a stream open.
func (u Use) Streaming() bool {
	if u.table == nil {
		return false
	}
	u.shard.mu.Lock()
	defer u.shard.mu.Unlock()
	t := u.shard.traffic[u.entry]
	return t != nil && len(t.streams) > 0
}

// Answered notes that the member has answered a request of the key.
func (u Use) Answered() {
	if u.Has(Unanswered) {
		u.shard.mu.Lock()
		defer u.shard.mu.Unlock()
		u.shard.entries[u.entry].Flags &^= Unanswered
	}
}

// Heir makes all requests that leave the member at one time go to one other. It returns
// the heir that the first of them proposed, or takes this proposal if there is none or that one is unfit.
func (u Use) Heir(proposed, unfit Member) Member {
	u.shard.mu.Lock()
	defer u.shard.mu.Unlock()
	t := u.shard.trafficOf(u.entry)
	if t.heir == (Member{}) || t.heir == unfit {
		t.heir = proposed
	}
	return t.heir
}

// Party is one of several rings that count a user by one pin. Each may have that user on another
// member, so a change of the pin closes none of their streams. Each closes its own, by Settle.
type Party struct{ _ byte }

// Settle says that a party has the user on the member, and closes its streams to any other. It does nothing for nil.
func (u Use) Settle(party *Party) {
	if party == nil || !u.hasTraffic {
		return
	}
	u.shard.mu.Lock()
	defer u.shard.mu.Unlock()
	if u.shard.entries[u.entry].member == u.Member {
		u.shard.trafficOf(u.entry).settledBy = party
		u.shard.closeStrayStreams(u.entry, party)
	}
}

// Stream has a stream closed once the pin is not on the stream's member. party may be nil. forget is called before Release.
func (u Use) Stream(on Member, party *Party, closeStream func()) (forget func()) {
	u.shard.mu.Lock()
	defer u.shard.mu.Unlock()
	t, open := u.shard.trafficOf(u.entry), &stream{on, party, closeStream}
	t.streams[open] = struct{}{}
	if on != u.shard.entries[u.entry].member {
		// The pin has left while the stream was being opened.
		t.heir = Member{}
		u.shard.closeStrayStreams(u.entry, nil)
		u.shard.closeStrayStreams(u.entry, t.settledBy)
	}
	return func() {
		u.shard.mu.Lock()
		defer u.shard.mu.Unlock()
		delete(t.streams, open)
	}
}
