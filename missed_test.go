package consistentring_test

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

const (
	purging   = "lb_policy consistent_ring path {\nbroadcast PURGE\n}"
	pageCount = 60
	// returnTime is how soon after its fault a cache has its keys again.
	returnTime = 10 * time.Second
)

// site is a world whose apps cache the pages of one origin. A purge of a page that a cache lacks gets 404, as from nginx.
type site struct {
	*world
	edition atomic.Int32
	caches  []*pageCache
}

type pageCache struct {
	mu    sync.Mutex
	pages map[string]string
	// purges has the path, the header Note and the body of each that has arrived.
	purges []string
	// onPurge, if it is not nil, may return a status to give instead of purging.
	onPurge func(*http.Request) int
}

func inSite(t *testing.T, lines string, test func(*testing.T, *site)) {
	inWorld(t, lines, func(t *testing.T, w *world) {
		s := &site{world: w}
		for _, a := range w.apps {
			c := &pageCache{pages: map[string]string{}}
			a.handle(func(out http.ResponseWriter, r *http.Request) { c.serve(out, r, s.edition.Load()) })
			s.caches = append(s.caches, c)
		}
		s.wantFresh()
		test(t, s)
	})
}

func (c *pageCache) serve(out http.ResponseWriter, r *http.Request, edition int32) {
	c.mu.Lock()
	onPurge := c.onPurge
	c.mu.Unlock()
	var body []byte
	if r.Body != nil {
		body, _ = io.ReadAll(r.Body)
	}
	if onPurge != nil && r.Method == "PURGE" {
		if status := onPurge(r); status != 0 {
			out.WriteHeader(status)
			return
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	_, has := c.pages[r.URL.Path]
	if r.Method == "PURGE" {
		c.purges = append(c.purges, strings.TrimSpace(r.URL.Path+" "+r.Header.Get("Note")+" "+string(body)))
		delete(c.pages, r.URL.Path)
		if !has {
			out.WriteHeader(http.StatusNotFound)
		}
		return
	}
	if !has {
		c.pages[r.URL.Path] = fmt.Sprint(edition)
	}
	_, _ = io.WriteString(out, c.pages[r.URL.Path])
}

func (c *pageCache) setOnPurge(onPurge func(*http.Request) int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.onPurge = onPurge
}

func (c *pageCache) purged() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.purges)
}

func (c *pageCache) empty() {
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.pages)
}

func pagePath(page int) string { return fmt.Sprint("/page/", page) }

func (s *site) purge(path string) reply { return s.sendBody(newUser(), "PURGE", path, nil) }

// publish changes every page at the origin, and purges it.
func (s *site) publish(statuses ...int) {
	s.t.Helper()
	s.edition.Add(1)
	for page := range pageCount {
		if got := s.purge(pagePath(page)); !slices.Contains(statuses, got.status) {
			s.t.Fatalf("a purge got %+v, want a status of %v", got, statuses)
		}
	}
}

// wantFresh reads every page, and returns how many the first cache has served.
func (s *site) wantFresh() (fromFirst int) {
	s.t.Helper()
	for page := range pageCount {
		got := s.send(newUser(), get, pagePath(page))
		if got.status != http.StatusOK || got.body != fmt.Sprint(s.edition.Load()) {
			s.t.Fatalf("at edition %d, page %d got %+v", s.edition.Load(), page, got)
		}
		if got.app == s.apps[0] {
			fromFirst++
		}
	}
	return fromFirst
}

// wantFreshReturn reads all the while that the first cache takes to get its keys back.
func (s *site) wantFreshReturn() {
	s.t.Helper()
	for end := time.Now().Add(returnTime); s.wantFresh() == 0; time.Sleep(step) {
		if time.Now().After(end) {
			s.t.Fatalf("the cache has not returned: %+v", s.member(0))
		}
	}
	time.Sleep(time.Second)
	s.wantShown("up")
}

func (s *site) member(app int) report.Member {
	members := s.status().Members
	return members[slices.IndexFunc(members, func(m report.Member) bool { return m.Upstream == s.apps[app].address })]
}

// wantShown checks the state of the first cache.
func (s *site) wantShown(state string) {
	s.t.Helper()
	if got := report.State(s.member(0)); got != state {
		s.t.Errorf("the cache is shown as %q, want %q", got, state)
	}
}

func (s *site) wantTrouble(text string) {
	s.t.Helper()
	problems, warnings := report.Trouble(s.status())
	if all := strings.Join(append(problems, warnings...), "\n"); !strings.Contains(all, text) {
		s.t.Errorf("status lacks %q:\n%s", text, all)
	}
}

func (s *site) undrain(app int) {
	if _, err := cluster.Process.Undrain(cluster.Order{Names: []string{s.apps[app].address}}); err != nil {
		s.t.Fatal(err)
	}
}

func TestACacheThatWasAwayDuringPurgesServesNoStalePage(t *testing.T) {
	for _, f := range []fault{refusing, closing, dropping, frozen, gateway, buggy, outOfPorts} {
		for _, extra := range []string{"", quickChecks, "fail_duration 5s\nlb_retries 2"} {
			t.Run(fmt.Sprintf("%s with %q", f, extra), func(t *testing.T) {
				inSite(t, purging+"\n"+extra, func(_ *testing.T, s *site) {
					s.apps[0].set(f)
					s.publish(http.StatusBadGateway)
					s.reload()
					time.Sleep(time.Minute)
					s.wantFresh()
					s.apps[0].set(none)
					s.wantFreshReturn()
					s.publish(http.StatusOK)
				})
			})
		}
	}
}

func TestACacheCatchesUpInARingThatCannotCheckIt(t *testing.T) {
	for _, lines := range []string{
		purging + "\n# cannot be probed",
		strings.Replace(purging, "}", "probe off\n}", 1),
		strings.Replace(purging, "}", "balance_factor off\n}", 1),
	} {
		inSite(t, lines, func(_ *testing.T, s *site) {
			s.apps[0].set(refusing)
			s.publish(http.StatusBadGateway)
			s.apps[0].set(none)
			s.wantFreshReturn()
		})
	}
}

func TestAPurgeDoesNotWaitForAFrozenCacheAndCountsRightly(t *testing.T) {
	inSite(t, purging, func(t *testing.T, s *site) {
		s.apps[0].set(frozen)
		// The first purge ends with the probe's verdict.
		for page, longest := range []time.Duration{silenceTime, 0, 0} {
			began := time.Now()
			got := s.purge(fmt.Sprint("/uncached/", page))
			if took := time.Since(began); took > longest || got.body != "1 of 3 backends have failed.\n" {
				t.Errorf("purge %d took %v, and got %+v", page, took, got)
			}
		}
		time.Sleep(time.Second)
		s.wantShown("unhealthy, silent, behind")
		s.wantTrouble("broadcasts are kept for " + s.apps[0].address)
		if behind := s.member(0).Behind; behind.Broadcasts != 3 || behind.NeedsEmptying {
			t.Errorf("status has %+v", behind)
		}
		s.apps[0].set(none)
		s.wantFreshReturn()
		if warnings := s.status().Warnings; len(warnings) > 0 {
			t.Errorf("status still warns: %q", warnings)
		}
	})
}

func TestAPurgeWaitsOnlyBrieflyForACacheThatFailsItsChecks(t *testing.T) {
	inSite(t, strings.Replace(purging, "}", "probe off\n}\n", 1)+quickChecks, func(t *testing.T, s *site) {
		s.apps[0].set(sick)
		time.Sleep(returnTime)
		s.publish(http.StatusOK)
		s.apps[0].set(frozen)
		began := time.Now()
		s.publish(http.StatusBadGateway)
		if took := time.Since(began); took != time.Second {
			t.Errorf("the purges took %v, want 1s", took)
		}
		s.apps[0].set(none)
	})
}

func TestMissedBroadcastsArriveWholeAndBeforeLaterOnes(t *testing.T) {
	inSite(t, purging+"\nheader_up Note ^ old-{http.request.header.Tag}-", func(t *testing.T, s *site) {
		s.caches[0].setOnPurge(func(*http.Request) int {
			time.Sleep(100 * time.Millisecond)
			return 0
		})
		s.apps[0].set(refusing)
		var want []string
		send := func(i int) reply {
			u := newUser()
			u.header = http.Header{"Note": {"note"}, "Tag": {fmt.Sprint(i)}}
			want = append(want, fmt.Sprintf("/%d new-%[1]d-note body-%[1]d", i))
			return s.sendBody(u, "PURGE", fmt.Sprint("/", i), strings.NewReader(fmt.Sprint("body-", i)))
		}
		for i := range 50 {
			send(i)
		}
		// The replay has the header_up of the config that runs then.
		s.config = strings.Replace(s.config, "old-", "new-", 1)
		s.reload()
		s.apps[0].set(none)
		// These come faster than the cache can take them.
		for i := 50; send(i).status == http.StatusBadGateway; i++ {
			if i > 500 {
				t.Fatal("the cache never catches up")
			}
			time.Sleep(50 * time.Millisecond)
		}
		if got := s.caches[0].purged(); !slices.Equal(got, want) {
			t.Errorf("the cache got\n%q, want\n%q", got, want)
		}
	})
}

func TestAPurgeIsKeptAlsoIfItsClientHangsUp(t *testing.T) {
	inSite(t, purging, func(t *testing.T, s *site) {
		s.apps[0].set(frozen)
		u := newUser()
		u.patience = time.Second
		s.sendBody(u, "PURGE", "/page", strings.NewReader("tags"))
		s.apps[0].set(none)
		time.Sleep(returnTime)
		for i, c := range s.caches {
			if got := c.purged(); !slices.Equal(got, []string{"/page  tags"}) {
				t.Errorf("cache %d got %q", i, got)
			}
		}
	})
}

func TestABroadcastThatTheOtherCachesRefuseIsNotKept(t *testing.T) {
	for status, want := range map[int]int{400: 400, 403: 403, 405: 405, 500: 502, 501: 502} {
		inSite(t, purging, func(t *testing.T, s *site) {
			s.apps[0].set(refusing)
			for _, c := range s.caches[1:] {
				c.setOnPurge(func(*http.Request) int { return status })
			}
			if got := s.purge("/page"); got.status != want {
				t.Errorf("a purge that gets %d gave %+v", status, got)
			}
			for i := range s.apps {
				if behind := s.member(i).Behind; behind != nil {
					t.Errorf("after a %d, cache %d has %+v", status, i, behind)
				}
			}
		})
	}
}

func TestABroadcastThatNoCacheCanTakeHoldsUpNoOther(t *testing.T) {
	for name, onPurge := range map[string]func(*http.Request) int{
		"503": func(*http.Request) int { return http.StatusServiceUnavailable },
		"a hang": func(r *http.Request) int {
			<-r.Context().Done()
			return http.StatusServiceUnavailable
		},
	} {
		t.Run(name, func(t *testing.T) {
			inSite(t, purging, func(_ *testing.T, s *site) {
				for _, c := range s.caches {
					c.setOnPurge(func(r *http.Request) int {
						if r.URL.Path == "/bad" {
							return onPurge(r)
						}
						return 0
					})
				}
				s.purge("/bad")
				s.wantFresh()
				time.Sleep(3 * time.Minute)
				s.publish(http.StatusOK)
				s.wantFresh()
			})
		})
	}
}

func TestCachesThatWereAllAwayCatchUpBeforeTheyAnswer(t *testing.T) {
	for _, f := range []fault{refusing, gateway, frozen} {
		t.Run(string(f), func(t *testing.T) {
			inSite(t, purging, func(t *testing.T, s *site) {
				for _, a := range s.apps {
					a.set(f)
				}
				s.publish(http.StatusBadGateway)
				time.Sleep(time.Minute)
				var early sync.WaitGroup
				for page := range pageCount {
					early.Go(func() {
						if got := s.send(newUser(), get, pagePath(page)); got.status == http.StatusOK && got.body != "1" {
							t.Errorf("a request from before the return got %+v", got)
						}
					})
				}
				time.Sleep(20 * time.Second)
				for _, a := range s.apps {
					a.set(none)
				}
				s.wantFresh()
				early.Wait()
			})
		})
	}
}

func TestACacheThatFreezesAgainWhileItCatchesUpServesNoStalePage(t *testing.T) {
	inSite(t, purging, func(t *testing.T, s *site) {
		setAll := func(f fault) {
			for _, a := range s.apps {
				a.set(f)
			}
		}
		for _, c := range s.caches {
			c.setOnPurge(func(*http.Request) int {
				time.Sleep(step)
				return 0
			})
		}
		setAll(frozen)
		s.publish(http.StatusBadGateway)
		var read sync.WaitGroup
		read.Go(func() {
			if got := s.send(newUser(), get, pagePath(pageCount-1)); got.body != "1" {
				t.Errorf("the read got %+v", got)
			}
		})
		time.Sleep(8 * time.Second)
		setAll(none)
		time.Sleep(time.Second)
		setAll(frozen)
		time.Sleep(8 * time.Second)
		setAll(none)
		read.Wait()
	})
}

func TestPastTheLimitACacheStaysOffUntilItIsUndrained(t *testing.T) {
	for name, c := range map[string]struct{ fit, bodySize int }{
		"by count":        {10_000, 0},
		"by size":         {15, 1 << 20},
		"by a large body": {0, 17 << 20},
	} {
		t.Run(name, func(t *testing.T) {
			inSite(t, purging, func(t *testing.T, s *site) {
				body := strings.Repeat("x", c.bodySize)
				s.apps[0].set(refusing)
				for range c.fit {
					s.sendBody(newUser(), "PURGE", "/page", strings.NewReader(body))
				}
				if behind := s.member(0).Behind; c.fit > 0 && (behind.Broadcasts != c.fit || behind.NeedsEmptying) {
					t.Fatalf("within the limit, status has %+v", behind)
				}
				s.sendBody(newUser(), "PURGE", "/page", strings.NewReader(body))
				s.publish(http.StatusBadGateway)
				s.apps[0].set(none)
				s.reload()
				time.Sleep(time.Minute)
				if served := s.wantFresh(); served > 0 {
					t.Errorf("the cache has served %d pages", served)
				}
				s.wantShown("unhealthy, behind")
				s.wantTrouble("empty it, and then undrain it")

				s.caches[0].empty()
				s.undrain(0)
				s.wantFreshReturn()
			})
		})
	}
}

// fallTooFarBehind leaves the first cache running, and off the ring until it is undrained.
func (s *site) fallTooFarBehind() {
	s.apps[0].set(refusing)
	s.sendBody(newUser(), "PURGE", "/page", strings.NewReader(strings.Repeat("x", 17<<20)))
	s.apps[0].set(none)
	time.Sleep(returnTime)
}

func TestStatusSaysToEmptyADrainedCacheToo(t *testing.T) {
	inSite(t, purging, func(_ *testing.T, s *site) {
		s.drain(cluster.Order{Names: []string{s.apps[0].address}})
		s.fallTooFarBehind()
		s.wantTrouble("empty it, and then undrain it")
	})
}

func TestTheLastCacheIsNeverKeptOff(t *testing.T) {
	inSite(t, purging, func(t *testing.T, s *site) {
		s.fallTooFarBehind()
		if _, err := cluster.Process.Drain(cluster.Order{Names: []string{s.apps[1].address, s.apps[2].address}}); err == nil {
			t.Error("a drain has left only a cache that is behind")
		}
		s.apps[1].set(refusing)
		s.apps[2].set(refusing)
		if served := s.wantFresh(); served != pageCount {
			t.Errorf("the last cache has served %d pages", served)
		}
	})
}

func TestACacheThatIsBehindTakesNothingFromFullOnes(t *testing.T) {
	inSite(t, purging+"\nunhealthy_request_count 1", func(t *testing.T, s *site) {
		s.fallTooFarBehind()
		for _, a := range s.apps[1:] {
			a.handle(func(http.ResponseWriter, *http.Request) { time.Sleep(time.Second) })
		}
		var all sync.WaitGroup
		for page := range 5 {
			all.Go(func() {
				if got := s.send(newUser(), get, pagePath(page)); got.app == s.apps[0] {
					t.Error("the cache that is behind has answered")
				}
			})
			time.Sleep(step)
		}
		all.Wait()
	})
}

func TestAnUndrainSkipsNoBroadcastThatIsKept(t *testing.T) {
	inSite(t, purging, func(_ *testing.T, s *site) {
		s.drain(cluster.Order{Names: []string{s.apps[0].address}})
		s.apps[0].set(refusing)
		s.publish(http.StatusBadGateway)
		s.wantShown("drained, behind")
		s.apps[0].set(none)
		s.undrain(0)
		s.wantFreshReturn()
	})
}

func TestACacheThatRefusesAMissedPurgeStaysOff(t *testing.T) {
	for _, status := range []int{http.StatusForbidden, http.StatusInternalServerError} {
		inSite(t, purging, func(t *testing.T, s *site) {
			s.apps[0].set(refusing)
			s.publish(http.StatusBadGateway)
			s.caches[0].setOnPurge(func(*http.Request) int { return status })
			s.apps[0].set(none)
			time.Sleep(time.Minute)
			s.wantFresh()
			s.wantTrouble("empty it, and then undrain it")

			// Repairing it will do as well.
			s.caches[0].setOnPurge(nil)
			s.wantFreshReturn()
		})
	}
}

func TestACacheThatWasOutOfThePoolCatchesUp(t *testing.T) {
	inSite(t, purging, func(_ *testing.T, s *site) {
		whole := s.config
		s.config = strings.Replace(whole, "APP0 ", "", 1)
		s.reload()
		s.publish(http.StatusOK, http.StatusNotFound)
		time.Sleep(59 * time.Minute)
		s.config = whole
		s.reload()
		s.wantFreshReturn()
	})
}

func TestAConfigWithoutBroadcastsKeepsNoCacheOff(t *testing.T) {
	named := strings.Replace(purging, "}", "name pages\n}", 1)
	inSite(t, named, func(_ *testing.T, s *site) {
		s.fallTooFarBehind()
		s.wantShown("unhealthy, behind")
		s.config = strings.Replace(s.config, "broadcast PURGE\n", "", 1)
		s.reload()
		s.wantFreshReturn()
	})
}

func TestACacheThatIsBehindIsNoPrevious(t *testing.T) {
	inSite(t, purging+"\nheader_down Previous {http.reverse_proxy.ring.previous}", func(t *testing.T, s *site) {
		namings := func() (count int) {
			for page := range pageCount {
				if s.send(newUser(), get, pagePath(page)).header.Get("Previous") == s.apps[0].address {
					count++
				}
			}
			return count
		}
		s.grow()
		if namings() == 0 {
			t.Fatal("the cache is no key's previous one to begin with")
		}
		s.fallTooFarBehind()
		if count := namings(); count > 0 {
			t.Errorf("it is named %d times", count)
		}
	})
}

func TestAPurgeBesideACacheThatIsAwayIsStillRepeated(t *testing.T) {
	inSite(t, purging+"\nheader_up Previous {http.reverse_proxy.ring.previous}", func(t *testing.T, s *site) {
		s.grow()
		s.wantFresh()
		s.apps[0].set(refusing)
		s.purge("/page")
		if got := s.caches[1].purged(); len(got) != 2 {
			t.Errorf("a cache that may have filled itself again got %q", got)
		}
	})
}

const buildCache = "lb_policy consistent_ring path {\nreplicas 2\nreplicate PUT DELETE\n}"

func (w *world) wantEach(method string, entries, status int) {
	w.t.Helper()
	for i := range entries {
		if got := w.send(newUser(), method, fmt.Sprint("/entry/", i)); got.status != status {
			w.t.Fatalf("%s of entry %d got %+v, want the status %d", method, i, got, status)
		}
	}
}

func TestNoReadFindsAnEntryWhoseDeleteAReplicaHasMissed(t *testing.T) {
	inWorld(t, buildCache, func(t *testing.T, w *world) {
		stores := w.stores()
		w.wantEach(http.MethodPut, 30, http.StatusOK)
		w.apps[0].set(refusing)
		w.wantEach(http.MethodDelete, 30, http.StatusBadGateway)
		w.apps[0].set(none)
		for range returnTime / step {
			w.wantEach(get, 30, http.StatusNotFound)
			time.Sleep(step)
		}
		for path := range stores[0].Range {
			t.Errorf("the replica still has %s", path)
		}
	})
}

func TestAMissedDeleteRemovesNoLaterWrite(t *testing.T) {
	inWorld(t, buildCache, func(_ *testing.T, w *world) {
		w.stores()
		for _, a := range w.apps {
			a.set(refusing)
		}
		w.wantEach(http.MethodDelete, 30, http.StatusBadGateway)
		for _, a := range w.apps {
			a.set(none)
		}
		w.wantEach(http.MethodPut, 30, http.StatusOK)
		time.Sleep(returnTime)
		w.wantEach(get, 30, http.StatusOK)
	})
}

func TestDrainedBuildCachesStillGiveTheirEntries(t *testing.T) {
	inWorld(t, buildCache, func(_ *testing.T, w *world) {
		stores := w.stores()
		w.wantEach(http.MethodPut, 300, http.StatusOK)
		w.drain(cluster.Order{Names: []string{w.apps[0].address, w.apps[1].address}})
		w.wantEach(get, 300, http.StatusOK)
		w.wantEach(http.MethodHead, 300, http.StatusOK)

		// One of the drained may then be stopped.
		w.apps[0].set(refusing)
		w.wantEach(get, 300, http.StatusOK)
		w.send(newUser(), http.MethodPut, "/new")
		if count := holders(stores[:2], "/new"); count > 0 {
			t.Errorf("%d drained caches have got a write", count)
		}
	})
}

func TestAllMachinesOfABuildCacheCanBeReplacedAtOnce(t *testing.T) {
	inWorld(t, buildCache, func(t *testing.T, w *world) {
		w.stores()
		w.wantEach(http.MethodPut, 300, http.StatusOK)
		old := cluster.Order{Names: []string{w.apps[0].address, w.apps[1].address, w.apps[2].address}}
		for _, a := range newWorld(t, 3).apps {
			a.store()
			w.apps = append(w.apps, a)
		}
		w.config = strings.Replace(w.config, "APP2", "APP2 APP3 APP4 APP5", 1)
		w.reload()
		w.drain(old)
		w.wantEach(get, 300, http.StatusOK)
	})
}

func TestAReplayGoesOnWithTheConfigOfAReload(t *testing.T) {
	inSite(t, purging+"\nheader_up Note old", func(t *testing.T, s *site) {
		s.apps[0].set(refusing)
		s.publish(http.StatusBadGateway)
		s.caches[0].setOnPurge(func(*http.Request) int {
			time.Sleep(time.Second)
			return 0
		})
		s.apps[0].set(none)
		time.Sleep(returnTime)
		if len(s.caches[0].purged()) == 0 {
			t.Fatal("the replay has not begun")
		}
		s.config = strings.Replace(s.config, "Note old", "Note new", 1)
		s.reload()
		time.Sleep(pageCount * time.Second)
		if got := s.caches[0].purged(); len(got) != pageCount || !strings.HasSuffix(got[pageCount-1], "new") {
			t.Errorf("the cache got %q", got)
		}
	})
}
