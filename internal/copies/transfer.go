package copies

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

const (
	// progressTimeout is how long a backend may keep a request waiting, for its response or for taking more of its body.
	progressTimeout = 30 * time.Second
	// briefWait is how long a broadcast waits for a cache that is off the ring, and may still take it.
	briefWait = time.Second
	// checkInterval is how often those who wait for a backend look whether that is still worth it.
	checkInterval = 100 * time.Millisecond
)

var (
	errHung = fmt.Errorf("no progress for %s: %w", progressTimeout, os.ErrDeadlineExceeded)
	errAway = errors.New("it is known to be away")
)

// transfer is a copy of a request on its way to one of several backends.
type transfer struct {
	proxy.Outcome
	target target
	// subrequest is nil for a copy that is not sent.
	subrequest *proxy.Subrequest
	// pipe is nil for a request without a body.
	pipe *io.PipeWriter
	// canBeReplayed is set if the backend will get the request later in case this transfer fails.
	canBeReplayed bool
	// waitingSince is nil while it is not the backend that holds the transfer up.
	waitingSince atomic.Pointer[time.Time]
	finished     atomic.Bool
	// isCut is set if the client's body has broken off before the backend had all of it.
	isCut atomic.Bool
	// givenUp is nil unless the ring has ended the transfer. It belongs to runTransfers.
	givenUp error
}

func (r *request) newTransfer(ctx context.Context, to target) *transfer {
	t := &transfer{target: to, subrequest: r.NewSubrequest(ctx, to.Upstream, true)}
	if r.Body == nil {
		t.beginWaiting()
		return t
	}
	sent := t.subrequest.Request
	sent.Body, t.pipe = io.Pipe()
	sent.ContentLength = r.HTTP.ContentLength
	context.AfterFunc(sent.Context(), func() { _ = t.pipe.CloseWithError(context.Canceled) })
	return t
}

// unsentTransfer returns a copy that has failed without being sent.
func unsentTransfer(to target, cause error) *transfer {
	return &transfer{target: to, Outcome: proxy.Outcome{Err: cause, Result: backend.Refused, Unsent: true}}
}

func (t *transfer) succeeded() bool { return t.Status()/100 == 2 }

func (t *transfer) beginWaiting() { t.waitingSince.Store(new(time.Now())) }

// runTransfers returns once each transfer has a response, has failed or has been given up.
func runTransfers(transfers []*transfer) {
	var running sync.WaitGroup
	for _, t := range transfers {
		running.Go(t.run)
	}
	done := make(chan struct{})
	go func() {
		running.Wait()
		close(done)
	}()
	ticker := time.NewTicker(checkInterval)
	defer ticker.Stop()
	for isRunning := true; isRunning; {
		select {
		case <-done:
			isRunning = false
		case <-ticker.C:
			for _, t := range transfers {
				t.giveUpIfStalled()
			}
		}
	}
	for _, t := range transfers {
		if t.givenUp != nil {
			t.Discard()
			t.Outcome = proxy.Outcome{Err: t.givenUp, Result: backend.ConnectionLost}
		}
	}
}

func (t *transfer) run() {
	t.Outcome = t.subrequest.Run()
	t.finished.Store(true)
	if t.pipe != nil {
		// A backend that has responded early must not hold the others up.
		_ = t.pipe.CloseWithError(context.Canceled)
	}
}

func (t *transfer) giveUpIfStalled() {
	since := t.waitingSince.Load()
	if since == nil || t.finished.Load() || t.givenUp != nil {
		return
	}
	switch waited := time.Since(*since); {
	case waited >= progressTimeout:
		t.givenUp = errHung
	case waited >= briefWait && t.canBeReplayed && t.target.backend.IsAway(t.target.Upstream):
		t.givenUp = errAway
	default:
		return
	}
	t.subrequest.Cancel()
}

// feed gives a body to all transfers in step, so that it takes one buffer. It also gives it to a recording, which may be nil.
func feed(transfers []*transfer, body io.ReadCloser, recorded *recording) {
	defer func() { _ = body.Close() }()
	open := slices.Clone(transfers)
	buffer := make([]byte, 64<<10)
	isRecording := recorded != nil
	var err error
	for err == nil && (len(open) > 0 || isRecording) {
		var n int
		n, err = body.Read(buffer)
		isRecording = isRecording && recorded.add(buffer[:n], err)
		open = slices.DeleteFunc(open, func(t *transfer) bool { return n > 0 && !t.write(buffer[:n]) })
	}
	for _, t := range open {
		t.isCut.Store(!errors.Is(err, io.EOF))
		_ = t.pipe.CloseWithError(err)
		t.beginWaiting()
	}
}

// write reports whether the backend has taken a piece of the body. If it has not, its response is still waited for.
func (t *transfer) write(piece []byte) bool {
	t.beginWaiting()
	if _, err := t.pipe.Write(piece); err != nil {
		return false
	}
	t.waitingSince.Store(nil)
	return true
}
