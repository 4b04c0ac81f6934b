package integration

import (
	"bytes"
	"errors"
	"flag"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/gomodule/redigo/redis"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

var storeProgram = flag.String("store", "redis-server", "the server that fleets share, such as valkey-server")

const (
	storePassword = "s3cret/word"
	lateStore     = "the pin store has answered later"
)

// store is a Redis server that keeps nothing on disk.
type store struct {
	*rig.Process
	t       *testing.T
	address string
}

func newStore(t *testing.T) *store {
	need(t, *storeProgram)
	return &store{t: t, address: rig.FreeAddress()}
}

func (s *store) start() *store {
	s.t.Helper()
	_, port, _ := net.SplitHostPort(s.address)
	cmd := exec.Command(need(s.t, *storeProgram), "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", s.t.TempDir(), "--requirepass", storePassword)
	process, err := rig.Run(cmd, s.address)
	must(s.t, err)
	s.Process = process
	s.t.Cleanup(process.Kill)
	return s
}

func (s *store) url() string {
	return "redis://:" + url.QueryEscape(storePassword) + "@" + s.address + "/2"
}

func (s *store) do(command string, args ...any) any {
	s.t.Helper()
	conn, err := redis.DialURL(s.url())
	must(s.t, err)
	reply, err := conn.Do(command, args...)
	must(s.t, errors.Join(err, conn.Close()))
	return reply
}

func (s *store) keys(pattern string) []string {
	keys, _ := redis.Strings(s.do("KEYS", pattern), nil)
	return keys
}

var pinLine = regexp.MustCompile(`(?m)^\s*pin \w+$`)

// shared gives a site's pins the store in REDIS_URL.
func shared(site string) string {
	return pinLine.ReplaceAllString(site, "$0 {\nstore redis {env.REDIS_URL}\n}")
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
	p.Program, p.Env = *builtCaddy, []string{"REDIS_URL=" + s.url()}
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
