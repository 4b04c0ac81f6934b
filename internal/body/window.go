package body

import (
	"bytes"
	"errors"
	"net/http"
	"strings"
	"time"
)

// scannerCost covers the scanner, its stack and the records of one body.
const scannerCost = 4 << 10

// memoryPoll is how often a body that waits for memory looks again.
const memoryPoll = 25 * time.Millisecond

// These limits keep a body from being searched.
var (
	ErrTooLong  = errors.New("the key lies past max_body")
	ErrNoMemory = errors.New("the memory for bodies is used up")
)

// search is the state of the search for a body's key.
type search struct {
	begun bool
	// waitUntil is how long it waits for memory.
	waitUntil time.Time
	// unread is the limit that has ended it.
	unread error
}

// WaitForMemoryUntil has the search wait for memory, up to a time. It is for a request that must not lose its key.
func (b *Body) WaitForMemoryUntil(until time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.search.waitUntil = until
}

// ReadAhead returns the request's body if a source has read from it, or nil, and the limit that has ended the search, if one has.
func ReadAhead(r *http.Request) (body *Body, unread error) {
	b, held := r.Body.(*Body)
	if !held {
		return nil, nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.search.begun {
		return nil, nil
	}
	return b, b.search.unread
}

// Unread returns the limit that has ended the search of a request's body, or of its unpacked form, or nil.
func Unread(r *http.Request) error {
	b, unread := ReadAhead(r)
	if unread != nil || b == nil || b.unpacked == nil {
		return unread
	}
	b.unpacked.mu.Lock()
	defer b.unpacked.mu.Unlock()
	return b.unpacked.search.unread
}

// GiveUp records the limit that has ended the search for a key.
func (b *Body) GiveUp(limit error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.search.unread = limit
}

// Window is the start of a body, which can be read again and again without taking anything from the backend.
type Window struct {
	*Body
	limit int
}

// Peek puts a Body in the request, unless it has one.
func Peek(r *http.Request, limit int) Window {
	b := of(r)
	b.mu.Lock()
	begun := b.search.begun
	b.search.begun = true
	b.mu.Unlock()
	if !begun {
		b.Reserve(scannerCost)
	}
	return Window{b, limit}
}

// At implements jsonscan.Source.
func (w Window) At(offset int) ([]byte, error) {
	for {
		piece, size, err := w.held(offset)
		if piece != nil || err != nil {
			return piece, err
		}
		w.untilThereIsRoom(func() bool { return w.fill(size, Memory) })
	}
}

// held gives neither bytes nor an error if the client has to be read.
func (w Window) held(offset int) (piece []byte, size int, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.spent:
		err = http.ErrBodyReadAfterClose
	case offset < w.size && offset >= w.limit:
		err, w.search.unread = ErrTooLong, ErrTooLong
	case offset < w.size:
		piece = w.from(offset)
		piece = piece[:min(len(piece), w.limit-offset)]
	case w.end != nil:
		err = w.end
	case errors.Is(w.search.unread, ErrNoMemory):
		err = ErrNoMemory
	}
	return piece, w.size, err
}

func (b *Body) untilThereIsRoom(try func() (room bool)) bool {
	for !try() {
		b.mu.Lock()
		mayWait := time.Now().Before(b.search.waitUntil)
		b.mu.Unlock()
		if !mayWait || b.ctx.Err() != nil {
			b.GiveUp(ErrNoMemory)
			return false
		}
		time.Sleep(memoryPoll)
	}
	return true
}

// Reserve counts memory that the request will hold until it ends, and reports whether there is room for it.
func (b *Body) Reserve(size int) bool {
	return b.untilThereIsRoom(func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		return b.take(size, Memory)
	})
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
