package source

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
)

// RuleUsage lists the forms of ring_learn.
const RuleUsage = `write "ring_learn" alone, or with "cookie <name>", "header <field> [<regexp>]" or "body <regexp>"`

// Rule is one place of a response that may have an id.
type Rule struct {
	// in is "cookie", "header", "body", or "" for wherever a ring's own sources suggest.
	in, name string
	pattern  *regexp.Regexp
	// find stands in for a pattern where an id is known by its place in JSON. It returns "" until it has the whole id.
	find func(start []byte) string
	// extract stands in for a pattern where an id in a header depends on the request.
	extract func(r *http.Request, line string) string
	// when is nil for a rule that is for every request.
	when func(*http.Request) bool
	// source is the index of the ring's source that the rule is for, or anySource. sentAs has the sources that will read the id.
	source int
	sentAs []Source
	// yields is set if the value may be one that is at home on another backend, such as a room's name or a quoted id.
	yields bool
}

const anySource = -1

// ParseRule takes the options of a ring_learn.
func ParseRule(in, name, pattern string) (r *Rule, err error) {
	r = &Rule{in: strings.ToLower(strings.TrimSpace(in)), source: anySource}
	switch {
	case r.in == "" && name+pattern == "":
		return r, nil
	case r.in == "body" && name == "" && pattern != "":
	case r.in == "cookie" && pattern == "", r.in == "header":
		source, err := Source{Source: r.in, Name: name}.Clean()
		r.name = source.Name
		if err != nil || pattern == "" {
			return r, err
		}
	default:
		return nil, errors.New(RuleUsage)
	}
	r.pattern, err = regexp.Compile(pattern)
	if err != nil {
		return nil, fmt.Errorf("%w; use Go's syntax, in backticks, as in `\"sid\":\"([^\"]+)\"`", err)
	}
	if r.pattern.NumSubexp() == 0 {
		return nil, fmt.Errorf("the regexp %q has no group; put parentheses around the part that is the id", pattern)
	}
	return r, nil
}

// InBody reports whether the rule reads a response's body, and not its header.
func (r *Rule) InBody() bool { return r.in == "body" }

// isCoveredBy reports whether a written ring_learn reads the rule's cookie or header.
func (r *Rule) isCoveredBy(written *Rule) bool {
	return written.in == "" || written.in == r.in && written.name == r.name
}

var inQuery = []Source{{Source: "query"}}

// fieldOf finds a field of the first object in a body or an event stream, or of the object that it has under the name wrapper.
func fieldOf(field, wrapper string) func([]byte) string {
	var find func(s *jsonscan.Scanner, wrapper string) string
	find = func(s *jsonscan.Scanner, wrapper string) string {
		for name := range s.Fields() {
			if wrapper != "" && string(name) == wrapper {
				return find(s, "")
			}
			if string(name) == field && s.Next() == jsonscan.String {
				var id []byte
				s.Text(func(piece []byte) { id = append(id, piece...) })
				return string(id)
			}
		}
		return ""
	}
	return func(start []byte) string {
		s := jsonscan.New(jsonscan.Bytes(start[max(bytes.IndexByte(start, '{'), 0):]))
		id := find(s, wrapper)
		if s.Err() != nil {
			return ""
		}
		return id
	}
}

// keysFor returns what the sources will read when a client sends back an id that a backend has issued.
// before is the byte before the id in the response, which shows whether it is part of a URL.
func keysFor(plain []Source, id string, before byte) (keys []string) {
	decoded := id
	if before == '=' {
		decoded, _ = url.QueryUnescape(id)
	} else if before == '/' || strings.HasPrefix(id, "/") {
		decoded, _ = url.PathUnescape(id)
	}
	for _, s := range plain {
		key := id
		switch s.Source {
		case "cookie":
			key = strings.Trim(id, `"`)
		case "query", "path", "path_regexp", "json", "form":
			key = cmp.Or(decoded, id)
		}
		if key != "" && !slices.Contains(keys, key) {
			keys = append(keys, key)
		}
	}
	return keys
}
