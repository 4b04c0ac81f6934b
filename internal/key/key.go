// Package key finds the text in a request that decides where it goes.
package key

import (
	"errors"
	"fmt"
	"net/http"
	"net/textproto"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// Source is one configured place to look for a key.
type Source struct {
	Source string
	Name   string
	Ignore []string
	Text   string
}

const sourceList = "header <field>, cookie <name>, query <name>, uri, path, host, client_ip, normalized_uri or a text with {placeholders}"

// Parse reads a source as the Caddyfile spells it.
func Parse(first string, rest []string) (Source, error) {
	s := Source{Source: strings.ToLower(strings.TrimSpace(first))}
	switch {
	case strings.Contains(first, "{"):
		s = Source{Source: "template", Text: first}
	case s.Source == "normalized_uri":
		s.Ignore, rest = rest, nil
	case s.takesName() && len(rest) > 0:
		s.Name, rest = rest[0], rest[1:]
	}
	if _, err := s.Clean(); err != nil {
		return s, err
	}
	if len(rest) > 0 {
		return s, fmt.Errorf("unexpected %q after the source; put each source on a key line of its own, and quote a text with spaces", rest[0])
	}
	return s, nil
}

func (s Source) takesName() bool {
	return s.Source == "header" || s.Source == "cookie" || s.Source == "query"
}

var httpToken = regexp.MustCompile("^[\\w!#$%&'*+.^`|~-]+$")

// Clean checks a source and returns its one spelling.
func (s Source) Clean() (Source, error) {
	s.Source, s.Name = strings.ToLower(strings.TrimSpace(s.Source)), strings.TrimSpace(s.Name)
	s.Ignore = slices.Compact(slices.Sorted(slices.Values(s.Ignore)))
	if s.Source == "header" {
		s.Name = http.CanonicalHeaderKey(s.Name)
	}
	switch {
	case s.reader(false) == nil:
		return s, fmt.Errorf("unknown source %q; use %s", s.Source, sourceList)
	case s.takesName() && s.Name == "":
		return s, fmt.Errorf("source %s needs a name, as in \"%[1]s user\"", s.Source)
	case s.takesName() && s.Source != "query" && !httpToken.MatchString(s.Name):
		return s, fmt.Errorf("%q cannot be a %s name; remove spaces, colons and other separators", s.Name, s.Source)
	case !s.takesName() && s.Name != "", s.Source != "normalized_uri" && s.Ignore != nil, s.Source != "template" && s.Text != "":
		return s, fmt.Errorf("source %s has a field of another source; name goes with header, cookie and query, ignore with normalized_uri, text with template", s.Source)
	case s.Source == "template":
		return s, checkTemplate(s.Text)
	}
	for _, pattern := range s.Ignore {
		if pattern == "" || strings.Contains(strings.TrimSuffix(pattern, "*"), "*") {
			return s, fmt.Errorf("cannot ignore %q; give a parameter's name, with * only at its end", pattern)
		}
	}
	return s, nil
}

func checkTemplate(text string) error {
	names := Placeholders(text)
	if len(names) == 0 {
		return fmt.Errorf("the text %q has no placeholder, so all requests would share one key; use %s", text, sourceList)
	}
	if slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, "file.") }) {
		return errors.New("a {file.*} placeholder would read the disk on every request; use {env.*} instead")
	}
	return nil
}

// Placeholders lists the names in text that Caddy's replacer would look up.
func Placeholders(text string) (names []string) {
	_, _ = caddy.NewEmptyReplacer().ReplaceFunc(text, func(name string, _ any) (any, error) {
		names = append(names, name)
		return "", nil
	})
	return names
}

// String returns the source as the Caddyfile spells it.
func (s Source) String() string {
	if s.Source == "template" {
		return s.Text
	}
	return strings.TrimSpace(s.Source + " " + s.Name + strings.Join(s.Ignore, " "))
}

// Chain reads the first of several sources that a request has.
type Chain []func(*http.Request) string

// Compile takes clean sources. With verbatim, the Host header and an
// absolute-form URI are left as they came, which is what other proxies hash.
func Compile(sources []Source, verbatim bool) Chain {
	chain := make(Chain, len(sources))
	for i, s := range sources {
		chain[i] = s.reader(verbatim)
	}
	return chain
}

// Read returns the request's key, or "" if it has none.
func (c Chain) Read(r *http.Request) string {
	for _, read := range c {
		if text := read(r); text != "" {
			return text
		}
	}
	return ""
}

// Normalizer returns what turns a value typed by an operator into the key of a
// request with that value, for sources as String spells them. With several
// sources it is not known which one is meant, and the value is the key.
func Normalizer(sources []string) func(string) string {
	if len(sources) == 1 {
		switch words := strings.Split(sources[0], " "); words[0] {
		case "host":
			return normalizeHost
		case "normalized_uri":
			return func(uri string) string { return normalizeURI(uri, words[1:]) }
		}
	}
	return func(value string) string { return value }
}

func (s Source) reader(verbatim bool) func(*http.Request) string {
	switch s.Source {
	case "header":
		return headerReader(s.Name, verbatim)
	case "cookie":
		return func(r *http.Request) string { return cookie(r, s.Name) }
	case "query":
		return func(r *http.Request) string { return query(r.URL.RawQuery, s.Name) }
	case "uri":
		return func(r *http.Request) string { return uri(r, verbatim) }
	case "normalized_uri":
		return func(r *http.Request) string { return normalizeURI(uri(r, false), s.Ignore) }
	case "path":
		return func(r *http.Request) string { return r.URL.Path }
	case "host":
		return func(r *http.Request) string { return normalizeHost(r.Host) }
	case "client_ip":
		return clientIP
	case "template":
		return templateReader(s.Text)
	}
	return nil
}

func headerReader(field string, verbatim bool) func(*http.Request) string {
	switch {
	case field == "Host" && verbatim:
		return func(r *http.Request) string { return r.Host }
	case field == "Host":
		return func(r *http.Request) string { return strings.ToLower(r.Host) }
	}
	return func(r *http.Request) string {
		if lines := r.Header[field]; len(lines) > 0 {
			return lines[0]
		}
		return ""
	}
}

// cookie spares the allocations of Request.Cookie, which would nearly double the cost of Select.
func cookie(r *http.Request, name string) string {
	for _, line := range r.Header["Cookie"] {
		for pair := range strings.SplitSeq(line, ";") {
			if field, value, _ := strings.Cut(pair, "="); textproto.TrimString(field) == name {
				return strings.Trim(textproto.TrimString(value), `"`)
			}
		}
	}
	return ""
}

// query joins a parameter's values with commas, as Caddy's query policy does,
// without building the map of all parameters.
func query(raw, name string) string {
	values := make([]string, 0, 4)
	for pair := range strings.SplitSeq(raw, "&") {
		field, value, _ := strings.Cut(pair, "=")
		if field, err := url.QueryUnescape(field); err != nil || field != name || strings.Contains(pair, ";") {
			continue
		}
		if value, err := url.QueryUnescape(value); err == nil {
			values = append(values, value)
		}
	}
	return strings.Join(values, ",")
}

func uri(r *http.Request, verbatim bool) string {
	if strings.HasPrefix(r.RequestURI, "/") || verbatim && r.RequestURI != "" {
		return r.RequestURI
	}
	return r.URL.RequestURI()
}

func clientIP(r *http.Request) string {
	address, known := caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey).(string)
	if !known {
		address = r.RemoteAddr
	}
	return withoutPort(address)
}

func templateReader(text string) func(*http.Request) string {
	names := Placeholders(text)
	lone := len(names) == 1 && text == "{"+names[0]+"}"
	return func(r *http.Request) (value string) {
		repl, ok := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
		switch {
		case ok && lone:
			value, _ = repl.GetString(names[0])
		case ok:
			// An empty or unknown placeholder is an error with no value: an absent key.
			value, _ = repl.ReplaceOrErr(text, true, true)
		}
		return value
	}
}
