package consistentring_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/miekg/dns"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

// docker is a world whose apps are containers: they have IP addresses, and the machine's resolver lists those that run.
type docker struct {
	*world

	mu       sync.Mutex
	services map[string][]*app
	state    resolverState
	queries  map[string]int
}

type resolverState uint8

const (
	answering resolverState = iota
	// misbehaving answers each question with a server failure, and mute answers none.
	misbehaving
	mute
)

// addressesInDocker is how many its network has.
const addressesInDocker = 12

// prepareGlobals has Go's resolver and Caddy's dynamic upstreams start what they keep for the whole process, which no bubble may own.
var prepareGlobals = sync.OnceFunc(func() {
	offline := &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) { return nil, errRefused }}
	_, _ = offline.LookupIP(context.Background(), "ip4", "app.test.")
})

// inDocker runs a test with no containers and no proxy yet. The test fails if its requests leave anything behind.
func inDocker(t *testing.T, test func(*testing.T, *docker)) {
	t.Setenv("XDG_DATA_HOME", t.TempDir())
	dataDir := caddy.AppDataDir()
	prepareGlobals()
	startDynamicHosts(t)
	machines := net.DefaultResolver
	defer func() { net.DefaultResolver = machines }()
	bubble.Test(t, func(t *testing.T) {
		d := &docker{world: newWorld(t, 0), services: map[string][]*app{}, queries: map[string]int{}}
		network := worlds.Add(1)
		for i := range addressesInDocker {
			a := &app{address: fmt.Sprintf("10.%d.%d.%d:8080", 128+network/256%128, network%256, 2+i)}
			a.set(refusing)
			apps.Store(a.address, a)
			d.apps = append(d.apps, a)
		}
		net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: d.dialResolver}
		defer func() {
			d.stop()
			time.Sleep(2 * time.Hour)
			_ = os.RemoveAll(dataDir)
		}()
		test(t, d)
		d.setResolver(answering)
		d.checkNothingIsLeft()
	})
}

func startDynamicHosts(t *testing.T) {
	w := newWorld(t, 1)
	answerWith(w.apps[0])
	w.config = "reverse_proxy {\ndynamic roster\nlb_policy first\n}"
	w.reload()
	defer w.stop()
	w.visit()
}

func (d *docker) dialResolver(context.Context, string, string) (net.Conn, error) {
	near, far := net.Pipe()
	go func() {
		defer func() { _ = far.Close() }()
		conn := &dns.Conn{Conn: far}
		for {
			query, err := conn.ReadMsg()
			if err != nil {
				return
			}
			if reply := d.answer(query); reply != nil && conn.WriteMsg(reply) != nil {
				return
			}
		}
	}()
	return near, nil
}

func (d *docker) answer(query *dns.Msg) *dns.Msg {
	d.mu.Lock()
	defer d.mu.Unlock()
	question, reply := query.Question[0], new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	service := strings.TrimSuffix(question.Name, ".test.")
	d.queries[service]++
	switch {
	case d.state == mute:
		return nil
	case d.state == misbehaving:
		reply.Rcode = dns.RcodeServerFailure
	case len(d.services[service]) == 0:
		reply.Rcode = dns.RcodeNameError
	default:
		for _, a := range d.services[service] {
			header := dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: netip.MustParseAddrPort(a.address).Addr().AsSlice()})
		}
	}
	return reply
}

func (d *docker) setResolver(state resolverState) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.state = state
}

func (d *docker) queriesFor(service string) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.queries[service]
}

// list puts containers into DNS.
func (d *docker) list(service string, containers ...*app) {
	// In virtual time, a look-up from just before would otherwise pass for a later one.
	defer time.Sleep(time.Microsecond)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.services[service] = append(d.services[service], containers...)
}

func (d *docker) unlist(containers ...*app) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for service, listed := range d.services {
		d.services[service] = slices.DeleteFunc(listed, func(a *app) bool { return slices.Contains(containers, a) })
	}
}

// up starts containers, which are in DNS at once and listen after their boot time.
func (d *docker) up(service string, boot time.Duration, containers ...*app) {
	d.list(service, containers...)
	for _, a := range containers {
		if boot == 0 {
			a.set(none)
		} else {
			a.suffer(refusing, boot)
		}
	}
}

func (d *docker) down(containers ...*app) {
	d.unlist(containers...)
	for _, a := range containers {
		a.set(refusing)
	}
}

// sourceFor returns the dynamic source of a service. Its refresh is Caddy's default of a minute.
func sourceFor(service string) string { return "a " + service + ".test. 8080 {\nversions ipv4\n}\n" }

// serve loads a proxy for the service "app".
func (d *docker) serve(lines string) {
	d.config = "reverse_proxy {\ndynamic " + sourceFor("app") + lines + "\n}"
	d.reload()
}

// serveVersions loads a proxy for the services blue and green.
func (d *docker) serveVersions(source, options string) {
	d.config = "reverse_proxy {\ndynamic multi {\n" + sourceFor("blue") + sourceFor("green") + "}\n" +
		"lb_policy consistent_ring " + source + " {\nversion blue blue.test:8080\nversion green 0% green.test:8080\n" + options + "\n}\n}"
	d.reload()
}

// arrive has new users come at once. It returns those who were served, and the longest that any has waited.
func (d *docker) arrive(n int) (served []*user, longest time.Duration) {
	var mu sync.Mutex
	var all sync.WaitGroup
	for range n {
		all.Go(func() {
			u, began := newUser(), time.Now()
			got := d.send(u, post, "/")
			mu.Lock()
			defer mu.Unlock()
			longest = max(longest, time.Since(began))
			if u.home = got.app; got.status == http.StatusOK {
				served = append(served, u)
			}
		})
	}
	all.Wait()
	return served, longest
}

// wantNewUsersOn checks that some new users are all served by certain containers, and returns them once they count.
func (d *docker) wantNewUsersOn(n int, containers ...*app) []*user {
	d.t.Helper()
	users, _ := d.arrive(n)
	if served := len(usersOn(users, containers...)); served != n {
		d.t.Fatalf("%d of %d new users were served, and %d by the right containers", len(users), n, served)
	}
	d.browse(users, get, 0).want(d.t, 0, 0)
	return users
}

func usersOn(users []*user, containers ...*app) []*user {
	return slices.DeleteFunc(slices.Clone(users), func(u *user) bool { return !slices.Contains(containers, u.home) })
}

// switchTo asks until the version is ready, as the command does.
func (w *world) switchTo(o cluster.Order) report.Drain {
	w.t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(250 * time.Millisecond) {
		drain, err := cluster.Process.Switch(o)
		if err == nil {
			return drain
		}
		if !errors.Is(err, cluster.ErrNotReady) || time.Now().After(deadline) {
			w.t.Fatal(err)
		}
	}
}

func (w *world) undrain(names ...string) {
	w.t.Helper()
	if _, err := cluster.Process.Undrain(cluster.Order{Names: names}); err != nil {
		w.t.Fatal(err)
	}
}

func wantWaitUnder(t *testing.T, waited, limit time.Duration) {
	t.Helper()
	if waited >= limit {
		t.Errorf("a request took %v, want under %v", waited, limit)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got the error %v, want one with %q", err, part)
		}
	}
}
