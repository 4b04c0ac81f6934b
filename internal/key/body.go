package key

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
)

// BodyMemory is the most that all requests of the process together hold of bodies that were read ahead.
const BodyMemory = 128 << 20

// A body is held in chunks that double in size, so that a client takes little more memory than it has sent.
const firstChunk, largestChunk = 4 << 10, 64 << 10

var (
	bodyMemoryUsed atomic.Int64

	errTooLong  = errors.New("the key lies past max_body")
	errNoMemory = errors.New("the memory for bodies is used up")
)

// heldBody takes the place of a request's body. It gives the backend what was read ahead, and then the rest.
type heldBody struct {
	source io.ReadCloser

	// mu is never held while the client is waited for.
	mu     sync.Mutex
	chunks [][]byte
	size   int
	// end is what the source returned last, if that was an error.
	end     error
	starved bool
	// sending is set once the backend has begun to read, and sent is how far it is into the first chunk.
	sending bool
	sent    int
}

// Starved reports whether the request's body went unread for want of memory.
func Starved(r *http.Request) bool {
	b, held := r.Body.(*heldBody)
	return held && b.starved
}

// peek returns a reader for the first limit bytes of a request's body, which takes nothing from the backend.
func peek(r *http.Request, limit int) io.Reader {
	b, held := r.Body.(*heldBody)
	if !held {
		b = &heldBody{source: r.Body}
		r.Body = b
		context.AfterFunc(r.Context(), b.discard)
	}
	return &cursor{body: b, left: limit}
}

type cursor struct {
	body          *heldBody
	chunk, offset int
	left          int
}

func (c *cursor) Read(p []byte) (int, error) {
	b := c.body
	b.mu.Lock()
	defer b.mu.Unlock()
	for !b.sending {
		if c.chunk+1 < len(b.chunks) && c.offset == len(b.chunks[c.chunk]) {
			c.chunk, c.offset = c.chunk+1, 0
		}
		switch {
		case c.chunk < len(b.chunks) && c.offset < len(b.chunks[c.chunk]):
			if c.left == 0 {
				return 0, errTooLong
			}
			n := copy(p[:min(len(p), c.left)], b.chunks[c.chunk][c.offset:])
			c.offset, c.left = c.offset+n, c.left-n
			return n, nil
		case b.end != nil:
			return 0, b.end
		case b.starved:
			return 0, errNoMemory
		}
		b.readAhead()
	}
	return 0, http.ErrBodyReadAfterClose
}

// readAhead reads from the client once. The caller holds mu.
func (b *heldBody) readAhead() {
	last := len(b.chunks) - 1
	if last < 0 || len(b.chunks[last]) == cap(b.chunks[last]) {
		size := min(max(b.size, firstChunk), largestChunk)
		if b.starved = bodyMemoryUsed.Add(int64(size)) > BodyMemory; b.starved {
			bodyMemoryUsed.Add(-int64(size))
			return
		}
		b.chunks, last = append(b.chunks, make([]byte, 0, size)), last+1
	}
	chunk := b.chunks[last]
	b.mu.Unlock()
	n, err := b.source.Read(chunk[len(chunk):cap(chunk)])
	b.mu.Lock()
	if !b.sending {
		b.chunks[last], b.size, b.end = chunk[:len(chunk)+n], b.size+n, err
	}
}

func (b *heldBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	b.sending = true
	if len(b.chunks) > 0 {
		defer b.mu.Unlock()
		n := copy(p, b.chunks[0][b.sent:])
		if b.sent += n; b.sent == len(b.chunks[0]) {
			b.freeFirst()
		}
		return n, nil
	}
	end := b.end
	b.mu.Unlock()
	if end != nil {
		return 0, end
	}
	return b.source.Read(p)
}

func (b *heldBody) freeFirst() {
	bodyMemoryUsed.Add(-int64(cap(b.chunks[0])))
	b.chunks[0] = nil
	b.chunks, b.sent = b.chunks[1:], 0
}

// Close leaves a body that no backend has touched open for a retry, as Caddy does.
func (b *heldBody) Close() error {
	b.mu.Lock()
	sending := b.sending
	b.mu.Unlock()
	if !sending {
		return nil
	}
	b.discard()
	return b.source.Close()
}

// discard makes every later read fail, so that no backend can take a part of the body for the whole.
func (b *heldBody) discard() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.sending, b.end = true, http.ErrBodyReadAfterClose; len(b.chunks) > 0; {
		b.freeFirst()
	}
}
