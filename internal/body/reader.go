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
}

// Open returns the body from its start, for one try. The reader of an earlier try fails from now on. timer may be nil.
func (b *Body) Open(timer Timer) io.ReadCloser {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.open(timer)
}

func (b *Body) open(timer Timer) *reader {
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
	if r.closed || b.reader != r {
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

// readClient gives nothing if it has left the bytes in the chunks.
func (r *reader) readClient(p []byte, keep bool) (int, error) {
	b := r.body
	if r.timer != nil {
		r.timer.Pause()
		defer r.timer.Resume()
	}
	if keep && b.fill(r.offset, waitingCeiling(r.offset)) {
		return 0, nil
	}
	b.reading.Lock()
	defer b.reading.Unlock()
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.offset < b.size || b.end != nil || b.reader != r {
		return 0, nil
	}
	for _, c := range b.chunks {
		b.memory.giveBack(cap(c.bytes))
	}
	b.chunks, b.spent = nil, true
	b.mu.Unlock()
	n, err := b.source.Read(p)
	b.mu.Lock()
	b.size, r.offset, b.end = b.size+n, r.offset+n, cmp.Or(b.end, err)
	return n, err
}

// Close leaves a body that can be sent again open. Otherwise it ends a Read that waits for the client, which Go's HTTP/2 client relies on.
func (r *reader) Close() error {
	b := r.body
	b.mu.Lock()
	r.closed = true
	over := b.spent && b.reader == r
	b.mu.Unlock()
	if over {
		return b.source.Close()
	}
	return nil
}
