package integration

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// The rules for failures are tested in virtual time, in the root package. These cases depend on real connections.

func oneLine(policy string, upstreams []string, extra string) string {
	return fmt.Sprintf("reverse_proxy %s {\nlb_policy consistent_ring %s\n%s\n}\n", strings.Join(upstreams, " "), policy, extra)
}

// browserAt returns the cookies of a new user of a backend.
func (p *proxy) browserAt(backend string) (cookies string) {
	p.t.Helper()
	eventually(p.t, "a user is on "+backend, func() bool {
		reply := p.get("/", "X-Answer", "Set-Cookie: sid="+rand.Text())
		cookies = ""
		for _, line := range reply.Header["Set-Cookie"] {
			pair, _, _ := strings.Cut(line, ";")
			cookies += pair + "; "
		}
		return reply.Body == backend
	})
	return cookies
}

func (p *proxy) awaitWaiting(backend string, requests int) {
	p.t.Helper()
	eventually(p.t, fmt.Sprint(requests, " requests wait"), func() bool { return memberOf(p.status(), backend).Waiting == requests })
}

// raw sends a text on a connection of its own.
func (p *proxy) raw(format string, args ...any) net.Conn {
	conn, err := net.Dial("tcp", p.Site)
	must(p.t, err)
	p.t.Cleanup(func() { _ = conn.Close() })
	_, err = fmt.Fprintf(conn, format, args...)
	must(p.t, err)
	return conn
}

func TestASocketThatARingKeepsGetsItsCloseFrameAtExit(t *testing.T) {
	t.Parallel()
	p := startProxy(t, oneLine("browser", startPool(t, 2).addresses, ""))
	socket := p.socket("")
	// Caddy notes a socket only after it has sent the 101.
	p.served("X-Key", "any")
	p.Stop()
	const closeFrame = 0x88
	if rest := socket.AwaitClose(); len(rest) == 0 || rest[0] != closeFrame {
		t.Errorf("the socket got %q", rest)
	}
}

func TestOneLineKeepsSessionsAndSocketsThroughARestartAndAReload(t *testing.T) {
	t.Parallel()
	for _, policy := range []string{"browser", "cookie sid {\npin\n}"} {
		t.Run(policy, func(t *testing.T) {
			t.Parallel()
			backends := startPool(t, 3)
			a := backends.addresses
			site := oneLine(policy, a, "transport http {\nread_timeout 60s\n}")
			p := startProxy(t, site)
			var users []string
			for _, address := range a {
				users = append(users, p.browserAt(address))
				p.socket("", "Cookie: "+users[len(users)-1])
			}

			backends.backends[0].Kill()
			served := make(chan string, 2)
			go func() { served <- p.served("Cookie", users[0]) }()
			// A POST that Caddy sends in the instant of the kill, on a kept connection, may have arrived and so fails.
			p.awaitWaiting(a[0], 1)
			go func() { served <- p.send("/", strings.NewReader("an order"), "Cookie", users[0]).Body }()
			p.awaitWaiting(a[0], 2)
			p.reload(site)
			must(t, backends.backends[0].Start())
			if get, post := <-served, <-served; get != a[0] || post != a[0] {
				t.Errorf("the user of %s got %s and %s", a[0], get, post)
			}
			p.reload(site)
			if status := p.status(); status.Members[1].Streams != 1 || status.Members[2].Streams != 1 || status.Members[0].State != "up" {
				t.Errorf("%+v", status.Members)
			}

			p.reload(oneLine(policy, a[:2], ""))
			p.reload(site)
			eventually(t, "the socket of the backend that was removed is closed", func() bool { return p.status().Members[2].Streams == 0 })
			if streams := p.status().Members[1].Streams; streams != 1 {
				t.Errorf("%d sockets are left", streams)
			}
		})
	}
}

func TestOneLineFailsOverAndLogsItOnce(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	p := startProxy(t, oneLine("", backends.addresses, ""))
	place := func() (placed placement) {
		for i := range 30 {
			placed = append(placed, p.post(fmt.Sprint("/post/", i), "{}").Body, p.where(fmt.Sprint("/get/", i)))
		}
		return placed
	}
	before := place()
	backends.backends[0].Kill()
	for i := range 30 {
		p.where(fmt.Sprint("/get/", i))
	}
	wantOnlyMoved(t, before, place(), backends.addresses[0])
	p.awaitLog(left, "unhealthy")
	must(t, backends.backends[0].Start())
	p.awaitLog(joined, "recovered")
	if wantSame(t, before, place()); len(p.logged(left)) != 1 {
		t.Errorf("%+v", p.logged(left))
	}
}

func TestABodyThatTheClientBreaksCountsAgainstNoBackend(t *testing.T) {
	t.Parallel()
	a := startPool(t, 2).addresses
	p := startProxy(t, "request_body {\nmax_size 1kB\n}\n"+oneLine("browser", a, ""))
	for range 5 {
		user := p.browserAt(a[0])
		for _, rest := range []string{"Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\nno size\r\n", "Content-Length: 5000\r\n\r\n" + strings.Repeat("x", 5000)} {
			line, err := bufio.NewReader(p.raw("POST / HTTP/1.1\r\nHost: a\r\nCookie: %s\r\n%s", user, rest)).ReadString('\n')
			if must(t, err); strings.Contains(line, "200") {
				t.Fatal(line)
			}
		}
	}
	if m := p.status().Members[0]; m.Errors.Total() > 0 || m.State != "up" {
		t.Errorf("%+v", m)
	}
}

func TestARequestThatFinishesDuringAShutdownDoesNotEndTheOutage(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 2)
	a, app := backends.addresses, backends.backends[0]
	p := startProxy(t, oneLine("browser", a, ""))
	user := p.browserAt(a[0])
	served := make(chan string, 2)
	go func() {
		reply, _ := rig.Get(p.client, "http://"+p.Site+"/hold", "Cookie", user)
		served <- reply.Body
	}()
	eventually(t, "a request is running", func() bool { return backends.held() == 1 })
	app.Shutdown()
	go func() { served <- p.served("Cookie", user) }()
	p.awaitWaiting(a[0], 1)
	backends.release()
	if old := <-served; old != a[0] || memberOf(p.status(), a[0]).State != "unhealthy" {
		t.Errorf("the running request got %q, with %+v", old, p.status().Members)
	}
	must(t, app.Start())
	if waited := <-served; waited != a[0] {
		t.Errorf("the waiting request got %q", waited)
	}
}

func TestAPostThatWaitsIsDroppedWithItsClientAndStallsNobody(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 2)
	a := backends.addresses
	p := startProxy(t, oneLine("browser {\npin {\nhold 1m\n}\n}", a, ""))
	user, other := p.browserAt(a[0]), p.browserAt(a[1])
	backends.backends[0].Kill()

	impatient := []net.Conn{p.raw("GET / HTTP/1.1\r\nHost: a\r\nCookie: %s\r\n\r\n", user)}
	p.awaitWaiting(a[0], 1)
	for _, size := range []int{10, 300_000} {
		impatient = append(impatient, p.raw("POST / HTTP/1.1\r\nHost: a\r\nCookie: %s\r\nContent-Length: %d\r\n\r\n%s", user, size, strings.Repeat("x", size)))
	}
	p.awaitWaiting(a[0], 3)
	for _, conn := range impatient {
		must(t, conn.Close())
	}
	p.awaitWaiting(a[0], 0)

	p.client = &http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{Protocols: onlyHTTP2()}}
	p.where("/", "Cookie", other)
	upload, done := strings.Repeat("x", 3<<20), make(chan rig.Reply)
	go func() { done <- p.send("/", strings.NewReader(upload), "Cookie", user) }()
	p.awaitWaiting(a[0], 1)
	wantWhole(t, p.send("/", strings.NewReader(upload), "Cookie", other), upload)

	before := memberOf(p.status(), a[0])
	must(t, backends.backends[0].Start())
	wantWhole(t, <-done, upload)
	if after := memberOf(p.status(), a[0]); after.Requests-after.Errors.Total() != before.Requests-before.Errors.Total()+1 {
		t.Errorf("%+v became %+v", before, after)
	}
}

// With probes, the backend would be erring only for the second until they have their verdict.
func TestWithoutProbesUsersLeaveADeadAppBehindNginx(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 2)
	front := startPeer(t, rig.Nginx, "upstream app { server "+backends.addresses[0]+"; }")
	p := startProxy(t, oneLine("browser {\nprobe off\npin {\nhold 300ms\n}\n}", []string{front, backends.addresses[1]}, ""))
	user := p.browserAt(backends.addresses[0])
	backends.backends[0].Kill()
	for range 40 {
		p.where("/")
	}
	p.awaitWarning("requests of many users end in errors on " + front)
	wantIn(t, p.ring("status"), "erring", " erred of ")
	wantIn(t, p.metrics(), fmt.Sprintf(`member_state{ring="sessions",state="erring",upstream=%q} 1`, front), fmt.Sprintf(`member_errors_total{kind="erred",ring="sessions",upstream=%q}`, front))
	eventually(t, "the user has moved", func() bool { return p.served("Cookie", user) == backends.addresses[1] })
	if e := p.awaitLog(reassigned, "unhealthy"); e.From != front {
		t.Errorf("%+v", e)
	}
}
