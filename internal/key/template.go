package key

import (
	"encoding/base64"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
)

const (
	cookiePrefix = "http.request.cookie."
	queryPrefix  = "http.request.uri.query."
	headerPrefix = "http.request.header."
)

func templateReader(text string, maxBody int) reader {
	names := Placeholders(text)
	if len(names) == 1 && text == "{"+names[0]+"}" {
		return expander(names, maxBody, func(repl *caddy.Replacer, _ *http.Request) string {
			value, _ := repl.GetString(names[0])
			return value
		})
	}
	return expander(names, maxBody, func(repl *caddy.Replacer, _ *http.Request) string {
		// An empty or unknown placeholder is an error with no value: an absent key.
		value, _ := repl.ReplaceOrErr(text, true, true)
		return value
	})
}

var errAbsent = errors.New("a placeholder is empty")

// oddTemplateReader fills in the cookies and parameters that Caddy's placeholders refuse, as those
// with other than ASCII or with a semicolon. It returns nil for a text that has neither kind.
func oddTemplateReader(text string, maxBody int) reader {
	names := Placeholders(text)
	if !slices.ContainsFunc(names, func(name string) bool {
		return strings.HasPrefix(name, cookiePrefix) || strings.HasPrefix(name, queryPrefix)
	}) {
		return nil
	}
	return expander(names, maxBody, func(repl *caddy.Replacer, r *http.Request) string {
		key, _ := repl.ReplaceFunc(text, func(name string, given any) (any, error) {
			value := caddy.ToString(given)
			if cookie, is := strings.CutPrefix(name, cookiePrefix); is && value == "" {
				value = Cookie(r, cookie)
			} else if parameter, is := strings.CutPrefix(name, queryPrefix); is && value == "" {
				value = oddQuery(r.URL.RawQuery, parameter)
			}
			if value == "" {
				return nil, errAbsent
			}
			return value, nil
		})
		return key
	})
}

// expander stands in for Caddy's body placeholders while a text is expanded, since those
// would leave the backend an empty body. Any placeholder that "map" defines may lead to them.
func expander(names []string, maxBody int, expand func(*caddy.Replacer, *http.Request) string) reader {
	const plain, encoded = "http.request.body", "http.request.body_base64"
	mayReadBody := slices.ContainsFunc(names, func(name string) bool {
		return !strings.HasPrefix(name, "http.request.") || strings.HasPrefix(name, plain)
	})
	return func(r *http.Request) string {
		repl, ok := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
		if !ok {
			return ""
		}
		if !mayReadBody || r.Body == nil {
			return expand(repl, r)
		}
		var whole []byte
		read := false
		body := func() []byte {
			if !read {
				var err error
				if whole, err = io.ReadAll(peek(r, maxBody)); err != nil {
					whole = nil
				}
				read = true
			}
			return whole
		}
		repl.Set(plain, lazyText(func() string { return string(body()) }))
		repl.Set(encoded, lazyText(func() string { return base64.StdEncoding.EncodeToString(body()) }))
		key := expand(repl, r)
		// Once the body has been read they stay, for header_up or a log to use.
		if !read {
			repl.Delete(plain)
			repl.Delete(encoded)
		}
		return key
	}
}

type lazyText func() string

func (t lazyText) String() string { return t() }
