package consistentring_test

import (
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// serveStoredResponse has the first app that gets a POST store a response, which the others do not know.
func (w *world) serveStoredResponse() (owner *atomic.Pointer[app]) {
	owner = new(atomic.Pointer[app])
	for _, a := range w.apps {
		a.handle(func(out http.ResponseWriter, r *http.Request) {
			if r.Method == post {
				owner.CompareAndSwap(nil, a)
			}
			if owner.Load() != a {
				out.WriteHeader(http.StatusNotFound)
				return
			}
			out.Header().Set("Content-Type", "application/json")
			_, _ = io.WriteString(out, `{"id": "resp_1"}`)
		})
	}
	return owner
}

func TestAFollowUpGets503WhileItsServerIsAway(t *testing.T) {
	for _, policy := range []string{"responses", "{\nkey responses\nkey prompt\npin 24h\n}", "responses {\npin {\nhold off\n}\n}"} {
		inWorld(t, "lb_policy consistent_ring "+policy, func(t *testing.T, w *world) {
			owner := w.serveStoredResponse()
			create := func(body string) int {
				return w.sendBody(newUser(), post, "/v1/responses", strings.NewReader(body)).status
			}
			wantAll := func(want int) {
				t.Helper()
				for request, status := range map[string]int{
					"a follow-up":    create(`{"previous_response_id": "resp_1", "input": "more"}`),
					"a conversation": create(`{"conversation": "resp_1", "input": "more"}`),
					"a GET":          w.send(newUser(), get, "/v1/responses/resp_1").status,
				} {
					if status != want {
						t.Errorf("%q: %s got %d, want %d", policy, request, status, want)
					}
				}
			}
			create(`{"input": "hi"}`)
			owner.Load().set(refusing)
			wantAll(http.StatusServiceUnavailable)
			time.Sleep(2 * hold)
			wantAll(http.StatusServiceUnavailable)
			owner.Load().set(none)
			time.Sleep(5 * time.Second)
			wantAll(http.StatusOK)
		})
	}
}
