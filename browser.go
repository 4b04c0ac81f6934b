package consistentring

import (
	"hash/maphash"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// readBrowser finds the key in a ring that has the browser source. Which cookie decides depends on the backends that there are.
func (e *exchange) readBrowser(offered reverseproxy.UpstreamPool) {
	s, now := e.policy, e.Arrival()
	b := s.revision.Browser
	// An earlier ring may have hidden a cookie that this one shares.
	earlier := guardedCookiesOf(e.request.Context())
	earlier.reveal(e.header)
	defer earlier.removeFrom(e.header)
	cookies := b.Read(make([]cookie.Cookie, 0, 2), e.header, e.host, now)
	e.Visitor.Name = b.Name
	if view := s.view(&offered, e.request); view != nil {
		e.Visitor = view.Identify(cookies, e.host, now)
		view.Release()
	}
	isNew := e.Visitor.IsNew()
	if e.Visitor.ID == "" {
		e.Visitor.ID = cookie.NewID()
	}
	if isNew {
		e.findKey(offered, "")
	} else {
		e.findKey(offered, e.Visitor.ID)
	}
	if e.key.Source == source.NoSource {
		e.key.Text, e.key.Source = e.Visitor.ID, s.keys.Browser
	}
	if len(cookies) > 0 {
		// A cache behind the ring stores nothing for a request with a cookie.
		e.record = cookie.Remove(e.header, e.Visitor.Name)
	} else if e.key.Source == s.keys.Browser && b.WasLeftOut(e.header) {
		s.revision.Note(cluster.CookieLeftOut)
	}
}

var markSeed = maphash.MakeSeed()

// Browser implements route.Caller.
func (e *exchange) Browser() (mark uint64, pageLoad bool) {
	agent := e.header.Get("User-Agent")
	if e.header["Sec-Fetch-Mode"] == nil && e.header["Sec-Fetch-Dest"] == nil && e.header["Sec-Fetch-Site"] == nil && !strings.HasPrefix(agent, "Mozilla/") {
		return 0, false
	}
	type browser struct {
		ring                                    *route.Counters
		host, address, agent, language, version string
	}
	b := browser{e.Pool.Counters, e.host, source.ClientIP(e.request), agent, e.header.Get("Accept-Language"), e.AskedVersion}
	return max(maphash.Comparable(markSeed, b), 1), isPageLoad(e.header)
}

// setCookie is called with a response that the client has yet to get any of.
func (e *exchange) setCookie(response *http.Response) {
	b := e.Pool.Browser
	if b == nil || !e.NeedsCookie(response.Header["Set-Cookie"] != nil) {
		return
	}
	// The client's header also goes out when handle_response replaces the response.
	out := response.Header
	if _, discarded := e.writer.(discardedResponse); e.writer != nil && !discarded {
		out = e.writer.Header()
	}
	repl, _ := e.Context.Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	now := time.Now()
	o := cookie.Occasion{
		ID: e.Visitor.ID, Record: e.record, Host: strings.ToLower((&url.URL{Host: e.host}).Hostname()), Apps: e.headerDown(response, repl)["Set-Cookie"],
		Secure: e.isSecure(repl), Framed: e.header.Get("Sec-Fetch-Site") == "cross-site" && e.header.Get("Sec-Fetch-Dest") == "iframe",
	}
	// Over plain HTTP, Partitioned cannot be had.
	o.Framed = o.Framed && o.Secure
	if o.Apps == nil && (cookie.IsShared(e.finalHeader(response, out, repl), now) || !o.Secure && e.mayHaveWithheldCookie()) {
		return
	}
	o.Name, o.Backend = e.NameBeside(o.Apps, now), e.GiveCookie()
	if e.Visitor.IsNew() {
		b.NoteIssued(o.Apps)
	}
	e.cookieLines = b.Lines(o, now)
	out["Set-Cookie"] = append(out["Set-Cookie"], e.cookieLines...)
	cookie.KeepFromSurrogates(response.Header)
	cookie.KeepFromSurrogates(out)
	if response.Header["Cache-Control"] != nil || out["Cache-Control"] == nil {
		cookie.MakePrivate(response.Header)
	}
	// header_down may undo that, but cannot reach the client's header.
	if out["Cache-Control"] != nil || cookie.IsShared(e.headerDown(response, repl), now) {
		cookie.MakePrivate(out)
	}
}

// isSecure believes X-Forwarded-Proto from anyone, since a client that lies only loses its own cookie.
// Caddy has overwritten that header by now, but the replacer reads the client's.
func (e *exchange) isSecure(repl *caddy.Replacer) bool {
	protocols, _ := repl.GetString("http.request.header.X-Forwarded-Proto")
	first, _, _ := strings.Cut(protocols, ",")
	return e.request.TLS != nil || isWord(first, "https")
}

// mayHaveWithheldCookie holds for a form that another site posts. It comes without a cookie that is not Secure, which a new one would replace.
func (e *exchange) mayHaveWithheldCookie() bool {
	origin := e.header.Get("Origin")
	return e.Visitor.IsNew() && !e.IsGet && origin != "" && !strings.HasSuffix(origin, "://"+e.host) && isPageLoad(e.header)
}

// noticeIssuedKey is for a ring without pins. If a backend issues the cookie that it hashes, the user's next request goes astray.
func (e *exchange) noticeIssuedKey(response *http.Response) {
	if e.policy.learner == nil && e.policy.keys.IssuesKey(response.Header, e.key.Text) {
		e.policy.revision.Note(cluster.UnpinnedCookie)
	}
}
