package integration

import (
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func TestAFirstVisitBehindVarnishIsAssembledAndNotStored(t *testing.T) {
	t.Parallel()
	need(t, string(rig.Varnish))
	app := &rig.Server{Address: rig.FreeAddress(), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/part" {
			_, _ = io.WriteString(w, "part")
			return
		}
		w.Header().Set("Surrogate-Control", `content="ESI/1.0"`)
		_, _ = io.WriteString(w, `<p><esi:include src="/part"/></p>`)
	})}
	must(t, app.Start())
	t.Cleanup(app.Kill)
	p := startProxy(t, "reverse_proxy "+app.Address+" {\nlb_policy consistent_ring browser\n}")
	// Varnish never stores a response with a cookie. Without it, only the cache fields keep the page out.
	const vcl = `vcl 4.1;
backend caddy { .host = %q; }
sub vcl_backend_response {
	set beresp.do_esi = beresp.http.Surrogate-Control ~ "ESI/1.0";
	set beresp.http.Given = beresp.http.Set-Cookie;
	unset beresp.http.Set-Cookie;
}
`
	address := rig.FreeAddress()
	cache, err := rig.Varnish.StartAt(address, t.TempDir(), fmt.Sprintf(vcl, p.Site))
	must(t, err)
	t.Cleanup(cache.Stop)
	var cookies [2]string
	for i := range cookies {
		reply, err := rig.Get(p.client, "http://"+address+"/")
		must(t, err)
		wantIn(t, reply.Body, "<p>part</p>")
		cookies[i] = reply.Header.Get("Given")
	}
	if cookies[0] == cookies[1] {
		t.Errorf("two visitors got the same cookie, %q", cookies[0])
	}
}
