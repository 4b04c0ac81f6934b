package proxy

import (
	"errors"
	"net/http"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// KeepBody has the body kept for a retry, as far as there is memory to spare.
func (e *Exchange) KeepBody() { e.editRare().keepsBody = true }

// holdBody is called at every try, since Caddy gives a retry a new body if it has buffered that.
func (e *Exchange) holdBody() {
	e.Body = body.Of(e.HTTP)
	if e.Body == nil {
		return
	}
	readAhead, _ := body.ReadAhead(e.HTTP)
	spareNeedsIt := e.Ring.HasSpare && readAhead != nil
	if e.Ring.MayRetryAny || spareNeedsIt || e.rare.keepsBody && e.Body.IsCheapToKeep() {
		e.Body.Keep(e.Ring.MaxBody)
	}
}

func (e *Exchange) allowMemoryWait() {
	if e.Ring.MemoryWait == nil {
		return
	}
	if held := body.Of(e.HTTP); held != nil {
		held.WaitForMemoryUntil(time.Now().Add(e.Ring.MemoryWait()))
	}
}

// checkUnreadBody warns of a body that could not be searched for its key, and refuses the request if the ring needs that key.
func (e *Exchange) checkUnreadBody(found source.Found, given source.Given) {
	_, unread := body.ReadAhead(e.HTTP)
	var status int
	switch {
	case unread == nil:
		return
	case errors.Is(unread, body.ErrTooLong) && given.KnowsBody && !found.LookedInBody:
		return
	case errors.Is(unread, body.ErrNoMemory):
		e.Ring.Revision.Note(cluster.NoMemory)
		status = http.StatusServiceUnavailable
	case errors.Is(unread, body.ErrTooLong):
		e.Ring.Revision.Note(cluster.TooLong)
		status = http.StatusRequestEntityTooLarge
	default:
		e.Ring.Revision.Note(cluster.TooDeep)
		return
	}
	if found.LookedInBody && e.Ring.NeedsBodyKey && e.Ring.HasTransport {
		e.editRare().reply = refusal(status, unread)
	}
}

func refusal(status int, cause error) *Reply {
	return &Reply{Make: func() *http.Response {
		response := TextResponse(status, "The request's session could not be read from its body: "+cause.Error()+".\n")
		if status == http.StatusServiceUnavailable {
			response.Header.Set("Retry-After", "1")
		}
		return response
	}}
}

// PrepareToWait implements route.Caller. It has the body read meanwhile, so that a client who hangs up is noticed.
func (e *Exchange) PrepareToWait() (tooLong <-chan struct{}) {
	// Reading a body to its end writes its trailers, which the transport may be reading by then.
	if e.Body == nil || !e.rare.readsDuringWait && len(e.HTTP.Trailer) > 0 {
		return nil
	}
	e.editRare().readsDuringWait = true
	overflow := e.Body.ReadDuringWait()
	if e.HTTP.ProtoMajor != 2 {
		// An unread body holds up nobody else.
		return nil
	}
	return overflow
}

// withBody returns the request as one try sends it.
func (e *Exchange) withBody(r *http.Request) *http.Request {
	if e.Body == nil {
		return r
	}
	sent := *r
	sent.Body = e.Body.Open(uploadWatch{e.Try, e.Timer(), time.Now()})
	if e.rare.readsDuringWait {
		sent.Trailer = nil
	}
	return &sent
}

// sealBody is called when the request is about to fail, and a later handler could take the rest of its body for the whole.
func (e *Exchange) sealBody() {
	if e.Body != nil && e.Ring.SealsBodies {
		e.Body.Seal(e.Ring.MaxBody)
	}
}

// uploadWatch is told whenever a try's backend is ready for more of the body, and so has taken what it had.
type uploadWatch struct {
	try   *route.Try
	timer *backend.Timer
	began time.Time
}

func (w uploadWatch) Pause() {
	w.try.NoteProgress(w.began)
	w.timer.Pause()
}

func (w uploadWatch) Resume() { w.timer.Resume() }
