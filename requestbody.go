package consistentring

import (
	"errors"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
)

// holdBody is called at every try, since Caddy gives a retry a new body if it has buffered that.
func (e *exchange) holdBody() {
	e.body = body.Of(e.request)
	p := e.policy.proxy
	if e.body == nil || p == nil {
		return
	}
	readAhead, _ := body.ReadAhead(e.request)
	mayResend := e.Call.Repeatable && e.body.IsCheapToKeep()
	if p.match != nil || p.hasSpare && readAhead != nil || mayResend {
		e.body.Keep(e.policy.maxBody())
	}
}

// awaitMemory lets a request wait for the memory to read its session or its model. Those that use it up mostly
// wait for a backend, which ends after hold. The dice keep bodies that are all half read from giving up at once.
func (e *exchange) awaitMemory() {
	s, held := e.policy, body.Of(e.request)
	switch {
	case held == nil:
	case s.sessionInBody:
		held.WaitForMemoryUntil(time.Now().Add(s.revision.Pin.Hold + rand.N(5*time.Second)))
	case s.revision.Prompts:
		held.WaitForMemoryUntil(time.Now().Add(rand.N(5 * time.Second)))
	}
}

// noteUnread is called once the key has been looked for. A session's request is refused rather than sent to a random backend.
func (e *exchange) noteUnread() {
	s := e.policy
	_, unread := body.ReadAhead(e.request)
	var status int
	switch {
	case unread == nil, errors.Is(unread, body.ErrTooLong) && e.key.Prompt != nil && !e.key.LookedInBody:
		return
	case errors.Is(unread, body.ErrNoMemory):
		s.revision.Note(cluster.NoMemory)
		status = http.StatusServiceUnavailable
	case errors.Is(unread, body.ErrTooLong):
		s.revision.Note(cluster.TooLong)
		status = http.StatusRequestEntityTooLarge
	default:
		s.revision.Note(cluster.TooDeep)
		return
	}
	if e.key.LookedInBody && s.sessionInBody && s.proxy != nil {
		e.respond = refusal(status, unread) //nolint:bodyclose // Caddy closes it.
	}
}

func refusal(status int, cause error) func() *http.Response {
	return func() *http.Response {
		response := ownResponse(status, plainText, "The request's session could not be read from its body: "+cause.Error()+".\n")
		if status == http.StatusServiceUnavailable {
			response.Header.Set("Retry-After", "1")
		}
		return response
	}
}

// Waiting implements route.Caller.
func (e *exchange) Waiting() (impatient <-chan struct{}) {
	// Reading a body to its end writes its trailers, which the transport may be reading by then.
	if e.body == nil || !e.readsDuringWait && len(e.request.Trailer) > 0 {
		return nil
	}
	e.readsDuringWait = true
	overflow := e.body.ReadDuringWait()
	if e.request.ProtoMajor != 2 {
		// An unread body holds up nobody else.
		return nil
	}
	return overflow
}

// BodySize implements route.Caller.
func (e *exchange) BodySize() int {
	size, _ := e.body.Progress()
	return size
}

// withBody returns the request as one try sends it.
func (e *exchange) withBody(r *http.Request) *http.Request {
	if e.body == nil {
		return r
	}
	sent := *r
	sent.Body = e.body.Open(e.Timer())
	if e.readsDuringWait {
		sent.Trailer = nil
	}
	return &sent
}

// giveUpBody is called when the proxy may be about to fail.
func (e *exchange) giveUpBody() {
	if p := e.policy.proxy; e.body != nil && p != nil && p.sealsBodies {
		e.body.Seal(e.policy.maxBody())
	}
}
