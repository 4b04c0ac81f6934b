package caddyhost

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// These are the checks of how Caddy treats a request. assumptions.go says what each is for.
// A check's error says what it has seen, and follows the word "but" in the refusal of a config.

func checkTriesReachTransport(ctx caddy.Context) error {
	t := new(trial)
	var inFlight int
	var address string
	t.onSend = func(r *http.Request) {
		inFlight = t.upstream.NumRequests()
		address, _ = ReplacerOf(r.Context()).GetString(proxyPrefix + "upstream.address")
	}
	if err := t.load(ctx); err != nil {
		return err
	}
	upgrade := trialRequest(http.MethodGet)
	upgrade.Header.Set("Connection", "Upgrade")
	upgrade.Header.Set("Upgrade", "websocket")
	kinds := []struct {
		name    string
		request *http.Request
	}{
		{"a GET", trialRequest(http.MethodGet)},
		{"a POST", trialRequest(http.MethodPost)},
		{"a WebSocket", upgrade},
	}
	for _, kind := range kinds {
		t.sent = 0
		_ = t.serve(kind.request)
		if err := t.expect(kind.name, 1, 0); err != nil {
			return err
		}
		if inFlight != 1 {
			return fmt.Errorf("%s counted as %d requests in flight", kind.name, inFlight)
		}
		if address != trialAddress {
			return fmt.Errorf("the placeholder for the upstream's address was %q", address)
		}
	}
	return nil
}

func checkRequestPointer(ctx caddy.Context) error {
	t := &trial{errs: []error{errTrial}, retriesErrors: true}
	if err := t.load(ctx); err != nil {
		return err
	}
	r := trialRequest(http.MethodGet)
	_ = t.serve(r)
	_ = t.serve(r)
	switch {
	case len(t.selected) != 3:
		return fmt.Errorf("two passes, one with a retry, had %d tries", len(t.selected))
	case t.selected[1] != t.selected[0]:
		return errors.New("a retry had another pointer")
	case t.selected[2] == t.selected[0]:
		return errors.New("a second pass had the same pointer")
	}
	return nil
}

func checkVariables(ctx caddy.Context) error {
	t := &trial{errs: []error{errTrial}, retriesErrors: true}
	isSet := func(r *http.Request) bool { return caddyhttp.GetVar(r.Context(), passVar) == t }
	t.onSelect = func(r *http.Request) bool {
		if len(t.selected) == 1 {
			caddyhttp.SetVar(r.Context(), passVar, t)
		}
		return true
	}
	triesWithVariable := 0
	t.onSend = func(r *http.Request) {
		if isSet(r) {
			triesWithVariable++
		}
	}
	if err := t.load(ctx); err != nil {
		return err
	}
	r := trialRequest(http.MethodGet)
	_ = t.serve(r)
	switch {
	case triesWithVariable != 2:
		return fmt.Errorf("the transport saw it in %d of 2 tries", triesWithVariable)
	case !isSet(r):
		return errors.New("the request that the proxy was given lacked it")
	case isSet(prepared(r, caddy.NewReplacer())):
		return errors.New("a subrequest had it")
	}
	return nil
}

func checkNoUpstreamRetried(ctx caddy.Context) error {
	t := new(trial)
	t.onSelect = func(*http.Request) bool { return len(t.selected) > 1 }
	if err := t.run(ctx, http.MethodPost); err != nil {
		return err
	}
	return t.expect("a request that found no upstream at first", 1, 0)
}

func checkDialErrorRetried(ctx caddy.Context) error {
	dialError := reverseproxy.NewDialError(errTrial)
	t := &trial{errs: []error{dialError, final(dialError)}}
	if err := t.run(ctx, http.MethodPost); err != nil {
		return err
	}
	return t.expect("a DialError and then another error", 2, 2)
}

func checkRejectedResponse(ctx caddy.Context) error {
	t := new(trial)
	t.response = blankResponse() //nolint:bodyclose // It has none.
	t.onSend = func(*http.Request) {
		if t.sent > 1 {
			t.response = nil
		}
	}
	t.onProvision = func(ctx caddy.Context) error {
		anyResponse, err := new(Config).anyResponse(ctx)
		isFirstTry := trialMatcher(func() bool { return t.sent == 1 })
		lb := t.proxy.LoadBalancing
		lb.RetryMatch = append(lb.RetryMatch, caddyhttp.MatcherSet{isFirstTry, anyResponse})
		return err
	}
	if err := t.run(ctx, http.MethodPost); err != nil {
		return err
	}
	return t.expect("a rejected response", 2, 0)
}

func checkCanceled(ctx caddy.Context) error {
	t := &trial{errs: []error{context.Canceled}, retriesErrors: true}
	if err := t.run(ctx, http.MethodGet); err != nil {
		return err
	}
	return t.expect("a canceled request", 1, 0)
}

// checkDialErrorTexts opens no socket: a dial fails before that if its network is unknown or its deadline has passed.
func checkDialErrorTexts(ctx caddy.Context) error {
	transport := new(reverseproxy.HTTPTransport)
	if err := transport.Provision(ctx); err != nil {
		return fmt.Errorf("a transport for the check did not load: %w", err)
	}
	expired, cancel := context.WithDeadline(ctx, time.Time{}.Add(1))
	defer cancel()
	_, failure := transport.Transport.DialContext(ctx, "none", "127.0.0.1:0")
	_, timeout := transport.Transport.DialContext(expired, "tcp", "127.0.0.1:0")

	p := &Proxy{transport: &trial{errs: []error{failure, timeout}}}
	failed := p.send(trialRequest(http.MethodGet))
	timedOut := p.send(trialRequest(http.MethodGet))
	switch {
	case !failed.Unsent:
		return fmt.Errorf("%q was not taken for a failed dial", fmt.Sprint(failure))
	case failed.TimedOut:
		return fmt.Errorf("%q was taken for a timeout", fmt.Sprint(failure))
	case !timedOut.TimedOut:
		return fmt.Errorf("%q was not taken for a timeout", fmt.Sprint(timeout))
	}
	return nil
}

func checkCopyServes(ctx caddy.Context) error {
	original := &trial{options: `"headers": {"request": {"set": {"Header-Up": ["yes"]}}},`}
	if err := original.load(ctx); err != nil {
		return err
	}
	handler := *original.proxy
	copied := &trial{handler: &handler, upstream: StandIn(trialAddress)}
	handler.LoadBalancing = &reverseproxy.LoadBalancing{SelectionPolicy: copied}
	handler.Transport = copied
	copied.onSelect = func(r *http.Request) bool {
		r.Header.Set("Edited", "yes")
		r.Body = io.NopCloser(strings.NewReader("yes"))
		r.ContentLength = int64(len("yes"))
		return true
	}
	var header http.Header
	var body []byte
	copied.onSend = func(r *http.Request) {
		header = r.Header.Clone()
		if r.Body != nil {
			body, _ = io.ReadAll(r.Body)
		}
	}
	_ = copied.serve(trialRequest(http.MethodPost))
	switch {
	case copied.sent != 1:
		return fmt.Errorf("the copy's transport got %d tries, not 1", copied.sent)
	case header.Get("Header-Up") != "yes":
		return errors.New("the copy did not apply header_up")
	case header.Get("Edited") != "yes":
		return errors.New("the policy's header was not sent")
	case string(body) != "yes":
		return errors.New("the policy's body was not sent")
	}
	return nil
}

func checkProviderOrder(caddy.Context) error {
	repl := caddy.NewReplacer()
	repl.Map(func(string) (any, bool) { return "provided", true })
	prepared(bareTrialRequest(http.MethodGet), repl)
	repl.Set(proxyPrefix+"upstream.host", "set")
	if value, _ := repl.GetString("http.request.method"); value != "provided" {
		return errors.New("the server's provider came before an earlier one")
	}
	if value, _ := repl.GetString(proxyPrefix + "upstream.host"); value != "set" {
		return errors.New("a provider came before a value that was set")
	}
	return nil
}

func checkDeferredHeaders(caddy.Context) error {
	directive := headers.Handler{Response: &headers.RespHeaderOps{
		HeaderOps: &headers.HeaderOps{Set: http.Header{"Deferred": {"yes"}}},
		Require:   &caddyhttp.ResponseMatcher{StatusCode: []int{http.StatusOK}},
	}}
	matched, unmatched := http.Header{}, http.Header{}
	next := caddyhttp.HandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		ApplyDeferred(w, http.StatusOK, matched, ReplacerOf(r.Context()))
		ApplyDeferred(w, http.StatusNotFound, unmatched, ReplacerOf(r.Context()))
		return nil
	})
	_ = directive.ServeHTTP(discardedResponse{}, trialRequest(http.MethodGet), next)
	switch {
	case matched.Get("Deferred") != "yes":
		return errors.New("its edits were not found")
	case unmatched.Get("Deferred") != "":
		return errors.New("its condition was not found")
	}
	return nil
}
