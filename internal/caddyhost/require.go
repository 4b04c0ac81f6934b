package caddyhost

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// assumption is something that the module relies on, and that Caddy does not promise.
type assumption struct {
	// name is that of its test, without "Test".
	name      string
	statement string
	// neededBy has the configs that are refused if it does not hold.
	neededBy usage
	// check tries it out on handlers of its own, once in a process. It may be nil.
	check func(caddy.Context) error
	// inspect looks for it in the config that is being provisioned, for each ring. It may be nil.
	inspect func(caddy.Context) error

	once sync.Once
	// checkErr is the result of check.
	checkErr error
}

// usage is a set of things that a config may use.
type usage uint8

const (
	everyRing usage = 1 << iota
	withDynamicUpstreams
	withRetryMatch
	withKeptSockets
	withErrorRoutes
	withOtherCaddyTransport
	withBrowser
)

// workarounds says how a config can do without a usage.
var workarounds = map[usage]string{
	withDynamicUpstreams:    "list the upstreams in place of a dynamic source",
	withRetryMatch:          "remove lb_retry_match",
	withKeptSockets:         "set stream_close_delay in this reverse_proxy",
	withErrorRoutes:         "remove handle_errors",
	withOtherCaddyTransport: "use the http transport",
	withBrowser:             "use another key source than browser",
}

// requireAssumptions returns an error if this Caddy breaks an assumption that any of the usages needs.
func requireAssumptions(ctx caddy.Context, used usage) error {
	for _, a := range assumptions {
		if a.neededBy&used == 0 {
			continue
		}
		if err := a.verify(ctx); err != nil {
			return a.refusal(used, err)
		}
	}
	return nil
}

// verify returns what it has seen if the assumption does not hold.
func (a *assumption) verify(ctx caddy.Context) error {
	if a.inspect != nil {
		if err := a.inspect(ctx); err != nil {
			return err
		}
	}
	// Outside a config, no reverse proxy can be provisioned.
	if a.check == nil || !hasEventsApp(ctx) {
		return nil
	}
	a.once.Do(func() { a.checkErr = runCheck(ctx, a.check) })
	return a.checkErr
}

// refusal returns the error for a config that needs the assumption.
func (a *assumption) refusal(used usage, seen error) error {
	_, version := caddy.Version()
	fixes := []string{"update the module caddy-consistent-ring", "build with Caddy " + knownGoodCaddy}
	if workaround, exists := workarounds[a.neededBy&used]; exists {
		fixes = append(fixes, workaround)
	}
	return fmt.Errorf("this ring cannot work in Caddy %s: it assumes that %s (%s), but %w; %s",
		version, a.statement, a.name, seen, strings.Join(fixes, ", or "))
}

// usage returns what a proxy uses, once all its rings are provisioned.
func (p *Proxy) usage(ctx caddy.Context) (used usage) {
	if p.DynamicUpstreamsRaw != nil || p.DynamicUpstreams != nil {
		used |= withDynamicUpstreams
	}
	if p.match != nil {
		used |= withRetryMatch
	}
	if p.KeepsSockets {
		used |= withKeptSockets
	}
	if hasErrorRoutes(ctx) {
		used |= withErrorRoutes
	}
	if isOtherCaddyTransport(p.transport) {
		used |= withOtherCaddyTransport
	}
	return used
}

// hasErrorRoutes reports whether the server, or a subroute that is being provisioned, has routes for errors.
func hasErrorRoutes(ctx caddy.Context) bool {
	if server := serverOf(ctx); server != nil && server.Errors != nil {
		return true
	}
	return slices.ContainsFunc(ctx.Modules(), func(module caddy.Module) bool {
		subroute, is := module.(*caddyhttp.Subroute)
		return is && subroute.Errors != nil
	})
}

func hasEventsApp(ctx caddy.Context) bool {
	_, err := ctx.AppIfConfigured("events")
	return err == nil
}
