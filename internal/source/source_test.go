package source

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

func chainOf(t *testing.T, lines string, verbatim bool) *Chain {
	t.Helper()
	var sources []Source
	for line := range strings.SplitSeq(lines, "|") {
		words := strings.Fields(line)
		source, err := Parse(words[0], words[1:])
		if err != nil {
			t.Fatal(err)
		}
		source, _ = source.Clean()
		sources = append(sources, source)
	}
	return new(Compile(sources, Options{Verbatim: verbatim, MaxBody: 1 << 20}))
}

func requestFor(target string) *http.Request {
	r := httptest.NewRequest(http.MethodGet, target, nil)
	r.Host, r.RemoteAddr = "Shop.Example.:8443", "[2001:db8::1]:5555"
	r.Header = http.Header{"X-User": {"Ann", "Bob"}, "X-Empty": {""}, "X-Braces": {"{env.HOME}"}, "Cookie": {"a=1; sid=s3cret"}}
	return caddyhttp.PrepareRequest(r, caddy.NewReplacer(), nil, &caddyhttp.Server{})
}

// These results decide placement, so they are as fixed as the ring's vectors.
func TestSources(t *testing.T) {
	const target = "/a%20b/%7ec?z=1&utm_source=x&room=r%201&room=2&a=%2f"
	for lines, want := range map[string]string{
		"path_regexp ^/(a.)":                 "a ",
		"path_regexp ^/x(a)|header x-user":   "Ann",
		"header x-user":                      "Ann",
		"HEADER X-USER":                      "Ann",
		"header host":                        "shop.example.:8443",
		"cookie sid":                         "s3cret",
		"query room":                         "r 1,2",
		"uri":                                target,
		"path":                               "/a b/~c",
		"host":                               "shop.example",
		"client_ip":                          "2001:db8::1",
		"normalized_uri utm_* z":             "/a%20b/~c?a=%2F&room=r%201&room=2",
		"{http.request.cookie.a}":            "1",
		"{http.request.header.X-Braces}!":    "{env.HOME}!",
		"{http.request.cookie.a}:{nonsense}": "",
		"t:{http.request.header.X-Empty}":    "",
		"header X-Empty|cookie no|query no|query z|path": "1",
	} {
		r := requestFor(target)
		if got := chainOf(t, lines, false).Read(r); got != want {
			t.Errorf("%s: got %q, want %q", lines, got, want)
		}
		if r.RequestURI != target || r.URL.RequestURI() != target {
			t.Errorf("%s changed the request", lines)
		}
	}
}

func TestOnlyPeerLayoutsSeeTheRawTargetAndHost(t *testing.T) {
	r := requestFor("http://shop.example/a?b")
	for _, c := range []struct {
		source   string
		verbatim bool
		want     string
	}{{"uri", false, "/a?b"}, {"uri", true, "http://shop.example/a?b"}, {"header Host", true, r.Host}} {
		if got := chainOf(t, c.source, c.verbatim).Read(r); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

func TestNormalizeURI(t *testing.T) {
	for uri, want := range map[string]string{
		"/a?": "/a", "/a?&&b=1&": "/a?b=1", "/%41%2f%c3%a9": "/A%2F%C3%A9", "/é|": "/%C3%A9%7C", "/100%": "/100%25", "/%zz%4": "/%25zz%254",
		"/?b=2&a=9&b=1": "/?a=9&b=2&b=1", "/?%67clid=1&gclid2=1&f%5Bx%5D=1": "/?gclid2=1", "/a%3Fb?c%26d=1": "/a%3Fb?c%26d=1",
	} {
		if got := Normalizer([]string{"normalized_uri gclid f[*"})(uri); got != want {
			t.Errorf("%s: got %s, want %s", uri, got, want)
		}
	}
}

func FuzzOddText(f *testing.F) {
	for _, seed := range []string{"", "k=1&k=%zz&k=a+b&k=x;y&%6b=2&k", "%", "[", "::", "[::1]:", "/%25%34%31?\xff=\x00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		values, _ := url.ParseQuery(text)
		if got, want := Query(&http.Request{URL: &url.URL{RawQuery: text}}, "k"), strings.Join(values["k"], ","); got != want {
			t.Errorf("query: got %q, net/url has %q", got, want)
		}
		if once := normalizeURI(text, nil); normalizeURI(once, nil) != once {
			t.Errorf("%q is not stable", once)
		}
		if host := normalizeHost(text); host != strings.ToLower(host) {
			t.Errorf("host %q", host)
		}
	})
}

func TestOddValuesAreKeysButDisplaceNoRegularOne(t *testing.T) {
	r := requestFor("/?doc=page;7&rate=100%&both=a;b&both=c")
	r.Header.Set("Cookie", "sid=zoë1")
	for lines, want := range map[string]string{
		"query doc": "page;7", "query rate": "100%", "query both": "c", "query doc|path": "/",
		"{http.request.uri.query.doc}":                     "page;7",
		"{http.request.host}:{http.request.cookie.sid}":    "Shop.Example.:zoë1",
		"{http.request.cookie.sid}|client_ip":              "2001:db8::1",
		"{http.request.cookie.sid}{http.request.cookie.x}": "",
	} {
		if got := chainOf(t, lines, false).Read(r); got != want {
			t.Errorf("%s: got %q, want %q", lines, got, want)
		}
	}
}

func TestALearnedIDIsWhatItsSourceWillRead(t *testing.T) {
	for _, c := range []struct {
		sources, id string
		before      byte
		want        string
	}{
		{"cookie sid", `"s%3Aa+b"`, '=', "s%3Aa+b"}, {"header ETag", `"a%20b"`, 0, `"a%20b"`},
		{"query sid", "a%2Fb+c", '=', "a/b c"}, {"query sid|json sid", "a%2Fb+c", '"', "a%2Fb+c"},
		{"{http.request.uri.path.1}", "a%20b+c", '/', "a b+c"}, {"query sid|header X-Sid", "a%20b", '=', "a b|a%20b"},
	} {
		var plain []Source
		for _, source := range chainOf(t, c.sources, false).Sources {
			plain = append(plain, source.Plain())
		}
		if got := strings.Join(keysFor(plain, c.id, c.before), "|"); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}
