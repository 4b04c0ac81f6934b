package jsonscan

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

// byteByByte cuts every token at every place.
type byteByByte struct{ Bytes }

func (b byteByByte) At(offset int) ([]byte, error) {
	piece, err := b.Bytes.At(offset)
	return piece[:min(len(piece), 1)], err
}

func scalars(source Source) (texts []string, err error) {
	s := New(source)
	s.Walk(func(name []byte) bool {
		if len(name) > 0 {
			texts = append(texts, string(name))
		}
		if kind := s.Next(); kind != Object && kind != Array {
			var text []byte
			if s.Text(func(piece []byte) { text = append(text, piece...) }); len(text) > 0 {
				texts = append(texts, string(text))
			}
		}
		return true
	})
	return texts, s.Err()
}

// The standard library repairs broken Unicode in its own way.
var surrogate = regexp.MustCompile(`(?i)\\ud[89a-f]`)

func agreesWithTheStandardLibrary(t *testing.T, value string) {
	text := []byte("[" + value + "]")
	got, err := scalars(Bytes(text))
	if cut, cutErr := scalars(byteByByte{text}); (err == nil) != (cutErr == nil) || err == nil && !slices.Equal(got, cut) {
		t.Fatalf("%q gave %q, %v whole and %q, %v in pieces", text, got, err, cut, cutErr)
	}
	var first json.RawMessage
	if valid := json.NewDecoder(bytes.NewReader(text)).Decode(&first) == nil; valid != (err == nil) && !errors.Is(err, ErrTooDeep) {
		t.Fatalf("%q is valid: %v, and gave %v", text, valid, err)
	}
	if err != nil || !utf8.Valid(text) || surrogate.Match(text) || len(text) > MaxName {
		return
	}
	var want []string
	decoder := json.NewDecoder(bytes.NewReader(first))
	decoder.UseNumber()
	for token, err := decoder.Token(); err == nil; token, err = decoder.Token() {
		if _, delimiter := token.(json.Delim); token == nil {
			want = append(want, "null")
		} else if !delimiter && token != "" {
			want = append(want, fmt.Sprint(token))
		}
	}
	if !slices.Equal(got, want) {
		t.Fatalf("%q gave %q, want %q", text, got, want)
	}
}

var samples = []string{`{"a": [1, -0.5e+3, true, false, null, {}, []], "b\n": {"c": "\u00e9\"\\\/x"}}`, `"\ud83d\ude86"`, `[[[0]], "", 10E2]`}

func TestDamagedTextsAreJudgedAsTheStandardLibraryDoes(t *testing.T) {
	const alphabet = "{}[]\",:\\u0129.eE-+ \n\x00tfné"
	random := rand.New(rand.NewPCG(1, 1))
	for range 20_000 {
		text := samples[random.IntN(len(samples))]
		for range random.IntN(3) {
			at, c := random.IntN(len(text)), random.IntN(len(alphabet))
			text = text[:at] + alphabet[c:c+random.IntN(2)] + text[at+random.IntN(2):]
		}
		agreesWithTheStandardLibrary(t, text)
	}
}

func FuzzAnyText(f *testing.F) {
	for _, sample := range samples {
		f.Add(sample)
	}
	f.Fuzz(agreesWithTheStandardLibrary)
}

func TestBrokenSurrogatesDecodeAsInEveryRelease(t *testing.T) {
	got, err := scalars(Bytes(`["\ud83d\ude86", "\ud83dx", "\ud83d\n", "\ud83d\u0041", "\ud83d\ud83d\ude86"]`))
	if want := []string{"🚆", "\ufffdx", "\ufffd\n", "\ufffdA", "\ufffd\ufffd\ufffd"}; err != nil || !slices.Equal(got, want) {
		t.Errorf("%q, %v", got, err)
	}
}

func TestDepthAndNamesAreLimited(t *testing.T) {
	for depth, want := range map[int]error{MaxDepth: nil, MaxDepth + 1: ErrTooDeep, 100_000: ErrTooDeep} {
		if _, err := scalars(Bytes(strings.Repeat("[", depth) + strings.Repeat("]", depth))); !errors.Is(err, want) {
			t.Errorf("at depth %d: %v", depth, err)
		}
	}
	if texts, err := scalars(Bytes(`{"` + strings.Repeat("n", 1<<20) + `": 1}`)); err != nil || len(texts[0]) != MaxName+1 {
		t.Errorf("a name of %d bytes, %v", len(texts[0]), err)
	}
}

// pieces is a Source that gives a few bytes at a time.
type pieces struct {
	text Bytes
	size int
}

func (p pieces) At(offset int) ([]byte, error) {
	piece, err := p.text.At(offset)
	return piece[:min(len(piece), p.size)], err
}

func TestPassEndsWhereSkipDoes(t *testing.T) {
	const text = `[{"a": "]\\", "b\"": ["\\\"}", "", 1]}, "\\\\"], 7`
	for size := 1; size <= len(text); size++ {
		passed, skipped := New(pieces{Bytes(text), size}), New(Bytes(text))
		passed.Pass()
		skipped.Skip()
		if passed.Mark() != skipped.Mark() || skipped.Err() != nil {
			t.Fatalf("in pieces of %d: %v, want %v, %v", size, passed.Mark(), skipped.Mark(), skipped.Err())
		}
	}
}
