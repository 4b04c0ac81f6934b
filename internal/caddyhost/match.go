package caddyhost

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

const proxyPrefix = "http.reverse_proxy."

// installMatchers takes lb_retry_match out of the proxy, and puts the ring's own matchers in its place.
func (p *Proxy) installMatchers(ctx caddy.Context, config *Config) error {
	anyResponse, err := config.anyResponse(ctx)
	if err != nil {
		return err
	}
	lb := p.LoadBalancing
	// Caddy shows responses only to a set of matchers with an expression about them. That set comes last, as it cannot judge an error.
	lb.RetryMatch = caddyhttp.MatcherSets{{retryError{p}}, {retryResponse{p}, anyResponse}}
	if len(lb.RetryMatchRaw) == 0 {
		return nil
	}
	sets, err := ctx.LoadModule(lb, "RetryMatchRaw")
	if err != nil {
		return fmt.Errorf("lb_retry_match: %w", err)
	}
	p.MayRetryAny = true
	// A response that is rejected with no retry left has to end as an error that is no passive failure, and only a route can give one.
	p.HandleResponse = slices.Insert(p.HandleResponse, 0, caddyhttp.ResponseHandler{
		Match:  &caddyhttp.ResponseMatcher{Headers: http.Header{rejectedField: {rejectedMark}}},
		Routes: caddyhttp.RouteList{{Handlers: []caddyhttp.MiddlewareHandler{rejecter{}}}},
	})
	return p.match.FromInterface(sets)
}

// rejectedField marks a response for that route. No backend can send a field with a space in its name.
const rejectedField, rejectedMark = "Ring Rejected", "yes"

func markRejected(response *http.Response) { response.Header[rejectedField] = []string{rejectedMark} }

type rejecter struct{}

func (rejecter) ServeHTTP(_ http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	status, _ := ReplacerOf(r.Context()).Get(proxyPrefix + "status_code")
	code, _ := status.(int)
	return proxy.RejectedError(code)
}

func (p *pass) goesRound() bool { return p.stage == retrying || p.stage == retryingBlank }

// retryResponse tells Caddy whether to go round its loop again after a response.
type retryResponse struct{ proxy *Proxy }

func (m retryResponse) MatchWithError(r *http.Request) (bool, error) {
	if ours := m.proxy.passOf(r); ours != nil {
		return ours.goesRound(), nil
	}
	return !m.proxy.ownsLoop && m.proxy.matchesResponse(r), nil
}

// retryError tells it that after an error, other than a failed dial.
type retryError struct{ proxy *Proxy }

func (m retryError) MatchWithError(r *http.Request) (bool, error) {
	if ours := m.proxy.passOf(r); ours != nil {
		return ours.goesRound(), nil
	}
	return m.proxy.Limits.AreWritten() && m.proxy.wouldRetryError(r), nil
}

// RetryRule implements proxy.Host.
func (p *pass) RetryRule(r *http.Request, o proxy.Outcome) proxy.RetryRule {
	host := p.policy.Proxy
	rule := proxy.RetryRule{Possible: p.loopHasRoom()}
	if o.Err == nil {
		rule.Asked = o.Rejected
		rule.Allowed = host.match == nil || o.Rejected || host.matches(r)
		return rule
	}
	matches := host.wouldRetryError(r)
	rule.Asked = matches || isDialError(o.Err)
	rule.Allowed = host.match == nil || matches
	return rule
}

// wouldRetryError is Caddy's rule for a request that has got no response.
func (p *Proxy) wouldRetryError(r *http.Request) bool {
	if p.match == nil {
		return r.Method == http.MethodGet
	}
	repl := ReplacerOf(r.Context())
	repl.Set(proxyPrefix+"is_transport_error", true)
	defer repl.Delete(proxyPrefix + "is_transport_error")
	return p.matches(r)
}

// matches reports whether any set of lb_retry_match matches.
func (p *Proxy) matches(r *http.Request) bool {
	matches, err := p.match.AnyMatchWithError(r)
	p.logMatchError(err)
	return matches && err == nil
}

// Rejects implements proxy.Host.
func (p *pass) Rejects(r *http.Request, response *http.Response, took time.Duration) bool {
	return p.policy.Proxy.rejects(r, response, took)
}

// rejects reports whether lb_retry_match rejects a response. It sets the placeholders that Caddy would set only after the transport.
func (p *Proxy) rejects(r *http.Request, response *http.Response, took time.Duration) bool {
	if p.match == nil {
		return false
	}
	repl := ReplacerOf(r.Context())
	repl.DeleteByPrefix(proxyPrefix + "header.")
	for field, lines := range response.Header {
		repl.Set(proxyPrefix+"header."+field, strings.Join(lines, ","))
	}
	repl.Set(proxyPrefix+"status_code", response.StatusCode)
	repl.Set(proxyPrefix+"status_text", response.Status)
	repl.Set(proxyPrefix+"upstream.latency", took)
	repl.Set(proxyPrefix+"upstream.latency_ms", took.Seconds()*1e3)
	return p.matchesResponse(r)
}

// matchesResponse asks only the sets of lb_retry_match that are about the response, as Caddy does.
func (p *Proxy) matchesResponse(r *http.Request) bool {
	for _, set := range p.match {
		if !slices.ContainsFunc(set, readsResponse) {
			continue
		}
		matches, err := set.MatchWithError(r)
		p.logMatchError(err)
		if matches || err != nil {
			return err == nil
		}
	}
	return false
}

func (p *Proxy) logMatchError(err error) {
	if err != nil {
		p.log.Error("error matching request for retry", zap.Error(err))
	}
}

var aboutResponse = regexp.MustCompile(`^$|^http\.reverse_proxy\.(status_code$|status_text$|upstream\.latency(_ms)?$|header\.)`)

// readsResponse takes any, as Caddy's sets of matchers do. A placeholder whose name is computed has the name "".
func readsResponse(matcher any) bool {
	expression, is := matcher.(*caddyhttp.MatchExpression)
	return is && slices.ContainsFunc(expression.Placeholders(), aboutResponse.MatchString)
}
