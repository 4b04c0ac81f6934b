package fleet

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// AbsentDrainLife lets a drain outlast a gap in DNS, and keeps it from the next holder of the address.
const AbsentDrainLife = 10 * time.Minute

// Drain is a stored format.
type Drain struct {
	// Names are those that the member's pins know it by.
	Names []string `json:"names"`
	// Cleared is when its pins were last dropped on an operator's word, in Unix milliseconds.
	Cleared int64 `json:"cleared,omitempty"`
	// Deadline is when they are to be dropped, or 0.
	Deadline int64 `json:"deadline,omitempty"`
	// Changed is when it was last ordered or cleared.
	Changed int64 `json:"changed,omitempty"`
	// Version is set if it was ordered for a whole version. Source is the DNS name that listed the address then, or "".
	Version string `json:"version,omitempty"`
	Source  string `json:"source,omitempty"`
	// Seen is set only for an entry that is no drain: a Sighting, which also has Site, or the record of an emptied backend.
	Seen int64  `json:"seen,omitempty"`
	Site string `json:"site,omitempty"`
}

// Equal reports whether two entries say the same.
func (d Drain) Equal(other Drain) bool {
	sameTimes := d.Cleared == other.Cleared && d.Deadline == other.Deadline && d.Changed == other.Changed && d.Seen == other.Seen
	sameTexts := d.Site == other.Site && d.Version == other.Version && d.Source == other.Source
	return sameTimes && sameTexts && slices.Equal(d.Names, other.Names)
}

// Load counts a backend's requests in flight.
type Load interface{ NumRequests() int }

// Drained is a drain as this process knows it.
type Drained struct {
	Drain
	// Load goes on counting after the member has left the pool. It is nil if this process never had the member.
	Load        Load
	absentSince time.Time
	// configured is set if the member was last found in the config, and not in DNS.
	configured bool
	// ended is set once the member is removed from the config. The drain then only answers for its last requests.
	ended bool
}

// Drains has drains by canonical address, and the edits that the store has yet to hear of. Several rings may use it at once.
type Drains struct {
	// mu guards the rest. Nothing else is locked while it is held.
	mu        sync.Mutex
	byAddress map[string]*Drained
	// edits has the number of the last edit of each address.
	edits    map[string]int
	lastEdit int
	// undrained has when drains were lately ended, so that a Caddy that has missed that cannot refill a store with them.
	undrained map[string]int64
}

// undrainMemory is how long that is remembered.
const undrainMemory = 24 * time.Hour

// NewDrains returns none.
func NewDrains() *Drains {
	return &Drains{byAddress: map[string]*Drained{}, edits: map[string]int{}, undrained: map[string]int64{}}
}

// Undrained returns when the addresses that have lately been drained were undrained, in Unix milliseconds.
func (d *Drains) Undrained() map[string]int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.forgetUndrains()
	return maps.Clone(d.undrained)
}

func (d *Drains) forgetUndrains() {
	maps.DeleteFunc(d.undrained, func(address string, when int64) bool {
		_, drained := d.of(address)
		return drained || time.Since(time.UnixMilli(when)) > undrainMemory
	})
}

// forget drops what is known of an address.
func (d *Drains) forget(address string) {
	if found := d.byAddress[address]; found != nil && found.Seen == 0 {
		d.forgetUndrains()
		d.undrained[address] = found.nextChange(time.Now())
	}
	delete(d.byAddress, address)
}

// Of returns an address's drain, if that is in force.
func (d *Drains) Of(address string) (drain Drain, drained bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.of(address)
}

func (d *Drains) of(address string) (drain Drain, drained bool) {
	if found := d.byAddress[address]; found != nil && !found.ended {
		return found.Drain, true
	}
	return drain, false
}

// Knows also holds for the drain of a member that has been removed.
func (d *Drains) Knows(address string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.byAddress[address] != nil
}

// All returns a copy of the drains, with those of members that have been removed.
func (d *Drains) All() map[string]Drained {
	d.mu.Lock()
	defer d.mu.Unlock()
	all := map[string]Drained{}
	for address, drain := range d.byAddress {
		if drain.Seen == 0 {
			all[address] = *drain
		}
	}
	return all
}

// Addresses lists those that are drained.
func (d *Drains) Addresses() (addresses []string) {
	for address, drain := range d.All() {
		if !drain.ended {
			addresses = append(addresses, address)
		}
	}
	slices.Sort(addresses)
	return addresses
}

// Active returns what a store is to keep: the drains that are in force, and the sightings.
func (d *Drains) Active() map[string]Drain {
	d.mu.Lock()
	defer d.mu.Unlock()
	drains := map[string]Drain{}
	for address, found := range d.byAddress {
		if !found.ended {
			drains[address] = found.Drain
		}
	}
	return drains
}

func (d *Drains) edit(address string) {
	d.lastEdit++
	d.edits[address] = d.lastEdit
}

// Add drains an address.
func (d *Drains) Add(address string, names []string, load Load) {
	d.Adopt(address, Drain{Names: names, Changed: time.Now().UnixMilli()}, load)
}

// Adopt takes on another ring's drain.
func (d *Drains) Adopt(address string, drain Drain, load Load) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.byAddress[address] = &Drained{Drain: drain, Load: load}
	d.edit(address)
}

// Clear notes that a drained member's pins are to be dropped.
func (d *Drains) Clear(address string, now time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if drain := d.byAddress[address]; drain != nil {
		drain.Cleared, drain.Changed = now.UnixMilli(), drain.nextChange(now)
		d.edit(address)
	}
}

// SetDeadline notes when a drained member's pins are to be dropped.
func (d *Drains) SetDeadline(address string, deadline time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if drain := d.byAddress[address]; drain != nil {
		drain.Deadline, drain.Changed = deadline.UnixMilli(), drain.nextChange(time.Now())
		d.edit(address)
	}
}

// nextChange dates a change after the last one, even if that was made by a Caddy whose clock is ahead.
func (d Drain) nextChange(now time.Time) int64 { return max(now.UnixMilli(), d.Changed+1) }

// Pending returns the deadline of a drain that has not been cleared, or the zero time.
func (d Drain) Pending() time.Time {
	if d.Deadline == 0 || d.Cleared != 0 {
		return time.Time{}
	}
	return time.UnixMilli(d.Deadline)
}

// With returns what two drains of one backend come to together. d is the zero value if there is only the other.
func (d Drain) With(other Drain) Drain {
	d.Cleared = max(d.Cleared, other.Cleared)
	d.Changed = max(d.Changed, other.Changed)
	if d.Deadline == 0 || other.Deadline != 0 && other.Deadline < d.Deadline {
		d.Deadline = other.Deadline
	}
	return d
}

// SetVersion notes that a drain is that of a whole version.
func (d *Drains) SetVersion(address, version string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if drain := d.byAddress[address]; drain != nil && drain.Version != version {
		drain.Version = version
		d.edit(address)
	}
}

// End ends the drain of a backend that has gone for good. It then only answers for that backend's last requests.
func (d *Drains) End(address string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if drain := d.byAddress[address]; drain != nil {
		drain.ended = true
		d.edit(address)
	}
}

// Remove undrains an address.
func (d *Drains) Remove(address string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.forget(address)
	d.edit(address)
}

// Edits returns the addresses that the store is to be told of, and the number of the last edit among them.
func (d *Drains) Edits() (addresses []string, last int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.edits)), d.lastEdit
}

// Mirror takes over a store's drains, but for those edited here after the last edit that it has heard.
// It returns the names of the members whose pins are newly to be dropped.
func (d *Drains) Mirror(stored map[string]Drain, heard int) (cleared []string, changed bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	maps.DeleteFunc(d.edits, func(_ string, edit int) bool { return edit <= heard })
	for address, own := range d.byAddress {
		if _, kept := stored[address]; !kept && !own.ended && d.edits[address] == 0 {
			d.forget(address)
			changed = true
		}
	}
	for address, theirs := range stored {
		if d.edits[address] != 0 {
			continue
		}
		own, drained := d.of(address)
		if !drained {
			d.byAddress[address] = &Drained{}
		}
		if theirs.Cleared > own.Cleared {
			cleared = append(cleared, theirs.Names...)
		}
		d.byAddress[address].Drain = theirs
		changed = changed || !drained || theirs.Cleared != own.Cleared || theirs.Deadline != own.Deadline || theirs.Seen != own.Seen
	}
	return cleared, changed
}

// Census says where the drained backends are now.
type Census struct {
	// Listed has those that this Caddy lists. InUse holds for one that lingers or that a peer lists.
	// It has an entry for each drain that the census has looked at.
	Listed map[string]Listed
	InUse  map[string]bool
	// Configured is set if all pools are in the config, and Incomplete if one has yet to be discovered.
	Configured, Incomplete bool
}

// Listed is a backend in a pool. Configured is set if that pool is in the config.
type Listed struct {
	Load       Load
	Configured bool
}

// Expire ends the drains of members that are gone: at once for a pool that is in the config, and else after AbsentDrainLife.
func (d *Drains) Expire(census Census, now time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for address, inUse := range census.InUse {
		drain := d.byAddress[address]
		if drain == nil {
			continue
		}
		member, listed := census.Listed[address]
		if listed {
			drain.Load, drain.configured = member.Load, member.Configured
		}
		switch {
		case listed && drain.ended:
			delete(d.byAddress, address)
		case listed, inUse && !drain.ended:
			drain.absentSince = time.Time{}
		case census.Incomplete && !drain.configured:
		case drain.absentSince.IsZero():
			drain.absentSince = now
		case now.Sub(drain.absentSince) >= AbsentDrainLife:
			d.forget(address)
			d.edit(address)
			continue
		}
		if (census.Configured || drain.configured) && !drain.ended && !drain.absentSince.IsZero() {
			drain.ended = true
			d.edit(address)
		}
	}
}
