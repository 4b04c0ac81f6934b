package prompt

import (
	"bytes"
	"slices"
)

var (
	announcements = [][]byte{[]byte("response.created"), []byte("message_start")}
	delta         = []byte(`"delta"`)
)

// TokenWatch finds the first token in a response. Some servers announce a stream before they have read the prompt.
type TokenWatch struct{ announced bool }

// Sees takes the pieces of the body until it holds.
func (w *TokenWatch) Sees(piece []byte) bool {
	start := piece[:min(len(piece), 256)]
	w.announced = w.announced || slices.ContainsFunc(announcements, func(word []byte) bool { return bytes.Contains(start, word) })
	if w.announced || piece[0] == ':' {
		return bytes.Contains(piece, delta)
	}
	return true
}
