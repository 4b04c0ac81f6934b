package consistentring_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"
)

// waitingRequest is one for which the ring reads something of its backend after a wait.
type waitingRequest struct {
	// lines is the proxy's block, where CANARY stands for an app.
	lines              string
	method, path, body string
	status             int
}

// A request that waits through a reload begins with one pool and ends with another, whose members are in other places.
func TestAReloadRemovesABackendWhileUsersWait(t *testing.T) {
	const versions = "lb_policy consistent_ring browser {\nversion canary 30% CANARY\n}"
	const prompts = "lb_policy consistent_ring {\nkey browser\nkey prompt\n}"
	for name, request := range map[string]waitingRequest{
		"the version's placeholder": {versions + "\n" + showVersion, get, "/", "", http.StatusOK},
		"a missing asset":           {versions, get, "/missing.js", "", http.StatusNotFound},
		"a prompt":                  {prompts, post, chatPath, chat("m", "", "hi"), http.StatusOK},
	} {
		// They wait for the last app. Either that is removed, or it moves up a place and comes back.
		for _, removed := range []int{2, 0} {
			t.Run(fmt.Sprint(name, ", without app ", removed), func(t *testing.T) {
				canary := map[int]int{2: 1, 0: 2}[removed]
				lines := strings.Replace(request.lines, "CANARY", fmt.Sprint("APP", canary), 1)
				inWorld(t, lines, func(t *testing.T, w *world) {
					users := w.logIn(4)[2]
					w.apps[2].suffer(refusing, hold/2)
					var waiting sync.WaitGroup
					for _, u := range users {
						waiting.Go(func() {
							defer w.reportPanic()
							got := w.sendAndWait(u, request)
							if stays := got.app == u.home; stays != (removed != 2) {
								t.Errorf("%q has answered", got.header.Get("App"))
							}
							saysCanary := got.header.Get("Version") == "canary"
							if strings.Contains(lines, showVersion) && saysCanary != (got.app == w.apps[canary]) {
								t.Errorf("the placeholder is %q for %s", got.header.Get("Version"), got.header.Get("App"))
							}
						})
					}
					time.Sleep(hold / 4)
					w.config = strings.Replace(w.config, fmt.Sprint("APP", removed, " "), "", 1)
					w.reload()
					waiting.Wait()
				})
			})
		}
	}
}

func (w *world) sendAndWait(u *user, request waitingRequest) reply {
	var body io.Reader
	if request.body != "" {
		body = strings.NewReader(request.body)
	}
	began := time.Now()
	got := w.sendBody(u, request.method, request.path, body)
	if got.status != request.status {
		w.t.Errorf("got %d, want %d", got.status, request.status)
	}
	if took := time.Since(began); took < hold/4 {
		w.t.Errorf("the request has ended after %v, before the reload", took)
	}
	return got
}
