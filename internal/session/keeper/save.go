package keeper

import "time"

// saveLimit is the longest that a response waits for its pin to be in the file.
const saveLimit = time.Second

// save is the next round with the store, which all requests that wait at one time share.
type save struct {
	done chan struct{}
	// deadline dates from the first of them. So a volume that hangs holds requests up only at first.
	deadline time.Time
}

// awaitSave returns once the table's changes so far would outlast the process. It does not wait for a file that is failing.
func (k *Keeper) awaitSave() {
	if k.config.Load().Store != "file" || k.state.Load().Error != "" {
		return
	}
	next := k.nextSave.Load()
	for next == nil {
		next = &save{done: make(chan struct{}), deadline: time.Now().Add(saveLimit)}
		if !k.nextSave.CompareAndSwap(nil, next) {
			next = k.nextSave.Load()
		}
	}
	k.Wake()
	select {
	case <-next.done:
	case <-k.end:
	case <-time.After(time.Until(next.deadline)):
	}
}
