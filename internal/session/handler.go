package session

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/caddyhost"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// Learn finds a session id in a backend's response, and pins it to that backend
// before the client can see it. Put it before a reverse proxy whose policy is
// `consistent_ring` with `pin`.
//
// Such a ring learns its own `cookie` and `header` keys without this handler. Use
// it if the id is in another header or in the body, or if a later handler edits it.
type Learn struct {
	// Where the response has the id: `cookie`, `header` or `body`. By default it
	// is in the cookies and headers that the ring takes its key from.
	Source string `json:"source,omitempty"`

	// The name of the cookie or header.
	Name string `json:"name,omitempty"`

	// A regular expression whose first group is the id. `body` needs one, and `header` may have one.
	Regexp string `json:"regexp,omitempty"`

	rule *source.Rule
}

// CaddyModule returns the Caddy module information.
func (*Learn) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.ring_learn", New: func() caddy.Module { return new(Learn) }}
}

// ParseLearn sets up the handler from Caddyfile tokens. Syntax:
//
//	ring_learn [<matcher>] [cookie <name> | header <field> [<regexp>] | body <regexp>]
func ParseLearn(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	h.Next()
	l, args := new(Learn), h.RemainingArgs()
	fields := []*string{&l.Source, &l.Name, &l.Regexp}
	if len(args) > 0 && strings.EqualFold(strings.Trim(args[0], `" `), "body") {
		fields = slices.Delete(fields, 1, 2)
	}
	if len(args) > len(fields) || h.NextBlock(0) {
		return nil, h.Errf("ring_learn: too many arguments; %s, and quote a regexp with spaces", source.RuleUsage)
	}
	for i, arg := range args {
		*fields[i] = arg
	}
	if _, err := source.ParseRule(l.Source, l.Name, l.Regexp); err != nil {
		return nil, h.Errf("ring_learn: %w", err)
	}
	l.Source = strings.ToLower(strings.TrimSpace(l.Source))
	return l, nil
}

// Provision checks the options.
func (l *Learn) Provision(caddy.Context) (err error) {
	l.rule, err = source.ParseRule(l.Source, l.Name, l.Regexp)
	return err
}

// learnHandlersVar is the request variable that holds the learners.
const learnHandlersVar = "consistent_ring.learners"

// learnHandlers has the ring_learn handlers that a request has passed.
type learnHandlers struct {
	readers []*headerReader
}

// String keeps the request out of anything that prints its variables.
func (*learnHandlers) String() string { return "ring_learn" }

// all takes a nil receiver too.
func (l *learnHandlers) all() []*headerReader {
	if l == nil {
		return nil
	}
	return l.readers
}

func learnHandlersOf(ctx context.Context) *learnHandlers {
	f, _ := caddyhttp.GetVar(ctx, learnHandlersVar).(*learnHandlers)
	return f
}

// ServeHTTP implements caddyhttp.MiddlewareHandler.
func (l *Learn) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	f := learnHandlersOf(r.Context())
	if f == nil {
		f = new(learnHandlers)
		caddyhttp.SetVar(r.Context(), learnHandlersVar, f)
	}
	reader := &headerReader{ResponseWriterWrapper: caddyhttp.ResponseWriterWrapper{ResponseWriter: w}, rule: l.rule, request: r}
	f.readers = append(f.readers, reader)
	err := next.ServeHTTP(reader, r)
	reader.returned = true
	return err
}

// headerReader learns from a response's header as the client will get it, and changes nothing.
type headerReader struct {
	caddyhttp.ResponseWriterWrapper
	rule           *source.Rule
	request        *http.Request
	read, returned bool
}

func (h *headerReader) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		h.readHeader(status)
	}
	h.ResponseWriter.WriteHeader(status)
}

func (h *headerReader) Write(b []byte) (int, error) {
	h.readHeader(http.StatusOK)
	return h.ResponseWriter.Write(b)
}

func (h *headerReader) readHeader(status int) {
	if h.read {
		return
	}
	h.read = true
	for e := range caddyhost.LatestExchange(h.request.Context()).Rings {
		r := proxy.ObserverOf[*Request](e)
		if r == nil || !e.HasOwnResponse() {
			continue
		}
		if v := r.VisitOf(e.Try); v.To() != Nobody {
			r.idsIn(v, status, h.Header()).ReadHeader(h.rule)
		}
	}
}

var (
	_ caddy.Provisioner           = (*Learn)(nil)
	_ caddyhttp.MiddlewareHandler = (*Learn)(nil)
)
