package source

import (
	"errors"
	"net/http"
	"strconv"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
)

func hasBody(r *http.Request) bool {
	return r.Body != nil && r.Body != http.NoBody && !Compressed(r.Header)
}

// MayHaveJSON reports whether a request has a body whose type allows for JSON, compressed or not.
func MayHaveJSON(r *http.Request) bool {
	return r.Body != nil && r.Body != http.NoBody && mayBeJSON(mediaType(r.Header))
}

// ScanBody searches a request's body as JSON, and puts back what it reads. It gives the zero value for a request whose body cannot be JSON.
func ScanBody[T any](r *http.Request, maxBody int, find func(*jsonscan.Scanner, body.Window) T) (found T) {
	held, unpacked := body.Unpacked(r, maxBody)
	if !unpacked && (!hasBody(r) || !mayBeJSON(mediaType(r.Header))) {
		return found
	}
	if !unpacked {
		held = body.Peek(r, maxBody)
	}
	s := jsonscan.New(held)
	found = find(s, held)
	if errors.Is(s.Err(), jsonscan.ErrTooDeep) {
		held.GiveUp(s.Err())
	}
	return found
}

func jsonReader(maxBody int, find func(*jsonscan.Scanner, body.Window) string) reader {
	return func(r *http.Request) string { return ScanBody(r, maxBody, find) }
}

// Compressed reports whether a request's or a response's body cannot be searched as it is.
func Compressed(header http.Header) bool {
	encoding := header.Get("Content-Encoding")
	return encoding != "" && !strings.EqualFold(encoding, "identity")
}

func mediaType(header http.Header) string {
	kind, _, _ := strings.Cut(strings.ToLower(header.Get("Content-Type")), ";")
	return strings.TrimSpace(kind)
}

// mayBeJSON spares uploads and gRPC streams the wait for their first bytes. JSON
// often comes under another type: curl calls it a form, and fetch calls it text.
func mayBeJSON(kind string) bool {
	switch kind {
	case "", "application/json", "text/json", "text/plain", formType:
		return true
	}
	return strings.HasSuffix(kind, "+json") && !strings.HasPrefix(kind, "application/grpc") && !strings.HasPrefix(kind, "application/connect")
}

// valueAt finds the string or number at a path, where a number also stands for an index.
func valueAt(path []string) func(*jsonscan.Scanner, body.Window) string {
	return func(s *jsonscan.Scanner, held body.Window) string {
		for _, step := range path {
			if !enter(s, step) {
				return ""
			}
		}
		if kind := s.Next(); kind != jsonscan.String && kind != jsonscan.Number {
			return ""
		}
		start := s.Mark()
		return held.Collect(func(emit func([]byte)) bool {
			s.Seek(start)
			s.Text(emit)
			return s.Err() == nil
		})
	}
}

// enter leaves the scanner before the value of the first field with a name, or of an array's element.
func enter(s *jsonscan.Scanner, step string) bool {
	if s.Next() == jsonscan.Object {
		for name := range s.Fields() {
			if string(name) == step {
				return true
			}
		}
	} else if wanted, err := strconv.ParseUint(step, 10, 31); err == nil {
		for index := range s.Elements() {
			if index == int(wanted) {
				return true
			}
		}
	}
	return false
}
