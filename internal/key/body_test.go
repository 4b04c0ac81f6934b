package key

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
)

func post(ctx context.Context, body io.Reader, headers ...string) *http.Request {
	r := httptest.NewRequestWithContext(ctx, http.MethodPost, "/", body)
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	return r
}

// keyOf also checks that the backend would get the body whole, and that the way it arrives makes no difference.
func keyOf(t *testing.T, sources, body string, headers ...string) string {
	t.Helper()
	var keys []string
	for _, arrival := range []func(io.Reader) io.Reader{iotest.DataErrReader, iotest.HalfReader, iotest.OneByteReader} {
		r := post(t.Context(), arrival(strings.NewReader(body)), headers...)
		keys = append(keys, chainOf(t, sources, false).Read(r))
		if forwarded, err := io.ReadAll(r.Body); err != nil || string(forwarded) != body || keys[0] != keys[len(keys)-1] {
			t.Fatalf("%.80q gave the keys %.80q and was forwarded as %.80q, %v", body, keys, forwarded, err)
		}
	}
	return keys[0]
}

// These keys decide placement. The file's hashes come from a separate implementation of docs/placement.md.
func TestBodyVectors(t *testing.T) {
	file, err := os.Open("testdata/bodies.tsv")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = file.Close() }()
	rows := 0
	for lines := bufio.NewScanner(file); lines.Scan(); rows++ {
		fields := strings.Split(lines.Text(), "\t")
		source, want, body := fields[0], fields[1], fields[2]
		variants := []string{body}
		// Go sorts fields and has escapes of its own.
		decoder, decoded := json.NewDecoder(strings.NewReader(body)), any(nil)
		if decoder.UseNumber(); decoder.Decode(&decoded) == nil {
			indented, _ := json.MarshalIndent(decoded, " ", "\t")
			variants = append(variants, "\r\n"+string(indented))
		}
		for _, variant := range variants {
			if got := keyOf(t, source, variant); got != want {
				t.Errorf("%s of %s: got %q, want %q", source, variant, got, want)
			}
		}
	}
	if rows < 30 {
		t.Errorf("only %d vectors", rows)
	}
}

func TestBodiesWithoutAKeyPassWhole(t *testing.T) {
	const keyed = `{"user": "ann", "messages": [{"role": "user", "content": "hi"}], "model": "m"}`
	for name, c := range map[string]struct {
		body    string
		headers []string
	}{
		"empty": {}, "not JSON": {body: "user=ann"}, "cut": {body: `{"model": "m", "user": 12`},
		"compressed":    {keyed, []string{"Content-Encoding", "gzip"}},
		"too deep":      {body: `{"a": ` + strings.Repeat("[", 20_000) + strings.Repeat("]", 20_000) + `,` + keyed[1:]},
		"past max_body": {body: `{"a": "` + strings.Repeat("x", 1<<20) + `",` + keyed[1:]},
	} {
		if got := keyOf(t, "json user|conversation", c.body, c.headers...); got != "" {
			t.Errorf("%s: got %q", name, got)
		}
	}
	for _, kind := range []string{"Application/JSON; charset=utf-8", "application/x-www-form-urlencoded", "application/vnd.api+json"} {
		if got := keyOf(t, "json absent|json user", keyed, "Content-Type", kind); got != "ann" {
			t.Errorf("%s: got %q", kind, got)
		}
	}
}

type forbidden struct{ t *testing.T }

func (f forbidden) Read([]byte) (int, error) {
	f.t.Error("the body was read further than need be")
	return 0, io.EOF
}

func TestOnlyWhatIsNeededIsRead(t *testing.T) {
	for _, kind := range []string{"application/grpc", "application/grpc+json", "application/connect+json", "multipart/form-data; boundary=x", "application/offset+octet-stream"} {
		chainOf(t, "conversation", false).Read(post(t.Context(), forbidden{t}, "Content-Type", kind))
	}
	chainOf(t, "path|conversation", false).Read(post(t.Context(), forbidden{t}))
	for sources, start := range map[string]string{
		"json a.1": `{"a": [0, "k"`, "conversation": `{"model": "m", "messages": [{"role": "user", "content": "hi"}`, "conversation|path": "plain text",
	} {
		if chainOf(t, sources, false).Read(post(t.Context(), io.MultiReader(strings.NewReader(start), forbidden{t}))) == "" {
			t.Errorf("%s found no key", sources)
		}
	}
}

func TestNoBackendGetsAPartOfABodyForTheWhole(t *testing.T) {
	const body = `{"user": "ann"}`
	r := post(t.Context(), strings.NewReader(body))
	chainOf(t, "json user", false).Read(r)
	_ = r.Body.Close()
	start := make([]byte, 5)
	if _, err := io.ReadFull(r.Body, start); err != nil || string(start) != body[:5] {
		t.Fatalf("after a failed dial: %q, %v", start, err)
	}
	_ = r.Body.Close()
	if rest, err := io.ReadAll(r.Body); err == nil {
		t.Errorf("after a failure in mid-body, a retry would send %q", rest)
	}
}

func TestMemoryIsLimitedAndGivenBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body, chain := `{"a": "`+strings.Repeat("x", 1<<20-100)+`", "user": "ann"}`, chainOf(t, "json user", false)
		before, keyed := bodyMemoryUsed.Load(), 0
		ctx, end := context.WithCancel(t.Context())
		for range 200 {
			r := post(ctx, strings.NewReader(body))
			if chain.Read(r) != "" {
				keyed++
			} else if forwarded, _ := io.ReadAll(r.Body); !Starved(r) || string(forwarded) != body {
				t.Fatalf("%d bytes were forwarded", len(forwarded))
			}
		}
		end()
		if synctest.Wait(); keyed < 120 || keyed > BodyMemory>>20 || bodyMemoryUsed.Load() > before {
			t.Errorf("%d bodies were held at once, and %d bytes still are", keyed, bodyMemoryUsed.Load()-before)
		}
	})
}

func FuzzAnyBodyPassesWhole(f *testing.F) {
	for _, seed := range []string{`{"a":[{"b":1e5}]}`, `{"messages":[[],{"role":1}]`, `{"prompt":[[1],"\ud800"]}`, "\ufeff{}", `{"contents":{"parts":{"text":""}}}`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, body string) { keyOf(t, "json a.0.b|conversation", body) })
}
