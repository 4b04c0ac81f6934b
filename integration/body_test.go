package integration

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// send posts a body, chunked unless it is a strings.Reader. It is safe on any goroutine.
func (p *proxy) send(path string, body io.Reader, headers ...string) rig.Reply {
	request, _ := http.NewRequest(http.MethodPost, "http://"+p.Site+path, body)
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	reply, err := rig.Fetch(p.client, request)
	if err != nil || reply.Status != http.StatusOK {
		p.t.Errorf("POST %s: status %d, %v", path, reply.Status, err)
	}
	return reply
}

func (p *proxy) post(path, body string) rig.Reply {
	return p.send(path, strings.NewReader(body), "Content-Type", "application/json")
}

func wantWhole(t *testing.T, reply rig.Reply, body string) {
	t.Helper()
	if reply.Header.Get("Seen-Body") != fmt.Sprintf("%x", sha256.Sum256([]byte(body))) {
		t.Errorf("the backend did not get %.60q whole", body)
	}
}

func TestTheBackendGetsTheBodyWholeHoweverItComes(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ source, around, extra string }{
		"json":             {"json user", "", ""},
		"buffered":         {"json user", "", "request_buffers 1MB"},
		"partly buffered":  {"json user", "", "request_buffers 1kB"},
		"body placeholder": {"{http.request.body}", "", ""},
		"through map":      {"{user}", "map {http.request.body} {user} {\n`~\"user\": \"([^\"]+)\"` ${1}\n}\n", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			backends := startPool(t, 3)
			// A third of the keys need a retry.
			backends.backends[0].Kill()
			p := startProxy(t, c.around+strings.Replace(ringOf(backends.addresses, "", "lb_retries 1\n"+c.extra), "header X-Key", c.source, 1))
			for _, protocols := range []*http.Protocols{nil, onlyHTTP2()} {
				p.client.Transport = &http.Transport{Protocols: protocols, ExpectContinueTimeout: time.Minute}
				for i := range 24 {
					key, padding := keyName(i), strings.Repeat("x", 70_000)
					body := fmt.Sprintf(`{"a": %q, "user": %q, "z": %[1]q}`, padding, key)
					if name == "body placeholder" {
						key = body
					}
					var reader io.Reader = strings.NewReader(body)
					if i%2 == 0 {
						reader = io.MultiReader(reader)
					}
					reply := p.send("/", reader, "Expect", when(i%4 < 2, "100-continue"))
					if wantWhole(t, reply, body); reply.Body != expected(t, backends.addresses[1:], key)[0] {
						t.Fatalf("request %d went to %s", i, reply.Body)
					}
				}
				wantWhole(t, p.post("/", `{"user": "cut`), `{"user": "cut`)
				p.client.CloseIdleConnections()
			}
			if p.status().Requests.Outcomes["retry"] == 0 {
				t.Error("no request was retried")
			}
		})
	}
}

func TestSlowClientsAndStreamsHoldUpNobody(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 2)
	p := startProxy(t, strings.Replace(ringOf(backends.addresses, "", ""), "header X-Key", "conversation", 1))
	begin := func(contentType, start string) net.Conn {
		conn, err := net.Dial("tcp", p.Site)
		must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		_, err = fmt.Fprintf(conn, "POST /hold HTTP/1.1\r\nHost: a\r\nContent-Type: %s\r\nTransfer-Encoding: chunked\r\n\r\n%s", contentType, start)
		must(t, err)
		return conn
	}
	slow := begin("application/json", "6\r\n{\"a\":\"\r\n")
	begin("application/grpc", "")
	begin("application/octet-stream", "")
	eventually(t, "the streams have reached a backend", func() bool { return backends.held() == 2 })
	p.post("/", `{"prompt": "Hi"}`)
	if requests := p.status().Requests; requests.Total != 3 || requests.Keyless != 2 {
		t.Errorf("%+v", requests)
	}
	must(t, slow.Close())
	eventually(t, "the vanished client's request has ended", func() bool { return p.status().Requests.Total == 4 })
	backends.release()
}

func TestTwoHundredLargeBodiesAtOnce(t *testing.T) {
	const clients = 200
	size := 8 << 20
	if raceDetector {
		size = 1 << 20
	}
	p := newProxy(t)
	p.Env = []string{"GOMEMLIMIT=256MiB"}
	p.start(strings.Replace(ringOf(startPool(t, 3).addresses, "", ""), "header X-Key", "json user", 1))
	start, end := `{"a": "`+strings.Repeat("x", size-100), `", "user": "ann"}`
	sum := fmt.Sprintf("%x", sha256.Sum256([]byte(start+end)))
	// No body ends before all are under way.
	var underWay sync.WaitGroup
	underWay.Add(clients)
	atOnce(clients, func(int) {
		barrier := readerFunc(func([]byte) (int, error) {
			underWay.Done()
			underWay.Wait()
			return 0, io.EOF
		})
		if p.send("/", io.MultiReader(strings.NewReader(start), barrier, strings.NewReader(end))).Header.Get("Seen-Body") != sum {
			t.Error("a body did not arrive whole")
		}
	})
	requests := p.status().Requests
	if requests.UnreadBodies == 0 || requests.UnreadBodies != requests.Keyless || p.post("/", start+end).Body == "" || p.status().Requests.Keyless != requests.Keyless {
		t.Errorf("%+v, and then %+v", requests, p.status().Requests)
	}
	p.awaitWarning("request bodies go unread", "max_body")
	// Sys only grows, so it covers the peak.
	peak := p.profiled("heap?debug=1", `# Sys = (\d+)`) >> 20
	if t.Logf("%d of %d went keyless, in %d MiB", requests.Keyless, clients, peak); peak > 320 {
		t.Error("want little more than the cap of 256 MiB")
	}
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(b []byte) (int, error) { return f(b) }

func TestOddCookiesAndParametersAreKeys(t *testing.T) {
	t.Parallel()
	a := startPool(t, 5).addresses
	p := startProxy(t, strings.Replace(ringOf(a, "key {host}:{cookie.sid}", ""), "header X-Key", "query doc", 1))
	for i := range 10 {
		doc, sid := fmt.Sprint("page;", i), fmt.Sprint("zoë", i)
		wantSame(t, expected(t, a, doc, "127.0.0.1:"+sid), placement{p.where("/?doc=" + doc), p.where("/", "Cookie", "sid="+sid)})
	}
}

func TestKeysThatGoWrongAreWarnedOf(t *testing.T) {
	t.Parallel()
	a := startPool(t, 2).addresses
	underscored := strings.Replace(ringOf(a, "", ""), "X-Key", "session_id", 1)
	p := startProxy(t, underscored)
	p.awaitWarning("Caddy drops the request header", "expected_underscore_headers Session_id")
	for i := range 200 {
		p.where("/", "session_id", keyName(i))
	}
	p.awaitWarning("nearly all requests have no key", "expected_underscore_headers")

	p = newProxy(t)
	must(t, p.Start(strings.Replace(p.Caddyfile("", underscored), "servers {", "servers {\nexpected_underscore_headers Session_id", 1)))
	if p.where("/", "session_id", "k"); p.status().Warnings != nil || p.status().Requests.Keyless > 0 {
		t.Errorf("with the option that the warning names: %+v", p.status())
	}

	for source, warned := range map[string]bool{"": true, "{orig_uri}": false} {
		p = startProxy(t, "forward_auth "+strings.Join(a, " ")+" {\nuri /auth\nlb_policy consistent_ring "+source+"\n}\nrespond ok")
		for i := range 250 {
			p.where(fmt.Sprint("/page/", i))
		}
		if warned {
			p.awaitWarning("nearly all requests have the same key", "{orig_uri}")
		} else if keys := p.status().HotKeys; len(keys) > 0 {
			t.Errorf("%+v", keys)
		}
	}
}

func TestAProxyInHandleErrorsGetsTheBodyWholeOrNotAtAll(t *testing.T) {
	t.Parallel()
	cutter := &rig.Server{Address: rig.FreeAddress(), Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.CopyN(io.Discard, r.Body, 150_000)
		panic(http.ErrAbortHandler)
	})}
	must(t, cutter.Start())
	t.Cleanup(cutter.Kill)
	ring := func(upstream, extra string) string {
		return strings.Replace(ringOf([]string{upstream}, "", extra), "header X-Key", "json user", 1)
	}
	dead, spare := rig.FreeAddress(), "handle_errors {\nreverse_proxy "+startPool(t, 1).addresses[0]+"\n}\n"
	site := spare + route("/dead", ring(dead, "")) + route("/cut", ring(cutter.Address, "")) + route("/buffered", ring(dead, "request_buffers 10kB"))
	p := startProxy(t, site)
	wantWholeAt := func(path string, mayFail bool) {
		for _, size := range []int{10, 10_000, 200_000} {
			text := fmt.Sprintf(`{"a": %q, "user": "ann", "z": %[1]q}`, strings.Repeat("x", size))
			for _, body := range []io.Reader{strings.NewReader(text), io.MultiReader(strings.NewReader(text))} {
				request, _ := http.NewRequest(http.MethodPost, "http://"+p.Site+path, body)
				if reply, _ := rig.Fetch(p.client, request); !mayFail || reply.Header.Get("Seen-Body") != "" {
					wantWhole(t, reply, text)
				}
			}
		}
	}
	wantWholeAt("/dead", false)
	wantWholeAt("/cut", false)
	wantWholeAt("/buffered", true)

	p.reload(spare + "invoke app\n}\n&(app) {\n" + ring(dead, ""))
	wantWholeAt("/", false)
}

func TestASessionsRequestIsRefusedRatherThanSentAstray(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	p := startProxy(t, strings.Replace(ringOf(backends.addresses, "", ""), "header X-Key", "responses", 1))
	followUp := func(size int) string {
		return fmt.Sprintf(`{"input": %q, "previous_response_id": "resp_1"}`, strings.Repeat("x", size))
	}
	home := strings.TrimPrefix(p.send("/v1/responses", strings.NewReader("{}"), "X-Say", `{"id": "resp_1"}`).Body, `{"id": "resp_1"}`)
	for range 3 {
		if served := p.post("/v1/responses", followUp(9<<20)).Body; served != home {
			t.Errorf("a follow-up with an image went to %s, not %s", served, home)
		}
	}
	p.reload(strings.Replace(ringOf(backends.addresses, "max_body 10kB", ""), "header X-Key", "responses", 1))
	request, _ := http.NewRequest(http.MethodPost, "http://"+p.Site+"/v1/responses", strings.NewReader(followUp(20_000)))
	reply, err := rig.Fetch(p.client, request)
	if must(t, err); reply.Status != http.StatusRequestEntityTooLarge || !strings.Contains(reply.Body, "max_body") {
		t.Errorf("%+v", reply)
	}
	p.awaitWarning("request bodies have no key within max_body")
}

// beginBody sends the start of a chunked body, and then nothing.
func (p *proxy) beginBody(path, start string, headerLines ...string) {
	conn, err := net.Dial("tcp", p.Site)
	must(p.t, err)
	p.t.Cleanup(func() { _ = conn.Close() })
	go func() {
		_, _ = fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: a\r\n%s\r\n\r\n%x\r\n%s\r\n", path, strings.Join(append(headerLines, "Transfer-Encoding: chunked"), "\r\n"), len(start), start)
	}()
}

func TestHostileBodiesStayWithinTheMemoryAndMoveNobody(t *testing.T) {
	a := startPool(t, 3).addresses
	p := startProxy(t, strings.Replace(ringOf(a, "key conversation\nbalance_factor off", ""), "header X-Key", "json user", 1))
	for range 300 {
		p.beginBody("/", `{"prompt":`+strings.Repeat("[", 9990))
	}
	eventually(t, "the deep bodies are counted", func() bool { return p.status().Requests.UnreadBodies == 300 })
	p.awaitWarning("request bodies go unread", "nested more than 256")
	long := `{"user":"` + strings.Repeat("x", 7<<20)
	for i := range 24 {
		p.beginBody("/", long+when(i%2 == 0, `"}`))
	}
	eventually(t, "the memory is used up", func() bool { return p.status().Requests.UnreadBodies > 305 })
	for i := range 50 {
		if reply := p.post("/", fmt.Sprintf(`{"a": %q, "user": %q}`, long[10:50_000], keyName(i))); reply.Body != expected(t, a, keyName(i))[0] {
			t.Fatalf("an ordinary body went to %s", reply.Body)
		}
	}
	if keyless, unread := p.status().Requests.Keyless, p.status().Requests.UnreadBodies; unread > 324 || keyless > 324 {
		t.Errorf("%d are keyless and %d unread", keyless, unread)
	}
	// Caddy itself has buffers and three goroutines for each of the open requests.
	if held := p.heapMiB() + float64(p.profiled("heap?debug=1", `# Stack = (\d+)`)>>20); held > 128+60 {
		t.Errorf("Caddy holds %.0f MiB", held)
	}
}

func TestPostsThatOnlyListenAreStreams(t *testing.T) {
	t.Parallel()
	for _, mark := range []string{"Mcp-Method: subscriptions/listen", "X-Watch: 1"} {
		backends := startPool(t, 2)
		p := startProxy(t, strings.Replace(recipe(t, "../docs/how-it-works.md", "The load bound", "caddyfile", backends.addresses), "path /etcdserverpb.Watch/*", "header X-Watch 1", 1))
		before := p.place(100)
		for i := range 200 {
			p.beginBody("/hold", "{}", mark, "X-Key: "+before.keyOf(backends.addresses[i/199]))
		}
		eventually(t, "the streams are open", func() bool { return backends.held() == 200 })
		if members := p.status().Members; members[0].Streams+members[1].Streams != 200 {
			t.Errorf("%s: %+v", mark, members)
		}
		wantSame(t, before, p.place(100))
		backends.release()
	}
}
