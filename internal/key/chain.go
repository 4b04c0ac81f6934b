package key

import (
	"net/http"
	"net/textproto"
	"net/url"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// Options applies to all sources of a chain.
type Options struct {
	// Verbatim leaves the Host header and an absolute-form URI as they came, which is what other proxies hash.
	Verbatim bool
	MaxBody  int
}

type reader func(*http.Request) string

// Chain reads the first of several sources that a request has.
type Chain struct {
	Sources []Source
	readers []reader
}

// Compile takes clean sources.
func Compile(sources []Source, o Options) Chain {
	c := Chain{Sources: sources}
	for _, s := range sources {
		c.readers = append(c.readers, s.reader(o))
	}
	// Odd values count only if no source has a regular one: the other order would be another placement.
	for _, s := range sources {
		if s.Source == "query" {
			c.readers = append(c.readers, func(r *http.Request) string { return oddQuery(r.URL.RawQuery, s.Name) })
		} else if read := oddTemplateReader(s.Text, o.MaxBody); read != nil {
			c.readers = append(c.readers, read)
		}
	}
	return c
}

// Read returns the request's key, or "" if it has none. What it reads of the body is put back.
func (c *Chain) Read(r *http.Request) string {
	for _, read := range c.readers {
		if text := read(r); text != "" {
			return text
		}
	}
	return ""
}

func (s Source) reader(o Options) reader {
	switch s.Source {
	case "header":
		return headerReader(s.Name, o.Verbatim)
	case "cookie":
		return func(r *http.Request) string { return Cookie(r, s.Name) }
	case "query":
		return func(r *http.Request) string { return query(r.URL.RawQuery, s.Name) }
	case "uri":
		return func(r *http.Request) string { return uri(r, o.Verbatim) }
	case "normalized_uri":
		return func(r *http.Request) string { return normalizeURI(uri(r, false), s.Ignore) }
	case "path":
		return func(r *http.Request) string { return r.URL.Path }
	case "host":
		return func(r *http.Request) string { return normalizeHost(r.Host) }
	case "client_ip":
		return clientIP
	case "template":
		return templateReader(s.Text, o.MaxBody)
	case "json":
		return jsonReader(o.MaxBody, valueAt(strings.Split(s.Path, ".")))
	case "conversation":
		return jsonReader(o.MaxBody, conversation)
	}
	return nil
}

func headerReader(field string, verbatim bool) reader {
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

// Cookie spares the allocations of Request.Cookie, which would nearly double the cost of Select.
func Cookie(r *http.Request, name string) string {
	for _, line := range r.Header["Cookie"] {
		for pair := range strings.SplitSeq(line, ";") {
			if value, named := CookieValue(pair, name); named {
				return value
			}
		}
	}
	return ""
}

// CookieValue reads one "name=value" of a request or an answer, so that what is learned is what will be looked up.
func CookieValue(pair, name string) (value string, named bool) {
	field, value, _ := strings.Cut(pair, "=")
	if textproto.TrimString(field) != name {
		return "", false
	}
	return strings.Trim(textproto.TrimString(value), `"`), true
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

// oddQuery finds a value that net/url refuses and most backends take: one with a semicolon or a stray percent sign.
func oddQuery(raw, name string) string {
	for pair := range strings.SplitSeq(raw, "&") {
		field, value, _ := strings.Cut(pair, "=")
		if field, err := url.QueryUnescape(field); err != nil || field != name || value == "" {
			continue
		}
		if decoded, err := url.QueryUnescape(value); err == nil {
			return decoded
		}
		return value
	}
	return ""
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
