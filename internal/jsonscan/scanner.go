// Package jsonscan reads JSON in constant memory, however long its strings and however deep its nesting.
// General decoders hold a whole string and recurse, which lets a client choose what its request costs.
package jsonscan

import (
	"bytes"
	"errors"
	"io"
	"iter"
)

const (
	// MaxDepth is how deep arrays and objects may be nested.
	MaxDepth = 256
	// MaxName is the length of the longest field name that is given whole. Longer ones are cut a byte after it.
	MaxName = 1024
)

var (
	// ErrTooDeep is the error of a text that is nested past MaxDepth.
	ErrTooDeep = errors.New("the JSON is nested too deep")
	errSyntax  = errors.New("the text is not JSON")
)

// Source is a text that can be read again from any place.
type Source interface {
	// At returns one byte or more from an offset on, or an error.
	At(offset int) ([]byte, error)
}

// Bytes is a Source in memory.
type Bytes []byte

// At implements Source.
func (b Bytes) At(offset int) ([]byte, error) {
	if offset >= len(b) {
		return nil, io.EOF
	}
	return b[offset:], nil
}

// Kind is the type of a value.
type Kind byte

// Invalid is the kind of everything after an error. Literal is true, false or null.
const (
	Invalid Kind = iota
	Object
	Array
	String
	Number
	Literal
)

// Scanner reads no further than it is asked to. After an error it finds nothing more.
type Scanner struct {
	source Source
	// piece is the part of the text in hand. It begins at the offset start, and its first read bytes have been read.
	piece       []byte
	start, read int
	depth       int
	name        []byte
	// escaped has room for the characters of one escape.
	escaped [8]byte
	err     error
}

// New returns a scanner at the start of a text.
func New(source Source) *Scanner { return &Scanner{source: source} }

// Err returns the first error. The end of the text is one, since a number that is cut there may not be whole.
func (s *Scanner) Err() error { return s.err }

// Mark is a place in a text.
type Mark struct{ offset, depth int }

// Mark returns the present place.
func (s *Scanner) Mark() Mark { return Mark{s.start + s.read, s.depth} }

// Seek goes to a place that has been passed.
func (s *Scanner) Seek(m Mark) { s.piece, s.start, s.read, s.depth = nil, m.offset, 0, m.depth }

// Rewind is Seek, and forgets an error, which comes again at its own place.
func (s *Scanner) Rewind(m Mark) {
	s.Seek(m)
	s.err = nil
}

func (s *Scanner) fail(err error) {
	s.piece = s.piece[:s.read]
	if s.err == nil {
		s.err = err
	}
}

// peek returns the next byte, or 0 after an error.
func (s *Scanner) peek() byte {
	if s.read < len(s.piece) {
		return s.piece[s.read]
	}
	return s.readOn()
}

func (s *Scanner) readOn() byte {
	if s.err == nil {
		s.start, s.read = s.start+s.read, 0
		s.piece, s.err = s.source.At(s.start)
	}
	if s.read == len(s.piece) {
		return 0
	}
	return s.piece[0]
}

func (s *Scanner) take() byte {
	c := s.peek()
	s.read = min(s.read+1, len(s.piece))
	return c
}

// give reads so many bytes of the piece in hand, and emits them.
func (s *Scanner) give(n int, emit func([]byte)) {
	emit(s.piece[s.read : s.read+n])
	s.read += n
}

func (s *Scanner) expect(c byte) {
	if s.take() != c {
		s.fail(errSyntax)
	}
}

func isSpace(c byte) bool { return c == ' ' || c == '\n' || c == '\t' || c == '\r' }

func (s *Scanner) peekPastSpace() byte {
	for isSpace(s.peek()) {
		s.read++
	}
	return s.peek()
}

// Next returns the kind of the value that comes next.
func (s *Scanner) Next() Kind {
	switch c := s.peekPastSpace(); {
	case c == '{':
		return Object
	case c == '[':
		return Array
	case c == '"':
		return String
	case c == '-' || isDigit(c):
		return Number
	case c == 't' || c == 'f' || c == 'n':
		return Literal
	}
	s.fail(errSyntax)
	return Invalid
}

func (s *Scanner) enter() {
	s.take()
	s.depth++
	if s.depth > MaxDepth {
		s.fail(ErrTooDeep)
	}
}

// advance goes to the next value of an object or array, or else past its end.
func (s *Scanner) advance(inObject, first bool) (found bool) {
	if c := s.peekPastSpace(); inObject && c == '}' || !inObject && c == ']' {
		s.take()
		s.depth--
		return false
	}
	if !first {
		s.expect(',')
	}
	s.name = s.name[:0]
	if inObject {
		s.peekPastSpace()
		s.readString(func(piece []byte) { s.name = append(s.name, piece[:min(len(piece), MaxName+1-len(s.name))]...) })
		s.peekPastSpace()
		s.expect(':')
	}
	return s.Next() != Invalid
}

// Fields stops before each value of an object and gives its name, which lasts until more is read.
// A value that the loop does not read is skipped. What is no object has no fields, and is left unread.
func (s *Scanner) Fields() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) { s.each(Object, func() bool { return yield(s.name) }) }
}

// Elements is like Fields, for an array and its indexes.
func (s *Scanner) Elements() iter.Seq[int] {
	return func(yield func(int) bool) {
		index := -1
		s.each(Array, func() bool {
			index++
			return yield(index)
		})
	}
}

func (s *Scanner) each(kind Kind, visit func() bool) {
	if s.Next() != kind {
		return
	}
	s.enter()
	for first := true; s.advance(kind == Object, first); first = false {
		before := s.Mark()
		if !visit() {
			return
		}
		if s.Mark() == before {
			s.Skip()
		}
	}
}

// Skip passes over a value.
func (s *Scanner) Skip() { s.Walk(nil) }

// Pass is a quicker Skip for an array that will be read later, and so need not be checked now.
func (s *Scanner) Pass() {
	if s.Next() != Array {
		s.Skip()
		return
	}
	for depth := 0; s.err == nil; {
		switch s.take() {
		case '"':
			s.passString()
		case '[', '{':
			depth++
		case ']', '}':
			depth--
		}
		if depth == 0 {
			return
		}
	}
}

func (s *Scanner) passString() {
	for s.peek(); s.err == nil; s.peek() {
		rest := s.piece[s.read:]
		end := bytes.IndexByte(rest, '"')
		if end < 0 {
			end = len(rest)
		}
		escaped := false
		for i := end; i > 0 && rest[i-1] == '\\'; i-- {
			escaped = !escaped
		}
		s.read += end
		if escaped {
			s.take()
		} else if end < len(rest) {
			s.read++
			return
		}
	}
}

// Walk passes over a value, and stops before it and before each value in it. visit gets the name of a field,
// or an empty one. It may read the value, which is then not entered, and returns false to stop the walk there.
func (s *Scanner) Walk(visit func(name []byte) bool) {
	var inObject [MaxDepth + 2]bool
	s.name = s.name[:0]
	for top := s.depth; ; {
		kind, before := s.Next(), s.Mark()
		if kind == Invalid || visit != nil && !visit(s.name) {
			return
		}
		entered := false
		switch {
		case s.Mark() != before:
		case kind == Object || kind == Array:
			s.enter()
			entered, inObject[s.depth] = true, kind == Object
		default:
			s.Text(nil)
		}
		// Go on to the next value, past the ends of any objects and arrays.
		for s.err == nil && s.depth > top && !s.advance(inObject[s.depth], entered) {
			entered = false
		}
		if s.depth == top {
			return
		}
	}
}
