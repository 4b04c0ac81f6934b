package cluster

import (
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

// Warning is something that a ring may warn of, in its status and in the log.
type Warning struct {
	// text is empty for a condition, whose text comes with it.
	text       string
	loggedOnce bool
	index      int
}

// allWarnings is filled while packages are initialised.
var allWarnings []*Warning

// NewWarning declares a warning that shows for a while after each Note. It is for a package's variables.
func NewWarning(text string) *Warning {
	w := &Warning{text: text, index: len(allWarnings)}
	allWarnings = append(allWarnings, w)
	return w
}

// NewCondition declares a warning that shows for as long as Warn says that it holds. It is for a package's variables.
func NewCondition() *Warning { return NewWarning("") }

// LoggedOnce keeps a warning from being logged again when it comes back.
func (w *Warning) LoggedOnce() *Warning {
	w.loggedOnce = true
	return w
}

// These are the warnings that requests give cause for.
var (
	UnpinnedCookie = NewWarning("backends issue the cookie that the ring hashes, so a user's next request may reach another backend than the one that began the session; " +
		`add "pin" to the ring, unless all backends share their sessions`)
	NoMemory = NewWarning("request bodies go unread because the memory for reading bodies is used up, so their requests are keyless or, with pins, get 503; lower max_body")
	TooLong  = NewWarning("request bodies have no key within max_body, so their requests are keyless or, with pins, get 413; raise max_body")
	TooDeep  = NewWarning("request bodies go unread, and their requests keyless, because their JSON is nested more than 256 deep before the key; no ordinary client sends that")
	Shortage = NewWarning("Caddy itself has run out of ports, file descriptors or memory for connections, so requests fail; no backend is blamed and nobody moves. " +
		"Raise the process's limit on open files, or widen the system's range of local ports")
	// KeysIssued never shows. Once it is noted, requests without a key are newcomers, and no sign of a mistake.
	KeysIssued = NewCondition()
)

var (
	lastResort   = NewWarning("a drained backend is taking requests because no other is available; undrain it, or add or repair another")
	lateDeadline = NewWarning("a drain has passed its deadline, and keeps its users because no other backend answers; repair one, or undrain it")
	crowdedOut   = NewWarning("pools in use are dropped and built again, because a ring holds at most 1,024 pools and 128 MiB for them; " +
		"lower vnodes (which moves keys once), or split the names over several rings")
	unresolved = NewWarning("requests ask for a dynamic name that does not resolve; check the placeholders in it, and which hosts can reach this site")

	noKey       = NewCondition().LoggedOnce()
	oneKey      = NewCondition().LoggedOnce()
	erring      = NewCondition()
	unexplained = NewCondition()
	displaced   = NewCondition()
)

// Note counts one occurrence of what a warning is about. Any goroutine may call it.
func (r *Revision) Note(w *Warning) { r.cluster.occurrences[w.index].Add(1) }

// NoteTotal is Note for occurrences that are counted elsewhere.
func (r *Revision) NoteTotal(w *Warning, total uint64) { r.cluster.occurrences[w.index].Store(total) }

// Count returns how often a warning was noted.
func (r *Revision) Count(w *Warning) uint64 { return r.cluster.occurrences[w.index].Load() }

// warnings belongs to the watcher. It changes states and their texts only with the cluster's mutex, which is enough to read those.
type warnings struct {
	// states has only the warnings that there has been cause for.
	states     map[*Warning]*warningState
	complained time.Time
	// These are the counters' totals at the start of the window.
	selections, keyless, repeats uint64
}

type warningState struct {
	// text is empty while it does not show.
	text             string
	logged, happened time.Time
	count            uint64
}

// shown returns the texts for status. It needs the cluster's mutex.
func (w *warnings) shown() (texts []string) {
	for _, warning := range allWarnings {
		if state := w.states[warning]; state != nil && state.text != "" {
			texts = append(texts, state.text)
		}
	}
	return texts
}

func (c *Cluster) stateOf(w *Warning) *warningState {
	if c.warnings.states[w] == nil {
		c.mu.Lock()
		c.warnings.states[w] = new(warningState)
		c.mu.Unlock()
	}
	return c.warnings.states[w]
}

// Warn shows a text in status while it holds, and logs it when it begins to. It is for the watcher's rounds.
func (r *Revision) Warn(w *Warning, holds bool, text string) {
	c := r.cluster
	if !holds && c.warnings.states[w] == nil {
		return
	}
	if !holds {
		text = ""
	}
	state := c.stateOf(w)
	if state.text == text {
		return
	}
	c.mu.Lock()
	state.text = text
	c.mu.Unlock()
	if holds && (state.logged.IsZero() || !w.loggedOnce && time.Since(state.logged) >= signalLife) {
		state.logged = time.Now()
		r.log.Warn(report.Printable(text))
	}
}

func (c *Cluster) checkWarnings(r *Revision, now time.Time) {
	r.NoteTotal(lastResort, c.counters.LastResort.Load())
	for _, w := range allWarnings {
		count := r.Count(w)
		if w.text == "" || count == 0 && c.warnings.states[w] == nil {
			continue
		}
		state := c.stateOf(w)
		if count > state.count {
			state.happened = now
		}
		state.count = count
		r.Warn(w, now.Sub(state.happened) < signalLife, w.text)
	}

	clash := ""
	for _, snapshot := range c.lockedSnapshots() {
		if len(snapshot.Table.Displaced) > 0 {
			clash = placement.Summary(snapshot.Table.Displaced) + " serves only as a backup, because identity gives its name to another backend; give each its own"
		}
	}
	c.checkBackends(r)
	r.Warn(displaced, clash != "", clash)
	c.checkKeys(r)
}

// checkBackends warns of the trouble that no verdict of the probes covers.
func (c *Cluster) checkBackends(r *Revision) {
	var errs []string
	errsBehindProbe, isUnexplained := false, false
	for _, p := range c.lockedSnapshots() {
		for member, b := range p.Backends {
			if !b.Has(backend.Erring) && !b.HasCase() || b.Has(backend.FailsProbe) {
				continue
			}
			found := b.ProbeReport()
			if b.Has(backend.Erring) {
				errs = append(errs, report.WithVersion(p.Table.Addresses[member], p.Table.VersionName(member)))
				errsBehindProbe = errsBehindProbe || time.Since(found.PassedAt) < signalLife
			}
			isUnexplained = isUnexplained || found.IsUnexplained
		}
	}
	text := "requests of many users end in errors on " + placement.Summary(errs) + "; check the app there. New users go to another backend if one answers"
	if errsBehindProbe {
		text += ". The ring's probe still passes, so set health_uri to a page that fails when the app does"
	}
	r.Warn(erring, errs != nil, text)
	r.Warn(unexplained, isUnexplained, report.NoneAnswers+" as it should, so none leaves the ring; "+
		"check what they have in common, such as a database or an origin, and health_uri if you have set one")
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
	r.Warn(noKey, r.NoKeyCause != "" && r.Count(KeysIssued) == 0 && keyless-w.keyless >= most, "nearly all requests have no key; "+r.NoKeyCause)
	// A stripe's first selection has nothing to repeat, and one other key spoils two.
	r.Warn(oneKey, r.OneKeyCause != "" && repeats-w.repeats+route.Stripes >= most-(selections-w.selections-most), "nearly all requests have the same key; "+r.OneKeyCause)
	w.selections, w.keyless, w.repeats = selections, keyless, repeats
}

func (c *Cluster) complain(r *Revision, p *Snapshot, now time.Time) {
	if now.Sub(c.warnings.complained) >= complaintInterval {
		c.warnings.complained = now
		r.log.Error("pool cannot form a ring; using the fallback policy", optional("pool", p.ID), zap.Error(p.Table.Err))
	}
}
