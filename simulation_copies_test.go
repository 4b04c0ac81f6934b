package consistentring_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

func TestSimulatedCopies(t *testing.T) {
	policy := "lb_policy consistent_ring path {\nreplicas 2\nreplicate PUT DELETE\nbroadcast PURGE\nOPTIONS\n}"
	simulate(t, scenario{
		schedules: *schedules / 2,
		length:    time.Minute,
		policies:  []string{policy, policy + "\nlb_retries 2", policy + "\nlb_try_duration 5s"},
		extras:    []string{quickChecks, "fail_duration 5s", "header_up X-Previous {http.reverse_proxy.ring.previous}"},
		play:      (*simulation).playCopies,
		events: []string{
			"a write needs two copies", "a read has to find its entry", "a purge succeeds", "a purge fails", "a client hangs up",
			"an app gets a purge late", "a purged entry is read while an app that works has it",
		},
	})
}

// caches has the entries of each app, by their paths.
type caches map[*app]*sync.Map

func (c caches) has(a *app, path string) bool {
	_, has := c[a].Load(path)
	return has
}

func (s *simulation) playCopies() {
	all := caches{}
	for _, a := range s.apps {
		all[a] = s.serveEntries(a)
	}
	// Each entry has one client, who therefore knows what should have become of it.
	for range 6 {
		s.repeat(2*time.Second, func(random *rand.Rand) {
			path := fmt.Sprint("/entry/", random.Uint64())
			content := strings.Repeat(path, 1+random.IntN(200))
			written := time.Now()
			if s.write(all, path, content) {
				time.Sleep(between(random, step, 3*time.Second))
				s.read(path, content, written)
			}
			s.purge(all, []string{"PURGE", http.MethodDelete}[random.IntN(2)], path)
		})
	}
	for range 2 {
		s.repeat(300*time.Millisecond, func(random *rand.Rand) { s.readPurged(all, random) })
	}
	s.repeat(3*time.Second, func(random *rand.Rand) {
		u := newUser()
		u.patience = between(random, time.Millisecond, 2*cacheDelay)
		began := time.Now()
		path := fmt.Sprint("/other/", random.Uint64())
		s.send(u, []string{"PURGE", http.MethodPut, get}[random.IntN(3)], path)
		s.purged.Store(path, false)
		if time.Since(began) >= u.patience {
			s.events.count("a client hangs up")
		}
	})
	s.run()
}

// cacheDelay is how long a cache takes over each request.
const cacheDelay = 200 * time.Millisecond

// serveEntries makes an app a cache, and returns its entries.
func (s *simulation) serveEntries(a *app) *sync.Map {
	entries := new(sync.Map)
	a.handle(func(out http.ResponseWriter, r *http.Request) {
		if _, isOver := s.purged.Load(r.URL.Path); isOver && r.Method != get {
			s.events.count("an app gets a purge late")
			a.lastLatePurge.Store(new(time.Now()))
			time.Sleep(cacheDelay / 10)
		} else {
			time.Sleep(cacheDelay)
		}
		content, has := entries.Load(r.URL.Path)
		switch {
		case r.URL.Path == "/health":
		case r.Method == http.MethodPut:
			if sent, err := io.ReadAll(r.Body); err == nil {
				entries.Store(r.URL.Path, string(sent))
			} else {
				out.WriteHeader(http.StatusBadRequest)
			}
		case !has:
			out.WriteHeader(http.StatusNotFound)
		case r.Method == get:
			_, _ = io.WriteString(out, content.(string))
		default:
			entries.Delete(r.URL.Path)
		}
	})
	return entries
}

func hasNoVersion(r role) bool { return r.version == "" }

// write reports whether the client was told that the entry is stored.
func (s *simulation) write(all caches, path, content string) bool {
	began := time.Now()
	got := s.sendBody(newUser(), http.MethodPut, path, strings.NewReader(content))
	s.checkAnswer(got, began)
	calm := len(s.troubled(began)) == 0
	if got.status != http.StatusOK {
		if calm {
			s.errorf("a write got %d, with all apps well", got.status)
		}
		return false
	}
	copies, needed := 0, max(min(s.ready(began), 2), 1)
	for _, a := range s.apps {
		stored, has := all[a].Load(path)
		if has {
			copies++
		}
		if has && stored != content {
			s.errorf("%s has stored other content than was written", a.address)
		}
		// A reload begins fail_duration anew for an app that fails its passive checks.
		mayBeBlamed := strings.Contains(s.lines, "fail_duration") && !a.isWell(began.Add(-5*time.Second))
		if !calm || mayBeBlamed || !s.stayed(a, began, hasNoVersion) {
			// A key's replicas are within its version, and among the apps that the ring takes to be up.
			needed = 1
		}
	}
	if needed == 2 {
		s.events.count("a write needs two copies")
	}
	if copies < needed || copies > 2 {
		s.errorf("a write from %s has succeeded with %d copies", clock(began), copies)
	}
	return true
}

// read has to find an entry unless the operator has changed something, or several apps were in trouble.
func (s *simulation) read(path, content string, written time.Time) {
	began := time.Now()
	got := s.send(newUser(), get, path)
	s.checkAnswer(got, began)
	if got.status == http.StatusOK && got.body != content {
		s.errorf("a read of %s got other content than was written", path)
	}
	for _, a := range s.apps {
		if len(s.rolesSince(a, written)) > 1 || !s.stayed(a, written, hasNoVersion) {
			return
		}
	}
	if troubled := len(s.troubled(written)); troubled > 1 || troubled == 1 && s.ready(written) < 2 {
		return
	}
	s.events.count("a read has to find its entry")
	if got.status != http.StatusOK {
		s.errorf("a read of what was written at %s got %d", clock(written), got.status)
	}
}

// purge may fail, but must not succeed while a listed app has the entry.
func (s *simulation) purge(all caches, method, path string) {
	began := time.Now()
	got := s.sendBody(newUser(), method, path, nil)
	// A 500 that no app contradicts may be the purge's own fault, so the ring need not keep that purge.
	neverBuggy := func(a *app) bool { return a.always(began, time.Now(), func(f fault) bool { return f != buggy }) }
	mayBeRefused := s.ready(began) == 0 && slices.ContainsFunc(s.apps, func(a *app) bool { return !neverBuggy(a) })
	s.purged.Store(path, !mayBeRefused)
	s.checkAnswer(got, began)
	if got.status != http.StatusOK && got.status != http.StatusNotFound {
		s.events.count("a purge fails")
		if len(s.troubled(began)) == 0 {
			s.errorf("a %s got %d, with all apps well", method, got.status)
		}
		return
	}
	s.events.count("a purge succeeds")
	for _, a := range s.apps {
		if all.has(a, path) && s.stayed(a, began, isListed) {
			s.errorf("a %s got %d, and %s still has the entry", method, got.status, a.address)
		}
	}
}

// readPurged reads an entry that an app still has after its purge. No read may find it, however that purge has ended.
func (s *simulation) readPurged(all caches, random *rand.Rand) {
	a := s.apps[random.IntN(len(s.apps))]
	var paths []string
	for path := range all[a].Range {
		if mustBeGone, _ := s.purged.Load(path); mustBeGone == true {
			paths = append(paths, path.(string))
		}
	}
	if paths == nil {
		return
	}
	slices.Sort(paths)
	path := paths[random.IntN(len(paths))]
	began := time.Now()
	if a.faultAt(began) == none && s.stayed(a, began, isOpen) {
		s.events.count("a purged entry is read while an app that works has it")
	}
	got := s.send(newUser(), get, path)
	if got.status != http.StatusOK {
		return
	}
	// The last app gets the read even if it has just failed to take a purge, and may recover between the two.
	failsNoPurge := func(f fault) bool { return f == none || f == sick || f == frozen }
	if s.ready(began) > 0 || got.app.always(began, time.Now(), failsNoPurge) {
		s.errorf("a read from %s got the purged entry %s from %s", clock(began), path, got.app.address)
	}
}
