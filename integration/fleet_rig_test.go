package integration

import (
	"bytes"
	"cmp"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httputil"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

var storeProgram = flag.String("store", "redis-server", "the server that fleets share, such as valkey-server")

const (
	storePassword = "s3cret/word"
	lateStore     = "the pin store has answered later"
	// silentStore is in the error of a call that has run out of time, as any may on a busy machine.
	silentStore = "check that the server runs"
)

// store is a Redis server.
type store struct {
	rig.Redis
	t *testing.T
	// link stands in for its own URL if it is set.
	link string
}

func newStore(t *testing.T) *store {
	return &store{t: t, Redis: rig.Redis{Program: need(t, *storeProgram), Address: rig.FreeAddress(), Dir: t.TempDir(), Password: storePassword, Database: 2}}
}

// start keeps nothing on disk, unless it is given other settings.
func (s *store) start(settings ...string) *store {
	s.t.Helper()
	if settings == nil {
		settings = []string{`save ""`}
	}
	must(s.t, s.Start(settings...))
	s.t.Cleanup(s.Kill)
	return s
}

func (s *store) url() string { return cmp.Or(s.link, s.URL()) }

func (s *store) do(command ...string) string {
	s.t.Helper()
	reply := s.Do(command...)
	must(s.t, reply.Error())
	value, _ := reply.ToAny()
	return fmt.Sprint(value)
}

// cli runs a command of "redis-cli --cluster".
func (s *store) cli(args ...string) {
	s.t.Helper()
	cmd := exec.Command(need(s.t, "redis-cli"), slices.Concat([]string{"--cluster"}, args, []string{"--cluster-yes"})...)
	cmd.Env = append(os.Environ(), "REDISCLI_AUTH="+storePassword)
	if output, err := cmd.CombinedOutput(); err != nil {
		s.t.Fatalf("%v: %s", err, output)
	}
}

func (s *store) keys(pattern string) []string {
	keys, _ := s.Do("KEYS", pattern).AsStrSlice()
	return keys
}

var (
	pinLine = regexp.MustCompile(`(?m)^\s*pin( \w+)?( \{)?$`)
	// bareRing is a policy with no block.
	bareRing = regexp.MustCompile(`(?m)^\s*lb_policy consistent_ring .*[^{\n]$`)
)

// shared gives a site's pins the store in REDIS_URL.
func shared(site string) string {
	if strings.Contains(site, "store redis") {
		return site
	}
	if !pinLine.MatchString(site) {
		site = withOptions(site, "pin 1h")
	}
	return pinLine.ReplaceAllStringFunc(site, func(line string) string {
		if line, open := strings.CutSuffix(line, "{"); open {
			return line + "{\nstore redis {env.REDIS_URL}"
		}
		return line + " {\nstore redis {env.REDIS_URL}\n}"
	})
}

var ringBlock = regexp.MustCompile(`(?m)^\s*lb_policy consistent_ring.* \{$`)

// withOptions adds lines to the block of a site's ring, which need not have one.
func withOptions(site, options string) string {
	return ringBlock.ReplaceAllString(bareRing.ReplaceAllString(site, "$0 {\n}"), "$0\n"+options)
}

type fleet []*proxy

// startFleet starts three Caddys, and returns once they know of each other if the store runs.
func startFleet(s *store, site string) (f fleet) {
	for range 3 {
		f = append(f, s.caddy(site))
	}
	if s.Process != nil {
		f.await("the Caddys know each other", func(status report.Status) bool { return len(status.Pins.Store.Peers) == 2 })
	}
	return f
}

func (s *store) caddy(site string) *proxy {
	p := newProxy(s.t)
	p.Program, p.Env = *builtCaddy, append(p.Env, "REDIS_URL="+s.url())
	s.t.Cleanup(func() {
		if p.Process != nil && strings.Contains(p.Output(), "s3cret") {
			s.t.Error("the password is in the log")
		}
	})
	return p.start(shared(site))
}

func (f fleet) await(what string, holds func(report.Status) bool) {
	f[0].t.Helper()
	for _, p := range f {
		eventually(p.t, what, func() bool { return holds(p.status()) })
	}
}

// awaitStoreFault waits until the store is logged as away, and status names the fault.
// The log has only the first error, which on a busy machine may be a timeout.
func (p *proxy) awaitStoreFault(fault string) {
	p.t.Helper()
	if logged := p.awaitLog("pin store is away", "").Error; !strings.Contains(logged, silentStore) {
		wantIn(p.t, logged, fault)
	}
	eventually(p.t, "the store fails with "+fault, func() bool { return strings.Contains(p.status().Pins.Store.Error, fault) })
}

// agreed places keys through every Caddy.
func (f fleet) agreed(keys int) placement {
	f[0].t.Helper()
	placed := f[0].place(keys)
	for _, p := range f[1:] {
		wantSame(p.t, placed, p.place(keys))
	}
	return placed
}

// front sends each request to a random Caddy.
type front struct {
	rig.Server
	caddys    atomic.Pointer[fleet]
	transport http.Transport
}

func startFront(t *testing.T, caddys fleet) *front {
	f := &front{transport: http.Transport{DisableKeepAlives: true, DisableCompression: true}}
	f.use(caddys)
	f.Address, f.Handler = rig.FreeAddress(), &httputil.ReverseProxy{
		Rewrite: func(*httputil.ProxyRequest) {}, Transport: f, FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
	}
	must(t, f.Start())
	t.Cleanup(f.Kill)
	return f
}

// RoundTrip sends a request again if its connection breaks before any answer. Caddy resets
// connections that wait on its old listener at a reload, whatever the policy.
func (f *front) RoundTrip(r *http.Request) (response *http.Response, err error) {
	var body []byte
	if r.Body != nil {
		if body, err = io.ReadAll(r.Body); err != nil {
			return nil, err
		}
	}
	for range 3 {
		caddys, try := *f.caddys.Load(), r.Clone(r.Context())
		if try.URL.Scheme, try.URL.Host = "http", caddys[rand.IntN(len(caddys))].Site; r.Body != nil {
			try.Body = io.NopCloser(bytes.NewReader(body))
		}
		if response, err = f.transport.RoundTrip(try); err == nil {
			break
		}
	}
	return response, err
}

func (f *front) use(caddys fleet) { f.caddys.Store(new(slices.Clone(caddys))) }
