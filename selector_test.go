package consistentring_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/selection"
)

func provision(t testing.TB, c selection.Case) *selection.Subject {
	t.Helper()
	subject, err := c.Provision()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(subject.Close)
	return subject
}

func keyed(key string) *http.Request {
	r := httptest.NewRequest(http.MethodGet, "/", nil)
	r.Header.Set("X-Key", key)
	return selection.Prepare(r)
}

func TestSelectWithoutAParent(t *testing.T) {
	pool := provision(t, selection.Case{Policy: "header", Upstreams: 5}).Pool
	ctx, cancel := caddy.NewContext(caddy.Context{Context: context.Background()})
	defer cancel()
	module, err := ctx.LoadModuleByID("http.reverse_proxy.selection_policies.consistent_ring", json.RawMessage(`{"key": [{"source": "header", "name": "X-Key"}]}`))
	if err != nil {
		t.Fatal(err)
	}
	alone, parented := module.(reverseproxy.Selector), provision(t, selection.Case{Upstreams: 5})
	for i := range 200 {
		// A request that did not come through a Caddy server has no variables and no replacer.
		bare := httptest.NewRequest(http.MethodGet, "/", nil)
		bare.Header.Set("X-Key", fmt.Sprint(i))
		if got, want := alone.Select(pool, bare, nil), parented.Policy.Select(parented.Pool, keyed(fmt.Sprint(i)), nil); got.Dial != want.Dial {
			t.Fatalf("key %d went to %s without a parent and to %s with one", i, got, want)
		}
	}
	for _, key := range []string{"k", ""} {
		if got := alone.Select(nil, keyed(key), nil); got != nil {
			t.Errorf("an empty pool gave %s", got)
		}
	}
}

func TestAttemptsVisitEveryMemberAndStartOver(t *testing.T) {
	s := provision(t, selection.Case{Upstreams: 5, Retries: true})
	for _, key := range []string{"k", ""} {
		var dials []string
		for r := keyed(key); len(dials) < 10; r.Header.Set("X-Key", "edited by header_up") {
			dials = append(dials, s.Policy.Select(s.Pool, r, nil).Dial)
		}
		if distinct := slices.Compact(slices.Sorted(slices.Values(dials[:5]))); len(distinct) != 5 {
			t.Errorf("key %q was tried twice on one upstream: %v", key, dials[:5])
		}
		if key != "" && !slices.Equal(dials[:5], dials[5:]) {
			t.Errorf("key %q was tried on %v, and then on %v", key, dials[:5], dials[5:])
		}
	}
}

func TestFilteredPoolMovesOnlyTheMissingMembersKeys(t *testing.T) {
	s := provision(t, selection.Case{Upstreams: 5})
	for i := range 200 {
		whole, filtered := s.Policy.Select(s.Pool, keyed(fmt.Sprint(i)), nil), s.Policy.Select(s.Pool[1:], keyed(fmt.Sprint(i)), nil)
		if filtered == s.Pool[0] {
			t.Fatalf("key %d went to the upstream that was filtered out", i)
		}
		if whole != s.Pool[0] && whole != filtered {
			t.Fatalf("key %d went from %s to %s", i, whole, filtered)
		}
	}
}

func TestDynamicPoolInAnyOrderWithDuplicates(t *testing.T) {
	static, dynamic := provision(t, selection.Case{Upstreams: 20}), provision(t, selection.Case{Upstreams: 20, Dynamic: true, Shuffled: true})
	random := rand.New(rand.NewPCG(1, 1))
	for i := range 500 {
		var pool reverseproxy.UpstreamPool
		for _, u := range append(slices.Clone(static.Pool), static.Pool[:random.IntN(20)]...) {
			pool = append(pool, &reverseproxy.Upstream{Dial: u.Dial, Host: u.Host})
		}
		random.Shuffle(len(pool), func(a, b int) { pool[a], pool[b] = pool[b], pool[a] })
		got, want := dynamic.Policy.Select(pool, keyed(fmt.Sprint(i)), nil), static.Policy.Select(static.Pool, keyed(fmt.Sprint(i)), nil)
		if got.Dial != want.Dial {
			t.Fatalf("key %d went to %s, want %s", i, got, want)
		}
		if !slices.Contains(pool, got) {
			t.Fatalf("key %d got an upstream that is not from the pool in hand", i)
		}
	}
}

func TestWeightedFallbackKeepsItsWeightsOnARetry(t *testing.T) {
	s := provision(t, selection.Case{Upstreams: 3, Retries: true, Options: `"fallback": {"policy": "weighted_round_robin", "weights": [1, 0, 1]}`})
	for range 50 {
		r := keyed("")
		first, second := s.Policy.Select(s.Pool, r, nil), s.Policy.Select(s.Pool, r, nil)
		if first == second {
			t.Fatalf("%s was tried twice", first)
		}
		if slices.Contains(reverseproxy.UpstreamPool{first, second}, s.Pool[1]) {
			t.Fatalf("tried %s and then %s, of which one has no weight", first, second)
		}
	}
}

func TestSelectAfterCleanup(t *testing.T) {
	s := provision(t, selection.Case{Upstreams: 3})
	before := s.Policy.Select(s.Pool, keyed("k"), nil)
	if s.Close(); s.Policy.Select(s.Pool, keyed("k"), nil) != before {
		t.Error("a request that outlived its config moved")
	}
}

func TestAllocationsDoNotGrowWithThePool(t *testing.T) {
	allocations := func(upstreams int) float64 { return provision(t, selection.Case{Upstreams: upstreams}).Allocations() }
	if small, large := allocations(3), allocations(1000); large > small {
		t.Errorf("%v allocations at 3 upstreams and %v at 1,000", small, large)
	}
}

func FuzzAnyRequestIsRouted(f *testing.F) {
	var subjects []*selection.Subject
	for _, source := range selection.Sources {
		subjects = append(subjects, provision(f, selection.Case{Upstreams: 3, Source: source, Options: `"log_keys": true`}))
	}
	for _, seed := range []string{"", "%", "/%4?%=%zz&&=;", "[", "[::1", "::", "\xff\x00", "{a}{", "k=\"", strings.Repeat("/?a=b&", 200_000)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for i, s := range subjects {
			r := httptest.NewRequest(http.MethodGet, "/", nil)
			r.Host, r.RequestURI, r.URL.Path, r.URL.RawQuery, r.RemoteAddr = text, text, text, text, text
			r.Header = http.Header{"X-Key": {text}, "Cookie": {text, "k=" + text}}
			if s.Policy.Select(s.Pool, selection.Prepare(r), nil) == nil {
				t.Errorf("source %s found no upstream", selection.Sources[i])
			}
		}
	})
}

func BenchmarkSelect(b *testing.B) {
	for _, c := range selection.Cases() {
		for _, c.Policy = range []string{"consistent_ring", "header"} {
			b.Run(c.String()+"/"+c.Policy, func(b *testing.B) {
				s := provision(b, c)
				s.Time(1)
				b.ResetTimer()
				// These replace the usual figures, which would include making the requests.
				b.ReportMetric(selection.Mean(s.Time(1+b.N/selection.Batch)), "ns/op")
				b.ReportMetric(s.Allocations(), "allocs/op")
			})
		}
	}
}

func TestAPlainRequestAllocatesLittle(t *testing.T) {
	const limit = 600
	if bytes := provision(t, selection.Case{Upstreams: 10, UUID: true}).Bytes(); bytes > limit {
		t.Errorf("%d bytes, want at most %d", bytes, limit)
	}
}
