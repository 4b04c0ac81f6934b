package copies_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/copies"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

const purge = "PURGE"

// cache is a backend with room for one entry.
type cache struct {
	*fakeproxy.Backend
	entry string
}

func (c *cache) serve(w http.ResponseWriter, r *http.Request) {
	switch {
	case r.Method == http.MethodPut:
		content, _ := io.ReadAll(r.Body)
		c.entry = string(content)
	case c.entry == "":
		w.WriteHeader(http.StatusNotFound)
	case r.Method == http.MethodGet:
		_, _ = io.WriteString(w, c.entry)
	default:
		c.entry = ""
	}
}

// tier is four caches behind a ring with two replicas, "broadcast PURGE" and "replicate PUT DELETE".
type tier struct {
	*fakeproxy.Process
	ring *fakeproxy.Ring
	// caches is in the order in which the key "k" prefers them.
	caches []*cache
	// retired has for each config whether Caddy has ended it.
	retired []*atomic.Bool
}

func inTier(t *testing.T, test func(*testing.T, *tier)) {
	methods, err := copies.ParseMethods([]string{purge}, []string{http.MethodPut, http.MethodDelete}, false)
	if err != nil {
		t.Fatal(err)
	}
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		w := &tier{Process: p}
		p.Configure = func(c *fakeproxy.Config) {
			retired := new(atomic.Bool)
			w.retired = append(w.retired, retired)
			c.Retired = retired.Load
			c.Rule.Replicas = 2
			c.Placement.Replicas = 2
			f := copies.New(methods, false, &c.Definition)
			f.AddProxy(c.Settings.Resender)
			c.Read = f.Reader(c.Read, false)
		}
		w.ring = p.Load(fakeproxy.Backends("a:1", "b:1", "c:1", "d:1")...)
		key := w.ring.NewExchange(fakeproxy.Get("k")).Key
		for _, address := range w.ring.Revision.Static.Preferred(key, 4) {
			c := &cache{Backend: w.ring.Backend(address)}
			c.Handler = c.serve
			w.caches = append(w.caches, c)
		}
		test(t, w)
		p.Sleep(0)
		for _, c := range w.caches {
			if open := c.OpenBodies.Load(); open != 0 {
				t.Errorf("%d responses of %s were never closed", open, c)
			}
		}
	})
}

// send checks the status of a request for the key "k", and returns the response's body.
func (w *tier) send(t *testing.T, method, body string, status int) string {
	t.Helper()
	call := w.ring.Do(fakeproxy.NewRequest(t.Context(), method, "/", "k", body))
	if call.Status != status {
		t.Errorf("%s got the status %d, want %d", method, call.Status, status)
	}
	return call.Body
}

func (w *tier) wantEntries(t *testing.T, entries ...string) {
	t.Helper()
	for i, c := range w.caches {
		if c.entry != entries[i] {
			t.Errorf("cache %d has %d bytes, want %d", i, len(c.entry), len(entries[i]))
		}
	}
}

func TestAWriteReachesTheKeysReplicasWhole(t *testing.T) {
	inTier(t, func(t *testing.T, w *tier) {
		entry := strings.Repeat("several buffers long ", 10_000)
		w.send(t, http.MethodPut, entry, http.StatusOK)
		w.wantEntries(t, entry, entry, "", "")
	})
}

func TestAPurgeOrADeleteReachesEveryCache(t *testing.T) {
	for _, method := range []string{purge, http.MethodDelete} {
		inTier(t, func(t *testing.T, w *tier) {
			w.caches[1].entry = "entry"
			w.caches[3].entry = "entry"
			w.send(t, method, "", http.StatusOK)
			w.wantEntries(t, "", "", "", "")
			// What all caches agree on is the client's to see.
			w.send(t, method, "", http.StatusNotFound)
		})
	}
}

func TestOneFailedCopyFailsThePurgeAndStopsNoOther(t *testing.T) {
	inTier(t, func(t *testing.T, w *tier) {
		for _, c := range w.caches {
			c.entry = "entry"
		}
		w.caches[2].Refuses.Store(true)
		w.send(t, purge, "", http.StatusBadGateway)
		w.wantEntries(t, "", "", "entry", "")
		if got := w.Status().Requests.FailedCopies; got != 1 {
			t.Errorf("%d failed copies are counted, want 1", got)
		}
		if got := w.Logs.FilterMessage("copies failed").Len(); got != 1 {
			t.Errorf("the failure is logged %d times", got)
		}
	})
}

func TestAReadFindsAnEntryOnTheReplicasAndTheNextCache(t *testing.T) {
	for holder, status := range []int{http.StatusOK, http.StatusOK, http.StatusOK, http.StatusNotFound} {
		t.Run(fmt.Sprint("cache ", holder), func(t *testing.T) {
			inTier(t, func(t *testing.T, w *tier) {
				w.caches[holder].entry = "entry"
				w.send(t, http.MethodGet, "", status)
			})
		})
	}
}

func TestAReadLeavesAReplicaThatHangs(t *testing.T) {
	inTier(t, func(t *testing.T, w *tier) {
		// Either replica may get the read.
		hasHung := false
		for _, c := range w.caches[:2] {
			c.entry = "entry"
			c.Handler = func(out http.ResponseWriter, r *http.Request) {
				if hasHung {
					c.serve(out, r)
					return
				}
				hasHung = true
				<-r.Context().Done()
			}
		}
		began := time.Now()
		if got := w.send(t, http.MethodGet, "", http.StatusOK); got != "entry" {
			t.Errorf("the client got %q", got)
		}
		if took := time.Since(began); took != proxy.SpareTimeout {
			t.Errorf("the read took %v, want %v", took, proxy.SpareTimeout)
		}
	})
}

func TestAKeyThatHasMovedNamesItsPreviousCacheForAnHour(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = func(c *fakeproxy.Config) {
			c.Read = copies.New(copies.Methods{}, true, &c.Definition).Reader(c.Read, false)
		}
		before := p.Load(fakeproxy.Backends("a:1", "b:1")...).Place()
		ring := p.Load(fakeproxy.Backends("a:1", "b:1", "c:1")...)
		after := ring.Place()
		previousOf := func(user int) string {
			previous, _ := ring.Do(fakeproxy.Get(fmt.Sprint("user-", user))).Exchange.Placeholder("previous")
			return previous
		}
		for user := range after {
			want := ""
			if after[user] != before[user] {
				want = before[user]
			}
			if got := previousOf(user); got != want {
				t.Errorf("a key that went from %s to %s names %q", before[user], after[user], got)
			}
		}

		p.Sleep(time.Hour + time.Second)
		if got := previousOf(slices.Index(after, "c:1")); got != "" {
			t.Errorf("after an hour, a key still names %s", got)
		}
	})
}

// inDynamicTier has three caches from a dynamic source, each with the entry.
func inDynamicTier(t *testing.T, test func(*testing.T, *tier, []*fakeproxy.Backend)) {
	methods, err := copies.ParseMethods([]string{purge}, nil, false)
	if err != nil {
		t.Fatal(err)
	}
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = func(c *fakeproxy.Config) {
			f := copies.New(methods, false, &c.Definition)
			f.AddProxy(c.Settings.Resender)
			c.Read = f.Reader(c.Read, false)
		}
		backends := fakeproxy.Backends("a:1", "b:1", "c:1")
		w := &tier{Process: p, ring: p.Load()}
		w.ring.SetAnswer(backends...)
		// The key's owner comes first.
		owner := slices.Index(backends, w.ring.Do(fakeproxy.Get("k")).Exchange.Upstream.(*fakeproxy.Backend))
		ordered := slices.Clone(backends)
		ordered[0], ordered[owner] = ordered[owner], ordered[0]
		for _, b := range ordered {
			c := &cache{Backend: b, entry: "entry"}
			c.Handler = c.serve
			w.caches = append(w.caches, c)
		}
		test(t, w, ordered)
	})
}

func TestACacheThatLeavesDNSGetsItsPurgesIfItReturnsWithinAnHour(t *testing.T) {
	for away, want := range map[time.Duration]string{time.Minute: "", 2 * time.Hour: "entry"} {
		inDynamicTier(t, func(t *testing.T, w *tier, backends []*fakeproxy.Backend) {
			w.ring.SetAnswer(backends[1:]...)
			w.send(t, purge, "", http.StatusOK)
			w.Sleep(away)
			w.ring.SetAnswer(backends...)
			if got := w.ring.Do(fakeproxy.Get("k")).Body; got != want {
				t.Errorf("after %v, the first read got %q, want %q", away, got, want)
			}
			w.Sleep(10 * time.Second)
			w.wantEntries(t, want, "", "")
		})
	}
}

func TestTheLogSaysWhenACacheIsBehind(t *testing.T) {
	inTier(t, func(t *testing.T, w *tier) {
		wantLogged := func(message string, count int) {
			t.Helper()
			w.Sleep(10 * time.Second)
			if got := w.Logs.FilterMessage(message).FilterField(zap.String("upstream", w.caches[0].Address)).Len(); got != count {
				t.Errorf("%q is logged %d times, want %d", message, got, count)
			}
		}
		w.caches[0].Refuses.Store(true)
		w.send(t, purge, "", http.StatusBadGateway)
		w.send(t, purge, "", http.StatusBadGateway)
		wantLogged("upstream has missed broadcasts", 1)
		wantLogged("upstream left ring", 1)
		w.caches[0].Refuses.Store(false)
		wantLogged("upstream is no longer behind", 1)

		w.caches[0].Refuses.Store(true)
		w.send(t, purge, strings.Repeat("x", 17<<20), http.StatusBadGateway)
		wantLogged("upstream cannot catch up; empty it, and then undrain it", 1)
	})
}

func TestAFailedCopyIsLoggedAlsoIfThePurgesClientHasGone(t *testing.T) {
	inTier(t, func(t *testing.T, w *tier) {
		w.caches[0].Handler = func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		w.ring.Do(fakeproxy.NewRequest(ctx, purge, "/", "k", ""))
		if got := w.Status().Requests.FailedCopies; got != 1 {
			t.Errorf("%d failed copies are counted, want 1", got)
		}
		if got := w.Logs.FilterMessage("copies failed").Len(); got != 1 {
			t.Errorf("the failure is logged %d times", got)
		}
		w.caches[0].Handler = w.caches[0].serve
	})
}

func TestACacheThatASlowReloadBringsBackServesNoStalePage(t *testing.T) {
	inTier(t, func(t *testing.T, w *tier) {
		var all []*fakeproxy.Backend
		for _, c := range w.caches {
			c.entry = "entry"
			all = append(all, c.Backend)
		}
		w.ring = w.Load(all[1:]...)
		w.retired[0].Store(true)
		w.Sleep(time.Second)
		w.send(t, purge, "", http.StatusOK)
		w.Sleep(time.Minute)
		w.wantEntries(t, "entry", "", "", "")

		// The next config takes requests while the one before still runs its rounds.
		w.caches[0].Refuses.Store(true)
		w.ring = w.Provision(all...)
		w.send(t, http.MethodGet, "", http.StatusNotFound)
		w.Sleep(time.Minute)
		w.caches[0].Refuses.Store(false)
		for range 100 {
			w.send(t, http.MethodGet, "", http.StatusNotFound)
			w.Sleep(time.Second)
		}
		w.Start(w.ring)
	})
}

func TestAPurgeWhoseClientLeavesInTheMiddleOfItsBodyCountsAgainstNoCache(t *testing.T) {
	inTier(t, func(t *testing.T, w *tier) {
		ctx, hangUp := context.WithCancel(t.Context())
		upload, client := io.Pipe()
		r := fakeproxy.NewRequest(ctx, purge, "/", "k", "")
		r.Body = upload
		r.ContentLength = -1
		// A body that is read ahead for its key is let go when its request ends.
		held := body.Peek(r, 1<<20)
		go func() {
			_, _ = io.WriteString(client, "the start")
			time.Sleep(time.Second)
			hangUp()
			time.Sleep(time.Second)
			_ = client.CloseWithError(io.ErrUnexpectedEOF)
		}()
		if _, err := held.At(0); err != nil {
			t.Fatal(err)
		}
		w.ring.Do(r)
		if got := w.Status().Requests.FailedCopies; got != 0 {
			t.Errorf("%d failed copies are counted", got)
		}
	})
}
