package consistentring

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// Only Caddy's loop of tries can reach another upstream with its own header_up, TLS and counts. So the ring borrows
// that loop: it takes the operator's retry options out of the proxy, lets the loop run freely, and ends it by itself.

// passesUnderAnotherPolicy bounds the loop where one of Caddy's policies, which cannot end it, has the ring as its fallback.
const passesUnderAnotherPolicy = 32

// retries has the operator's retry options.
type retries struct {
	limits   route.Limits
	interval time.Duration
	// match is lb_retry_match, or nil.
	match caddyhttp.MatcherSets
	// ownsLoop is false if Caddy still applies the limits, because they are also for the tries of another policy.
	ownsLoop bool
}

// borrowLoop is called while the proxy is being provisioned. isOutermost is set if the ring is the proxy's own policy.
func (p *proxy) borrowLoop(ctx caddy.Context, anyResponse *caddyhttp.MatchExpression, isOutermost bool) error {
	lb := p.LoadBalancing
	p.limits = route.Limits{Retries: lb.Retries, Duration: time.Duration(lb.TryDuration)}
	if err := p.loadMatch(ctx); err != nil {
		return err
	}
	// Caddy shows responses only to a set of matchers with an expression about them. That set comes last, as it cannot judge an error.
	lb.RetryMatch = caddyhttp.MatcherSets{{retryError{p}}, {retryResponse{p}, anyResponse}}
	p.ownsLoop = isOutermost || !p.limits.AreWritten()
	if !p.ownsLoop {
		return nil
	}
	if p.limits.AreWritten() {
		p.interval = time.Duration(lb.TryInterval)
	}
	if p.limits.Duration > 0 && p.interval == 0 {
		p.interval = defaultTryInterval
	}
	lb.Retries, lb.TryDuration, lb.TryInterval = math.MaxInt, 0, 0
	if !isOutermost {
		lb.Retries = passesUnderAnotherPolicy
	}
	return nil
}

const defaultTryInterval = 250 * time.Millisecond

func (p *proxy) loadMatch(ctx caddy.Context) error {
	if len(p.LoadBalancing.RetryMatchRaw) == 0 {
		return nil
	}
	sets, err := ctx.LoadModule(p.LoadBalancing, "RetryMatchRaw")
	if err != nil {
		return fmt.Errorf("lb_retry_match: %w", err)
	}
	// A response that is rejected with no retry left has to end as an error that is no passive failure, and only a route can give one.
	p.HandleResponse = slices.Insert(p.HandleResponse, 0, caddyhttp.ResponseHandler{
		Match:  &caddyhttp.ResponseMatcher{Headers: http.Header{rejectedField: {rejectedMark}}},
		Routes: caddyhttp.RouteList{{Handlers: []caddyhttp.MiddlewareHandler{rejecter{}}}},
	})
	return p.match.FromInterface(sets)
}

// rejectedField marks the response for that route. No backend can send a field with a space in its name.
const rejectedField, rejectedMark = "Ring Rejected", "yes"

func markRejected(response *http.Response) { response.Header[rejectedField] = []string{rejectedMark} }

type rejecter struct{}

func (rejecter) ServeHTTP(_ http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	status, _ := replacerOf(r.Context()).Get(proxyPrefix + "status_code")
	code, _ := status.(int)
	return errRejected(code)
}

func errRejected(status int) error {
	return caddyhttp.Error(status, fmt.Errorf("upstream response matched retry_match (status %d)", status))
}

// anyResponse is compiled once for each config, as that is slow.
func (g *generation) anyResponse(ctx caddy.Context) (*caddyhttp.MatchExpression, error) {
	if g.responseMatcher != nil {
		return g.responseMatcher, nil
	}
	matcher := &caddyhttp.MatchExpression{Expr: "{http.reverse_proxy.status_code} >= 0"}
	if err := matcher.Provision(ctx); err != nil {
		return nil, fmt.Errorf("preparing retries: %w", err)
	}
	g.responseMatcher = matcher
	return matcher, nil
}

// routed returns the exchange of the try that the transport has just had, or nil if another policy has routed that.
func (p *proxy) routed(r *http.Request) *exchange {
	e := latestExchange(r.Context())
	if e == nil || e.policy.proxy != p || e.isStale {
		return nil
	}
	return e
}

// retryResponse tells Caddy whether to go round its loop again after a response.
type retryResponse struct{ proxy *proxy }

func (m retryResponse) MatchWithError(r *http.Request) (bool, error) {
	if e := m.proxy.routed(r); e != nil {
		return e.goesOn, nil
	}
	return !m.proxy.ownsLoop && m.proxy.matchesResponse(r), nil
}

// retryError tells it that after an error, other than a failed dial.
type retryError struct{ proxy *proxy }

func (m retryError) MatchWithError(r *http.Request) (bool, error) {
	if e := m.proxy.routed(r); e != nil {
		return e.goesOn, nil
	}
	return m.proxy.limits.AreWritten() && m.proxy.wouldRetryError(r), nil
}

// wouldRetryError is Caddy's rule for a request that has got no response.
func (p *proxy) wouldRetryError(r *http.Request) bool {
	if p.match == nil {
		return r.Method == http.MethodGet
	}
	repl := replacerOf(r.Context())
	repl.Set(proxyPrefix+"is_transport_error", true)
	defer repl.Delete(proxyPrefix + "is_transport_error")
	return p.matches(r)
}

// matches reports whether any set of lb_retry_match matches.
func (p *proxy) matches(r *http.Request) bool {
	matches, err := p.match.AnyMatchWithError(r)
	p.logMatchError(err)
	return matches && err == nil
}

// loopHasRoom reports whether Caddy would go round again if it were told to.
func (p *proxy) loopHasRoom(e *exchange) bool {
	lb := p.LoadBalancing
	if lb.Retries > 0 && e.passes > lb.Retries {
		return false
	}
	return lb.TryDuration == 0 || time.Since(e.Arrival()) < time.Duration(lb.TryDuration)
}

// final hides that an error is a failed dial, which Caddy would retry without asking.
func final(err error) error {
	if isDialError(err) {
		return errors.New(err.Error())
	}
	return err
}

func isDialError(err error) bool {
	_, is := errors.AsType[reverseproxy.DialError](err)
	return is
}

// rejects reports whether lb_retry_match rejects a response. It sets the placeholders that Caddy would set only after the transport.
func (p *proxy) rejects(r *http.Request, response *http.Response, took time.Duration) bool {
	if p.match == nil {
		return false
	}
	repl := replacerOf(r.Context())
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
func (p *proxy) matchesResponse(r *http.Request) bool {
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

func (p *proxy) logMatchError(err error) {
	if err != nil {
		p.log.Error("error matching request for retry", zap.Error(err))
	}
}

const proxyPrefix = "http.reverse_proxy."

var aboutResponse = regexp.MustCompile(`^$|^http\.reverse_proxy\.(status_code$|status_text$|upstream\.latency(_ms)?$|header\.)`)

// readsResponse takes any, as Caddy's sets of matchers do. A placeholder whose name is computed has the name "".
func readsResponse(matcher any) bool {
	expression, is := matcher.(*caddyhttp.MatchExpression)
	return is && slices.ContainsFunc(expression.Placeholders(), aboutResponse.MatchString)
}

func replacerOf(ctx context.Context) *caddy.Replacer {
	repl, _ := ctx.Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	return repl
}
