package integration

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const (
	// trialTimeout ends a trial that would wait for ever. No trial that passes comes near it.
	trialTimeout = 30 * time.Second
	// parallelTrials bounds the open connections.
	parallelTrials = 16
)

// comparedPlaceholders are read from the access log, once the proxy has returned.
var comparedPlaceholders = []string{
	"rp.retries", "rp.status_code", "rp.status_text", "rp.header." + fromBackend, "rp.is_transport_error",
	"rp.upstream.hostport", "rp.upstream.requests", "rp.upstream.max_requests", "rp.upstream.fails",
	"rp.upstream.latency", "rp.upstream.duration", "rp.duration",
}

// trial is one scenario, over one protocol, through one policy.
type trial struct {
	scenario  scenario
	protocol  clientProtocol
	contender contenders

	// host names the trial's site, and front is the Caddy that has it.
	host     string
	front    *trialFront
	backends []*scriptedBackend
	spare    *scriptedBackend
	cookies  []*http.Cookie

	// ctx ends at the trial's timeout.
	ctx context.Context
	// Client and backend take turns by these, so that no scenario depends on timing.
	clientsTurn, backendsTurn chan struct{}
	// running counts the requests that the backends are answering.
	running sync.WaitGroup

	mu    sync.Mutex
	facts facts
	// reached has the backends in the order in which they first got a request, and runs has one entry for each arrival.
	reached, runs []string
}

func newTrial(s scenario, protocol clientProtocol, who contenders) *trial {
	return &trial{
		scenario:     s,
		protocol:     protocol,
		contender:    who,
		clientsTurn:  make(chan struct{}, 1),
		backendsTurn: make(chan struct{}, 1),
		facts:        facts{},
	}
}

// runTrials runs all trials through one Caddy, and fills in their facts.
func runTrials(t *testing.T, trials []*trial) {
	front := newTrialFront(t)
	for i, tr := range trials {
		tr.host = fmt.Sprintf("trial%d.test", i)
		tr.front = front
		tr.startBackends(t)
	}
	front.start(trials)

	var clients sync.WaitGroup
	slots := make(chan struct{}, parallelTrials)
	for _, tr := range trials {
		slots <- struct{}{}
		clients.Go(func() {
			tr.run()
			<-slots
		})
	}
	clients.Wait()

	entries := front.awaitAccessLog(len(trials))
	upstreams := front.upstreams()
	for _, tr := range trials {
		tr.running.Wait()
		tr.noteLogEntry(entries[tr.host])
		tr.noteUpstreams(upstreams)
	}
}

func (tr *trial) run() {
	var cancel context.CancelFunc
	tr.ctx, cancel = context.WithTimeout(context.Background(), trialTimeout)
	tr.front.t.Cleanup(cancel)

	if tr.contender == returningUser || tr.scenario.stopped == ownBackend || tr.scenario.deadApp {
		tr.visitFirst()
	}
	if tr.scenario.deadApp {
		tr.killOwnApp()
	}
	tr.stopBackends()
	tr.scenario.client(tr)
	if tr.ctx.Err() != nil {
		tr.note("stalled", "the client timed out")
	}
}

// note records a fact. The trial's host is left out of it, since no two trials have the same.
func (tr *trial) note(name, value string) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.facts[name] = strings.ReplaceAll(value, tr.host, "HOST")
}

// passTurn lets the other side go on.
func (tr *trial) passTurn(turn chan<- struct{}) {
	select {
	case turn <- struct{}{}:
	default:
	}
}

// await waits for a turn or another event, and records if it never comes.
func (tr *trial) await(event <-chan struct{}, what string) {
	select {
	case <-event:
	case <-time.After(trialTimeout):
		tr.note("stalled", "waiting until "+what)
	}
}

// letterOf names a backend by the order in which the trial has reached it: "a", "b" or "c".
// Policies place a key differently, so addresses cannot be compared. The caller holds tr.mu.
func (tr *trial) letterOf(address string) string {
	if tr.spare != nil && address == tr.spare.address {
		return "spare"
	}
	if i := slices.Index(tr.reached, address); i >= 0 {
		return string(rune('a' + i))
	}
	return "unreached"
}

// siteBlock returns the trial's part of the Caddyfile.
func (tr *trial) siteBlock() string {
	var site strings.Builder
	port := portOfAddress(tr.front.addressFor(tr.protocol))
	fmt.Fprintf(&site, "%s://%s:%s {\nlog\n", tr.protocol.scheme(), tr.host, port)
	for _, name := range comparedPlaceholders {
		fmt.Fprintf(&site, "log_append %s {%[1]s}\n", name)
	}
	site.WriteString("reverse_proxy")
	for _, b := range tr.backends {
		site.WriteString(" " + b.address)
	}
	// Caddy counts passive failures only with fail_duration. So many are allowed that they change no routing.
	fmt.Fprintf(&site, " {\nlb_policy %s\nfail_duration 1h\nmax_fails 100\n", tr.policy())
	fmt.Fprintf(&site, "%s\n%s\n}\n%s\n}\n", tr.scenario.backend.transport(), tr.scenario.proxy, tr.scenario.site)
	if tr.spare != nil {
		return strings.ReplaceAll(site.String(), "SPARE", tr.spare.address)
	}
	return site.String()
}

func (tr *trial) ringName() string { return strings.TrimSuffix(tr.host, ".test") }

func (tr *trial) policy() string {
	name := "name " + tr.ringName()
	switch tr.contender {
	case headerRing:
		return "consistent_ring header X-Key {\n" + name + "\n}"
	case newcomer, returningUser:
		return "consistent_ring browser {\n" + name + "\npin {\nhold 2s\nstore memory\n}\n}"
	case promptRing:
		return "consistent_ring prompt {\n" + name + "\n}"
	}
	return "header X-Key"
}

func portOfAddress(address string) string { return strings.TrimPrefix(address, "127.0.0.1:") }

// accessEntry is a line of the access log, with its values still in JSON.
type accessEntry map[string]json.RawMessage

func (tr *trial) noteLogEntry(e accessEntry) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.facts["runs"] = strings.Join(tr.runs, " ")
	tr.facts["logged status"] = string(e["status"])
	for _, name := range comparedPlaceholders {
		value := strings.Trim(string(e[name]), `"`)
		switch {
		case value == "" || value == "null":
			continue
		case name == "rp.upstream.hostport":
			value = tr.letterOf(value)
		case strings.HasSuffix(name, "latency") || strings.HasSuffix(name, "duration"):
			value = "set"
		}
		tr.facts["{"+name+"}"] = value
	}
}

// upstreamState is what Caddy's admin API says of an upstream.
type upstreamState struct {
	Address  string
	Requests int `json:"num_requests"`
	Fails    int
}

// noteUpstreams records a backend's letter once for each of its passive failures.
func (tr *trial) noteUpstreams(upstreams map[string]upstreamState) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	var failures []string
	var inFlight int
	for _, b := range tr.backends {
		state, listed := upstreams[b.address]
		if !listed {
			tr.front.t.Fatalf("Caddy does not list the upstream %s", b.address)
		}
		failures = append(failures, slices.Repeat([]string{tr.letterOf(b.address)}, state.Fails)...)
		inFlight += state.Requests
	}
	slices.Sort(failures)
	tr.facts["passive failures"] = strings.Join(failures, " ")
	tr.facts["still in flight"] = strconv.Itoa(inFlight)
}

// trialFront is the Caddy that has the sites of all trials. It serves HTTP/3 at a second address.
type trialFront struct {
	*proxy
	secure           string
	certificate, key string
	roots            *x509.CertPool
}

func newTrialFront(t *testing.T) *trialFront {
	f := &trialFront{proxy: newProxy(t), secure: rig.FreeAddress(), roots: x509.NewCertPool()}
	// When a stream of HTTP/2 ends early, Caddy closes and measures its body while another goroutine reads that.
	f.meetsCaddysRaces = true
	f.certificate, f.key = writeCertificate(t)
	pem, err := os.ReadFile(f.certificate)
	must(t, err)
	f.roots.AppendCertsFromPEM(pem)
	// Go's server takes WebSockets over HTTP/2 only with this setting.
	f.Env = append(f.Env, "GODEBUG=http2xconnect=1")
	return f
}

func (f *trialFront) addressFor(protocol clientProtocol) string {
	if protocol == overHTTP3 {
		return f.secure
	}
	return f.Site
}

func (f *trialFront) start(trials []*trial) {
	var config strings.Builder
	config.WriteString(f.Caddyfile(fmt.Sprintf("servers %s {\nprotocols h1 h3\n}", f.secure), "respond 421"))
	fmt.Fprintf(&config, "https://:%s {\ntls %s %s\nrespond 421\n}\n", portOfAddress(f.secure), f.certificate, f.key)
	for _, tr := range trials {
		config.WriteString(tr.siteBlock())
	}
	must(f.t, f.Start(config.String()))
}

// awaitAccessLog returns the entry of each trial's request by its host. Caddy writes it when the request has ended.
func (f *trialFront) awaitAccessLog(trials int) map[string]accessEntry {
	entries := map[string]accessEntry{}
	eventually(f.t, "the request of every trial has ended in Caddy", func() bool {
		for line := range strings.Lines(f.Output()) {
			isAccess := strings.Contains(line, `"logger":"http.log.access`) && strings.HasSuffix(line, "\n")
			if !isAccess || strings.Contains(line, firstVisit) {
				continue
			}
			e := decode[accessEntry](f.t, line)
			entries[decode[struct{ Host string }](f.t, string(e["request"])).Host] = e
		}
		return len(entries) == trials
	})
	return entries
}

func (f *trialFront) upstreams() map[string]upstreamState {
	byAddress := map[string]upstreamState{}
	for _, u := range decode[[]upstreamState](f.t, f.ask(http.MethodGet, "/reverse_proxy/upstreams", "", "").Body) {
		byAddress[u.Address] = u
	}
	return byAddress
}

// headerText lists a header in a fixed order.
func headerText(header http.Header) string {
	var lines []string
	for _, field := range slices.Sorted(maps.Keys(header)) {
		lines = append(lines, field+": "+strings.Join(header[field], " | "))
	}
	return strings.Join(lines, "; ")
}
