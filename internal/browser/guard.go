package browser

import (
	"context"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/browser/cookie"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/caddyhost"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

// Guard is a handler that keeps the browser cookie from backends and shared caches when other handlers take a request over from
// a ring. The ring itself has seen only its proxy's copy of the request, and only its own backend's response.
type Guard struct{}

// ServeHTTP implements caddyhttp.MiddlewareHandler.
func (Guard) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	guarded := collectCookies(r.Context())
	if guarded == nil {
		return next.ServeHTTP(w, r)
	}
	// The header is edited in place, since placeholders read what later handlers write to it.
	if sent := r.Header["Cookie"]; sent != nil {
		guarded.hide(r.Header)
		defer func() { r.Header["Cookie"] = sent }()
	}
	if len(guarded.lines) == 0 {
		return next.ServeHTTP(w, r)
	}
	writer := &cookieWriter{ResponseWriterWrapper: caddyhttp.ResponseWriterWrapper{ResponseWriter: w}, guarded: guarded}
	writer.repl = caddyhost.ReplacerOf(r.Context())
	err := next.ServeHTTP(writer, r)
	if err != nil && !writer.settled {
		// What the response to the error will say to caches is not known here.
		guarded.settle(w.Header(), true)
		return err
	}
	writer.settle(http.StatusOK)
	return err
}

// guardedCookiesVar is the request variable that holds the guardedCookies.
const guardedCookiesVar = "consistent_ring.cookies"

// guardedCookies has the cookies of the rings that a request has passed.
type guardedCookies struct {
	names []string
	// hidden has the pairs that were taken out of the request, and lines the Set-Cookie lines that the rings have added.
	hidden, lines []string
}

// String keeps the cookies out of anything that prints a request's variables.
func (*guardedCookies) String() string { return "cookies" }

// guardedCookiesOf returns nil unless a guard has found a ring with the browser source.
func guardedCookiesOf(ctx context.Context) *guardedCookies {
	guarded, _ := caddyhttp.GetVar(ctx, guardedCookiesVar).(*guardedCookies)
	return guarded
}

// collectCookies adds the cookies of the latest exchange to those of earlier ones. It returns nil if there are none.
func collectCookies(ctx context.Context) *guardedCookies {
	guarded := guardedCookiesOf(ctx)
	for e := range caddyhost.LatestExchange(ctx).Rings {
		r := proxy.ObserverOf[*request](e)
		if r == nil {
			continue
		}
		if guarded == nil {
			guarded = new(guardedCookies)
			caddyhttp.SetVar(ctx, guardedCookiesVar, guarded)
		}
		guarded.names = append(guarded.names, r.visitor.Name)
		guarded.lines = append(guarded.lines, r.cookieLines...)
	}
	return guarded
}

// hide takes the cookies out of a request, and keeps them for later rings.
func (g *guardedCookies) hide(request http.Header) {
	for _, name := range g.names {
		for _, pair := range cookie.Named(request, name) {
			if !slices.Contains(g.hidden, pair) {
				g.hidden = append(g.hidden, pair)
			}
		}
	}
	request["Cookie"] = slices.Clone(request["Cookie"])
	g.removeFrom(request)
}

// reveal puts the hidden cookies in a proxy's copy of the request. g may be nil.
func (g *guardedCookies) reveal(request http.Header) {
	if g != nil && len(g.hidden) > 0 {
		request["Cookie"] = slices.Concat(request["Cookie"], g.hidden)
	}
}

// removeFrom takes the cookies out of a request. g may be nil.
func (g *guardedCookies) removeFrom(request http.Header) {
	if g == nil {
		return
	}
	for _, name := range g.names {
		cookie.Remove(request, name)
	}
}

// settle takes the cookies off a response that caches may share, unless it sets another one, which may begin a session.
// A response that keeps them becomes private.
func (g *guardedCookies) settle(response http.Header, mayBeShared bool) {
	all := response["Set-Cookie"]
	others := slices.DeleteFunc(slices.Clone(all), func(line string) bool { return slices.Contains(g.lines, line) })
	switch {
	case len(others) == len(all):
	case len(others) == 0 && mayBeShared:
		delete(response, "Set-Cookie")
	default:
		cookie.MakePrivate(response)
	}
}

// cookieWriter settles the cookies just before the final header is written.
type cookieWriter struct {
	caddyhttp.ResponseWriterWrapper
	guarded *guardedCookies
	repl    *caddy.Replacer
	settled bool
}

func (w *cookieWriter) settle(status int) {
	if w.settled {
		return
	}
	w.settled = true
	final := w.Header().Clone()
	caddyhost.ApplyDeferred(w.ResponseWriter, status, final, w.repl)
	w.guarded.settle(w.Header(), cookie.IsShared(final, time.Now()))
}

func (w *cookieWriter) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		w.settle(status)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *cookieWriter) Write(b []byte) (int, error) {
	w.settle(http.StatusOK)
	return w.ResponseWriter.Write(b)
}

func (w *cookieWriter) ReadFrom(r io.Reader) (int64, error) {
	w.settle(http.StatusOK)
	return w.ResponseWriterWrapper.ReadFrom(r)
}

func (w *cookieWriter) FlushError() error {
	w.settle(http.StatusOK)
	return http.NewResponseController(w.ResponseWriter).Flush()
}
