package body

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

func requestWith(t *testing.T, content io.Reader) *http.Request {
	return httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", content)
}

// withMemoryChecked runs a test in virtual time, and requires that its requests give all memory back.
func withMemoryChecked(t *testing.T, test func(*testing.T)) {
	bubble.Test(t, test)
	if used := MemoryUsed(); used != 0 {
		t.Errorf("%d bytes are still held", used)
	}
}

func TestEveryTryGetsTheWholeOfAKeptBody(t *testing.T) {
	withMemoryChecked(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(1, 2))
		for range 50 {
			content := make([]byte, random.IntN(300_000))
			for i := range content {
				content[i] = byte(random.Uint32())
			}
			r := requestWith(t, iotest.HalfReader(bytes.NewReader(content)))
			_, _ = Peek(r, len(content)).At(random.IntN(len(content)))
			b := Of(r)
			b.Keep(len(content) + 1)
			failedTry := b.Open(nil)
			_, _ = io.CopyN(io.Discard, failedTry, random.Int64N(int64(len(content))))
			_ = failedTry.Close()
			if got, err := io.ReadAll(b.Open(nil)); err != nil || !bytes.Equal(got, content) {
				t.Fatalf("the second try got %d of %d bytes, and %v", len(got), len(content), err)
			}
		}
	})
}

func TestNoTryTakesTheRestOfABodyForTheWhole(t *testing.T) {
	withMemoryChecked(t, func(t *testing.T) {
		b := Of(requestWith(t, strings.NewReader("start and rest")))
		_, _ = b.Open(nil).Read(make([]byte, 5))
		if b.Whole() {
			t.Error("the body still counts as whole")
		}
		if got, err := io.ReadAll(b.Open(nil)); !errors.Is(err, ErrSpent) {
			t.Errorf("the second try got %q and %v", got, err)
		}
	})
}

func TestAnEmptyBodyOfUnknownLengthStaysWhole(t *testing.T) {
	b := Of(requestWith(t, io.MultiReader()))
	if b.IsEmpty() {
		t.Error("it counts as empty before it was read")
	}
	_, _ = io.ReadAll(b.Open(nil))
	if !b.IsEmpty() {
		t.Error("it does not count as empty")
	}
	if !b.Whole() {
		t.Error("it cannot be sent again")
	}
}

func TestCloseEndsAReadThatWaitsAndLosesNothing(t *testing.T) {
	for name, prepare := range map[string]func(*Body){
		"kept":               func(b *Body) { b.Keep(1 << 20) },
		"read during a wait": func(b *Body) { b.ReadDuringWait() },
	} {
		t.Run(name, func(t *testing.T) {
			content, client := io.Pipe()
			b := Of(requestWith(t, content))
			defer b.release()
			prepare(b)
			waitForReadFromClient := func() {
				for b.reading.TryLock() {
					b.reading.Unlock()
					runtime.Gosched()
				}
			}
			if name != "kept" {
				waitForReadFromClient()
			}
			first, ended := b.Open(nil), make(chan error)
			go func() {
				_, err := first.Read(make([]byte, 10))
				ended <- err
			}()
			waitForReadFromClient()
			_ = first.Close()
			if err := <-ended; err == nil {
				t.Error("the Read has ended with no error")
			}
			go func() {
				_, _ = io.WriteString(client, "late")
				_ = client.Close()
			}()
			if got, err := io.ReadAll(b.Open(nil)); string(got) != "late" {
				t.Errorf("the next try got %q and %v", got, err)
			}
		})
	}
}

func TestASearchStopsAtItsLimit(t *testing.T) {
	withMemoryChecked(t, func(t *testing.T) {
		r := requestWith(t, strings.NewReader(strings.Repeat("x", 10_000)))
		if _, err := Peek(r, 100).At(100); !errors.Is(err, ErrTooLong) {
			t.Errorf("the search got %v", err)
		}
		if got, _ := io.ReadAll(r.Body); len(got) != 10_000 {
			t.Errorf("the backend got %d bytes", len(got))
		}
	})
}
