package affinity

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

const hold = 10 * time.Second

// server is a backend, with what Caddy knows of it.
type server struct {
	address string
	member  balance.Member
	backend Backend
	// A server that cuts fails every request. One that closes does so to every connection as well.
	refuses, closes, cuts, sick atomic.Bool
	fails, probes               atomic.Int32
}

func (s *server) String() string { return s.address }
func (s *server) Healthy() bool  { return !s.sick.Load() && s.fails.Load() == 0 }
func (*server) Full() bool       { return false }
func (*server) NumRequests() int { return 0 }
func (s *server) Fails() int     { return int(s.fails.Load()) }

func (s *server) dial(context.Context) (net.Conn, error) {
	if s.probes.Add(1); s.refuses.Load() {
		return nil, errors.New("refused")
	}
	near, far := net.Pipe()
	if s.closes.Load() {
		_ = far.Close()
	}
	return near, nil
}

// site is a proxy with one retry.
type site struct {
	t         *testing.T
	options   Options
	pins      *Pins
	servers   map[string]*server
	pool      *Pool
	upstreams []balance.Upstream
}

func (*site) Local(bool) (pin.Local, int)                   { return pin.Local{}, 0 }
func (*site) Hear(pin.News, int, bool) ([]string, []string) { return nil, nil }
func (s *site) Pools() []*Pool                              { return []*Pool{s.pool} }

func withSite(t *testing.T, o Options, test func(*testing.T, *site)) {
	synctest.Test(t, func(t *testing.T) {
		test(t, newSite(t, o))
		// Probes end by themselves.
		time.Sleep(time.Minute)
	})
}

func newSite(t *testing.T, o Options) *site {
	o.Idle, o.Max, o.Store = 24*time.Hour, 100_000, "memory"
	s := &site{t: t, options: o, servers: map[string]*server{}}
	s.pins = NewPins(s, Config{Options: o, Log: zap.NewNop()})
	s.list("a:1", "b:1", "c:1")
	return s
}

func (s *site) list(addresses ...string) {
	table := placement.Spec{Layout: "native", VNodes: 64, Replicas: 1}.Listed(addresses)
	b := &balance.Balancer{Rule: balance.DefaultRule(), Ring: table.Ring, Backup: table.Backup, Clock: time.Now, Hot: balance.NewHotKeys(len(addresses), false)}
	next := &Pool{Options: &s.options, FailDuration: 30 * time.Second, MaxFails: 1, Pins: s.pins, Table: table, Balancer: b, Browser: NewBrowser(&s.options)}
	var upstreams []balance.Upstream
	for _, address := range addresses {
		if s.servers[address] == nil {
			added := &server{address: address}
			added.member.Streams, added.backend.Member, s.servers[address] = new(balance.Streams), &added.member, added
		}
		found := s.servers[address]
		b.Weights, b.Members = append(b.Weights, 1), append(b.Members, &found.member)
		next.Backends, upstreams = append(next.Backends, &found.backend), append(upstreams, found)
	}
	next.Index(s.pool, s.upstreams, time.Now())
	s.pool, s.upstreams = next, upstreams
}

// pass lets time go by, as the watcher sees it.
func (s *site) pass(d time.Duration) {
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(balance.Round) {
		s.pool.Observe(s.upstreams, time.Now())
	}
}

// open returns the server that has answered, or "", and leaves the request open.
func (s *site) open(key string, cookie *Cookie) (served string, stay *Stay) {
	var tried []string
	for range 2 {
		stay = &Stay{FailedAt: time.Now()}
		r, d := &balance.Request{Key: ring.NewKey(key), Attempt: balance.Attempt{Upstreams: s.upstreams, Tried: tried}}, Decision{}
		for first := true; first || d.Waits(); first = false {
			if !first {
				d.Wait.Block(s.t.Context(), nil)
			}
			if cookie != nil {
				d = stay.DecideByCookie(s.pool, *cookie, r)
			} else {
				d = stay.Decide(s.pool, r)
			}
		}
		var to *server
		switch {
		case d.Departed != nil:
			to = d.Departed.Upstream.(*server)
		case d.Member != ring.None:
			to = s.upstreams[d.Member].(*server)
		default:
			return "", stay
		}
		if !to.refuses.Load() && !to.closes.Load() && !to.cuts.Load() {
			stay.Answered()
			return to.address, stay
		}
		stay.Failed(to.refuses.Load(), func() Dialer { return to.dial })
		stay.End()
		tried = append(tried, to.address)
	}
	return "", stay
}

func (s *site) send(key string) string {
	served, stay := s.open(key, nil)
	stay.End()
	return served
}

// want checks where a key is served, and how long that takes to within a second.
func (s *site) want(key string, home *server, stays bool, wait time.Duration) {
	s.t.Helper()
	start := time.Now()
	served := s.send(key)
	if took := time.Since(start); served == "" || (served == home.address) != stays || took < wait || took > wait+time.Second || wait == 0 && took > 2*closeTime {
		s.t.Errorf("a user of %s was served by %q after %v; want stays %v after %v", home, served, took, stays, wait)
	}
}

// users returns keys that are pinned to one server.
func (s *site) users(n int) (home *server, keys []string) {
	for i := 0; len(keys) < n; i++ {
		if key := fmt.Sprint("user-", i); s.send(key) == "a:1" {
			keys = append(keys, key)
		}
	}
	return s.servers["a:1"], keys
}

func (s *site) pinOf(key string) string {
	known, _ := s.pins.Peek(pin.DigestOf("", key))
	return known.Member.String()
}

// browse is one request of a browser, whose jar it updates.
func (s *site) browse(jar *string) string {
	cookie := s.pool.Browser.Read(http.Header{"Cookie": {*jar}}, time.Now())
	if cookie.ID == "" {
		cookie = Newcomer()
	}
	served, stay := s.open(cookie.ID, &cookie)
	defer stay.End()
	if answer := (http.Header{}); served != "" {
		stay.SetCookie(answer, cookie, false)
		for line := range slices.Values(answer["Set-Cookie"]) {
			*jar, _, _ = strings.Cut(line, ";")
		}
	}
	return served
}
