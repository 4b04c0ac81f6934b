package browser

import (
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/caddyhost"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/session"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// Observe implements proxy.Observer. It gives the browser its cookie, if that is due and no shared cache would store it.
func (r *request) Observe(response *http.Response) {
	v := r.session.VisitOf(r.Try)
	if v.To() == session.Nobody || v.IsDetour || !r.needsCookie(v, response.Header["Set-Cookie"] != nil) {
		return
	}
	// The client's header also goes out when handle_response replaces the response.
	out := response.Header
	if r.Writer != nil {
		out = r.Writer.Header()
	}
	now := time.Now()
	edited := caddyhost.AfterHeaderDown(r.Exchange, response)
	occasion := r.describeOccasion(edited["Set-Cookie"])
	if occasion.Apps == nil {
		isShared := cookie.IsShared(caddyhost.FinalHeader(r.Exchange, response, out), now)
		if isShared || !occasion.Secure && r.mayHaveWithheldCookie() {
			return
		}
	}

	p := poolOf(v.Pool)
	occasion.Name = r.nameBeside(p, occasion.Apps, now)
	occasion.Backend = v.To().String()
	if !r.visitor.returning && !v.TriesOutDrained() {
		p.noteUncounted(r.visitor.ID, v.To())
	}
	if r.visitor.isNew() {
		p.feature.cookie.NoteIssued(occasion.Apps)
	}
	r.cookieLines = p.feature.cookie.Lines(occasion, now)
	out["Set-Cookie"] = append(out["Set-Cookie"], r.cookieLines...)
	r.keepFromCaches(response, out, now)
}

// needsCookie reports whether the browser is to get a cookie with this response.
//
// A backend that has failed a newcomer is not its home. But an app that errs may still have begun a session, as it has if it sets a cookie.
func (r *request) needsCookie(v *session.Visit, appSetsCookie bool) bool {
	atHome := v.IsOn(r.visitor.home)
	if !r.byCookie && !r.visitor.isNew() && !atHome {
		return false
	}
	beginsSession := v.Result == backend.ServerError && appSetsCookie && !v.MovesPin
	if v.Result != backend.Answered && v.Outcome != balance.Pinned && !beginsSession {
		return false
	}
	isDue := poolOf(v.Pool).feature.cookie.Due(r.visitor.Cookie, r.session.Arrival())
	return appSetsCookie || !atHome || !r.visitor.current || isDue
}

// describeOccasion takes the app's own Set-Cookie lines.
func (r *request) describeOccasion(apps []string) cookie.Occasion {
	secure := r.isSecure()
	isFramed := r.Header.Get("Sec-Fetch-Site") == "cross-site" && r.Header.Get("Sec-Fetch-Dest") == "iframe"
	return cookie.Occasion{
		ID:     r.visitor.ID,
		Record: r.record,
		Host:   strings.ToLower((&url.URL{Host: r.HostHeader}).Hostname()),
		Apps:   apps,
		Secure: secure,
		// Over plain HTTP, Partitioned cannot be had.
		Framed: isFramed && secure,
	}
}

// isSecure believes X-Forwarded-Proto from anyone, since a client that lies only loses its own cookie.
// Caddy has overwritten that header by now, but the replacer reads the client's.
func (r *request) isSecure() bool {
	protocols, _ := caddyhost.ReplacerOf(r.Context).GetString("http.request.header.X-Forwarded-Proto")
	first, _, _ := strings.Cut(protocols, ",")
	return r.HTTP.TLS != nil || strings.EqualFold(strings.Trim(first, `" `), "https")
}

// mayHaveWithheldCookie holds for a form that another site posts. It comes without a cookie that is not Secure, which a new one would replace.
func (r *request) mayHaveWithheldCookie() bool {
	origin := r.Header.Get("Origin")
	isCrossSite := origin != "" && !strings.HasSuffix(origin, "://"+r.HostHeader)
	return r.visitor.isNew() && !r.IsGet && isCrossSite && source.IsPageLoad(r.Header)
}

// nameBeside returns the name for the browser's cookie, in a response with the app's own Set-Cookie lines.
// It remembers if the app uses the ring's name.
func (r *request) nameBeside(p *pool, apps []string, now time.Time) string {
	b, name := p.feature.cookie, r.visitor.Name
	if cookie.Sets(apps, b.Name) {
		p.feature.seen.nameTaken.Store(now.UnixMilli())
	}
	for b.DefaultName && cookie.Sets(apps, name) {
		name = b.InFront(name)
	}
	return name
}

// keepFromCaches makes a response that has the cookie private. out is the client's header.
func (r *request) keepFromCaches(response *http.Response, out http.Header, now time.Time) {
	cookie.KeepFromSurrogates(response.Header)
	cookie.KeepFromSurrogates(out)
	if response.Header["Cache-Control"] != nil || out["Cache-Control"] == nil {
		cookie.MakePrivate(response.Header)
	}
	// header_down may undo that, but cannot reach the client's header.
	if out["Cache-Control"] != nil || cookie.IsShared(caddyhost.AfterHeaderDown(r.Exchange, response), now) {
		cookie.MakePrivate(out)
	}
}
