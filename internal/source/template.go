package source

import (
	"encoding/base64"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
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
				value = Cookie(r.Header, cookie)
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

const plainBody, encodedBody = "http.request.body", "http.request.body_base64"

// mayReadBody also holds for any placeholder that "map" defines, which may lead to those of the body.
func mayReadBody(names []string) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		return !strings.HasPrefix(name, "http.request.") || strings.HasPrefix(name, plainBody)
	})
}

// expander stands in for Caddy's body placeholders while a text is expanded, since those would leave the backend an empty body.
func expander(names []string, maxBody int, expand func(*caddy.Replacer, *http.Request) string) reader {
	inBody := mayReadBody(names)
	return func(r *http.Request) string {
		repl, ok := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
		if !ok {
			return ""
		}
		if !inBody || r.Body == nil {
			return expand(repl, r)
		}
		var held body.Window
		whole := sync.OnceValue(func() string {
			held = body.Peek(r, maxBody)
			return held.Collect(func(emit func([]byte)) bool {
				_, _, err := held.ReadUntil(0, "", emit)
				return errors.Is(err, io.EOF)
			})
		})
		repl.Set(plainBody, lazyText(whole))
		repl.Set(encodedBody, lazyText(sync.OnceValue(func() string {
			text := whole()
			if held.Reserve(base64.StdEncoding.EncodedLen(len(text))) {
				return base64.StdEncoding.EncodeToString([]byte(text))
			}
			return ""
		})))
		key := expand(repl, r)
		switch {
		case held.Body == nil:
			// Only once the body has been read do they stay, for header_up or a log to use.
			repl.Delete(plainBody)
			repl.Delete(encodedBody)
		case key == whole():
		case held.Reserve(len(key)):
			// The replacer's text has room to spare, which would not be counted.
			return strings.Clone(key)
		default:
			return ""
		}
		return key
	}
}

type lazyText func() string

func (t lazyText) String() string { return t() }
