package fleet

import (
	"strings"
	"time"
)

// A drain that moves a backend's users leaves a record, which outlasts it. A user who was idle then, and
// whose cookie still names the backend, is known by that to have no session there. Stores keep it among the drains.

const emptiedPrefix = "emptied "

// NoteEmptied records that a drain has moved the users of a backend.
func (d *Drains) NoteEmptied(address string, names []string, now time.Time) {
	d.Adopt(emptiedPrefix+address, Drain{Names: names, Seen: now.UnixMilli()}, nil)
}

// EmptiedAt returns when that last happened, in Unix milliseconds, or 0.
func (d *Drains) EmptiedAt(address string) int64 {
	record, _ := d.Of(emptiedPrefix + address)
	return record.Seen
}

// ForgetEmptied drops the records from before a time.
func (d *Drains) ForgetEmptied(before time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for key, record := range d.byAddress {
		if strings.HasPrefix(key, emptiedPrefix) && record.Seen < before.UnixMilli() {
			d.forget(key)
			d.edit(key)
		}
	}
}
