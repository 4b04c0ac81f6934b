package source

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
)

// RuleUsage lists the forms of ring_learn.
const RuleUsage = `write "ring_learn" alone, or with "cookie <name>", "header <field> [<regexp>]" or "body <regexp>"`

// Rule is one place of an answer that may have an id.
type Rule struct {
	// in is "cookie", "header", "body", or "" for wherever a ring's own sources suggest.
	in, name string
	pattern  *regexp.Regexp
	// find stands in for a pattern where an id is known by its place in JSON. It returns "" until it has the whole id.
	find func(start []byte) string
	// when is nil for a rule that is for every request.
	when func(*http.Request) bool
	// source is the index of the ring's source that the rule is for, or anySource. sentAs has the sources that will read the id.
	source int
	sentAs []Source
	// quoted is set if an answer may also quote an id that another backend has issued.
	quoted bool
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
		if r.name = source.Name; err != nil || pattern == "" {
			return r, err
		}
	default:
		return nil, errors.New(RuleUsage)
	}
	if r.pattern, err = regexp.Compile(pattern); err != nil {
		return nil, fmt.Errorf("%w; use Go's syntax, in backticks, as in `\"sid\":\"([^\"]+)\"`", err)
	}
	if r.pattern.NumSubexp() == 0 {
		return nil, fmt.Errorf("the regexp %q has no group; put parentheses around the part that is the id", pattern)
	}
	return r, nil
}

// InBody reports whether the rule reads an answer's body, and not its header.
func (r *Rule) InBody() bool { return r.in == "body" }

var inQuery = []Source{{Source: "query"}}

// sessionRules says how backends issue the ids of each session source. Package key has where clients send them.
var sessionRules = map[string]func(Source) []Rule{
	"socketio": func(Source) []Rule {
		return []Rule{{in: "body", pattern: regexp.MustCompile(`"sid"\s*:\s*"([^"]+)"`), when: func(r *http.Request) bool {
			return Query(r, "EIO") != "" && Query(r, "sid") == ""
		}}}
	},
	"signalr": func(Source) []Rule {
		negotiates := func(r *http.Request) bool { return strings.HasSuffix(strings.ToLower(r.URL.Path), "/negotiate") }
		return []Rule{
			{in: "body", find: fieldOf("connectionToken", ""), when: negotiates},
			// The first version of the protocol has no token.
			{in: "body", find: fieldOf("connectionId", ""), when: func(r *http.Request) bool {
				return negotiates(r) && strings.Trim(Query(r, "negotiateVersion"), "0") == ""
			}},
		}
	},
	"mcp": func(Source) []Rule {
		sessionless := func(method string) func(*http.Request) bool {
			return func(r *http.Request) bool { return r.Method == method && r.Header.Get("Mcp-Session-Id") == "" }
		}
		return []Rule{
			{in: "header", name: "Mcp-Session-Id"},
			{in: "body", pattern: regexp.MustCompile(`(?m)^data: ?\S*[?&]session(?:Id|_id)=([^&\s]+)`), sentAs: inQuery, when: func(r *http.Request) bool {
				return sessionless(http.MethodGet)(r) && strings.Contains(r.Header.Get("Accept"), "text/event-stream")
			}},
			{in: "body", pattern: regexp.MustCompile(`"taskId"\s*:\s*"((?:[^"\\]|\\.)+)"`), quoted: true, when: sessionless(http.MethodPost)},
		}
	},
	"tus": func(s Source) []Rule {
		return []Rule{{
			in: "header", name: "Location", pattern: regexp.MustCompile(`^(?:.*?` + regexp.QuoteMeta(s.Prefix) + `|.*/)?([^/?#]+)`), sentAs: inQuery,
			when: func(r *http.Request) bool {
				return r.Method == http.MethodPost && (strings.HasSuffix(r.URL.Path+"/", s.Prefix) || strings.HasSuffix(r.URL.Path, s.Prefix))
			},
		}}
	},
	"responses": func(Source) []Rule {
		return []Rule{{in: "body", find: fieldOf("id", "response"), when: func(r *http.Request) bool {
			path := strings.TrimSuffix(r.URL.Path, "/")
			return r.Method == http.MethodPost && (strings.HasSuffix(path, "/responses") || strings.HasSuffix(path, "/conversations"))
		}}}
	},
}

// endedByDelete has the session sources whose id a successful DELETE retires.
var endedByDelete = map[string]bool{"mcp": true, "tus": true}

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
		if id := find(s, wrapper); s.Err() == nil {
			return id
		}
		return ""
	}
}
