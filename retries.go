package consistentring

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// The most further tries that the ring allows itself. Each one makes Caddy ask a dynamic source again.
const mostRetries, mostDynamicRetries = 32, 5

// retries is how the ring steers Caddy's loop of tries. Only that loop can reach another upstream with its own header_up, TLS and counts.
type retries struct {
	// steered is set once the ring's matchers are in the proxy.
	steered bool
	// own is set if the operator has asked for no retries, so that the ring alone decides about each.
	own bool
	// matched is set if the operator has written lb_retry_match.
	matched bool
}

// steerRetries is called while the proxy is being provisioned, before it adds the operator's matchers.
func (p *proxy) steerRetries(anyResponse *caddyhttp.MatchExpression) {
	if p.steered {
		return
	}
	lb := p.LoadBalancing
	p.steered, p.own = true, lb.Retries == 0 && lb.TryDuration == 0
	if p.own {
		lb.Retries = min(len(p.Upstreams)+1, mostRetries)
		if p.DynamicUpstreamsRaw != nil {
			lb.Retries = max(lb.Retries, mostDynamicRetries)
		}
	}
	// An error from the transport would count as a passive failure, and a response that a matcher
	// rejects does not. Caddy shows responses only to a set of matchers with an expression about them.
	lb.RetryMatch = caddyhttp.MatcherSets{{retryResponse{}, anyResponse}, {retryError{p}}}
}

// anyResponse is compiled once for each config, as that is slow.
func (g *generation) anyResponse(ctx caddy.Context) (*caddyhttp.MatchExpression, error) {
	if g.responseMatcher != nil {
		return g.responseMatcher, nil
	}
	matcher := &caddyhttp.MatchExpression{Expr: "{http.reverse_proxy.status_code} > 0"}
	if err := matcher.Provision(ctx); err != nil {
		return nil, fmt.Errorf("preparing retries: %w", err)
	}
	g.responseMatcher = matcher
	return matcher, nil
}

// retryResponse matches a response that the ring has set aside to try another backend.
type retryResponse struct{}

func (retryResponse) MatchWithError(r *http.Request) (bool, error) {
	e := latestExchange(r.Context())
	return e != nil && e.goesElsewhere && e.setAsideNow, nil
}

// retryError matches a request that has failed with no response, and is to be routed again.
type retryError struct{ proxy *proxy }

func (m retryError) MatchWithError(r *http.Request) (bool, error) {
	e := latestExchange(r.Context())
	if e != nil && (m.proxy.own || e.Call.Repeatable) {
		return e.goesElsewhere, nil
	}
	// This is Caddy's rule, which it applies only while there are no matchers at all.
	return !m.proxy.own && !m.proxy.matched && r.Method == http.MethodGet, nil
}

// canRetry reports whether Caddy has a retry left for the request.
func (p *proxy) canRetry(e *exchange) bool {
	lb := p.LoadBalancing
	return p.steered && (lb.Retries == 0 || e.tries <= lb.Retries) &&
		(lb.TryDuration == 0 || time.Now().Before(e.TryUntil))
}

// final keeps Caddy from retrying a failed dial by the retries that the ring has given it.
func (p *proxy) final(err error) error {
	if _, refused := errors.AsType[reverseproxy.DialError](err); refused && p.own {
		return errors.New(err.Error())
	}
	return err
}

// rejects reports whether lb_retry_match will reject a response. Caddy decides that only after the transport has returned.
func (p *proxy) rejects(r *http.Request, response *http.Response, took time.Duration) bool {
	repl, ok := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	if !p.matched || !ok {
		return false
	}
	repl.DeleteByPrefix(responsePrefix + "header.")
	for field, lines := range response.Header {
		repl.Set(responsePrefix+"header."+field, strings.Join(lines, ","))
	}
	repl.Set(responsePrefix+"status_code", response.StatusCode)
	repl.Set(responsePrefix+"status_text", response.Status)
	repl.Set(responsePrefix+"upstream.latency", took)
	repl.Set(responsePrefix+"upstream.latency_ms", took.Seconds()*1e3)
	for _, set := range p.LoadBalancing.RetryMatch {
		if !slices.ContainsFunc(set, readsResponse) {
			continue
		}
		if matches, err := set.MatchWithError(r); matches || err != nil {
			return matches
		}
	}
	return false
}

const responsePrefix = "http.reverse_proxy."

var aboutResponse = regexp.MustCompile(`^$|^http\.reverse_proxy\.(status_code$|status_text$|upstream\.latency(_ms)?$|header\.)`)

// readsResponse takes any, as Caddy's sets of matchers do. A placeholder whose name is computed has the name "".
func readsResponse(matcher any) bool {
	expression, is := matcher.(*caddyhttp.MatchExpression)
	return is && slices.ContainsFunc(expression.Placeholders(), aboutResponse.MatchString)
}
