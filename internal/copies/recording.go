package copies

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

// maxRecordedBytes bounds the recordings of all of a ring's broadcasts that are in flight.
const maxRecordedBytes = 4 * maxKeptBytes

var errTooLarge = errors.New("the body is too large to be kept")

// recording holds a broadcast's body as it passes, for the caches that turn out to miss it. The request's own
// body cannot do that, since it lets go of its bytes when the client hangs up, as one does that waits for a frozen cache.
type recording struct {
	// total counts the bytes of all recordings of the ring.
	total *atomic.Int64
	// ended is closed once end is set.
	ended chan struct{}

	mu    sync.Mutex
	bytes []byte
	// end is io.EOF if the body is complete.
	end error
}

// newRecording returns nil for a request without a body.
func (r *request) newRecording() *recording {
	if r.Body == nil {
		return nil
	}
	return &recording{total: &r.feature.state.recorded, ended: make(chan struct{})}
}

// add takes the result of one Read, and reports whether the recording goes on.
func (r *recording) add(piece []byte, err error) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.end != nil {
		return false
	}
	r.bytes = append(r.bytes, piece...)
	if r.total.Add(int64(len(piece))) > maxRecordedBytes || len(r.bytes) > maxKeptBytes {
		r.dropBytes()
		err = errTooLarge
	}
	r.endWith(err)
	return r.end == nil
}

// await returns the whole body, once the client has sent it. A nil recording has none.
func (r *recording) await() ([]byte, error) {
	if r == nil {
		return nil, nil
	}
	select {
	case <-r.ended:
	case <-time.After(progressTimeout):
		return nil, errHung
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !errors.Is(r.end, io.EOF) {
		return nil, r.end
	}
	return r.bytes, nil
}

// close ends the recording, which may be nil, and gives back its memory.
func (r *recording) close() {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dropBytes()
	r.endWith(io.ErrClosedPipe)
}

// dropBytes and endWith need mu.
func (r *recording) dropBytes() {
	r.total.Add(-int64(len(r.bytes)))
	r.bytes = nil
}

func (r *recording) endWith(err error) {
	if r.end == nil && err != nil {
		r.end = err
		close(r.ended)
	}
}
