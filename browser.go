package consistentring

import (
	"net/http"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// browser is what an exchange keeps for the source of that name.
type browser struct {
	// lacksCookie is set if the request has no cookie of the ring.
	lacksCookie bool
}

// readBrowser finds the key in a ring that has the browser source.
func (e *exchange) readBrowser() {
	s := e.policy
	e.Cookie = s.revision.Browser.Read(e.header, time.Now())
	e.key = s.keys.Find(e.request, e.Cookie.ID)
	if e.Cookie.ID != "" {
		return
	}
	e.Cookie, e.lacksCookie = cookie.Newcomer(), true
	if e.key.Source == source.NoSource {
		e.key.Text, e.key.Source = e.Cookie.ID, s.keys.Browser
	}
}

func (e *exchange) setCookie(response *http.Response) {
	if e.Basis != route.ByCookie && !e.lacksCookie || !e.MakesHome(len(response.Header["Set-Cookie"]) > 0) {
		return
	}
	// The client's header also goes out when handle_response replaces the response.
	header := response.Header
	if _, discarded := e.writer.(discardedResponse); e.writer != nil && !discarded {
		header = e.writer.Header()
	}
	// Caddy has set X-Forwarded-Proto by now, and has kept the client's only if that is a trusted proxy.
	e.SetCookie(header, e.request.TLS != nil || e.header.Get("X-Forwarded-Proto") == "https")
}
