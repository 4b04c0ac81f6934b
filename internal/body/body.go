// Package body reads a request's body ahead of the backend and sends it again, within one limit of memory for the whole process.
package body

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sort"
	"sync"
)

// A body is held in chunks that double in size, so that a client takes little more memory than it has sent.
const firstChunk, largestChunk = 4 << 10, 64 << 10

// ErrSpent is what a backend reads in place of a body whose start has gone to another.
var ErrSpent = errors.New("a part of the request's body was already sent elsewhere")

type chunk struct {
	offset int
	bytes  []byte
}

// Body takes the place of a request's body. It gives each try what was read ahead, and then the rest.
type Body struct {
	source io.ReadCloser
	ctx    context.Context
	// unpacked is nil except during the search for a key, and is for the request's own goroutine.
	unpacked *Body
	// reading is held while the client is waited for, which mu never is.
	reading sync.Mutex

	mu     sync.Mutex
	chunks []chunk
	// size counts all that was read from the client.
	size   int
	memory account
	// end is what the source returned last, if that was an error.
	end error
	// spent is set once a part of the body has gone and cannot be sent again.
	spent bool
	// keepUpTo is how much of what is sent stays for another try.
	keepUpTo int
	reader   *reader
	search   search
	// overflow is nil until the body is read during a wait.
	overflow chan struct{}
}

// Of puts a Body in a request, unless it has one. It returns nil for a request without a body.
func Of(r *http.Request) *Body {
	if r.Body == nil || r.Body == http.NoBody {
		return nil
	}
	return of(r)
}

func of(r *http.Request) *Body {
	b, held := r.Body.(*Body)
	if !held {
		b = &Body{source: r.Body, ctx: r.Context()}
		r.Body = b
	}
	return b
}

// Keep lets the body be sent again, if it is no longer than limit and there is room for it. Keep(0) ends that.
func (b *Body) Keep(limit int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.keepUpTo = limit
	if b.reader != nil {
		b.freeSent(b.reader.offset)
	}
}

// Whole reports whether the body can still be sent from its start. A nil Body can.
func (b *Body) Whole() bool {
	if b == nil {
		return true
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return !b.spent
}

// IsEmpty reports whether the body is known to have no content. A nil Body has none.
func (b *Body) IsEmpty() bool {
	if b == nil {
		return true
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.isEmpty()
}

func (b *Body) isEmpty() bool { return b.size == 0 && errors.Is(b.end, io.EOF) }

// IsCheapToKeep reports whether keeping what has been read leaves other requests the memory to find their keys.
func (b *Body) IsCheapToKeep() bool {
	size, _ := b.Progress()
	return MemoryUsed() < waitingCeiling(size)
}

// Progress says how much has been read from the client, and whether that is all.
func (b *Body) Progress() (size int, complete bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.size, errors.Is(b.end, io.EOF)
}

// Err returns what the client's body has ended with, or nil if it goes on.
func (b *Body) Err() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.end
}

// Broken reports whether reading from the client has failed, as for a bad chunk or a body past request_body's limit.
func (b *Body) Broken() bool {
	if b == nil {
		return false
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.end != nil && !errors.Is(b.end, io.EOF) && !errors.Is(b.end, http.ErrBodyReadAfterClose)
}

// fill reads from the client into the chunks once, unless more than known has been read meanwhile.
// It reports whether there was room, with the memory filled no further than ceiling. The caller holds no lock.
func (b *Body) fill(known int, ceiling int64) (room bool) {
	b.reading.Lock()
	defer b.reading.Unlock()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.size > known || b.end != nil {
		return true
	}
	var last chunk
	if len(b.chunks) > 0 {
		last = b.chunks[len(b.chunks)-1]
	}
	if len(last.bytes) == cap(last.bytes) {
		size := min(max(b.size, firstChunk), largestChunk)
		if !b.take(size, ceiling) {
			return false
		}
		last = chunk{b.size, make([]byte, 0, size)}
		b.chunks = append(b.chunks, last)
	}
	b.mu.Unlock()
	n, err := b.source.Read(last.bytes[len(last.bytes):cap(last.bytes)])
	b.mu.Lock()
	if !b.memory.closed {
		b.chunks[len(b.chunks)-1].bytes = last.bytes[:len(last.bytes)+n]
		b.size, b.end = b.size+n, err
	}
	return true
}

// take counts memory that goes back when the request ends, at the latest. The caller holds mu.
func (b *Body) take(size int, ceiling int64) bool {
	if !b.memory.opened {
		b.memory.opened = true
		context.AfterFunc(b.ctx, b.release)
	}
	return b.memory.take(size, ceiling)
}

// release makes every later read fail, so that no backend can take a part of the body for the whole.
func (b *Body) release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.chunks, b.spent, b.end = nil, true, http.ErrBodyReadAfterClose
	b.memory.close()
}

// from returns the held bytes from an offset to the end of their chunk, or nil. The caller holds mu.
func (b *Body) from(offset int) []byte {
	i := sort.Search(len(b.chunks), func(i int) bool { return b.chunks[i].offset > offset }) - 1
	if i < 0 || offset-b.chunks[i].offset >= len(b.chunks[i].bytes) {
		return nil
	}
	return b.chunks[i].bytes[offset-b.chunks[i].offset:]
}

// freeSent lets go of the full chunks before an offset, unless they are to be kept. The caller holds mu.
func (b *Body) freeSent(offset int) {
	for offset > b.keepUpTo && len(b.chunks) > 0 {
		first := b.chunks[0]
		// The last chunk of a body that goes on may be in the middle of being filled.
		growing := len(first.bytes) < cap(first.bytes) && b.end == nil
		if growing || first.offset+len(first.bytes) > offset {
			return
		}
		b.memory.giveBack(cap(first.bytes))
		b.chunks[0] = chunk{}
		b.chunks, b.spent = b.chunks[1:], true
	}
}

// ReadDuringWait reads the body while its request waits, until a backend begins to. Over HTTP/1.1 a hang-up is noticed
// only after the body, and over HTTP/2 an unread body stalls its whole connection. The channel is closed if it does not fit.
func (b *Body) ReadDuringWait() (overflow <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.overflow != nil {
		return b.overflow
	}
	closed := make(chan struct{})
	b.overflow = closed
	go func() {
		for {
			b.mu.Lock()
			size, stop := b.size, b.end != nil || b.overflow != closed
			b.mu.Unlock()
			if stop {
				return
			}
			if !b.fill(size, waitingCeiling(size)) {
				close(closed)
				return
			}
		}
	}()
	return closed
}

// Seal reads the body up to a limit and closes the client's, so that no later handler can take the rest for the whole.
func (b *Body) Seal(limit int) {
	for size, _ := b.Progress(); size < limit && b.fill(size, Memory); {
		before := size
		size, _ = b.Progress()
		if size == before {
			break
		}
	}
	_ = b.source.Close()
}
