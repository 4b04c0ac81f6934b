// Package integration tests the module through real Caddy processes on loopback.
package integration

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func TestMain(m *testing.M) {
	rig.ActAsCaddy()
	actAsGRPCServer()
	// These tests mostly wait for other processes. The command line can still say otherwise.
	if !raceDetector {
		_ = flag.Set("test.parallel", strconv.Itoa(4*runtime.GOMAXPROCS(0)))
	}
	os.Exit(m.Run())
}

// ringSecret signs browsers' cookies, and must be in no log.
const ringSecret = "the-s3cret-of-the-ring"

// proxy is a Caddy under test.
type proxy struct {
	*rig.Caddy
	t      *testing.T
	client *http.Client
	global string
	// meetsCaddysRaces is set for traffic that brings out data races in Caddy itself, under any policy.
	meetsCaddysRaces bool
}

// newProxy is enough for commands that need no running Caddy.
func newProxy(t *testing.T) *proxy {
	p := &proxy{Caddy: rig.NewCaddy(t.TempDir()), t: t, client: rig.NewClient()}
	p.Env = []string{"RING_SECRET=" + ringSecret}
	t.Cleanup(func() {
		if p.client.CloseIdleConnections(); p.Process == nil {
			return
		}
		p.Stop()
		output := p.Output()
		if p.meetsCaddysRaces {
			output = withoutCaddysRaces(output)
		}
		for _, sign := range []string{"DATA RACE", "panic", ringSecret} {
			if at := strings.Index(output, sign); at >= 0 {
				t.Errorf("Caddy reported: %.4000s", output[at:])
			}
		}
		if t.Failed() {
			t.Logf("the end of Caddy's log:\n%s", output[max(len(output)-3000, 0):])
		}
	})
	return p
}

var (
	raceReport = regexp.MustCompile(`(?s)WARNING: DATA RACE\n.*?={18}`)
	// accessInCaddy matches a read or a write that Caddy's own code makes.
	accessInCaddy = regexp.MustCompile(`at 0x\w+ by goroutine \d+:\n\s+github\.com/caddyserver/caddy/v2/`)
)

// withoutCaddysRaces removes the race detector's reports in which both accesses are Caddy's.
func withoutCaddysRaces(output string) string {
	return raceReport.ReplaceAllStringFunc(output, func(report string) string {
		if len(accessInCaddy.FindAllString(report, -1)) == 2 {
			return ""
		}
		return report
	})
}

func startProxy(t *testing.T, site string) *proxy {
	t.Helper()
	return newProxy(t).start(site)
}

func (p *proxy) start(site string) *proxy {
	p.t.Helper()
	must(p.t, p.Start(p.Caddyfile(p.global, site)))
	return p
}

// ringOf writes a proxy that takes its key from X-Key. options go in the policy's block and extra in the proxy's.
func ringOf(upstreams []string, options, extra string) string {
	return fmt.Sprintf("reverse_proxy %s {\nlb_policy consistent_ring header X-Key {\n%s\n}\n%s\n}\n", strings.Join(upstreams, " "), options, extra)
}

func route(path, body string) string { return fmt.Sprintf("handle %s {\n%s}\n", path, body) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// replaced edits a config, and ends the test if that lacks the part.
func replaced(t *testing.T, config, part, with string) string {
	t.Helper()
	if !strings.Contains(config, part) {
		t.Fatalf("no %q in:\n%s", part, config)
	}
	return strings.Replace(config, part, with, 1)
}

// eventually allows far more time than anything needs, so that a busy machine fails no test.
func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	deadline := time.Now().Add(30 * time.Second)
	// Most waits are over at once, so the first pauses are short.
	for pause := 2 * time.Millisecond; !holds(); pause = min(2*pause, 20*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
		time.Sleep(pause)
	}
}

func wantIn(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("want %q in:\n%.3000s", part, text)
		}
	}
}

func (p *proxy) get(path string, headers ...string) rig.Reply {
	p.t.Helper()
	reply, err := rig.Get(p.client, "http://"+p.Site+path, headers...)
	must(p.t, err)
	return reply
}

// where returns the address of the backend that serves a request.
func (p *proxy) where(path string, headers ...string) string {
	p.t.Helper()
	reply := p.get(path, headers...)
	if reply.Status != http.StatusOK {
		p.t.Fatalf("GET %s %.100q: status %d", path, headers, reply.Status)
	}
	return reply.Body
}

func keyName(i int) string { return "user-" + strconv.Itoa(i) }

// placement gives the backend of each key, by the key's number.
type placement []string

func (p *proxy) place(keys int) placement { return p.placeAt("/", keys) }

func (p *proxy) placeAt(path string, keys int, headers ...string) (placed placement) {
	p.t.Helper()
	for i := range keys {
		placed = append(placed, p.where(path, append([]string{"X-Key", keyName(i)}, headers...)...))
	}
	return placed
}

func (p placement) counts() map[string]int {
	counts := map[string]int{}
	for _, backend := range p {
		counts[backend]++
	}
	return counts
}

func (p placement) keyOf(backend string) string { return keyName(slices.Index(p, backend)) }

func wantSame(t *testing.T, before, after placement) {
	t.Helper()
	wantOnlyMoved(t, before, after, "")
}

// wantOnlyMoved checks that the keys of a backend that left or joined have moved, and no others.
func wantOnlyMoved(t *testing.T, before, after placement, backend string) {
	t.Helper()
	for i := range before {
		if moved, its := before[i] != after[i], before[i] == backend || after[i] == backend; moved != its {
			t.Fatalf("%s went from %s to %s; only keys of %q may move, and all of them must", keyName(i), before[i], after[i], backend)
		}
	}
	if backend != "" && slices.Equal(before, after) {
		t.Fatalf("no key moved from or to %s", backend)
	}
}

// ask uses a new connection each time, since a reload replaces the admin server.
func (p *proxy) ask(method, path, contentType, body string) rig.Reply {
	p.t.Helper()
	request, err := http.NewRequest(method, "http://"+p.Admin+path, strings.NewReader(body))
	must(p.t, err)
	request.Close = true
	request.Header.Set("Content-Type", contentType)
	request.Header.Set("Cache-Control", "must-revalidate")
	reply, err := rig.Fetch(rig.NewClient(), request)
	must(p.t, err)
	return reply
}

// steer drains or undrains through the admin API, which is quicker than the command.
func (p *proxy) steer(route, upstream string) rig.Reply {
	p.t.Helper()
	return p.ask(http.MethodPost, "/consistent_ring/"+route, "application/json", fmt.Sprintf(`{"upstream": %q}`, upstream))
}

func (p *proxy) load(contentType, config string) rig.Reply {
	p.t.Helper()
	stopped := strings.Count(p.Output(), "stopped previous server")
	reply := p.ask(http.MethodPost, "/load", contentType, config)
	// The old admin server shares the port for a moment, and drops what it accepts.
	if !strings.Contains(reply.Body, "adapting config") {
		eventually(p.t, "the old admin server has stopped", func() bool { return strings.Count(p.Output(), "stopped previous server") > stopped })
	}
	// So does the site's old server. Only the goroutines show when just the new two are left.
	eventually(p.t, "the site's old server has stopped", func() bool {
		return strings.Count(p.ask(http.MethodGet, "/debug/pprof/goroutine?debug=2", "", "").Body, "net/http.(*Server).Serve(") == 2
	})
	p.client.CloseIdleConnections()
	return reply
}

// reload loads a site even if it is unchanged.
func (p *proxy) reload(site string) {
	p.t.Helper()
	if reply := p.load("text/caddyfile", p.Caddyfile(p.global, site)); reply.Status != http.StatusOK || strings.Contains(reply.Body, `"error"`) {
		p.t.Fatalf("reload: %s", reply.Body)
	}
}

func (p *proxy) file(name, content string) string {
	p.t.Helper()
	must(p.t, os.WriteFile(filepath.Join(p.Dir, name), []byte(content), 0o600))
	return name
}

func (p *proxy) configFile(name, site string) string {
	return p.file(name+".caddyfile", p.Caddyfile(p.global, site))
}

// try runs the caddy binary.
func (p *proxy) try(stdin string, args ...string) (stdout, stderr string, err error) {
	var out, errOut bytes.Buffer
	cmd := p.Command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &out, &errOut
	err = cmd.Run()
	return out.String(), errOut.String(), err
}

// ring runs a "caddy ring" command that must succeed.
func (p *proxy) ring(args ...string) string {
	p.t.Helper()
	stdout, stderr, err := p.try("", append([]string{"ring"}, args...)...)
	if err != nil {
		p.t.Fatalf("caddy ring %q: %v\n%s", args, err, stderr)
	}
	return stdout
}

// refusal runs a "caddy ring" command that must fail with one line.
func (p *proxy) refusal(args ...string) string {
	p.t.Helper()
	stdout, stderr, err := p.try("", append([]string{"ring"}, args...)...)
	if err == nil || stdout != "" || strings.Count(stderr, "\n") != 1 {
		p.t.Errorf("caddy ring %q: want a failure with one line, got %v, %q, %q", args, err, stdout, stderr)
	}
	return stderr
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in %.2000s", err, text)
	}
	return value
}

func (p *proxy) statuses() []report.Status {
	p.t.Helper()
	return decode[admin.Statuses](p.t, p.ask(http.MethodGet, "/consistent_ring/status", "", "").Body).Rings
}

func (p *proxy) status() report.Status { return p.statuses()[0] }

func memberOf(status report.Status, upstream string) (found report.Member) {
	for _, m := range status.Members {
		if m.Upstream == upstream {
			found = m
		}
	}
	return found
}

// entry is a line of Caddy's log.
type entry struct {
	Level, Msg, Ring, Pool, Upstream, Identity, Reason, From, To, Key, Fingerprint, Previous, Event, Error, Cause string

	KeyHash      string `json:"key_hash"`
	Share, Moved float64
	Heirs        map[string]float64
	Suppressed   int
	PinMoved     bool `json:"pin_moved"`
}

const (
	left       = "upstream left ring"
	joined     = "upstream joined ring"
	reassigned = "request reassigned"
)

func (p *proxy) logged(messages ...string) (entries []entry) {
	for line := range strings.Lines(p.Output()) {
		var e entry
		if slices.ContainsFunc(messages, func(m string) bool { return strings.Contains(line, `"msg":"`+m) }) && json.Unmarshal([]byte(line), &e) == nil {
			entries = append(entries, e)
		}
	}
	return entries
}

// awaitWarning waits until a warning is both in the log and in status.
func (p *proxy) awaitWarning(start string, parts ...string) {
	p.t.Helper()
	wantIn(p.t, p.awaitLog(start, "").Msg, parts...)
	wantIn(p.t, strings.Join(p.status().Warnings, "\n"), append(parts, start)...)
}

func (p *proxy) awaitLog(message, reason string) entry {
	p.t.Helper()
	return p.awaitEntry(message, fmt.Sprintf("with reason %q", reason), func(e entry) bool { return e.Reason == reason })
}

// awaitEntry waits for the first entry with a message that fits. how says which do, for the report of a failure.
func (p *proxy) awaitEntry(message, how string, fits func(entry) bool) (found entry) {
	p.t.Helper()
	eventually(p.t, fmt.Sprintf("%q is logged %s", message, how), func() bool {
		return slices.ContainsFunc(p.logged(message), func(e entry) bool {
			found = e
			return fits(e)
		})
	})
	return found
}
