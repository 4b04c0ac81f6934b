package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// The rules for probes are tested in virtual time, in the root package. The probe*_test.go files show what a probe
// meets on real servers. They assert on order and outcome, and only log how long things took.

const (
	probeAgent = "caddy-consistent-ring"
	// suspicionDelay is how long a backend may give no response before it is probed.
	suspicionDelay = 2 * time.Second
	// silenceDelay is how long a probe may get no response before its backend is ejected.
	silenceDelay = 3 * time.Second
	// pastAnyVerdict is how long a test watches for a verdict that must not come.
	pastAnyVerdict = suspicionDelay + silenceDelay + 3*time.Second
)

// The verdicts in status.
const noVerdict, silent, failing = "", "silent", "failing"

func isProbe(r *http.Request) bool { return r.UserAgent() == probeAgent }

func (p *proxy) verdictOn(upstream string) string {
	if probe := memberOf(p.status(), upstream).Probe; probe != nil {
		return probe.Verdict
	}
	return noVerdict
}

func (p *proxy) awaitVerdict(upstream, verdict string) {
	p.t.Helper()
	eventually(p.t, fmt.Sprintf("the verdict on %s is %q", upstream, verdict), func() bool {
		return p.verdictOn(upstream) == verdict
	})
}

// awaitEjection waits until a verdict is in status and in the log, which is written a moment later.
func (p *proxy) awaitEjection(upstream, verdict string) {
	p.t.Helper()
	p.awaitVerdict(upstream, verdict)
	p.awaitLog(left, "unhealthy")
}

// wantEjected checks that the log names exactly these backends as having left the ring, each of them once.
func (p *proxy) wantEjected(upstreams ...string) {
	p.t.Helper()
	eventually(p.t, "the ejections are logged", func() bool { return len(p.logged(left)) >= len(upstreams) })
	var ejected []string
	for _, e := range p.logged(left) {
		ejected = append(ejected, e.Upstream)
	}
	if !slices.Equal(ejected, upstreams) {
		p.t.Errorf("%q have left the ring, want %q", ejected, upstreams)
	}
}

// logTime logs how long it took until something happened.
func logTime(t *testing.T, start time.Time, what string) {
	t.Helper()
	t.Logf("%s after %.1f s", what, time.Since(start).Seconds())
}

// inBackground starts a call, and returns a function that waits for its result.
func inBackground[T any](call func() T) (result func() T) {
	done := make(chan T, 1)
	go func() { done <- call() }()
	return sync.OnceValue(func() T { return <-done })
}

// freeze stops a process until thaw is called or the test ends. Its port goes on accepting connections.
func freeze(t *testing.T, pid int) (thaw func()) {
	t.Helper()
	must(t, syscall.Kill(pid, syscall.SIGSTOP))
	thaw = sync.OnceFunc(func() { _ = syscall.Kill(pid, syscall.SIGCONT) })
	t.Cleanup(thaw)
	// Until each thread has taken the signal, the process may still answer.
	eventually(t, "the process has stopped", func() bool { return isStopped(pid) })
	return thaw
}

// isStopped reports whether a signal has stopped all threads of a process.
func isStopped(pid int) bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
	for _, thread := range threads {
		if status, _ := os.ReadFile(thread); !strings.Contains(string(status), "(stopped)") {
			return false
		}
	}
	return true
}

// probeLog records the probes that reach some backends.
type probeLog struct {
	mu     sync.Mutex
	probes []*http.Request
}

// startBackends starts three backends that share a handler, and records their probes.
func (l *probeLog) startBackends(t *testing.T, handler http.HandlerFunc) (addresses []string) {
	recording := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if isProbe(r) {
			l.mu.Lock()
			l.probes = append(l.probes, r.Clone(t.Context()))
			l.mu.Unlock()
		}
		handler(w, r)
	})
	for range 3 {
		server := &rig.Server{Address: rig.FreeAddress(), Handler: recording}
		must(t, server.Start())
		t.Cleanup(server.Kill)
		addresses = append(addresses, server.Address)
	}
	return addresses
}

func (l *probeLog) all() []*http.Request {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.probes)
}

func TestAHealthyPoolGetsNoProbe(t *testing.T) {
	t.Parallel()
	for _, source := range []string{"header X-Key", "browser"} {
		t.Run(source, func(t *testing.T) {
			t.Parallel()
			var log probeLog
			p := startProxy(t, oneLine(source, log.startBackends(t, serveOrdinarySite), ""))
			var slowest time.Duration
			timed := func(request func()) {
				start := time.Now()
				request()
				slowest = max(slowest, time.Since(start))
			}
			for user := range 12 {
				key := keyName(user)
				timed(func() { p.socket(key) })
				for _, path := range []string{"/", "/missing", "/private"} {
					timed(func() { p.get(path, "X-Key", key) })
				}
				// The last thing that a backend serves is an asset, which is no sign that its app lives.
				timed(func() { p.get("/app.js", "X-Key", key, "Sec-Fetch-Dest", "script") })
			}
			time.Sleep(suspicionDelay + time.Second)

			// If the machine has held up a request for so long, a probe is right.
			if probes := log.all(); len(probes) > 0 && slowest < suspicionDelay {
				t.Errorf("%d probes, though the slowest request took %s", len(probes), slowest)
			}
		})
	}
}

func serveOrdinarySite(w http.ResponseWriter, r *http.Request) {
	switch r.URL.Path {
	case "/stream":
		new(backend).stream(w, r)
	case "/missing":
		w.WriteHeader(http.StatusNotFound)
	case "/private":
		w.WriteHeader(http.StatusUnauthorized)
	case "/app.js":
		w.Header().Set("Content-Type", "text/javascript")
	case "/crash":
		w.WriteHeader(http.StatusInternalServerError)
	}
}

func TestAProbeHasNothingOfAnyClientButAHost(t *testing.T) {
	t.Parallel()
	const (
		personal = "personal"
		stranger = "203.0.113.9"
		headerUp = "header_up X-Site shop\nheader_up X-Copied {header.Authorization}{query}{client_ip}"
	)
	var log probeLog
	p := newProxy(t)
	config := p.Caddyfile("", oneLine("header X-Key", log.startBackends(t, serveOrdinarySite), headerUp))
	must(t, p.Start(replaced(t, config, "servers {", "servers {\ntrusted_proxies static private_ranges")))
	headers := []string{"X-Forwarded-For", stranger}
	for _, field := range []string{"X-Key", "Authorization", "Cookie", "User-Agent", "Referer", "Accept-Language"} {
		headers = append(headers, field, personal)
	}
	p.get("/"+personal+"?"+personal, append(headers, "Host", "working.test")...)
	// If the machine has held up that request, a probe has come before any host was known to work.
	earlier := len(log.all())
	p.get("/crash?"+personal, append(headers, "Host", "broken.test")...)
	eventually(t, "a probe has come", func() bool { return len(log.all()) > earlier })

	probe := log.all()[earlier]
	if !isDefaultProbe(probe) {
		t.Errorf("the probe is %s %s", probe.Method, probe.RequestURI)
	}
	if probe.Host != "working.test" {
		t.Errorf("the probe's host is %q, want that of the last good response", probe.Host)
	}
	if probe.Header.Get("X-Site") != "shop" {
		t.Errorf("header_up was not applied: %v", probe.Header)
	}
	if !probe.Close {
		t.Error("the probe's connection is kept")
	}
	for _, clients := range []string{personal, stranger, "broken.test"} {
		if text := probe.RequestURI + " " + headerText(probe.Header); strings.Contains(text, clients) {
			t.Errorf("the probe has the client's %q: %s", clients, text)
		}
	}
}

// isDefaultProbe reports whether a request has the method and URL of a probe with no health_uri.
func isDefaultProbe(r *http.Request) bool {
	query := r.URL.Query()
	return r.Method == http.MethodHead && r.URL.Path == "/" && len(query) == 1 && query.Get("ring-probe") != ""
}

func TestRealPauseOfCaddyEjectsNoBackend(t *testing.T) {
	needApps(t)
	t.Parallel()
	p := newProxy(t)
	started, paused := make(chan struct{}), make(chan struct{})
	// Caddy stops between sending its first probe and reading the answer.
	pause := sync.OnceFunc(func() {
		<-started
		p.Signal(syscall.SIGSTOP)
		close(paused)
	})
	var log probeLog
	p.start(oneLine("header X-Key", log.startBackends(t, func(w http.ResponseWriter, r *http.Request) {
		if isProbe(r) {
			pause()
		}
		serveOrdinarySite(w, r)
	}), ""))
	close(started)
	t.Cleanup(func() { p.Signal(syscall.SIGCONT) })

	crash := inBackground(func() error {
		_, err := rig.Get(p.client, "http://"+p.Site+"/crash", "X-Key", "any")
		return err
	})
	eventually(t, "a probe has come", func() bool { return len(log.all()) > 0 })
	<-paused
	time.Sleep(silenceDelay + time.Second)
	p.Signal(syscall.SIGCONT)
	must(t, crash())
	time.Sleep(silenceDelay)
	p.wantEjected()
}
