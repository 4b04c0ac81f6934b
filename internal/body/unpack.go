package body

import (
	"compress/gzip"
	"compress/zlib"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/klauspost/compress/zstd"
)

const (
	// gzipCost covers a decoder's window and tables. A zstd decoder takes zstdCost beside twice its window.
	gzipCost, zstdCost = 64 << 10, 512 << 10
	// mostWindow is twice what HTTP allows zstd, since a frame of one segment is its own window.
	mostWindow = 16 << 20
	// A body is unpacked to at most baseAllowance plus maxRatio times its own size, so that a client pays for
	// the work that it causes. Prose and code shrink to between a third and a tenth.
	baseAllowance, maxRatio = 256 << 10, 64
)

var unpackers = map[string]func(packed Window, payer *Body) (io.ReadCloser, error){"gzip": openGzip, "x-gzip": openGzip, "deflate": openZlib, "zstd": openZstd}

// Unpack lets a body in gzip, deflate or zstd be searched, until the returned function frees what that takes.
func Unpack(r *http.Request, limit int) (free func()) {
	encoding := strings.ToLower(strings.TrimSpace(r.Header.Get("Content-Encoding")))
	open, known := unpackers[encoding]
	if !known {
		return func() {}
	}
	packed := Peek(r, limit)
	plain := &Body{ctx: r.Context()}
	packed.mu.Lock()
	plain.search.waitUntil = packed.search.waitUntil
	packed.mu.Unlock()
	var err error
	plain.source, err = open(packed, plain)
	if err == nil {
		plain.source = &boundedUnpacker{ReadCloser: plain.source, packed: packed, plain: plain, left: baseAllowance}
		packed.unpacked = plain
	}
	return func() {
		packed.unpacked = nil
		if err == nil {
			_ = plain.source.Close()
		}
		plain.release()
		if plain.search.unread != nil {
			packed.GiveUp(plain.search.unread)
		}
	}
}

// Unpacked returns the plain form of a request's body while Unpack has that open.
func Unpacked(r *http.Request, limit int) (w Window, open bool) {
	b, held := r.Body.(*Body)
	if !held || b.unpacked == nil {
		return w, false
	}
	return Window{b.unpacked, limit}, true
}

// boundedUnpacker ends with ErrTooLong once it has given all that the size of the packed body allows.
type boundedUnpacker struct {
	io.ReadCloser
	packed Window
	plain  *Body
	// counted is how many packed bytes have added to the allowance, and left is what remains of that.
	counted int
	left    int64
}

func (u *boundedUnpacker) Read(p []byte) (int, error) {
	if u.left == 0 {
		// This may read ahead of the decoder, so that the bound does not depend on the pieces in which a body arrives.
		piece, err := u.packed.At(u.counted)
		if errors.Is(err, io.EOF) {
			err = ErrTooLong
			u.plain.GiveUp(err)
		}
		if err != nil {
			return 0, err
		}
		u.counted += len(piece)
		u.left = maxRatio * int64(len(piece))
	}
	n, err := u.ReadCloser.Read(p[:min(int64(len(p)), u.left)])
	u.left -= int64(n)
	return n, err
}

func openGzip(packed Window, payer *Body) (io.ReadCloser, error) {
	if !payer.Reserve(gzipCost) {
		return nil, ErrNoMemory
	}
	return gzip.NewReader(&windowReader{Window: packed})
}

func openZlib(packed Window, payer *Body) (io.ReadCloser, error) {
	if !payer.Reserve(gzipCost) {
		return nil, ErrNoMemory
	}
	return zlib.NewReader(&windowReader{Window: packed})
}

func openZstd(packed Window, payer *Body) (io.ReadCloser, error) {
	start := make([]byte, zstd.HeaderMaxSize)
	n, _ := io.ReadFull(&windowReader{Window: packed}, start)
	var header zstd.Header
	if err := header.Decode(start[:n]); err != nil {
		return nil, err
	}
	window := header.WindowSize
	if header.SingleSegment {
		window = header.FrameContentSize
	}
	window = min(max(window, zstd.MinWindowSize), mostWindow)
	if !payer.Reserve(zstdCost + 2*int(window)) {
		return nil, ErrNoMemory
	}
	decoder, err := zstd.NewReader(&windowReader{Window: packed}, zstd.WithDecoderConcurrency(1), zstd.WithDecoderLowmem(true), zstd.WithDecoderMaxWindow(window))
	if err != nil {
		return nil, err
	}
	return decoder.IOReadCloser(), nil
}

// Reader reads the window from its start.
func (w Window) Reader() io.Reader { return &windowReader{Window: w} }

type windowReader struct {
	Window
	offset int
}

func (r *windowReader) Read(p []byte) (int, error) {
	piece, err := r.At(r.offset)
	n := copy(p, piece)
	r.offset += n
	return n, err
}
