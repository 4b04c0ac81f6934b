package consistentring_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// store makes an app keep what is PUT, as a build cache does.
func (a *app) store() *sync.Map {
	files := new(sync.Map)
	a.handle(func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("Seen", r.Header.Get("X-For")+" "+r.URL.Path+" "+strings.Join(r.Header["Via"], ","))
		_, has := files.Load(r.URL.Path)
		switch {
		case r.Method == http.MethodPut:
			size, err := io.Copy(io.Discard, r.Body)
			if err != nil {
				out.WriteHeader(http.StatusBadRequest)
				return
			}
			files.Store(r.URL.Path, size)
		case !has:
			out.WriteHeader(http.StatusNotFound)
		case r.Method == "PURGE", r.Method == http.MethodDelete:
			files.Delete(r.URL.Path)
		}
	})
	return files
}

func holders(stores []*sync.Map, path string) (n int) {
	for _, files := range stores {
		if _, has := files.Load(path); has {
			n++
		}
	}
	return n
}

func (w *world) stores() []*sync.Map {
	return []*sync.Map{w.apps[0].store(), w.apps[1].store(), w.apps[2].store()}
}

const replicated = "lb_policy consistent_ring {\nreplicas 2\nreplicate put\n}"

func TestABroadcastReachesEveryBackendOrFails(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring {\nbroadcast PURGE\nbackup APP2\n}\nlb_retries 3", func(t *testing.T, w *world) {
		stores, u := w.stores(), newUser()
		purge := func(want int, held ...int) {
			t.Helper()
			for _, i := range held {
				stores[i].Store("/page", 1)
			}
			if got := w.send(u, "PURGE", "/page"); got.status != want {
				t.Errorf("the purge got %+v, want the status %d", got, want)
			}
			if left := holders(stores, "/page"); left > 0 {
				t.Errorf("%d copies are left", left)
			}
		}
		purge(http.StatusOK, 0, 1, 2)
		purge(http.StatusOK, 2)
		purge(http.StatusNotFound)
		w.apps[0].set(refusing)
		purge(http.StatusBadGateway, 1, 2)
		purge(http.StatusBadGateway, 1, 2)
	})
}

func TestNoEntryIsLostWhenABackendDiesOrJoins(t *testing.T) {
	inWorld(t, replicated+"\nfail_duration 1h\nunhealthy_status 4xx\nmax_fails 1000", func(t *testing.T, w *world) {
		stores, u := w.stores(), newUser()
		whole := w.config
		w.config = strings.Replace(whole, "APP2 ", "", 1)
		w.reload()
		each := func(method string, from int) {
			t.Helper()
			for i := from; i < from+40; i++ {
				path := fmt.Sprint("/entry/", i)
				if got := w.send(u, method, path); got.status != http.StatusOK {
					t.Fatalf("%s %s got %+v", method, path, got)
				}
				if copies := holders(stores, path); copies != 2 {
					t.Fatalf("after %s %s there are %d copies, want 2", method, path, copies)
				}
			}
		}
		each(http.MethodPut, 0)
		w.config = whole
		w.reload()
		each(get, 0)
		each(http.MethodHead, 0)
		each(http.MethodPut, 40)
		w.apps[0].set(refusing)
		each(get, 0)
		each(get, 40)
		each(http.MethodPut, 80)
		for _, upstream := range w.handler.Load().Upstreams[1:] {
			if synctest.Wait(); upstream.Fails()+upstream.NumRequests() > 0 {
				t.Errorf("%s has %d failures and %d requests", upstream, upstream.Fails(), upstream.NumRequests())
			}
		}
	})
}

func TestADeleteAndAReadFindAnEntryWhereverItIs(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring path {\nreplicas 2\nreplicate PUT DELETE\n}", func(t *testing.T, w *world) {
		stores, u := w.stores(), newUser()
		for i := range 30 {
			path := fmt.Sprint("/entry/", i)
			for _, store := range stores {
				store.Store(path, "")
			}
			if got := w.send(u, http.MethodDelete, path); got.status != http.StatusOK {
				t.Fatalf("the delete got %+v", got)
			}
			if left := holders(stores, path); left > 0 {
				t.Fatalf("%d copies are left", left)
			}
			w.send(u, http.MethodPut, path)
		}
		w.apps[0].handle(func(out http.ResponseWriter, _ *http.Request) { out.WriteHeader(http.StatusInternalServerError) })
		for i := range 30 {
			if got := w.send(u, get, fmt.Sprint("/entry/", i)); got.status != http.StatusOK {
				t.Fatalf("%+v", got)
			}
		}
	})
}

func TestAReadGoesRoundAReplicaThatHangs(t *testing.T) {
	for _, extra := range []string{"", "lb_retries 1", "lb_try_duration 5s"} {
		inWorld(t, replicated+"\n"+extra, func(t *testing.T, w *world) {
			w.stores()
			u := newUser()
			for i := range 20 {
				w.send(u, http.MethodPut, fmt.Sprint("/entry/", i))
			}
			w.apps[0].handle(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
			for i := range 40 {
				start, want := time.Now(), []int{http.StatusOK, http.StatusNotFound}[i/20]
				if got := w.send(u, get, fmt.Sprint("/entry/", i)); got.status != want {
					t.Fatalf("%q: entry %d gave %+v, want the status %d", extra, i, got, want)
				}
				if took := time.Since(start); took > 6*time.Second {
					t.Fatalf("%q: entry %d took %v", extra, i, took)
				}
			}
		})
	}
}

func TestNoTwoReplicasFillFromEachOther(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring path {\nreplicas 3\n}\nheader_down Previous {http.reverse_proxy.ring.previous}", func(t *testing.T, w *world) {
		whole, u, named := w.config, newUser(), 0
		for _, config := range []string{strings.Replace(whole, "APP0 ", "", 1), whole} {
			w.config = config
			w.reload()
		}
		for i := range 30 {
			fillsFrom := map[string]string{}
			for range 40 {
				got := w.send(u, get, fmt.Sprint("/", i))
				fillsFrom[got.app.address] = got.header.Get("Previous")
			}
			for _, previous := range fillsFrom {
				if fillsFrom[previous] != "" {
					t.Fatalf("a cache fills from one that fills itself: %v", fillsFrom)
				}
				named += len(previous)
			}
		}
		if named == 0 {
			t.Error("no previous backend was named")
		}
	})
}

func TestAPurgeIsRepeatedOnceTheFillsThatItMetAreOver(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring path {\nbroadcast PURGE\n}\nheader_up Previous {http.reverse_proxy.ring.previous}", func(t *testing.T, w *world) {
		whole, stores := w.config, []*sync.Map{{}, {}, {}}
		for i, a := range w.apps {
			a.handle(func(_ http.ResponseWriter, r *http.Request) {
				if r.Method == "PURGE" {
					stores[i].Delete(r.URL.Path)
				} else if r.Header.Get("Previous") != "" {
					time.Sleep(time.Second)
					stores[i].Store("/page", "stale")
				}
			})
		}
		if w.sendBody(newUser(), "PURGE", "/page", nil); w.apps[0].requests.Load() != 1 {
			t.Errorf("a ring that has not changed has sent %d purges", w.apps[0].requests.Load())
		}
		w.config = strings.Replace(whole, "APP2 ", "", 1)
		w.reload()
		w.config = whole
		w.reload()
		for i := range 30 {
			go w.send(newUser(), get, fmt.Sprint("/", i))
		}
		synctest.Wait()
		start := time.Now()
		got := w.sendBody(newUser(), "PURGE", "/page", nil)
		took := time.Since(start)
		if got.status != http.StatusOK {
			t.Errorf("the purge got %+v", got)
		}
		if took != time.Second {
			t.Errorf("the purge took %v, want 1s", took)
		}
		time.Sleep(time.Minute)
		if stale := holders(stores, "/page"); stale > 0 {
			t.Errorf("%d stale copies are left", stale)
		}
	})
}

func TestEachCopyGetsItsOwnHeadersAndOneRewrite(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring {\nbroadcast BAN\n}\nrewrite /inner{http.request.uri}\nheader_up X-For {http.reverse_proxy.upstream.hostport}", func(t *testing.T, w *world) {
		for _, a := range w.apps {
			a.handle(func(_ http.ResponseWriter, r *http.Request) {
				if got := r.Header.Get("X-For"); got != a.address {
					t.Errorf("%s got the header_up of %q", a.address, got)
				}
				if r.URL.Path != "/inner/page" {
					t.Errorf("%s got the path %s", a.address, r.URL.Path)
				}
				if via := r.Header["Via"]; len(via) != 1 {
					t.Errorf("%s got the Via lines %q, want one", a.address, via)
				}
			})
		}
		if got := w.sendBody(newUser(), "BAN", "/page", nil); got.status != http.StatusOK {
			t.Errorf("the ban got %+v", got)
		}
		if sent := w.apps[0].requests.Load() + w.apps[1].requests.Load() + w.apps[2].requests.Load(); sent != 3 {
			t.Errorf("%d copies were sent, want 3", sent)
		}
	})
}

// trickle gives so many pieces, with a pause before each.
type trickle struct {
	pieces int
	pause  time.Duration
}

func (r *trickle) Read(p []byte) (int, error) {
	if r.pieces == 0 {
		return 0, io.EOF
	}
	r.pieces--
	time.Sleep(r.pause)
	return len(p), nil
}

func TestAWriteFailsWithAnyReplicaAndNotWithASlowClient(t *testing.T) {
	for name, c := range map[string]struct {
		handler http.HandlerFunc
		took    time.Duration
	}{
		"refuses": {func(out http.ResponseWriter, _ *http.Request) { out.WriteHeader(http.StatusForbidden) }, 0},
		"hangs":   {func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, 30 * time.Second},
		"hangs after the body": {func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			<-r.Context().Done()
		}, 30 * time.Second},
	} {
		inWorld(t, "lb_policy consistent_ring {\nreplicas 3\nreplicate PUT\n}", func(t *testing.T, w *world) {
			stores := w.stores()
			if got := w.sendBody(newUser(), http.MethodPut, "/slow", &trickle{3, time.Minute}); got.status != http.StatusOK {
				t.Errorf("a slow client got %+v", got)
			}
			if copies := holders(stores, "/slow"); copies != 3 {
				t.Errorf("a slow client has made %d copies, want 3", copies)
			}
			w.apps[1].handle(c.handler)
			start := time.Now()
			if got := w.sendBody(newUser(), http.MethodPut, "/entry", &trickle{pieces: 20}); got.status != http.StatusBadGateway {
				t.Errorf("%s: the write got %+v", name, got)
			}
			if took := time.Since(start); took != c.took {
				t.Errorf("%s: the write took %v, want %v", name, took, c.took)
			}
		})
	}
}

func TestPreviousNamesWhoHadAKeyForAnHour(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring\nheader_down Previous {http.reverse_proxy.ring.previous}", func(t *testing.T, w *world) {
		whole, u, before := w.config, newUser(), map[string]*app{}
		w.config = strings.Replace(whole, "APP2 ", "", 1)
		w.reload()
		for i := range 60 {
			path := fmt.Sprint("/", i)
			before[path] = w.send(u, get, path).app
		}
		w.config = whole
		w.reload()
		w.reload()
		check := func(named func(had *app) bool) {
			t.Helper()
			for path, had := range before {
				got, want := w.send(u, get, path), ""
				if got.app != had && named(had) {
					want = had.address
				}
				if got.header.Get("Previous") != want {
					t.Fatalf("%s was on %s: %+v", path, had.address, got)
				}
			}
		}
		check(func(*app) bool { return true })
		// A later change that moves the same keys back and forth does not hide where they came from.
		w.config = strings.Replace(whole, "APP0 ", "", 1)
		w.reload()
		w.config = whole
		w.reload()
		for path, had := range before {
			if got := w.send(u, get, path); got.app != had && got.header.Get("Previous") != had.address {
				t.Fatalf("%s was on %s: %+v", path, had.address, got)
			}
		}
		time.Sleep(time.Hour + time.Second)
		check(func(*app) bool { return false })
	})
}

func TestPreviousStopsNamingABackendThatHasGoneUnnoticed(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring\nheader_down Previous {http.reverse_proxy.ring.previous}", func(t *testing.T, w *world) {
		whole, u, path := w.config, newUser(), "/"
		for _, w.config = range []string{strings.Replace(whole, "APP2 ", "", 1), whole} {
			w.reload()
		}
		for w.send(u, get, path).header.Get("Previous") != w.apps[0].address {
			path += "a"
		}
		time.Sleep(time.Minute)
		w.apps[0].set(refusing)
		w.send(u, get, path)
		time.Sleep(time.Second)
		if got := w.send(u, get, path); got.header.Get("Previous") == w.apps[0].address {
			t.Errorf("%+v", got)
		}
	})
}
