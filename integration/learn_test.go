package integration

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func (p *proxy) lookUp(ring, key string) report.Lookup {
	p.t.Helper()
	body, _ := json.Marshal(admin.LookupRequest{Ring: ring, Key: key})
	return decode[report.Lookup](p.t, p.ask(http.MethodPost, "/consistent_ring/lookup", "application/json", string(body)).Body)
}

func (p *proxy) pinOf(key string) string { return p.lookUp("", key).Pin }

func (p *proxy) pinLeft(key string) time.Duration {
	return time.Duration(p.lookUp("", key).PinLeft * float64(time.Second))
}

func pinnedBy(source string, upstreams []string) string {
	return strings.Replace(ringOf(upstreams, "pin", "lb_retries 1"), "header X-Key", source, 1)
}

func TestIDsAreLearnedFromHeadersWhereverTheProxyIs(t *testing.T) {
	t.Parallel()
	a := startPool(t, 4).addresses
	// In answer, request and header, # stands for a number.
	for _, c := range []struct{ learn, source, around, answer, request, header string }{
		{"", "cookie sid", "handle {\n%s}", `Set-Cookie: sid="zoë%3A#"; Path=/`, "/", `Cookie: a=1; sid="zoë%3A#"`},
		{"", "{cookie.sid}", "route {\n%s}", "Set-Cookie: sid=#", "/", "Cookie: sid=#"},
		{"", "header Mcp-Session-Id", "encode gzip\n%s", "Mcp-Session-Id: id-#", "/", "Mcp-Session-Id: id-#"},
		{"ring_learn cookie JSESSIONID", "query jsessionid", "forward_auth " + a[0] + " {\nuri /\n}\n%s", "Set-Cookie: JSESSIONID=#", "/?jsessionid=#", "A: b"},
		{"ring_learn", "cookie sid", "%s", "Set-Cookie: sid=#", "/", "Cookie: sid=#"},
		{"ring_learn header location /files/([^/]+)$", "{path.1}", "handle_path /api/* {\n%s}\nring_learn cookie other", "Location: http://a/files/a%20#", "/api/files/a%20#", "A: b"},
	} {
		p := startProxy(t, c.learn+"\n"+fmt.Sprintf(c.around, pinnedBy(c.source, a)))
		for n := range 20 {
			fill := strings.NewReplacer("#", fmt.Sprint(n)).Replace
			field, value, _ := strings.Cut(fill(c.header), ": ")
			if issuer, next := p.where("/api/files", "X-Answer", fill(c.answer)), p.where(fill(c.request), field, value); issuer != next {
				t.Fatalf("%+v: issued by %s and sent to %s", c, issuer, next)
			}
		}
		if pins := p.status().Pins; pins.Learned != 20 || pins.Made != 0 {
			t.Errorf("%+v: %+v", c, pins)
		}
	}
}

func TestOnlyAWrittenRingLearnMovesAKeyThatIsPinnedElsewhere(t *testing.T) {
	t.Parallel()
	a := startPool(t, 3).addresses
	for directive, moves := range map[string]bool{"": false, "ring_learn\n": true} {
		p := startProxy(t, directive+pinnedBy("cookie room", a))
		p.where("/", "Cookie", "room=hashed")
		p.where("/", "X-Answer", "Set-Cookie: room=issued")
		for _, room := range []string{"hashed", "issued"} {
			home := p.pinOf(room)
			issuer := p.issueElsewhere(home, "room="+room)
			if now := p.pinOf(room); moves && now != issuer || !moves && now != home {
				t.Errorf("%q: room %s was on %s, was set by %s and is on %s", directive, room, home, issuer, now)
			}
		}
	}
}

// issueElsewhere has a backend other than home set a cookie, and returns that backend.
func (p *proxy) issueElsewhere(home, cookie string) string {
	for n := 0; ; n++ {
		visitor := fmt.Sprint("room=visitor", n)
		if p.where("/", "Cookie", visitor) != home {
			return p.where("/", "Cookie", visitor, "X-Answer", "Set-Cookie: "+cookie)
		}
	}
}

func TestARoomThatAnotherCaddyHasPinnedStaysWhenABackendSetsItsCookie(t *testing.T) {
	t.Parallel()
	store, site := newStore(t).start(), shared(strings.Replace(ringOf(startPool(t, 3).addresses, "", ""), "header X-Key", "cookie room", 1))
	f := fleet{store.caddy(site), store.caddy(site)}
	f.await("the Caddys know each other", func(status report.Status) bool { return len(status.Pins.Store.Peers) == 1 })
	home := f[0].where("/", "Cookie", "room=blue")
	f[1].issueElsewhere(home, "room=blue")
	if now := f[1].where("/", "Cookie", "room=blue"); now != home {
		t.Errorf("the room has gone from %s to %s", home, now)
	}
	issuer := f[1].issueElsewhere(home, "room=new")
	// A look-up finds no pin if the store is late.
	var now string
	eventually(t, "the other Caddy finds the new id", func() bool {
		now = f[0].pinOf("new")
		return now != ""
	})
	if now != issuer {
		t.Errorf("%s has issued an id that is pinned to %q", issuer, now)
	}
}

func TestRingLearnReadsACookieAsLaterHandlersHaveEditedIt(t *testing.T) {
	t.Parallel()
	site := ringOf(startPool(t, 3).addresses, "pin", "header_down Set-Cookie sid= sid=edited-")
	p := startProxy(t, "ring_learn\n"+strings.Replace(site, "header X-Key", "cookie sid", 1))
	issuer := p.where("/", "X-Answer", "Set-Cookie: sid=1")
	if p.pinOf("edited-1") != issuer || p.pinOf("1") != "" {
		t.Errorf("%+v", p.status().Pins)
	}
}

func TestAnIDThatIsDeletedOrReplacedStillRoutesAndHoldsUpNoDrain(t *testing.T) {
	t.Parallel()
	p := startProxy(t, pinnedBy("cookie sid", startPool(t, 3).addresses))
	for i, answer := range []string{"sid=; Path=/old; Max-Age=0", "sid=deleted; Expires=Thu, 01-Jan-70 00:00:01 GMT", "sid=other"} {
		cookie := fmt.Sprint("sid=", i)
		home := p.where("/", "X-Answer", "Set-Cookie: "+cookie)
		p.where("/", "Cookie", cookie, "X-Answer", "Set-Cookie: "+answer)
		p.where("/", "Cookie", "sid=other", "X-Answer", "Set-Cookie: sid=")
		p.ring("drain", home, "--wait", "--timeout", "20s")
		if p.where("/", "Cookie", cookie) != home || memberOf(p.status(), home).Pins != 1 {
			t.Errorf("after %q the user has left %s, or does not count: %+v", answer, home, p.status().Members)
		}
		p.where("/", "Cookie", cookie, "X-Answer", "Set-Cookie: sid=")
		p.ring("undrain", home)
	}
}

func TestAPageWithTheUploadsPrefixInItsPathGoesByTheCookie(t *testing.T) {
	t.Parallel()
	p := startProxy(t, recipe(t, apisPage, "Several on one site", "caddyfile", startPool(t, 3).addresses))
	for n := range 20 {
		cookie := fmt.Sprint("connect.sid=", n)
		home := p.where("/", "X-Answer", "Set-Cookie: "+cookie)
		if got := p.where("/projects/7/files/readme.txt", "Cookie", cookie); got != home {
			t.Fatalf("a user of %s went to %s", home, got)
		}
	}
}

func TestABarePinLastsAsLongAsTheAppsCookie(t *testing.T) {
	t.Parallel()
	a := startPool(t, 3).addresses
	const fortnight = 14 * 24 * time.Hour
	for option, want := range map[string]time.Duration{"pin": fortnight, "pin 1h": time.Hour} {
		p := startProxy(t, strings.Replace(ringOf(a, option, ""), "header X-Key", "cookie sid", 1))
		p.where("/", "X-Answer", "Set-Cookie: sid=aged; Max-Age=1209600")
		p.where("/", "X-Answer", "Set-Cookie: sid=dated; Expires="+time.Now().Add(fortnight).UTC().Format(http.TimeFormat))
		// "Remember me" gives a longer life to the id that the user has.
		p.where("/", "X-Answer", "Set-Cookie: sid=remembered")
		p.where("/", "Cookie", "sid=remembered", "X-Answer", "Set-Cookie: sid=remembered; Max-Age=1209600")
		p.where("/", "Cookie", "sid=hashed", "X-Answer", "Set-Cookie: sid=hashed; Max-Age=1209600")
		for _, id := range []string{"aged", "dated", "remembered", "hashed"} {
			p.where("/", "Cookie", "sid="+id)
			left := p.pinLeft(id)
			if left < want*9/10 || left > want*5/4 {
				t.Errorf("%s: %s has %v left, want %v", option, id, left, want)
			}
		}
	}
}

func TestASecondCookieIsRenewedWithTheFirst(t *testing.T) {
	t.Parallel()
	p := startProxy(t, strings.Replace(ringOf(startPool(t, 3).addresses, "key cookie remember\npin 1h", ""), "header X-Key", "cookie sid", 1))
	home := p.where("/", "X-Answer", "Set-Cookie: sid=1", "X-Answer", "Set-Cookie: remember=2")
	p.where("/", "Cookie", "sid=passer-by")
	eventually(t, "the second cookie's pin outlasts a later one", func() bool {
		p.where("/", "Cookie", "sid=1; remember=2")
		// In this order, the time between the two look-ups counts against the second cookie.
		later := p.pinLeft("passer-by")
		return later > 0 && p.pinLeft("2") > later
	})
	if now := p.pinOf("2"); now != home {
		t.Errorf("the second cookie is pinned to %q, want %s", now, home)
	}
}

func TestIDsAreLearnedInsideEncodeAndInHandleErrors(t *testing.T) {
	t.Parallel()
	a := startPool(t, 4).addresses
	inside := startProxy(t, "ring_learn body `id=(\\w+)`\n"+route("", "encode {\ngzip\nminimum_length 1\n}\n"+pinnedBy("query sid", a)))
	errors := startProxy(t, "ring_learn\nreverse_proxy "+rig.FreeAddress()+"\nhandle_errors {\n"+pinnedBy("cookie sid", a)+"}")
	for n := range 30 {
		id := fmt.Sprint("user", n)
		if reply := inside.get("/", "Accept-Encoding", "gzip", "X-Say", "id="+id+";"); reply.Header.Get("Content-Encoding") != "gzip" || inside.pinOf(id) == "" {
			t.Fatalf("nothing is learned from %+v", reply.Header)
		}
		if issuer := errors.where("/", "X-Answer", "Set-Cookie: sid="+id); errors.where("/", "Cookie", "sid="+id) != issuer {
			t.Fatalf("%s has left %s", id, issuer)
		}
	}
	if warnings := slices.Concat(inside.status().Warnings, errors.status().Warnings); warnings != nil {
		t.Errorf("warnings %q", warnings)
	}
}

// startDripper answers with the pieces that it is handed, each as a write of its own, until it gets "".
func startDripper(t *testing.T) (address string, pieces chan string) {
	pieces = make(chan string, 8)
	server := &rig.Server{Address: rig.FreeAddress(), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/v1/models" || r.URL.Path == "/props" {
			http.NotFound(w, r)
			return
		}
		w.WriteHeader(http.StatusEarlyHints)
		for w.Header()["Content-Type"] = nil; ; {
			_ = http.NewResponseController(w).Flush()
			select {
			case piece := <-pieces:
				if _, _ = io.WriteString(w, piece); piece == "" {
					return
				}
			case <-r.Context().Done():
				return
			}
		}
	})}
	must(t, server.Start())
	t.Cleanup(server.Kill)
	return server.Address, pieces
}

func TestIDsAreLearnedFromABodyWholeAndWithoutDelay(t *testing.T) {
	t.Parallel()
	address, pieces := startDripper(t)
	for _, c := range []struct {
		pattern string
		pieces  []string
		// The key is to be known once the client has this many pieces, or else at the end.
		key   string
		after int
	}{
		{`"sid":"([^"]+)"`, []string{`0{"sid":"ab`, `c\/d"`, `}`}, "abc/d", 2},
		{`sessionId=(\S+)`, []string{"data: /messages?sessionId=a%2B", "b\n\n", ": ping\n\n"}, "a+b", 2},
		{`id=(\w+(?:-\w+)*)`, []string{"id=ab", "-", "cd"}, "ab-cd", 4},
		{`id=(\w+)`, []string{strings.Repeat(" ", 4090) + "id=abc", "def "}, "", 0},
	} {
		p := startProxy(t, "ring_learn body `"+c.pattern+"`\n"+pinnedBy("query sid", []string{address}))
		response, err := p.client.Get("http://" + p.Site)
		must(t, err)
		for i, piece := range append(c.pieces, "") {
			pieces <- piece
			got := make([]byte, max(len(piece), 1))
			n, _ := io.ReadFull(response.Body, got)
			want := c.key != "" && i+1 >= c.after
			if learned := p.status().Pins.Learned; string(got[:n]) != piece || (learned == 1) != want || want && p.pinOf(c.key) != address {
				t.Errorf("%s: after %.40q the client has %.40q, and %d pins are learned", c.pattern, piece, got, learned)
			}
		}
		must(t, response.Body.Close())
	}
}

func TestALearnedPinLivesWhileItsAnswerIsOpen(t *testing.T) {
	t.Parallel()
	address, pieces := startDripper(t)
	p := startProxy(t, "ring_learn body id=(\\w+)\n"+ringOf([]string{address}, "pin 1s", ""))
	pieces <- "id=events\n"
	stream, err := rig.OpenStream(p.Site, "Accept: text/event-stream")
	must(t, err)
	eventually(t, "the id is learned", func() bool { return p.pinOf("events") != "" })
	other, err := rig.OpenStream(p.Site, "X-Key: other")
	must(t, err)
	other.Close()
	if eventually(t, "a later pin has expired", func() bool { return p.status().Pins.Expired == 1 }); p.pinOf("events") == "" {
		t.Error("the learned pin has expired")
	}
	stream.Close()
	eventually(t, "it expires too", func() bool { return p.pinOf("events") == "" })
}

func TestWhatCannotBeLearnedIsToldWithItsFix(t *testing.T) {
	t.Parallel()
	a := startPool(t, 1).addresses
	p := startProxy(t, "ring_learn\nring_learn body (x)\n"+pinnedBy("query sid", a))
	for range 3 {
		p.where("/", "Accept-Encoding", "br", "X-Answer", "Content-Encoding: br")
	}
	p.awaitWarning("ring_learn cannot read a body", "header_up Accept-Encoding identity")
	p.awaitWarning("a bare ring_learn has nothing to learn", "ring_learn body")
	wantIn(t, p.metrics(), `unreadable_answers_total{ring="sessions"} 3`)

	for site, want := range map[string]string{
		"ring_learn body (\n" + ringOf(a, "pin", ""):     "Go's syntax",
		"ring_learn body sid\n" + ringOf(a, "pin", ""):   "put parentheses",
		"ring_learn query sid\n" + ringOf(a, "pin", ""):  "cookie <name>",
		"ring_learn header\n" + ringOf(a, "pin", ""):     "needs a name",
		ringOf(a, "pin", "") + ringOf(a, "pin 1h", ""):   "give one of them a name",
		"ring_learn body a b c\n" + ringOf(a, "pin", ""): "quote a regexp",
	} {
		_, stderr, err := p.try("", "validate", "--config", p.configFile("bad", site))
		if wantIn(t, stderr, want); err == nil {
			t.Errorf("%s was accepted", site)
		}
	}
}
