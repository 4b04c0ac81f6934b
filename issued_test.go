package consistentring_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
)

func TestAnIssuedIDDecidesWhereItCouldBeSomethingElse(t *testing.T) {
	for _, c := range []struct{ source, method, start, followUp string }{
		{"tus /files/", http.MethodPost, "/files/", "/files/%s/thumbnail"},
		{"tus /files/", http.MethodPost, "/files/", "/api/files/%s"},
		{"mcp", http.MethodGet, "/sse", "/messages?sessionid=%s"},
	} {
		inWorld(t, "lb_policy consistent_ring {\nkey "+c.source+"\nkey header X-Key\n}", func(t *testing.T, w *world) {
			for _, a := range w.apps {
				a.handle(func(out http.ResponseWriter, r *http.Request) {
					id := "id-" + r.Header.Get("X-Key")
					out.Header().Set("Location", "/files/"+id)
					out.Header().Set("Content-Type", "text/event-stream")
					_, _ = fmt.Fprintf(out, "event: endpoint\ndata: /messages?sessionid=%s\n\n", id)
				})
			}
			astray := 0
			for range 30 {
				u := newUser()
				u.header = http.Header{"Accept": {"text/event-stream"}}
				home := w.send(u, c.method, c.start).app
				if home == nil || w.send(newUser(), http.MethodGet, fmt.Sprintf(c.followUp, "id-"+u.name)).app != home {
					astray++
				}
			}
			if astray > 0 {
				t.Errorf("%s went astray %d times in 30", c.followUp, astray)
			}
		})
	}
}

func TestASessionCookieOutlastsALongBreak(t *testing.T) {
	inWorld(t, "lb_policy consistent_ring cookie sid {\npin\n}", func(t *testing.T, w *world) {
		users, _ := w.newcomers(20)
		time.Sleep(2 * time.Hour)
		if state := w.drain(cluster.Order{Names: []string{w.apps[0].address}}); !state.Done() {
			t.Errorf("idle users hold up a drain: %+v", state)
		}
		w.browse(users, get, 0).want(t, 0, 0)
	})
}
