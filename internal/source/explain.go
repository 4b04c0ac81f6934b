package source

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
)

var plainSources = map[string]string{cookiePrefix: "cookie", queryPrefix: "query", headerPrefix: "header", "http.request.uri.path": "path"}

// Plain returns the source that a lone placeholder is another spelling of, or else the source itself.
func (s Source) Plain() Source {
	if names := Placeholders(s.Text); len(names) == 1 && s.Text == "{"+names[0]+"}" {
		for prefix, source := range plainSources {
			if name, is := strings.CutPrefix(names[0], prefix); is {
				return Source{Source: source, Name: name}
			}
		}
	}
	return s
}

// Headers lists the request headers that the sources read.
func (c *Chain) Headers() (fields []string) {
	for _, s := range c.Sources {
		if s.Source == "header" {
			fields = append(fields, s.Name)
		}
		for _, name := range Placeholders(s.Text) {
			if field, is := strings.CutPrefix(name, headerPrefix); is {
				fields = append(fields, http.CanonicalHeaderKey(field))
			}
		}
	}
	return fields
}

func (c *Chain) has(sources ...string) bool {
	return slices.ContainsFunc(c.Sources, func(s Source) bool { return slices.Contains(sources, s.Plain().Source) })
}

func (c *Chain) spelled() string {
	var words []string
	for _, s := range c.Sources {
		words = append(words, s.String())
	}
	return strings.Join(words, ", else ")
}

// NoKeyCause says what to look at if nearly all requests have no key, or is empty if that is normal for the sources.
func (c *Chain) NoKeyCause() string {
	if c.has("browser", "socketio", "signalr", "mcp", "responses") {
		return ""
	}
	if c.has("json", "conversation", "prompt") {
		return fmt.Sprintf("check that clients send %s, in a JSON body that is not compressed and within max_body", c.spelled())
	}
	return fmt.Sprintf("check that clients send %s, spelled just so, and that no handler or proxy before this one removes it", c.spelled())
}

// OneKeyCause says what to look at if nearly all requests have the same key, or is empty if that does no harm.
func (c *Chain) OneKeyCause() string {
	switch {
	case c.has("uri", "path", "normalized_uri") || strings.Contains(c.spelled(), "{http.request.uri}"):
		return `php_fastcgi, forward_auth and rewrite change the URI before it is read, so write "key {orig_uri}" for the client's own`
	case c.has("client_ip"):
		return "behind another proxy, client_ip is that proxy's address unless the server has trusted_proxies"
	case c.has("prompt"), c.spelled() == "browser":
		return ""
	case c.has("conversation"):
		return "chats that open alike share a key, so put a source that tells them apart before conversation"
	}
	return fmt.Sprintf("unless one client sends them all, choose a source that differs between users, which %s does not", c.spelled())
}
