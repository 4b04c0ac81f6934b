package prompt

import (
	"bytes"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
)

// reader adds the text of a request's JSON to a prompt.
type reader struct {
	*jsonscan.Scanner
	*Builder
	// mayBeBilling is how many more strings are among the first of their part.
	mayBeBilling int
}

func (r *reader) readMessages() {
	r.flush()
	r.opening = xxhash.New()
	if r.Next() != jsonscan.Array {
		r.keepsTail = true
		r.readValue()
		return
	}
	for index := range r.Elements() {
		isMessage, start := r.Next() == jsonscan.Object, r.Mark()
		r.keepsTail = r.keepsTail || index == 0 && !isMessage
		r.readValue()
		if isMessage && r.prompt.Key == "" && r.Err() == nil {
			end := r.Mark()
			r.Seek(start)
			if r.isFromUser() {
				r.EndKey()
			}
			r.Seek(end)
		}
	}
}

// isFromUser also holds for Gemini's message with parts and no role.
func (r *reader) isFromUser() (fromUser bool) {
	for name := range r.Fields() {
		switch string(name) {
		case "role":
			return r.Word() == "user"
		case "parts":
			fromUser = true
		}
	}
	return fromUser
}

var separator = []byte{0}

// readValue adds the strings and numbers in a value. It leaves out names, and the marks that
// a client adds, drops or spells otherwise from turn to turn, as when it wraps a text in a list of parts.
func (r *reader) readValue() {
	add := r.Add
	r.Walk(func(name []byte) bool {
		switch string(name) {
		case "cache_control", "cachePoint", "type":
			r.Skip()
			return true
		case "images":
			for range r.Elements() {
				r.readImage()
			}
			return true
		case "url", "image_url", "data", "file_data":
			if r.Next() == jsonscan.String {
				r.readImage()
				return true
			}
		}
		kind := r.Next()
		if kind == jsonscan.String && r.mayBeBilling > 0 && r.skipBilling() {
			return true
		}
		if kind == jsonscan.String || kind == jsonscan.Number {
			r.Text(add)
			add(separator)
		}
		return true
	})
}

// imageSize is what an image or a file counts as, however long its encoding: about a thousand tokens.
const imageSize = 4 << 10

var padding [imageSize]byte

// readImage reads a string. One too short to be a file counts as the text that it is.
func (r *reader) readImage() {
	hash, size, start := xxhash.New(), 0, r.Mark()
	r.Text(func(piece []byte) {
		n, _ := hash.Write(piece)
		size += n
	})
	switch {
	case r.Err() != nil:
	case size <= imageSize:
		r.Seek(start)
		r.Text(r.Add)
		r.Add(separator)
	default:
		r.Add(hash.Sum(nil))
		r.Add(padding[hash.Size():])
	}
}

// skipBilling reads a string that begins with a coding agent's billing line, which is new at every request and which servers drop.
func (r *reader) skipBilling() bool {
	r.mayBeBilling--
	start := r.Mark()
	isBilling := strings.HasPrefix(r.Word(), "x-anthropic-billing-header:")
	r.Rewind(start)
	if !isBilling {
		return false
	}
	inLine := true
	r.Text(func(piece []byte) {
		if inLine {
			var ended bool
			_, piece, ended = bytes.Cut(piece, []byte("\n"))
			inLine = !ended
		}
		r.Add(piece)
	})
	if !inLine {
		r.Add(separator)
	}
	return true
}
