package jsonscan

import (
	"encoding/binary"
	"math/bits"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// Text reads a string as it decodes, or a number or literal as it is written, and skips any other value.
// emit, which may be nil, gets the text in pieces that it must not keep.
func (s *Scanner) Text(emit func(piece []byte)) {
	if emit == nil {
		emit = func([]byte) {}
	}
	switch s.Next() {
	case String:
		s.readString(emit)
	case Number:
		s.readNumber(emit)
	case Literal:
		s.readLiteral(emit)
	default:
		s.Skip()
	}
}

// Word reads a short text, such as a role. Of a longer one it returns the start.
func (s *Scanner) Word() string {
	word := make([]byte, 0, 32)
	s.Text(func(piece []byte) { word = append(word, piece[:min(len(piece), cap(word)-len(word))]...) })
	return string(word)
}

// plainLength counts the bytes at the start of a text that stand for themselves in a string: all but quotes, backslashes and control characters.
func plainLength(text []byte) (n int) {
	// Eight bytes at a time: subtracting from each sets the top bit of the first that is too small.
	const each = 0x0101010101010101
	for ; n+8 <= len(text); n += 8 {
		word := binary.LittleEndian.Uint64(text[n:])
		control, quote, backslash := word-each*' ', (word^each*'"')-each, (word^each*'\\')-each
		ends := (control | quote | backslash) &^ word & (each * 0x80)
		if ends != 0 {
			return n + bits.TrailingZeros64(ends)/8
		}
	}
	for n < len(text) && text[n] >= ' ' && text[n] != '"' && text[n] != '\\' {
		n++
	}
	return n
}

func (s *Scanner) readString(emit func([]byte)) {
	s.expect('"')
	for s.err == nil {
		if plain := plainLength(s.piece[s.read:]); plain > 0 {
			s.give(plain, emit)
		}
		// Prose has many short escapes, which this spares the general steps.
		if rest := s.piece[s.read:]; len(rest) > 1 && rest[0] == '\\' && unescaped[rest[1]] != 0 {
			s.read += 2
			emit(unescaped[rest[1]:][:1])
			continue
		}
		switch c := s.peek(); {
		case c == '"':
			s.read++
			return
		case c == '\\':
			s.read++
			s.readEscape(emit)
		case c < ' ':
			s.fail(errSyntax)
		}
	}
}

var unescaped = [256]byte{'"': '"', '\\': '\\', '/': '/', 'b': '\b', 'f': '\f', 'n': '\n', 'r': '\r', 't': '\t'}

// readEscape begins after the backslash. Half a surrogate pair becomes U+FFFD, as does a \u escape
// that follows it and does not complete it. That decides keys, and so cannot change.
func (s *Scanner) readEscape(emit func([]byte)) {
	text, c := s.escaped[:0], s.take()
	if c == 'u' {
		r := s.readHex()
		if !utf16.IsSurrogate(r) || s.peek() != '\\' {
			emit(utf8.AppendRune(text, r))
			return
		}
		s.take()
		c = s.take()
		if c == 'u' {
			second := s.readHex()
			if pair := utf16.DecodeRune(r, second); pair != utf8.RuneError {
				emit(utf8.AppendRune(text, pair))
			} else {
				emit(utf8.AppendRune(utf8.AppendRune(text, r), second))
			}
			return
		}
		text = utf8.AppendRune(text, r)
	}
	if unescaped[c] != 0 {
		emit(append(text, unescaped[c]))
	} else {
		s.fail(errSyntax)
	}
}

func (s *Scanner) readHex() (r rune) {
	for range 4 {
		switch c := s.take(); {
		case isDigit(c):
			r = r<<4 | rune(c-'0')
		case c|0x20 >= 'a' && c|0x20 <= 'f':
			r = r<<4 | rune(c|0x20-'a'+10)
		default:
			s.fail(errSyntax)
		}
	}
	return r
}

func isDigit(c byte) bool { return c >= '0' && c <= '9' }

// accept reads the next byte if it is one of some.
func (s *Scanner) accept(some string, emit func([]byte)) bool {
	if strings.IndexByte(some, s.peek()) < 0 {
		return false
	}
	s.give(1, emit)
	return true
}

func (s *Scanner) readDigits(emit func([]byte)) {
	if !isDigit(s.peek()) {
		s.fail(errSyntax)
	}
	for isDigit(s.peek()) {
		n := 1
		for s.read+n < len(s.piece) && isDigit(s.piece[s.read+n]) {
			n++
		}
		s.give(n, emit)
	}
}

func (s *Scanner) readNumber(emit func([]byte)) {
	s.accept("-", emit)
	if !s.accept("0", emit) {
		s.readDigits(emit)
	}
	if s.accept(".", emit) {
		s.readDigits(emit)
	}
	if s.accept("eE", emit) {
		s.accept("+-", emit)
		s.readDigits(emit)
	}
	if c := s.peek(); c != ',' && c != ']' && c != '}' && !isSpace(c) {
		s.fail(errSyntax)
	}
}

func (s *Scanner) readLiteral(emit func([]byte)) {
	word := "null"
	switch s.peek() {
	case 't':
		word = "true"
	case 'f':
		word = "false"
	}
	for i := range len(word) {
		if !s.accept(word[i:i+1], emit) {
			s.fail(errSyntax)
		}
	}
}
