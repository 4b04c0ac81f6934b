package body

import (
	"cmp"
	"io"
)

// Timer is paused while a try waits for the client.
type Timer interface {
	Pause()
	Resume()
}

// reader is the body as one try sends it.
type reader struct {
	body  *Body
	timer Timer
	// These are guarded by the body's mutex.
	offset int
	closed bool
	// stopped is closed when the reader is closed or replaced. It is nil unless a Read has waited for it.
	stopped chan struct{}
}

// Open returns the body from its start, for one try. The reader of an earlier try fails from now on. timer may be nil.
func (b *Body) Open(timer Timer) io.ReadCloser {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.open(timer)
}

func (b *Body) open(timer Timer) *reader {
	if b.reader != nil {
		b.reader.stop()
	}
	b.reader, b.overflow = &reader{body: b, timer: timer, closed: b.spent}, nil
	return b.reader
}

// Read is for a body that is sent without Open.
func (b *Body) Read(p []byte) (int, error) { return b.current().Read(p) }

// Close goes with Read.
func (b *Body) Close() error { return b.current().Close() }

func (b *Body) current() *reader {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.reader == nil || b.reader.closed && b.reader.offset == 0 {
		return b.open(nil)
	}
	return b.reader
}

func (r *reader) Read(p []byte) (int, error) {
	for {
		n, keep, err := r.readHeld(p)
		if n > 0 || err != nil || len(p) == 0 {
			return n, err
		}
		n, err = r.readClient(p, keep)
		if n > 0 || err != nil {
			return n, err
		}
	}
}

// readHeld gives nothing if the client has to be read. keep says whether what that gives is to be kept.
func (r *reader) readHeld(p []byte) (n int, keep bool, err error) {
	b := r.body
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.closed {
		return 0, false, ErrSpent
	}
	if r.offset == b.size {
		return 0, b.size < b.keepUpTo && !b.spent, b.end
	}
	held := b.from(r.offset)
	if held == nil {
		return 0, false, ErrSpent
	}
	n = copy(p, held)
	r.offset += n
	b.freeSent(r.offset)
	return n, false, nil
}

// readClient gives nothing if it has left the bytes in the chunks, or if the reader was stopped meanwhile.
func (r *reader) readClient(p []byte, keep bool) (int, error) {
	b := r.body
	if r.timer != nil {
		r.timer.Pause()
		defer r.timer.Resume()
	}
	if keep || !b.reading.TryLock() {
		if r.awaitFill() {
			return 0, nil
		}
		b.reading.Lock()
	}
	defer b.reading.Unlock()
	return r.readUnkept(p)
}

// awaitFill has the client read into the chunks, and reports false if there is no room for that.
//
// Another goroutine does the reading, so that Close can end this wait and still leave the client's body open for
// the next try. Go's HTTP/2 client hands over neither an error nor trailers until a Read of the body has returned.
func (r *reader) awaitFill() bool {
	b := r.body
	b.mu.Lock()
	if r.stopped == nil {
		r.stopped = make(chan struct{})
	}
	offset, stopped, closed := r.offset, r.stopped, r.closed
	b.mu.Unlock()
	if closed {
		return true
	}
	room := make(chan bool, 1)
	go func() { room <- b.fill(offset, waitingCeiling(offset)) }()
	select {
	case filled := <-room:
		return filled
	case <-stopped:
		return true
	}
}

// readUnkept reads from the client straight into p, after which the body cannot be sent again. The caller holds reading.
func (r *reader) readUnkept(p []byte) (int, error) {
	b := r.body
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.offset < b.size || b.end != nil || r.closed {
		return 0, nil
	}
	for _, c := range b.chunks {
		b.memory.giveBack(cap(c.bytes))
	}
	b.chunks, b.spent = nil, true
	b.mu.Unlock()
	n, err := b.source.Read(p)
	b.mu.Lock()
	b.size += n
	r.offset += n
	b.end = cmp.Or(b.end, err)
	if b.isEmpty() {
		// Over HTTP/3 even a GET has a body, which only a Read shows to be empty.
		b.spent = false
	}
	return n, err
}

// stop makes this and every later Read fail. The caller holds the body's mutex.
func (r *reader) stop() {
	if !r.closed && r.stopped != nil {
		close(r.stopped)
	}
	r.closed = true
}

// Close ends a Read that waits for the client. It leaves the client's body open if that can be sent again.
func (r *reader) Close() error {
	b := r.body
	b.mu.Lock()
	r.stop()
	over := b.spent && b.reader == r
	b.mu.Unlock()
	if over {
		return b.source.Close()
	}
	return nil
}
