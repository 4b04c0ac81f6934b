package body

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/klauspost/compress/zstd"
)

// unpack packs a text, and says how much of it can be searched and what ends the search.
func unpack(t *testing.T, encoding string, text []byte) (packedSize, plainSize int, end error) {
	var packed bytes.Buffer
	var writer io.WriteCloser = gzip.NewWriter(&packed)
	switch encoding {
	case "deflate":
		writer = zlib.NewWriter(&packed)
	case "zstd":
		writer, _ = zstd.NewWriter(&packed)
	}
	_, _ = writer.Write(text)
	_ = writer.Close()
	packedSize = packed.Len()
	r := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", &packed)
	r.Header.Set("Content-Encoding", encoding)
	const limit = 64 << 20
	defer Of(r).release()
	defer Unpack(r, limit)()
	plain, _ := Unpacked(r, limit)
	for end == nil {
		var piece []byte
		piece, end = plain.At(plainSize)
		plainSize += len(piece)
	}
	return packedSize, plainSize, end
}

func TestUnpackingIsBoundedByThePackedSize(t *testing.T) {
	for _, encoding := range []string{"gzip", "deflate", "zstd"} {
		packed, plain, end := unpack(t, encoding, bytes.Repeat([]byte("0,"), 4<<20))
		if want := baseAllowance + maxRatio*packed; plain != want {
			t.Errorf("%s: %d bytes gave %d, want %d", encoding, packed, plain, want)
		}
		if !errors.Is(end, ErrTooLong) {
			t.Errorf("%s: the search ended with %v", encoding, end)
		}
	}
}

func TestALongRepetitivePromptIsUnpackedWhole(t *testing.T) {
	var log []byte
	for line := range 30_000 {
		log = fmt.Appendf(log, "level=info msg=handled method=GET path=/items/%d status=200\n", line*line%9973)
	}
	for _, encoding := range []string{"gzip", "deflate", "zstd"} {
		if packed, plain, _ := unpack(t, encoding, log); plain != len(log) {
			t.Errorf("%s: %d bytes gave %d of %d", encoding, packed, plain, len(log))
		}
	}
}
