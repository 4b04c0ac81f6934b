package cluster

import (
	"math/bits"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

const (
	// A warning about something that happens shows for signalLife after the last time, and is logged no more often than that.
	signalLife        = time.Minute
	complaintInterval = 30 * time.Second
	// Keys are judged over this many selections or more, of which nearlyAll make a warning.
	keyWindow = 200
	nearlyAll = 0.95
)

type warningKind int

// The kinds up to unlearnable are logged only once.
const (
	noKey warningKind = iota
	oneKey
	unreadable
	unlearnable
	lastResort
	crowdedOut
	rodeOut
	unreadBodies
	droppedPins
	lateStore
	churning
	displaced
	warningKinds
)

// warnings is written with both the registry's turn and the cluster's mutex, so either is enough to read shown.
type warnings struct {
	shown [warningKinds]string

	logged, happened [warningKinds]time.Time
	counts           [warningKinds]uint64
	complained       time.Time
	// These are the tally's totals at the start of the window.
	selections, keyless, repeats uint64
}

// warn shows a text in status while it holds, and logs it when it begins to.
func (c *Cluster) warn(r *Revision, kind warningKind, holds bool, text string) {
	w := &c.warnings
	if !holds {
		text = ""
	}
	if w.shown[kind] == text {
		return
	}
	c.mu.Lock()
	w.shown[kind] = text
	c.mu.Unlock()
	if holds && (w.logged[kind].IsZero() || kind > unlearnable && time.Since(w.logged[kind]) >= signalLife) {
		w.logged[kind] = time.Now()
		r.log.Warn(report.Printable(text))
	}
}

func (c *Cluster) checkWarnings(r *Revision, now time.Time) {
	signal := func(kind warningKind, count uint64, text string) {
		if w := &c.warnings; count > w.counts[kind] {
			w.happened[kind] = now
		}
		c.warnings.counts[kind] = count
		c.warn(r, kind, now.Sub(c.warnings.happened[kind]) < signalLife, text)
	}
	signal(lastResort, c.lastResorts.Load(), "a drained upstream is taking requests because no other is available; undrain it, or add or repair another")
	signal(crowdedOut, c.crowdedOut.Load(), "pools in use are dropped and built again, because a ring holds at most 1,024 pools and 128 MiB for them; "+
		"lower vnodes (which moves keys once), or split the names over several rings")
	signal(rodeOut, c.rodeOut.Load(), "the dynamic source gives no members; using the last known ones for its grace_period")
	signal(unreadBodies, c.unreadBodies.Load(), "request bodies go unread, and their requests keyless, because the memory for reading bodies is used up; lower max_body")
	signal(unreadable, c.unreadable.Load(), "ring_learn cannot read a body that the backend has compressed; "+
		`add "header_up Accept-Encoding identity" to the proxy, and leave compression to Caddy's encode`)
	signal(unlearnable, c.unlearnable.Load(), "a bare ring_learn has nothing to learn, because the ring's key is in no cookie or header; "+
		`say where the backend gives the id, as in "ring_learn header Location <regexp>" or "ring_learn body <regexp>"`)
	var dropped, late uint64
	if r.keeper != nil {
		dropped, late = r.keeper.Dropped.Load(), r.keeper.Late.Load()
	}
	signal(droppedPins, dropped, "live pins are being dropped because the ring has its max of them; raise max, or shorten the idle time")
	signal(lateStore, late, "the pin store has answered later than 100 ms, so requests may have missed their pins; "+
		"bring the store closer, or give it and Caddy more CPU")

	churns, clash := false, ""
	for _, picker := range c.lockedPickers() {
		if churns = churns || picker.pool.churn.constant(); len(picker.Table.Displaced) > 0 {
			clash = placement.Summary(picker.Table.Displaced) + " serves only as a backup, because identity gives its name to another member; give each its own"
		}
	}
	c.warn(r, churning, churns, "the pool changes at nearly every refresh, most likely because DNS answers are truncated and Caddy does not ask again over TCP; "+
		`write the resolver as in "resolvers tcp/127.0.0.1:8600"`)
	c.warn(r, displaced, clash != "", clash)
	c.checkKeys(r)
}

func (c *Cluster) checkKeys(r *Revision) {
	var selections, repeats uint64
	for outcome := range balance.Outcomes {
		selections += c.selections(outcome)
	}
	w := &c.warnings
	if selections-w.selections < keyWindow {
		return
	}
	for i := range c.stripes {
		repeats += c.stripes[i].repeats.Load()
	}
	keyless, most := c.selections(balance.Keyless), uint64(nearlyAll*float64(selections-w.selections))
	c.warn(r, noKey, keyless-w.keyless >= most, "nearly all requests have no key; "+r.NoKeyCause)
	// A stripe's first selection has nothing to repeat, and one other key spoils two.
	c.warn(r, oneKey, repeats-w.repeats+uint64(len(c.stripes)) >= most-(selections-w.selections-most), "nearly all requests have the same key; "+r.OneKeyCause)
	w.selections, w.keyless, w.repeats = selections, keyless, repeats
}

func (c *Cluster) complain(r *Revision, p *Picker, now time.Time) {
	if now.Sub(c.warnings.complained) >= complaintInterval {
		c.warnings.complained = now
		r.log.Error("pool cannot form a ring; using the fallback policy", optional("pool", p.pool.id), zap.Error(p.Table.Err))
	}
}

// churn remembers which of a pool's last eight refreshes changed it.
type churn struct {
	refreshed time.Time
	changed   bool
	history   uint8
}

// note takes a request that comes a refresh interval after the last such one to have caused a refresh.
func (h *churn) note(now time.Time, refresh time.Duration, used, changed bool) {
	if h.changed = h.changed || changed; !used || now.Sub(h.refreshed) < refresh {
		return
	}
	if h.history <<= 1; h.changed {
		h.history++
	}
	h.refreshed, h.changed = now, false
}

func (h *churn) constant() bool { return bits.OnesCount8(h.history) >= 6 }
