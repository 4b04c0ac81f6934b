// Package source finds the key in a request, and the ids that backends issue in their responses.
package source

import (
	"errors"
	"fmt"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
)

// Source is one configured place to look for a key.
type Source struct {
	Source string
	Name   string
	Ignore []string
	Text   string
	Path   string
	Regexp string
	Prefix string
}

const sourceList = "browser, socketio, signalr, mcp, tus <path prefix>, responses, prompt, header <field>, cookie <name>, query <name>, form <field>, " +
	"json <path>, conversation, uri, normalized_uri, path, path_regexp <regexp>, host, client_ip or a text with {placeholders}"

// Parse reads a source as the Caddyfile spells it.
func Parse(first string, rest []string) (Source, error) {
	s := Source{Source: strings.ToLower(strings.TrimSpace(first))}
	switch {
	case strings.Contains(first, "{"):
		s = Source{Source: "template", Text: first}
	case s.Source == "normalized_uri":
		s.Ignore, rest = rest, nil
	case s.Source == "json" && len(rest) > 0:
		s.Path, rest = rest[0], rest[1:]
	case s.Source == "path_regexp" && len(rest) > 0:
		s.Regexp, rest = rest[0], rest[1:]
	case s.Source == "tus" && len(rest) > 0:
		s.Prefix, rest = rest[0], rest[1:]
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
	return s.Source == "header" || s.Source == "cookie" || s.Source == "query" || s.Source == "form" || s.Source == "browser"
}

var httpToken = regexp.MustCompile("^[\\w!#$%&'*+.^`|~-]+$")

// Clean checks a source and returns its one spelling.
func (s Source) Clean() (Source, error) {
	s.Source = strings.ToLower(strings.TrimSpace(s.Source))
	s.Name, s.Path = strings.TrimSpace(s.Name), strings.TrimSpace(s.Path)
	s.Ignore = slices.Compact(slices.Sorted(slices.Values(s.Ignore)))
	if s.Source == "header" {
		s.Name = http.CanonicalHeaderKey(s.Name)
	}
	if prefix := strings.TrimSpace(s.Prefix); prefix != "" {
		s.Prefix = strings.TrimSuffix(path.Join("/", strings.TrimSuffix(prefix, "*")), "/") + "/"
	}
	if s.Source == "path_regexp" {
		if err := checkRegexp(s.Regexp); err != nil {
			return s, err
		}
	}
	switch {
	case !s.IsSession() && s.Source != "prompt" && s.reader(Options{}) == nil:
		return s, fmt.Errorf("unknown source %q; use %s", s.Source, sourceList)
	case s.takesName() && s.Source != "browser" && s.Name == "":
		return s, fmt.Errorf("source %s needs a name, as in \"%[1]s user\"", s.Source)
	case s.takesName() && s.Source != "query" && s.Source != "form" && s.Name != "" && !httpToken.MatchString(s.Name):
		return s, fmt.Errorf("%q cannot be a %s name; remove spaces, colons and other separators", s.Name, strings.Replace(s.Source, "browser", "cookie", 1))
	case s.hasForeignField():
		return s, fmt.Errorf("source %s has a field of another source; name goes with header, cookie, query, form and browser, "+
			"ignore with normalized_uri, text with template, path with json, regexp with path_regexp, prefix with tus", s.Source)
	case s.Source == "tus" && s.Prefix == "":
		return s, errors.New(`source tus needs the path that uploads are under, as in "tus /files/"`)
	case len(s.Path) > jsonscan.MaxName:
		return s, fmt.Errorf("the path of source json has %d bytes; use at most %d", len(s.Path), jsonscan.MaxName)
	case s.Source == "json" && !isJSONPath(s.Path):
		return s, fmt.Errorf("%q is no path into a JSON body; join names and indexes with dots, as in \"json metadata.user_id\" or \"json params.0.id\"", s.Path)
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

func (s Source) hasForeignField() bool {
	return s.Name != "" && !s.takesName() ||
		s.Ignore != nil && s.Source != "normalized_uri" ||
		s.Text != "" && s.Source != "template" ||
		s.Path != "" && s.Source != "json" ||
		s.Regexp != "" && s.Source != "path_regexp" ||
		s.Prefix != "" && s.Source != "tus"
}

// isJSONPath refuses an empty step, and the spellings of JSONPath and jq.
func isJSONPath(path string) bool {
	return !strings.Contains("."+path+".", "..") && !strings.HasPrefix(path, "$.") && !strings.Contains(path+".", "].")
}

func checkRegexp(text string) error {
	pattern, err := regexp.Compile(text)
	if err != nil {
		return fmt.Errorf("%w; use Go's syntax, in backticks", err)
	}
	if pattern.NumSubexp() == 0 {
		return fmt.Errorf("the regexp %q has no group; put parentheses around the part that is the key, as in \"path_regexp /rooms/([^/]+)\"", text)
	}
	return nil
}

// InBody reports whether the source may read a request's body.
func (s Source) InBody() bool {
	if s.IsSession() {
		return slices.ContainsFunc(s.protocol(Options{}).places, func(p place) bool { return p.inBody })
	}
	return slices.Contains([]string{"json", "conversation", "form", "prompt"}, s.Source) || mayReadBody(Placeholders(s.Text))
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
	return strings.TrimSpace(s.Source + " " + s.Name + s.Path + s.Regexp + s.Prefix + strings.Join(s.Ignore, " "))
}
