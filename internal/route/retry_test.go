package route_test

import (
	"net/http"
	"slices"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

func TestWhatFollowsEachResult(t *testing.T) {
	const get, post, keyless = http.MethodGet, http.MethodPost, ""
	for name, c := range map[string]struct {
		key, method string
		// result is how each try ends, on all three backends.
		result backend.Result
		// retries is lb_retries.
		retries int
		// backends is how many get the request, each once.
		backends int
	}{
		"a refused POST goes to every backend":       {"k", post, backend.Refused, 0, 3},
		"lb_retries bounds that":                     {"k", post, backend.Refused, 1, 2},
		"a key stays after a lost connection":        {"k", get, backend.ConnectionLost, 0, 1},
		"unless the operator asks for retries":       {"k", get, backend.ConnectionLost, 2, 3},
		"a key stays after a gateway error":          {"k", get, backend.GatewayError, 0, 1},
		"a keyless GET is lost twice at most":        {keyless, get, backend.ConnectionLost, 0, 2},
		"a keyless GET gets two gateway errors":      {keyless, get, backend.GatewayError, 0, 2},
		"a server error is final":                    {keyless, get, backend.ServerError, 0, 1},
		"a POST that may have arrived is not resent": {keyless, post, backend.ConnectionLost, 0, 1},
	} {
		t.Run(name, func(t *testing.T) {
			fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
				p.Configure = func(config *fakeproxy.Config) { config.Settings.Limits.Retries = c.retries }
				backends := fakeproxy.Backends("a:1", "b:1", "c:1")
				for _, b := range backends {
					b.EndWith(c.result)
				}
				went := p.Load(backends...).Do(fakeproxy.NewRequest(t.Context(), c.method, "/", c.key, "")).Went
				if len(went) != c.backends {
					t.Errorf("the request went to %v, want %d tries", went, c.backends)
				}
				if distinct := slices.Compact(slices.Sorted(slices.Values(went))); len(distinct) != len(went) {
					t.Errorf("the request went to %v, and so to one backend twice", went)
				}
			})
		})
	}
}
