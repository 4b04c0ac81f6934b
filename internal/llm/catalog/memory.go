package catalog

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// departedLife is how long the models of a server that has left are remembered.
	departedLife = 24 * time.Hour
	// A server's Seen is renewed each seenInterval while it is in its pool.
	seenInterval = 10 * time.Minute
	// unusedLife is how long a pool that gets no request, or the file of a ring that has gone, is kept.
	unusedLife = 30 * 24 * time.Hour
	// maxPools bounds the pools of a dynamic name with placeholders, which clients choose.
	maxPools = 1024
)

// Memory has the lists that a ring's servers have given, through reloads and restarts, and after they have left.
// It serves only to refuse a name. Its zero value is ready for Open.
type Memory struct {
	// pools is replaced whole at each change, so that requests read it without a lock.
	pools  atomic.Pointer[map[string]PoolRecord]
	editMu sync.Mutex
	file   file
}

// PoolRecord is what is remembered of one pool. It is immutable.
type PoolRecord struct {
	// AllAnswered is set once all of its servers have answered.
	AllAnswered bool `json:"all_answered"`
	// Servers goes by canonical address.
	Servers map[string]ServerRecord `json:"servers"`
	// Dropped has the names that some servers have given up, and that others never had.
	Dropped map[string]DroppedName `json:"dropped,omitempty"`
}

// DroppedName is what is remembered of a name that servers have stopped listing.
type DroppedName struct {
	// By has their addresses, and At is when the last one did, in Unix seconds.
	By []string `json:"by"`
	At int64    `json:"at"`
}

func (d DroppedName) hasLapsed(now time.Time) bool { return now.Sub(time.Unix(d.At, 0)) > departedLife }

// DroppedBy returns the servers that have given up a name, or nil if that no longer counts.
func (r PoolRecord) DroppedBy(name string, now time.Time) []string {
	if dropped, found := r.Dropped[name]; found && !dropped.hasLapsed(now) {
		return dropped.By
	}
	return nil
}

// drop notes that a server no longer lists a name. If all of the present servers have had it and given it up,
// they have not lost a model that they had beside another. They are equal servers with a new name, and the old one is forgotten.
func (r *PoolRecord) drop(name, address string, present []string, now time.Time) {
	isGone := func(other string) bool { return other == address || !slices.Contains(present, other) }
	by := append(slices.DeleteFunc(slices.Clone(r.DroppedBy(name, now)), isGone), address)
	for _, other := range present {
		if server, isKnown := r.Servers[other]; isKnown && (server.Has(name) || !slices.Contains(by, other)) {
			r.Dropped[name] = DroppedName{By: by, At: now.Unix()}
			return
		}
	}
	delete(r.Dropped, name)
	for other, server := range r.Servers {
		if server.Has(name) {
			server.Models = slices.DeleteFunc(slices.Clone(server.Models), func(model string) bool { return model == name })
			r.Servers[other] = server
		}
	}
}

// ServerRecord is what is remembered of one server.
type ServerRecord struct {
	// Models is sorted.
	Models []string `json:"models"`
	// Seen is when it was last known to be in the pool, in Unix seconds.
	Seen int64 `json:"seen"`
}

// Has reports whether the server has listed a name.
func (r ServerRecord) Has(name string) bool {
	_, found := slices.BinarySearch(r.Models, name)
	return found
}

// Digest is that of a List with the same names.
func (r ServerRecord) Digest() uint64 { return digestOf(r.Models) }

// HasLapsed reports whether the record no longer counts, if its server has left.
func (r ServerRecord) HasLapsed(now time.Time) bool { return r.age(now) > departedLife }

func (r ServerRecord) age(now time.Time) time.Duration { return now.Sub(time.Unix(r.Seen, 0)) }

func (r PoolRecord) lastSeen() (seen int64) {
	for _, server := range r.Servers {
		seen = max(seen, server.Seen)
	}
	return seen
}

func (m *Memory) all() map[string]PoolRecord {
	if pools := m.pools.Load(); pools != nil {
		return *pools
	}
	return nil
}

// Pool returns the zero value for a pool in which no server has given a list.
func (m *Memory) Pool(id string) PoolRecord { return m.all()[id] }

// edit has a function change a copy of a pool's record, and keeps that if the function reports a change.
func (m *Memory) edit(id string, change func(*PoolRecord) bool) (changed bool) {
	m.editMu.Lock()
	defer m.editMu.Unlock()
	record := PoolRecord{AllAnswered: m.Pool(id).AllAnswered, Servers: map[string]ServerRecord{}, Dropped: map[string]DroppedName{}}
	maps.Copy(record.Dropped, m.Pool(id).Dropped)
	maps.Copy(record.Servers, m.Pool(id).Servers)
	if !change(&record) {
		return false
	}
	pools := map[string]PoolRecord{}
	maps.Copy(pools, m.all())
	pools[id] = record
	dropUnusedPools(pools, time.Now())
	m.pools.Store(&pools)
	return true
}

func dropUnusedPools(pools map[string]PoolRecord, now time.Time) {
	maps.DeleteFunc(pools, func(_ string, r PoolRecord) bool { return now.Sub(time.Unix(r.lastSeen(), 0)) > unusedLife })
	if len(pools) > maxPools {
		byLastSeen := func(a, b string) int { return cmp.Compare(pools[a].lastSeen(), pools[b].lastSeen()) }
		delete(pools, slices.MinFunc(slices.Collect(maps.Keys(pools)), byLastSeen))
	}
}

// NoteList records the names that a server takes, and reports whether they are news. present has the addresses of the pool's servers.
func (m *Memory) NoteList(pool, address string, names, present []string, now time.Time) (changed bool) {
	return m.edit(pool, func(r *PoolRecord) bool {
		before, known := r.Servers[address]
		r.Servers[address] = ServerRecord{Models: names, Seen: now.Unix()}
		for _, name := range before.Models {
			if !r.Servers[address].Has(name) {
				r.drop(name, address, present, now)
			}
		}
		return !known || !slices.Equal(before.Models, names)
	})
}

// NoteAllAnswered records that all servers of a pool have answered, and reports whether that is news.
func (m *Memory) NoteAllAnswered(pool string) (changed bool) {
	return m.edit(pool, func(r *PoolRecord) bool {
		isNews := !r.AllAnswered && len(r.Servers) > 0
		r.AllAnswered = true
		return isNews
	})
}

// Renew keeps the records of the servers that are in a pool, and drops those of others that no longer count.
// It reports whether anything has changed.
func (m *Memory) Renew(pool string, isPresent func(address string) bool, now time.Time) (changed bool) {
	return m.edit(pool, func(r *PoolRecord) (changed bool) {
		before := len(r.Dropped)
		maps.DeleteFunc(r.Dropped, func(_ string, d DroppedName) bool { return d.hasLapsed(now) })
		changed = len(r.Dropped) < before
		for address, server := range r.Servers {
			switch present := isPresent(address); {
			case present && server.age(now) >= seenInterval:
				server.Seen = now.Unix()
				r.Servers[address] = server
				changed = true
			case !present && (server.HasLapsed(now) || r.hasLaterCopy(address, isPresent)):
				delete(r.Servers, address)
				changed = true
			}
		}
		return changed
	})
}

// hasLaterCopy reports whether a server with the same list has left after the given one.
// Dropping such records keeps a pool whose addresses change all day from piling them up.
func (r *PoolRecord) hasLaterCopy(address string, isPresent func(string) bool) bool {
	server := r.Servers[address]
	for other, record := range r.Servers {
		if other != address && record.Seen >= server.Seen && !isPresent(other) && slices.Equal(record.Models, server.Models) {
			return true
		}
	}
	return false
}
