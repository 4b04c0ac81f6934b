package consistentring_test

import (
	"net/http"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// These tests run in real time, since Caddy starts a goroutine for dynamic upstreams that never ends.

// roster is a source of dynamic upstreams that gives whatever the test has put in rosterAnswer.
type roster struct{}

var rosterAnswer atomic.Pointer[[]*reverseproxy.Upstream]

func init() { caddy.RegisterModule(roster{}) }

func (roster) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.reverse_proxy.upstreams.roster", New: func() caddy.Module { return new(roster) }}
}

func (roster) UnmarshalCaddyfile(*caddyfile.Dispenser) error { return nil }

func (roster) GetUpstreams(*http.Request) ([]*reverseproxy.Upstream, error) {
	return *rosterAnswer.Load(), nil
}

// answerWith has the roster give new upstreams for some apps. It returns the first of them,
// which any snapshot of that pool keeps alive.
func answerWith(listed ...*app) weak.Pointer[reverseproxy.Upstream] {
	var answer []*reverseproxy.Upstream
	for _, a := range listed {
		answer = append(answer, &reverseproxy.Upstream{Dial: a.address})
	}
	rosterAnswer.Store(&answer)
	return weak.Make(answer[0])
}

// survivors collects garbage until no value is alive, and returns the indexes of those that stay.
// It allows far more time than goroutines need to end, so that a busy machine fails no test.
func survivors[T any](values []weak.Pointer[T]) (alive []int) {
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(50 * time.Millisecond) {
		runtime.GC()
		alive = nil
		for i, value := range values {
			if value.Value() != nil {
				alive = append(alive, i)
			}
		}
		if alive == nil || time.Now().After(deadline) {
			return alive
		}
	}
}

var collectedPolicies = map[string]string{
	"browser": "lb_policy consistent_ring browser",
	"pin":     "lb_policy consistent_ring header X-Key {\npin\n}",
	"hash":    "lb_policy consistent_ring header X-Key\nstream_close_delay 1h",
	"prompt":  byPrompt + "\nstream_close_delay 1h",
}

// withOpenSocket starts a config, and keeps a socket to the first app open while change runs.
func withOpenSocket(t *testing.T, config string, change func(*world)) {
	t.Setenv("XDG_DATA_HOME", t.TempDir())
	w := newWorld(t, 3)
	answerWith(w.apps[0])
	w.config = config
	w.reload()
	t.Cleanup(func() { w.stop() })
	s := w.openSocket(newUser())
	if s == nil {
		t.Fatal("no socket was opened")
	}
	defer s.close()
	change(w)
	if !s.echoes() {
		t.Error("the socket was closed meanwhile")
	}
}

func (w *world) visit() {
	if got := w.send(newUser(), get, "/"); got.status != http.StatusOK {
		w.t.Fatalf("a visitor got %+v", got)
	}
}

func TestOldConfigsAreCollectedBesideAnOpenSocket(t *testing.T) {
	for name, policy := range collectedPolicies {
		t.Run(name, func(t *testing.T) {
			pools := []string{"APP0", "APP0 APP1", "APP0 APP1", "APP0 APP2"}
			configOf := func(i int) string { return "reverse_proxy " + pools[i%len(pools)] + " {\n" + policy + "\n}" }
			withOpenSocket(t, configOf(0), func(w *world) {
				var configs []weak.Pointer[reverseproxy.Handler]
				for i := range 12 {
					w.config = configOf(i)
					w.reload()
					w.visit()
					configs = append(configs, weak.Make(w.handler.Load()))
				}
				w.reload()
				if alive := survivors(configs); alive != nil {
					t.Errorf("of %d old configs, these are still in memory: %v", len(configs), alive)
				}
			})
		})
	}
}

func TestASocketsConfigIsCollectedOnceItCloses(t *testing.T) {
	var first weak.Pointer[reverseproxy.Handler]
	withOpenSocket(t, "reverse_proxy APP0 {\nlb_policy consistent_ring browser\n}", func(w *world) {
		first = weak.Make(w.handler.Load())
		w.reload()
	})
	if survivors([]weak.Pointer[reverseproxy.Handler]{first}) != nil {
		t.Error("it is still in memory")
	}
}

func TestOldSnapshotsAreCollectedBesideAnOpenSocket(t *testing.T) {
	for name, policy := range collectedPolicies {
		t.Run(name, func(t *testing.T) {
			withOpenSocket(t, "reverse_proxy {\ndynamic roster\n"+policy+"\n}", func(w *world) {
				var snapshots []weak.Pointer[reverseproxy.Upstream]
				for i := range 30 {
					joining := w.apps[1+i%2]
					snapshots = append(snapshots, answerWith(w.apps[0], joining))
					for !w.hasMember(joining) {
						w.visit()
					}
					if i%10 == 5 {
						w.reload()
					}
				}
				// The last is in use, and the watcher may compare it with the one before.
				old := snapshots[:len(snapshots)-2]
				if alive := survivors(old); alive != nil {
					t.Errorf("of %d old snapshots, these are still in memory: %v", len(old), alive)
				}
			})
		})
	}
}

func (w *world) hasMember(a *app) bool {
	return slices.ContainsFunc(w.status().Members, func(m report.Member) bool { return m.Upstream == a.address })
}
