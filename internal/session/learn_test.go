package session

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

func TestAnIDLeadsBackToTheBackendThatHasIssuedIt(t *testing.T) {
	fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
		p.Configure = func(c *fakeproxy.Config) {
			c.SetSources(source.Source{Source: "cookie", Name: "sid"})
			addPins(c)
		}
		backends := fakeproxy.Backends("a:1", "b:1", "c:1")
		ring := p.Load(backends...)
		for i := range 30 {
			id := &http.Cookie{Name: "sid", Value: fmt.Sprint("session-number-", i)}
			for _, b := range backends {
				b.Handler = func(w http.ResponseWriter, _ *http.Request) { http.SetCookie(w, id) }
			}
			issuer := ring.Send("")
			next := fakeproxy.Get("")
			next.AddCookie(id)
			if got := ring.Do(next).From; got != issuer {
				t.Fatalf("an id of %s went to %q", issuer, got)
			}
		}
	})
}
