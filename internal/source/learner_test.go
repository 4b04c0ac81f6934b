package source

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"
)

// notes has "+id" for each id that was learned, and "-id" for each that was retired.
type notes []string

func (n *notes) Learn(id string, _ time.Duration, _ bool) bool {
	*n = append(*n, "+"+id)
	return true
}

func (*notes) Prolong(string, time.Duration) {}

func (n *notes) Retire(id string) { *n = append(*n, "-"+id) }

type site struct {
	*Learner
	chain    Chain
	rule     *Rule
	findings map[Finding]bool
}

// newSite takes sources as the Caddyfile spells them, and the arguments of ring_learn or none.
func newSite(t *testing.T, lines string, learner ...string) *site {
	var sources []Source
	for line := range strings.SplitSeq(lines, "|") {
		source, err := Parse(strings.Fields(line)[0], strings.Fields(line)[1:])
		if err != nil {
			t.Fatal(err)
		}
		source, _ = source.Clean()
		sources = append(sources, source)
	}
	s := &site{chain: Compile(sources, Options{MaxBody: 1 << 20}), findings: map[Finding]bool{}}
	s.Learner = NewLearner(sources, func(f Finding) { s.findings[f] = true })
	if learner != nil {
		s.rule, _ = ParseRule(learner[0], learner[1], learner[2])
	}
	return s
}

func headerOf(lines []string) http.Header {
	header := http.Header{}
	for _, line := range lines {
		if field, value, found := strings.Cut(line, ": "); found {
			header.Add(field, value)
		}
	}
	return header
}

// requestOf takes a method and a target, and then header lines, with "|" between them.
func requestOf(text, body string) *http.Request {
	lines := strings.Split(text, "|")
	method, target, _ := strings.Cut(lines[0], " ")
	r := httptest.NewRequest(method, target, strings.NewReader(body))
	r.Header = headerOf(lines[1:])
	return r
}

func (s *site) exchange(request, header, body string) (learned notes) {
	r := requestOf(request, "")
	found := s.chain.Find(r, Given{})
	a := &Response{Learner: s.Learner, Pins: &learned, Request: r, Sent: r.Header, Key: found.Text, Source: found.Source, Status: 200, Header: headerOf(strings.Split(header, "|"))}
	rules, reader := s.RulesFor(r), io.NopCloser(iotest.OneByteReader(strings.NewReader(body)))
	a.RetireDeleted()
	var written []*Rule
	if s.rule != nil {
		written = append(written, s.rule)
	}
	a.ReadOwnKeys(written)
	rules = append(rules, written...)
	for _, rule := range rules {
		if a.ReadHeader(rule); rule.InBody() {
			reader = a.ReadBody(rule, reader, -1)
		}
	}
	if passed, _ := io.ReadAll(reader); string(passed) != body {
		learned = append(learned, "the body has changed")
	}
	return learned
}

func TestWhatASessionSourceLearnsIsWhatItWillRead(t *testing.T) {
	for _, c := range []struct{ source, request, header, body, next, nextBody, id string }{
		{"socketio", "GET /socket.io/?EIO=4", "", `0{"sid":"a-b","upgrades":[]}`, "POST /socket.io/?EIO=4&sid=a-b", "", "a-b"},
		{"socketio", "GET /socket.io/?EIO=4&j=0", "", `___eio[0]("0{\"sid\":\"a-b\"}");`, "POST /socket.io/?EIO=4&j=0&sid=a-b", "", "a-b"},
		{"signalr", "POST /hub/negotiate?negotiateVersion=1", "", `{"connectionId":"x","connectionToken":"a\u002Bb"}`, "GET /hub?id=a%2Bb", "", "a+b"},
		{"signalr", "POST /hub/negotiate", "", `{"connectionId":"x"}`, "GET /hub?id=x", "", "x"},
		{"mcp", "POST /mcp", "Mcp-Session-Id: s", "{}", "GET /mcp|Mcp-Session-Id: s", "", "s"},
		{"mcp", "GET /sse|Accept: text/event-stream", "", "event: endpoint\ndata: /m?sessionId=s%2F1\n\n", "POST /m?sessionId=s%2F1", "", "s/1"},
		{"mcp", "GET /sse|Accept: text/event-stream", "", "event: endpoint\r\ndata: /m/?a=b&session_id=s\r\n\r\n", "POST /m/?session_id=s", "", "s"},
		{"mcp", "POST /mcp|Mcp-Method: tools/call|Mcp-Name: tool", "", `{"result":{"taskId": "t\u00e9"}}`, "POST /mcp|Mcp-Method: tasks/get|Mcp-Name: =?base64?dMOp?=", "", "té"},
		{"mcp", "GET /sse|Accept: text/event-stream", "", "event: endpoint\ndata: /sse?sessionid=S\n\n", "POST /sse?sessionid=S", "", "S"},
		{"mcp", "POST /mcp", "", `{"result":{"taskId":"t"}}`, "POST /mcp|Mcp-Method: subscriptions/listen", `{"params":{"_meta":{},"notifications":{"taskIds":["t","u"]}}}`, "t"},
		{"tus /files/", "POST /files/", "Location: http://files/files/p/1", "", "GET /files/p/1/", "", "p/1"},
		{"tus /files/", "POST /files/", "Location: p/1", "", "GET /files/p%2F1", "", "p/1"},
		{"tus /files/", "POST /files/", "Location: /elsewhere/up1", "", "GET /files/up1", "", "up1"},
		{"tus /files/", "POST /api/files|Tus-Resumable: 1.0.0", "Location: /api/files/up1", "", "GET /api/files/up1", "", "up1"},
		{"tus /files/", "POST /files/", "Location: /files/p/1", "", "POST /files/|Upload-Concat: final; http://a/files/p/1?x /files/p/2", "", "p/1"},
		{"tus /", "POST /", "Location: http://host/up1", "", "HEAD /up1", "", "up1"},
		{"tus files", "POST /files", "Location: http://host/api/files/a%20b?x", "", "HEAD /files/a%20b", "", "a b"},
		{"tus /files/*", "POST /files/", "Location: up1", "", "PATCH /files/up1", "", "up1"},
		{"responses", "POST /v1/responses", "", `{"conversation":{"id":"c"},"id":"r1"}`, "POST /v1/responses", `{"previous_response_id":"r1"}`, "r1"},
		{"responses", "POST /v1/responses", "", "event: response.created\ndata: {\"type\":\"x\",\"response\":{\"id\":\"r1\"}}\n\n", "GET /v1/responses/r1/input_items", "", "r1"},
		{"responses", "POST /v1/conversations", "", `{"id":"c"}`, "POST /v1/responses", `{"conversation":{"id":"c"}}`, "c"},
		{"responses", "POST /v1/conversations", "", `{"id":"c"}`, "POST /v1/responses/compact", `{"previous_response_id":null,"conversation":"c"}`, "c"},
	} {
		s := newSite(t, c.source)
		if learned, read := s.exchange(c.request, c.header, c.body), s.chain.Read(requestOf(c.next, c.nextBody)); !slices.Equal(learned, notes{"+" + c.id}) || read != c.id {
			t.Errorf("%+v: learned %q and read %q", c, learned, read)
		}
	}
	for source, request := range map[string]string{"socketio": "GET /?sid=x", "signalr": "GET /page", "tus /files/": "POST /login", "responses": "POST /v1/chat/completions"} {
		s := newSite(t, source)
		if learned := s.exchange(request, "Location: /files/x", `{"sid":"x","id":"x","connectionToken":"x"}`); learned != nil || s.chain.Read(requestOf(request, "")) != "" {
			t.Errorf("%s takes %s for its own, and learns %q", source, request, learned)
		}
	}
}

func TestIDsThatAreReplacedOrDeletedAreRetired(t *testing.T) {
	s := newSite(t, "mcp|cookie sid", "", "", "")
	for answer, want := range map[string]string{
		"sid=new": "+new -old", "sid=old; Max-Age=60": "", "other=; Max-Age=0": "", "sid=; Path=/": "-old", "sid=x; max-age=-1": "-old", "sid=x; Max-Age=00": "-old",
		"sid=x; Expires=Thu, 01-Jan-70 00:00:01 GMT": "-old", "sid=x; expires=Thursday, 01-Jan-1970 0:0:1 UTC": "-old", "sid=x; EXPIRES=Thu Jan  1 00:00:00 1970": "-old",
		"sid=x; Expires=1 January 1999 10:00:00 +0100": "-old", "sid=x; Max-Age=soon; Expires=01 Jan 2001 00:00:00": "-old",
		"sid=x; Expires=01-Jan-69 00:00:00": "+x -old", "sid=x; Expires=01-Jan-70 00:00:01; Max-Age=5": "+x -old", "sid=x; Expires=31 Feb 1999 00:00:00": "+x -old",
		"sid=; Path=/old; Max-Age=0|Set-Cookie: sid=old": "",
	} {
		if got := s.exchange("GET /|Cookie: sid=old", "Set-Cookie: "+answer, ""); strings.Join(got, " ") != want {
			t.Errorf("%s gave %q, want %q", answer, got, want)
		}
	}
	if got := s.exchange("DELETE /mcp|Mcp-Session-Id: s", "", ""); !slices.Equal(got, notes{"-s"}) || s.exchange("DELETE /item|Cookie: sid=old", "", "") != nil {
		t.Errorf("a DELETE gave %q", got)
	}
}

func TestACookiesLifeIsReadAsBrowsersReadIt(t *testing.T) {
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	const tomorrow = "Expires=Wed, 02 Jan 2030 00:00:00 GMT"
	for attributes, want := range map[string]time.Duration{
		"Path=/":                           sessionCookieLife,
		"Max-Age=1.5":                      sessionCookieLife,
		"max-age = 60":                     time.Minute,
		"Max-Age=1; Max-Age=60; Max-Age=x": time.Minute,
		tomorrow:                           24 * time.Hour,
		tomorrow + "; Expires=never":       24 * time.Hour,
		tomorrow + "; Max-Age=60":          time.Minute,
		"Max-Age=60; " + tomorrow:          time.Minute,
		"Max-Age=99999999999999999999":     MaxCookieLife,
		"Expires=31 Dec 9999 23:59:59":     MaxCookieLife,
	} {
		ids, _ := setCookies(http.Header{"Set-Cookie": {"sid=1; " + attributes}}, "sid", now)
		if !slices.Equal(ids, []issuedID{{text: "1", life: want}}) {
			t.Errorf("%s: got %v, want %v", attributes, ids, want)
		}
	}
}

func isReadBack(t *testing.T, line string) {
	values, _ := setCookies(http.Header{"Set-Cookie": {line}}, "sid", time.Now())
	pair, _, _ := strings.Cut(line, ";")
	if read := Cookie(http.Header{"Cookie": {"a=b; " + pair}}, "sid"); len(values) > 0 && values[0].text != read {
		t.Fatalf("%q is learned as %q and read as %q", line, values[0].text, read)
	}
}

const sampleCookie = `sid="a b"; Expires=Thu, 01-Jan-69 00:00:01 GMT; Max-Age=10`

func TestCookiesOfAnySpelling(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		isReadBack(t, sampleCookie[:random.IntN(len(sampleCookie))]+sampleCookie[random.IntN(len(sampleCookie)):])
	}
}

func FuzzAnySetCookie(f *testing.F) {
	f.Add(sampleCookie)
	f.Fuzz(isReadBack)
}

func TestWarningsTellAWrongConfigFromARightOne(t *testing.T) {
	issue := func(s *site, client, id string) {
		s.exchange("GET /|User-Agent: "+client, "Set-Cookie: sid="+id, "id="+id+" ")
	}
	unknown := func(s *site, client string) {
		s.Unknown(requestOf("GET /", ""), http.Header{"User-Agent": {client}}, 0)
	}
	bare := []string{"", "", ""}
	for name, c := range map[string]struct {
		source  string
		learner []string
		user    func(s *site, id string)
		want    []Finding
	}{
		"no ring_learn":     {"cookie sid", nil, func(s *site, id string) { issue(s, id, id); s.Returned(id) }, nil},
		"no cookie issued":  {"cookie sid", nil, func(s *site, _ string) { s.exchange("GET /", "", "") }, nil},
		"a second Caddy":    {"cookie sid", bare, func(s *site, id string) { issue(s, id, id); s.Returned(id); unknown(s, id) }, []Finding{NeverLearned}},
		"the wrong field":   {"query sid", []string{"body", "", `id=(\w+)`}, func(s *site, id string) { issue(s, id, id); unknown(s, id) }, []Finding{NeverReturned}},
		"crawlers":          {"cookie sid", bare, func(s *site, id string) { issue(s, "crawler", id) }, nil},
		"users from before": {"cookie sid", bare, func(s *site, id string) { issue(s, "crawler", id); unknown(s, "old"+id) }, nil},
		"old and new users": {"cookie sid", bare, func(s *site, id string) { issue(s, id, id); s.Returned(id); unknown(s, "old"+id) }, nil},
	} {
		s := newSite(t, c.source, c.learner...)
		for i := range 40 {
			c.user(s, fmt.Sprint("user", i))
		}
		for finding := CompressedBody; finding <= NeverReturned; finding++ {
			if s.findings[finding] != slices.Contains(c.want, finding) {
				t.Errorf("%s: found %v", name, s.findings)
			}
		}
	}
}
