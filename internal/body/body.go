// Package body reads a request's body ahead of the backend, within one limit of memory for the whole process.
package body

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"sort"
	"strings"
	"sync"
)

// A body is held in chunks that double in size, so that a client takes little more memory than it has sent.
const firstChunk, largestChunk = 4 << 10, 64 << 10

// scannerCost covers the scanner, its stack and the records of one body.
const scannerCost = 4 << 10

var (
	errTooLong = errors.New("the key lies past max_body")
	// ErrNoMemory is why a body goes unread while others fill Memory.
	ErrNoMemory = errors.New("the memory for bodies is used up")
)

type chunk struct {
	offset int
	bytes  []byte
}

// Body takes the place of a request's body. It gives the backend what was read ahead, and then the rest.
type Body struct {
	source io.ReadCloser

	// mu is never held while the client is waited for.
	mu     sync.Mutex
	chunks []chunk
	size   int
	memory account
	// end is what the source returned last, if that was an error.
	end error
	// unread is the limit that kept the body from being searched.
	unread error
	// sending is set once the backend has begun to read, and sent is how far it is into the first chunk.
	sending bool
	sent    int
}

// ReadAhead returns the request's body if a source has read from it, or nil.
// unread is ErrNoMemory or jsonscan.ErrTooDeep if one of those limits ended the search.
func ReadAhead(r *http.Request) (body io.ReadCloser, unread error) {
	b, held := r.Body.(*Body)
	if !held {
		return nil, nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b, b.unread
}

// Window is the start of a body, which can be read again and again without taking anything from the backend.
type Window struct {
	*Body
	limit int
}

// Peek puts a Body in the request, unless it has one.
func Peek(r *http.Request, limit int) Window {
	b, held := r.Body.(*Body)
	if !held {
		b = &Body{source: r.Body}
		r.Body = b
		b.Reserve(scannerCost)
		context.AfterFunc(r.Context(), b.release)
	}
	return Window{b, limit}
}

// At implements jsonscan.Source.
func (w Window) At(offset int) ([]byte, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for !w.sending {
		switch {
		case offset < w.size && offset >= w.limit:
			return nil, errTooLong
		case offset < w.size:
			c := w.chunks[sort.Search(len(w.chunks), func(i int) bool { return w.chunks[i].offset > offset })-1]
			return c.bytes[offset-c.offset : min(len(c.bytes), w.limit-c.offset)], nil
		case w.end != nil:
			return nil, w.end
		case errors.Is(w.unread, ErrNoMemory):
			return nil, ErrNoMemory
		}
		w.readAhead()
	}
	return nil, http.ErrBodyReadAfterClose
}

// ReadUntil emits the bytes from an offset up to the first of some marks. It returns that mark, and the offset after it.
func (w Window) ReadUntil(offset int, marks string, emit func([]byte)) (mark byte, next int, err error) {
	for {
		piece, err := w.At(offset)
		if err != nil {
			return 0, offset, err
		}
		if i := bytes.IndexAny(piece, marks); i >= 0 {
			emit(piece[:i])
			return piece[i], offset + i + 1, nil
		}
		emit(piece)
		offset += len(piece)
	}
}

// Reserve counts memory that the request will hold until it ends, and reports whether there is room for it.
func (b *Body) Reserve(size int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.reserve(size)
}

func (b *Body) reserve(size int) bool {
	room := b.memory.take(size)
	if !room {
		b.unread = ErrNoMemory
	}
	return room
}

// Collect returns the text that read gives in pieces, or "" if read fails or there is no room.
// It reads twice, so that the text is paid for before it is made.
func (b *Body) Collect(read func(emit func([]byte)) (whole bool)) string {
	size := 0
	if !read(func(piece []byte) { size += len(piece) }) || !b.Reserve(size) {
		return ""
	}
	var text strings.Builder
	text.Grow(size)
	if !read(func(piece []byte) { text.Write(piece) }) {
		return ""
	}
	return text.String()
}

// readAhead reads from the client once. The caller holds mu.
func (b *Body) readAhead() {
	last := len(b.chunks) - 1
	if last < 0 || len(b.chunks[last].bytes) == cap(b.chunks[last].bytes) {
		size := min(max(b.size, firstChunk), largestChunk)
		if !b.reserve(size) {
			return
		}
		b.chunks, last = append(b.chunks, chunk{b.size, make([]byte, 0, size)}), last+1
	}
	filled := b.chunks[last].bytes
	b.mu.Unlock()
	n, err := b.source.Read(filled[len(filled):cap(filled)])
	b.mu.Lock()
	if !b.sending {
		b.chunks[last].bytes, b.size, b.end = filled[:len(filled)+n], b.size+n, err
	}
}

func (b *Body) Read(p []byte) (int, error) {
	b.mu.Lock()
	b.sending = true
	if len(b.chunks) > 0 {
		defer b.mu.Unlock()
		n := copy(p, b.chunks[0].bytes[b.sent:])
		if b.sent += n; b.sent == len(b.chunks[0].bytes) {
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

func (b *Body) freeFirst() {
	b.memory.giveBack(cap(b.chunks[0].bytes))
	b.chunks[0] = chunk{}
	b.chunks, b.sent = b.chunks[1:], 0
}

// Close leaves a body that no backend has touched open for a retry, as Caddy does.
func (b *Body) Close() error {
	b.mu.Lock()
	if !b.sending {
		b.mu.Unlock()
		return nil
	}
	b.discard()
	b.mu.Unlock()
	return b.source.Close()
}

// discard makes every later read fail, so that no backend can take a part of the body for the whole. The caller holds mu.
func (b *Body) discard() {
	for b.sending, b.end = true, http.ErrBodyReadAfterClose; len(b.chunks) > 0; {
		b.freeFirst()
	}
}

func (b *Body) release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.discard()
	b.memory.close()
}

// GiveUp records the limit that has ended the search for a key.
func (b *Body) GiveUp(limit error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.unread = limit
}
