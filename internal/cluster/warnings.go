package cluster

import (
	"math/bits"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

const (
	// A warning about something that happens shows for signalLife after the last time, and is logged no more often than that.
	signalLife        = time.Minute
	complaintInterval = 30 * time.Second
	// Keys are judged over this many selections or more, of which nearlyAll make a warning.
	keyWindow = 200
	nearlyAll = 0.95
)

// Sign is something that may call for a warning.
type Sign int

// The signs up to NothingToLearn are logged only once.
const (
	noKey Sign = iota
	oneKey
	Unreadable
	NothingToLearn
	UnpinnedCookie
	CookieLeftOut
	NeverLearned
	NeverReturned
	NoMemory
	TooDeep
	TooLong
	Shortage
	lastResort
	lateDeadline
	crowdedOut
	emptySource
	droppedPins
	lateStore
	erring
	fullStore
	evictingStore
	churning
	displaced
	pinsOnBackup
	// KeysIssued shows that requests without a key are newcomers, and no sign of a mistake.
	KeysIssued
	signKinds
)

// Note counts a sign.
func (r *Revision) Note(sign Sign) { r.cluster.signs[sign].Add(1) }

// signalTexts has the warnings that show for a while after their sign was last counted.
var signalTexts = [signKinds]string{
	Unreadable: "ring_learn cannot read a body that the backend has compressed; " +
		`add "header_up Accept-Encoding identity" to the proxy, and leave compression to Caddy's encode`,
	NothingToLearn: "a bare ring_learn has nothing to learn, because the ring's key is in no cookie or header; " +
		`say where the backend gives the id, as in "ring_learn header Location <regexp>" or "ring_learn body <regexp>"`,
	UnpinnedCookie: "backends issue the cookie that the ring hashes, so a user's next request may reach another backend than the one that began the session; " +
		`add "pin" to the ring, unless all backends share their sessions`,
	CookieLeftOut: "clients send the app's cookie back without the ring's, so they are placed afresh and lose their sessions; " +
		`if a proxy or CDN in front filters cookies, let the ring's through. For clients that keep only the app's, add "key cookie NAME" after browser`,
	NeverLearned: "ids keep arriving that were never learned, most likely because another Caddy has seen them issued; " +
		`share pins with "store redis", or use the source browser. On a single Caddy, check that ring_learn sees every answer that gives an id`,
	NeverReturned: "ids are learned and none ever returns, while clients come with others; most likely ring_learn picks the wrong field, so compare its regexp " +
		`with what clients send. With several Caddys, share pins with "store redis"`,
	NoMemory: "request bodies go unread because the memory for reading bodies is used up, so their requests are keyless or, with pins, get 503; lower max_body",
	TooLong:  "request bodies have no key within max_body, so their requests are keyless or, with pins, get 413; raise max_body",
	TooDeep:  "request bodies go unread, and their requests keyless, because their JSON is nested more than 256 deep before the key; no ordinary client sends that",
	Shortage: "Caddy itself has run out of ports, file descriptors or memory for connections, so requests fail; no upstream is blamed and nobody moves. " +
		"Raise the process's limit on open files, or widen the system's range of local ports",
	lastResort:   "a drained upstream is taking requests because no other is available; undrain it, or add or repair another",
	lateDeadline: "a drain has passed its deadline, and keeps its users because no other upstream answers; repair one, or undrain it",
	crowdedOut: "pools in use are dropped and built again, because a ring holds at most 1,024 pools and 128 MiB for them; " +
		"lower vnodes (which moves keys once), or split the names over several rings",
	emptySource: "the dynamic source gives no members; using the last known ones for its grace_period",
	droppedPins: "live pins are being dropped because the ring has its max of them; raise max, or shorten the idle time",
	lateStore: "the pin store has answered later than 100 ms, so requests may have missed their pins; " +
		`bring the store closer, or remove "hold off" so that requests wait for it`,
}

// warnings is written with both the registry's turn and the cluster's mutex, so either is enough to read shown.
type warnings struct {
	shown [signKinds]string

	logged, happened [signKinds]time.Time
	counts           [signKinds]uint64
	complained       time.Time
	backupsChecked   time.Time
	// These are the counters' totals at the start of the window.
	selections, keyless, repeats uint64
}

// warn shows a text in status while it holds, and logs it when it begins to.
func (c *Cluster) warn(r *Revision, kind Sign, holds bool, text string) {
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
	if holds && (w.logged[kind].IsZero() || kind > NothingToLearn && time.Since(w.logged[kind]) >= signalLife) {
		w.logged[kind] = time.Now()
		r.log.Warn(report.Printable(text))
	}
}

func (c *Cluster) checkWarnings(r *Revision, now time.Time) {
	c.signs[lastResort].Store(c.counters.LastResort.Load())
	var store report.Store
	if pins := r.Pins; pins != nil {
		c.signs[droppedPins].Store(pins.Dropped.Load())
		c.signs[lateStore].Store(pins.Late.Load())
		store = pins.State()
	}
	for kind, text := range signalTexts {
		if w, count := &c.warnings, c.signs[kind].Load(); text != "" {
			if count > w.counts[kind] {
				w.happened[kind] = now
			}
			w.counts[kind] = count
			c.warn(r, Sign(kind), now.Sub(w.happened[kind]) < signalLife, text)
		}
	}
	c.warn(r, evictingStore, store.Warning != "", store.Warning)
	c.warn(r, fullStore, store.Full, "the pin store is full, so it takes only learned ids, in place of pins that were not learned or never came back; raise its maxmemory, or shorten the idle time")

	churns, clash := false, ""
	var errs []string
	for _, picker := range c.lockedPickers() {
		for member, b := range picker.Backends {
			if b.Has(backend.Erring) {
				errs = append(errs, report.WithVersion(picker.Table.Addresses[member], picker.Table.VersionName(member)))
			}
		}
		churns = churns || picker.pool.churn.constant()
		if len(picker.Table.Displaced) > 0 {
			clash = placement.Summary(picker.Table.Displaced) + " serves only as a backup, because identity gives its name to another member; give each its own"
		}
	}
	c.warn(r, churning, churns, "the pool changes at nearly every refresh, most likely because DNS answers are truncated and Caddy does not ask again over TCP; "+
		`write the resolver as in "resolvers tcp/127.0.0.1:8600"`)
	c.warn(r, erring, errs != nil, "requests of many users end in errors on "+placement.Summary(errs)+"; check the app there. New users go to another upstream if one answers")
	c.warn(r, displaced, clash != "", clash)
	c.checkKeys(r)
	c.checkBackups(r, now)
}

func (c *Cluster) checkKeys(r *Revision) {
	var selections uint64
	for outcome := range balance.Outcomes {
		selections += c.counters.Selections(outcome)
	}
	w := &c.warnings
	if selections-w.selections < keyWindow {
		return
	}
	repeats := c.counters.Repeats()
	keyless, most := c.counters.Selections(balance.Keyless), uint64(nearlyAll*float64(selections-w.selections))
	c.warn(r, noKey, r.NoKeyCause != "" && c.signs[KeysIssued].Load() == 0 && keyless-w.keyless >= most, "nearly all requests have no key; "+r.NoKeyCause)
	// A stripe's first selection has nothing to repeat, and one other key spoils two.
	c.warn(r, oneKey, r.OneKeyCause != "" && repeats-w.repeats+route.Stripes >= most-(selections-w.selections-most), "nearly all requests have the same key; "+r.OneKeyCause)
	w.selections, w.keyless, w.repeats = selections, keyless, repeats
}

func (c *Cluster) complain(r *Revision, p *Picker, now time.Time) {
	if now.Sub(c.warnings.complained) >= complaintInterval {
		c.warnings.complained = now
		r.log.Error("pool cannot form a ring; using the fallback policy", optional("pool", p.ID), zap.Error(p.Table.Err))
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
	h.changed = h.changed || changed
	if !used || now.Sub(h.refreshed) < refresh {
		return
	}
	h.history <<= 1
	if h.changed {
		h.history++
	}
	h.refreshed, h.changed = now, false
}

func (h *churn) constant() bool { return bits.OnesCount8(h.history) >= 6 }
