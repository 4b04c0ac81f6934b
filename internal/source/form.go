package source

import (
	"errors"
	"io"
	"net/http"
	"net/url"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
)

const formType = "application/x-www-form-urlencoded"

// formReader finds the first field of a name in a URL-encoded body.
func formReader(field string, maxBody int) reader {
	return func(r *http.Request) string {
		if !hasBody(r) || mediaType(r.Header) != formType {
			return ""
		}
		// An encoded name is at most three times as long.
		held, name := body.Peek(r, maxBody), make([]byte, 0, 3*len(field)+1)
		addToName := func(piece []byte) { name = append(name, piece[:min(len(piece), cap(name)-len(name))]...) }
		for offset := 0; ; name = name[:0] {
			mark, next, err := held.ReadUntil(offset, "=&", addToName)
			decoded, _ := url.QueryUnescape(string(name))
			if mark == '=' && decoded == field {
				return formValue(held, next)
			}
			if mark == '=' {
				_, next, err = held.ReadUntil(next, "&", func([]byte) {})
			}
			if err != nil {
				return ""
			}
			offset = next
		}
	}
}

// formValue leaves a value with a stray percent sign as it is, as the query source does.
func formValue(held body.Window, offset int) string {
	value := held.Collect(func(emit func([]byte)) bool {
		_, _, err := held.ReadUntil(offset, "&", emit)
		return err == nil || errors.Is(err, io.EOF)
	})
	if decoded, err := url.QueryUnescape(value); err == nil {
		return decoded
	}
	return value
}
