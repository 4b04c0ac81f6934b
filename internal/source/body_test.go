package source

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	bodies "github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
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
	bubble.Test(t, func(t *testing.T) {
		body, chain := `{"a": "`+strings.Repeat("x", 1<<20-100)+`", "user": "ann"}`, chainOf(t, "json user", false)
		before, keyed := bodies.MemoryUsed(), 0
		ctx, end := context.WithCancel(t.Context())
		for range 200 {
			r := post(ctx, strings.NewReader(body))
			if chain.Read(r) != "" {
				keyed++
			} else if forwarded, _ := io.ReadAll(r.Body); !errors.Is(whyUnread(r), bodies.ErrNoMemory) || string(forwarded) != body {
				t.Fatalf("%d bytes were forwarded", len(forwarded))
			}
		}
		end()
		if synctest.Wait(); keyed < 100 || keyed > bodies.Memory>>20 || bodies.MemoryUsed() > before {
			t.Errorf("%d bodies were held at once, and %d bytes still are", keyed, bodies.MemoryUsed()-before)
		}
	})
}

func whyUnread(r *http.Request) error {
	_, why := bodies.ReadAhead(r)
	return why
}

func liveBytes() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc + stats.StackInuse)
}

// stall is the rest of a body whose client has gone quiet.
type stall struct{ context.Context }

func (s stall) Read([]byte) (int, error) {
	<-s.Done()
	return 0, io.ErrUnexpectedEOF
}

func TestWhateverClientsSendStaysWithinTheMemoryAndLeavesRoomForOthers(t *testing.T) {
	long := strings.Repeat("x", 7<<20)
	for name, c := range map[string]struct {
		source, start string
		ends          bool
		clients       int
	}{
		"deep prompt":     {"conversation", `{"prompt":` + strings.Repeat("[", 9990), false, 300},
		"nearly too deep": {"conversation", `{"prompt":` + strings.Repeat("[", jsonscan.MaxDepth-1), false, 3000},
		"deep field":      {"json user", `{"prompt":` + strings.Repeat("[", 9990), false, 300},
		"long key":        {"json user", `{"user":"` + long + `"}`, true, 40},
		"long number":     {"json user", `{"user":` + strings.Repeat("1", 7<<20) + `}`, true, 40},
		"long name":       {"json user", `{"` + long, false, 40},
		"long model":      {"conversation", `{"model":"` + long, false, 40},
		"long message":    {"conversation", `{"messages":[{"role":"user","content":"` + long, false, 40},
		"placeholder":     {"{http.request.body}", long, true, 40},
		"longer text":     {"{http.request.body_base64}:{http.request.body}", long, true, 40},
	} {
		bubble.Test(t, func(t *testing.T) {
			source, _ := Parse(strings.Fields(c.source)[0], strings.Fields(c.source)[1:])
			chain, before := Compile([]Source{source}, Options{MaxBody: 8 << 20}), liveBytes()
			ctx, end := context.WithCancel(t.Context())
			for range c.clients {
				var body io.Reader = strings.NewReader(c.start)
				if !c.ends {
					body = io.MultiReader(body, stall{ctx})
				}
				go func() {
					r := caddyhttp.PrepareRequest(post(ctx, body), caddy.NewReplacer(), nil, &caddyhttp.Server{})
					key := chain.Read(r)
					<-ctx.Done()
					runtime.KeepAlive([]any{r, key})
				}()
				synctest.Wait()
			}
			// A request and its goroutine cost about this much with any policy.
			if held := liveBytes() - before - int64(c.clients)*16<<10; held > bodies.Memory || held > bodies.MemoryUsed()+1<<20 {
				t.Errorf("%s: %d MiB are held, and %d MiB are counted", name, held>>20, bodies.MemoryUsed()>>20)
			}
			if keyOf(t, "json user", `{"a": "`+long[:100_000]+`", "user": "ann"}`) != "ann" {
				t.Errorf("%s: an ordinary body has lost its key", name)
			}
			end()
		})
	}
}

func TestStalledUploadsLeaveRoomForSeveralLongChats(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		chain := Compile([]Source{{Source: "json", Path: "user"}}, Options{MaxBody: 8 << 20})
		long := `{"a": "` + strings.Repeat("x", 8<<20-100)
		for range 16 {
			go chain.Read(post(t.Context(), io.MultiReader(strings.NewReader(long), stall{t.Context()})))
			synctest.Wait()
		}
		for i := range 5 {
			if chain.Read(post(t.Context(), strings.NewReader(long[:1_000_000]+`", "user": "ann"}`))) != "ann" {
				t.Fatalf("chat %d has lost its key", i)
			}
		}
	})
}

func TestABodyThatIsTooDeepSaysSo(t *testing.T) {
	for depth, want := range map[int]error{jsonscan.MaxDepth - 1: nil, jsonscan.MaxDepth: jsonscan.ErrTooDeep} {
		r := post(t.Context(), strings.NewReader(`{"a":`+strings.Repeat("[", depth)+strings.Repeat("]", depth)+`,"user":"ann"}`))
		if key := chainOf(t, "json user", false).Read(r); !errors.Is(whyUnread(r), want) || (key == "") != (want != nil) {
			t.Errorf("at depth %d: %q, %v", depth, key, whyUnread(r))
		}
	}
}

func TestDamagedBodiesPassWhole(t *testing.T) {
	const sample = `{"a":[{"b":1e5}],"model":"m","prompt":[[1],"\ud800"],"messages":[{"role":"user","content":[{"text":"hi"}]}]}`
	random := rand.New(rand.NewPCG(1, 1))
	for range 1000 {
		from, to := random.IntN(len(sample)), random.IntN(len(sample))
		keyOf(t, "json a.0.c|conversation", sample[:from]+sample[to:])
	}
}

func FuzzAnyBodyPassesWhole(f *testing.F) {
	for _, seed := range []string{`{"a":[{"b":1e5}]}`, `{"messages":[[],{"role":1}]`, `{"prompt":[[1],"\ud800"]}`, "\ufeff{}", `{"contents":{"parts":{"text":""}}}`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, body string) { keyOf(t, "json a.0.b|conversation", body) })
}

func TestAFormField(t *testing.T) {
	for body, want := range map[string]string{
		"room=a+b%2F": "a b/", "x=" + strings.Repeat("y", 100_000) + "&flag&r%6Fom=1&room=2": "1", "room=100%&a=b": "100%", "rooms=1&a=room%3D1": "", "room": "", "": "",
		strings.Repeat("room", 10_000) + "=1": "", "room=" + strings.Repeat("y", 1<<20): "",
	} {
		if got := keyOf(t, "form room", body, "Content-Type", "application/x-www-form-urlencoded; charset=UTF-8"); got != want {
			t.Errorf("%.40q gave %.40q", body, got)
		}
	}
	chainOf(t, "form room", false).Read(post(t.Context(), forbidden{t}, "Content-Type", "multipart/form-data; boundary=x"))
}
