package copies

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

// progressTimeout is how long a backend may keep a request waiting, for its response or for taking more of its body.
const progressTimeout = 30 * time.Second

var errHung = fmt.Errorf("no progress for %s", progressTimeout)

// transfer is a copy of a request on its way to one of several backends.
type transfer struct {
	proxy.Outcome
	target     backend.Upstream
	subrequest *proxy.Subrequest
	// pipe is nil for a request without a body.
	pipe *io.PipeWriter
	// watchdog ends the transfer if its backend keeps it waiting.
	watchdog       *time.Timer
	hung, finished atomic.Bool
}

func (r *request) newTransfer(target backend.Upstream) *transfer {
	t := &transfer{target: target, subrequest: r.NewSubrequest(r.Context, target, true)}
	t.watchdog = time.AfterFunc(progressTimeout, func() {
		t.hung.Store(true)
		t.subrequest.Cancel()
	})
	if r.Body == nil {
		return t
	}
	t.watchdog.Stop()
	sent := t.subrequest.Request
	sent.Body, t.pipe = io.Pipe()
	sent.ContentLength = r.HTTP.ContentLength
	context.AfterFunc(sent.Context(), func() { _ = t.pipe.CloseWithError(context.Canceled) })
	return t
}

func (t *transfer) succeeded() bool { return t.Status()/100 == 2 }

func (t *transfer) run() {
	t.Outcome = t.subrequest.Run()
	t.finished.Store(true)
	t.watchdog.Stop()
	if t.pipe != nil {
		// A backend that has responded early must not hold the others up.
		_ = t.pipe.CloseWithError(context.Canceled)
	}
	if t.hung.Load() {
		t.Discard()
		t.Outcome = proxy.Outcome{Err: errHung, Result: backend.ConnectionLost}
	}
}

// feed gives a body to all transfers in step, so that it takes one buffer. A watchdog runs only while its own backend is waited for.
func feed(transfers []*transfer, body io.ReadCloser) {
	defer func() { _ = body.Close() }()
	open := slices.Clone(transfers)
	buffer := make([]byte, 64<<10)
	var err error
	for err == nil && len(open) > 0 {
		var n int
		n, err = body.Read(buffer)
		open = slices.DeleteFunc(open, func(t *transfer) bool { return n > 0 && !t.write(buffer[:n]) })
	}
	for _, t := range open {
		_ = t.pipe.CloseWithError(err)
		t.startWatchdog()
	}
}

// write reports whether the backend has taken a piece of the body.
func (t *transfer) write(piece []byte) bool {
	t.startWatchdog()
	_, err := t.pipe.Write(piece)
	t.watchdog.Stop()
	return err == nil
}

func (t *transfer) startWatchdog() {
	t.watchdog.Reset(progressTimeout)
	if t.finished.Load() {
		t.watchdog.Stop()
	}
}
