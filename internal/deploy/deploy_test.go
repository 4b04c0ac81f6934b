package deploy_test

import (
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/deploy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

// allTo configures a ring with the versions blue and green, of which one gets all keys.
func allTo(name string) func(*fakeproxy.Config) {
	return func(c *fakeproxy.Config) {
		for _, version := range []string{"blue", "green"} {
			percent := 0.0
			if version == name {
				percent = 100
			}
			upstreams := []string{version + ":1", version + ":2"}
			c.Placement.Versions = append(c.Placement.Versions, placement.Version{Name: version, Percent: &percent, Upstreams: upstreams})
		}
		c.Read = deploy.New(&c.Definition).Reader(c.Read)
	}
}

func TestARequestReachesTheVersionThatItAsksFor(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = allTo("blue")
		ring := p.Load(fakeproxy.Backends("blue:1", "green:1")...)
		for asked, want := range map[string]string{"": "blue", "green": "green", "GREEN": "green", "unknown": "blue"} {
			r := fakeproxy.Get("k")
			caddyhttp.SetVar(r.Context(), "ring_version", asked)
			call := ring.Do(r)
			if call.From != want+":1" {
				t.Errorf("a request for %q went to %q, want %s", asked, call.From, want)
			}
			if got, _ := call.Exchange.Placeholder("version"); got != want {
				t.Errorf("for %q the placeholder is %q, want %s", asked, got, want)
			}
		}
	})
}

// respondWith returns an app that begins a session in each response.
func respondWith(status int, contentType string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", contentType)
		w.Header().Set("Set-Cookie", "sid=1")
		w.WriteHeader(status)
	}
}

func TestAnOpenPageGetsItsFilesFromTheOldVersion(t *testing.T) {
	const get, post = http.MethodGet, http.MethodPost
	missing := respondWith(http.StatusNotFound, "text/plain")
	index := respondWith(http.StatusOK, "text/html")
	script := respondWith(http.StatusOK, "text/javascript")
	for name, c := range map[string]struct {
		method, path string
		green, blue  http.HandlerFunc
		// after is the time since blue's last user.
		after time.Duration
		want  string
	}{
		"the new version lacks it":        {get, "/old.js", missing, script, time.Hour, "blue:1"},
		"it gives its index page for it":  {get, "/old.js", index, script, time.Hour, "blue:1"},
		"it has the file itself":          {get, "/new.js", script, script, time.Hour, "green:1"},
		"the old one has only its index":  {get, "/old.js", missing, index, time.Hour, "green:1"},
		"a missing page is no file":       {get, "/account", missing, script, time.Hour, "green:1"},
		"a POST is never sent twice":      {post, "/old.js", missing, script, time.Hour, "green:1"},
		"the old one has long been empty": {get, "/old.js", missing, script, 25 * time.Hour, "green:1"},
	} {
		t.Run(name, func(t *testing.T) {
			fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
				blue := &fakeproxy.Backend{Address: "blue:1", Handler: c.blue}
				green := &fakeproxy.Backend{Address: "green:1", Handler: c.green}
				p.Configure = allTo("blue")
				before := p.Load(blue, green)
				// Moving the last user back spares the test a day of the watcher's rounds.
				before.Do(fakeproxy.Get("k")).Exchange.Backend.LastUser.Add(-int64(c.after.Seconds()))

				p.Configure = allTo("green")
				call := p.Load(blue, green).Do(fakeproxy.NewRequest(t.Context(), c.method, c.path, "k", ""))
				if call.From != c.want {
					t.Errorf("the response is from %q, want %s", call.From, c.want)
				}
				if hasCookie := call.Header.Get("Set-Cookie") != ""; hasCookie != (call.From == green.Address) {
					t.Errorf("the response of %s sets a cookie: %v", call.From, hasCookie)
				}
			})
		})
	}
}

func TestAVersionsCountsOutlastItsBackends(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = allTo("blue")
		ring := p.Load(fakeproxy.Backends("blue:1", "green:1")...)
		ring.Backend("blue:1").Status.Store(http.StatusInternalServerError)
		ring.Send("k")
		p.Load(fakeproxy.Backends("blue:2", "green:1")...).Send("k")

		var requests, errors []uint64
		for _, version := range p.Status().Versions {
			requests = append(requests, version.Requests)
			errors = append(errors, version.Errors.Total())
		}
		if want := []uint64{2, 0}; !slices.Equal(requests, want) {
			t.Errorf("blue and green have had %v requests, want %v", requests, want)
		}
		if want := []uint64{1, 0}; !slices.Equal(errors, want) {
			t.Errorf("blue and green have had %v errors, want %v", errors, want)
		}
	})
}
