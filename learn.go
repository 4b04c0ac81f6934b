package consistentring

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/key"
)

// learner pins an id that a backend issues to that backend, before the client can see it.
type learner struct {
	// Where the answer has the id: `cookie`, `header` or `body`. By default it
	// is in the cookies and headers that the ring takes its key from.
	Source string `json:"source,omitempty"`

	// The name of the cookie or header.
	Name string `json:"name,omitempty"`

	// A regular expression whose first group is the id. `body` needs one, and `header` may have one.
	Regexp string `json:"regexp,omitempty"`

	// sources is nil for a bare learner.
	sources    []key.Source
	pattern    *regexp.Regexp
	generation *generation
}

// CaddyModule returns the Caddy module information.
func (*learner) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.ring_learn", New: func() caddy.Module { return new(learner) }}
}

const learnUsage = `write "ring_learn" alone, or with "cookie <name>", "header <field> [<regexp>]" or "body <regexp>"`

// parseLearner sets up the handler from Caddyfile tokens. Syntax:
//
//	ring_learn [<matcher>] [cookie <name> | header <field> [<regexp>] | body <regexp>]
func parseLearner(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	h.Next()
	l, args := new(learner), h.RemainingArgs()
	fields := []*string{&l.Source, &l.Name, &l.Regexp}
	if len(args) > 0 && isWord(args[0], "body") {
		fields = slices.Delete(fields, 1, 2)
	}
	if len(args) > len(fields) || h.NextBlock(0) {
		return nil, h.Errf("ring_learn: too many arguments; %s, and quote a regexp with spaces", learnUsage)
	}
	for i, arg := range args {
		*fields[i] = arg
	}
	if err := l.compile(); err != nil {
		return nil, h.Errf("ring_learn: %w", err)
	}
	return l, nil
}

func (l *learner) compile() (err error) {
	switch l.Source = strings.ToLower(strings.TrimSpace(l.Source)); {
	case l.Source == "" && l.Name+l.Regexp == "":
		return nil
	case l.Source == "body" && l.Name == "" && l.Regexp != "":
	case l.Source == "cookie" && l.Regexp == "", l.Source == "header":
		source, err := key.Source{Source: l.Source, Name: l.Name}.Clean()
		if l.sources = []key.Source{source}; err != nil || l.Regexp == "" {
			return err
		}
	default:
		return errors.New(learnUsage)
	}
	if l.pattern, err = regexp.Compile(l.Regexp); err != nil {
		return fmt.Errorf("%w; use Go's syntax, in backticks, as in `\"sid\":\"([^\"]+)\"`", err)
	}
	if l.pattern.NumSubexp() == 0 {
		return fmt.Errorf("the regexp %q has no group; put parentheses around the part that is the id", l.Regexp)
	}
	return nil
}

// Provision refuses a config in which there is no pin to learn.
func (l *learner) Provision(ctx caddy.Context) (err error) {
	if err := l.compile(); err != nil {
		return err
	}
	if l.generation, err = generationOf(ctx); err != nil {
		return err
	}
	if g := l.generation; !g.hasPins {
		if g.hasPins = g.Pinned() || awaitsPinnedRing(ctx); !g.hasPins {
			return errors.New(`there is no ring with pins to learn for; add "pin" to the block of lb_policy consistent_ring, or remove ring_learn`)
		}
	}
	return nil
}

var pinInJSON = regexp.MustCompile(`"pin"\s*:\s*\{`)

// awaitsPinnedRing looks through the routes that Caddy has yet to provision, as a ring mostly comes after its learner.
func awaitsPinnedRing(ctx caddy.Context) bool {
	modules := ctx.Modules()
	at := slices.IndexFunc(modules, func(m caddy.Module) bool { return caddy.GetModuleID(m) == "http" })
	if at < 0 {
		// Outside the HTTP app there is no telling.
		return true
	}
	for _, server := range modules[at].(*caddyhttp.App).Servers {
		routes := slices.Clone(listedRoutes(server))
		for _, named := range server.NamedRoutes {
			routes = append(routes, *named)
		}
		for _, route := range routes {
			if slices.ContainsFunc(route.HandlersRaw, func(raw json.RawMessage) bool { return pinInJSON.Match(raw) }) {
				return true
			}
		}
	}
	return false
}

// Cleanup lets go of the config.
func (l *learner) Cleanup() error {
	if l.generation == nil {
		return nil
	}
	return l.generation.leave()
}

func (l *learner) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	answer := &answerReader{ResponseWriterWrapper: caddyhttp.ResponseWriterWrapper{ResponseWriter: w}, learner: l, request: r}
	// The proxy panics to abort an answer.
	defer answer.release()
	err := next.ServeHTTP(answer, r)
	if err == nil {
		answer.search(true)
	}
	return err
}

var (
	_ caddy.Provisioner           = (*learner)(nil)
	_ caddy.CleanerUpper          = (*learner)(nil)
	_ caddyhttp.MiddlewareHandler = (*learner)(nil)
)
