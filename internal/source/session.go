package source

import (
	"encoding/base64"
	"net/http"
	"regexp"
	"strings"
)

// place is where a session source looks for its key, in the requests for which when holds.
type place struct {
	Source
	when func(*http.Request) bool
	// decode undoes a protocol's own escapes.
	decode func(string) string
}

// sessionPlaces lists the places of each session source, in order. Package learn has how backends issue the same ids.
var sessionPlaces = map[string]func(Source) []place{
	// The policy itself reads the cookie of this one.
	"browser": func(Source) []place { return nil },
	"socketio": func(Source) []place {
		return []place{{Source: Source{Source: "query", Name: "sid"}, when: func(r *http.Request) bool { return Query(r, "EIO") != "" }}}
	},
	"signalr": func(Source) []place { return []place{{Source: Source{Source: "query", Name: "id"}}} },
	"mcp": func(Source) []place {
		return []place{
			{Source: Source{Source: "header", Name: "Mcp-Session-Id"}},
			{Source: Source{Source: "query", Name: "sessionId"}},
			{Source: Source{Source: "query", Name: "session_id"}},
			{Source{Source: "header", Name: "Mcp-Name"}, func(r *http.Request) bool { return strings.HasPrefix(r.Header.Get("Mcp-Method"), "tasks/") }, decodeMCPHeader},
		}
	},
	"tus": func(s Source) []place {
		return []place{{Source: Source{Source: "path_regexp", Regexp: regexp.QuoteMeta(s.Prefix) + `([^/]+)`}}}
	},
	"responses": func(Source) []place {
		creates := func(r *http.Request) bool { return strings.Contains(r.URL.Path, "/responses") }
		return []place{
			{Source: Source{Source: "path_regexp", Regexp: `/(?:responses|conversations)/([^/]+)`}, decode: withoutOperations},
			{Source: Source{Source: "json", Path: "previous_response_id"}, when: creates},
			{Source: Source{Source: "json", Path: "conversation"}, when: creates},
			{Source: Source{Source: "json", Path: "conversation.id"}, when: creates},
		}
	},
}

// IsSession reports whether the source knows how backends issue its ids, and so implies pins.
func (s Source) IsSession() bool { return sessionPlaces[s.Source] != nil }

func (s Source) places() []place {
	if s.IsSession() {
		return sessionPlaces[s.Source](s)
	}
	return []place{{Source: s}}
}

func (p place) reader(o Options) reader {
	read := p.Source.reader(o)
	if p.when == nil && p.decode == nil {
		return read
	}
	return func(r *http.Request) string {
		if p.when != nil && !p.when(r) {
			return ""
		}
		text := read(r)
		if p.decode != nil {
			text = p.decode(text)
		}
		return text
	}
}

// decodeMCPHeader unwraps a value that a header could not hold as it is.
func decodeMCPHeader(value string) string {
	if encoded, wrapped := strings.CutPrefix(value, "=?base64?"); wrapped {
		if decoded, err := base64.StdEncoding.DecodeString(strings.TrimSuffix(encoded, "?=")); err == nil {
			return string(decoded)
		}
	}
	return value
}

// withoutOperations passes over the words that stand in an id's place in the Responses API.
func withoutOperations(segment string) string {
	if segment == "input_tokens" || segment == "compact" {
		return ""
	}
	return segment
}
