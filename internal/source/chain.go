package source

import (
	"net/http"
	"net/textproto"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/prompt"
)

// Options applies to all sources of a chain.
type Options struct {
	// Verbatim leaves the Host header and an absolute-form URI as they came, which is what other proxies hash.
	Verbatim bool
	MaxBody  int
}

type reader func(*http.Request) string

// step is one place that a source looks in. read is nil for browser and prompt.
type step struct {
	read   reader
	source int
	inBody bool
}

// Chain reads the first of several sources that a request has.
type Chain struct {
	Sources []Source
	// Browser and Prompt are the indexes of those sources, or NoSource.
	Browser, Prompt int

	steps   []step
	maxBody int
}

// NoSource is the source of a request that has no key.
const NoSource = -1

// Compile takes clean sources.
func Compile(sources []Source, o Options) Chain {
	c := Chain{Sources: sources, Browser: NoSource, Prompt: NoSource, maxBody: o.MaxBody}
	for i, s := range sources {
		switch s.Source {
		case "browser":
			c.Browser, c.steps = i, append(c.steps, step{source: i})
		case "prompt":
			c.Prompt, c.steps = i, append(c.steps, step{source: i})
		default:
			for _, p := range s.places() {
				c.steps = append(c.steps, step{p.reader(o), i, p.InBody()})
			}
		}
	}
	// Odd values count only if no source has a regular one: the other order would be another placement.
	for i, s := range sources {
		if s.Source == "query" {
			c.steps = append(c.steps, step{read: func(r *http.Request) string { return oddQuery(r.URL.RawQuery, s.Name) }, source: i})
		} else if read := oddTemplateReader(s.Text, o.MaxBody); read != nil {
			c.steps = append(c.steps, step{read, i, s.InBody()})
		}
	}
	return c
}

// Found is a request's key, with the index of the source that gave it.
type Found struct {
	Text   string
	Source int
	// Prompt is read whichever source decides, since every request adds to its server's queue.
	Prompt *prompt.Prompt
}

// Find puts back what it reads of the body. browserID is the id in the request's browser cookie, or "".
func (c *Chain) Find(r *http.Request, browserID string) (found Found) {
	if c.Prompt != NoSource {
		found.Prompt = readPrompt(r, c.maxBody)
	}
	for _, s := range c.steps {
		switch found.Source = s.source; {
		case s.read != nil:
			found.Text = s.read(r)
		case s.source == c.Browser:
			found.Text = browserID
		case found.Prompt != nil:
			found.Text = found.Prompt.Key
		}
		if found.Text != "" {
			return found
		}
	}
	return Found{Source: NoSource}
}

// Read returns the request's key, or "" if it has none.
func (c *Chain) Read(r *http.Request) string { return c.Find(r, "").Text }

// Others returns the keys that a request carries outside its body, besides the one that was found.
func (c *Chain) Others(r *http.Request, found Found) (keys []string) {
	for _, s := range c.steps {
		// The sources before it had nothing.
		if s.source <= found.Source || s.read == nil || s.inBody {
			continue
		}
		if text := s.read(r); text != "" && text != found.Text && !slices.Contains(keys, text) {
			keys = append(keys, text)
		}
	}
	return keys
}

func (s Source) reader(o Options) reader {
	switch s.Source {
	case "header":
		return headerReader(s.Name, o.Verbatim)
	case "cookie":
		return func(r *http.Request) string { return Cookie(r.Header, s.Name) }
	case "query":
		return func(r *http.Request) string { return Query(r, s.Name) }
	case "uri":
		return func(r *http.Request) string { return uri(r, o.Verbatim) }
	case "normalized_uri":
		return func(r *http.Request) string { return normalizeURI(uri(r, false), s.Ignore) }
	case "path":
		return func(r *http.Request) string { return r.URL.Path }
	case "path_regexp":
		return pathReader(regexp.MustCompile(s.Regexp))
	case "form":
		return formReader(s.Name, o.MaxBody)
	case "host":
		return func(r *http.Request) string { return normalizeHost(r.Host) }
	case "client_ip":
		return ClientIP
	case "template":
		return templateReader(s.Text, o.MaxBody)
	case "json":
		return jsonReader(o.MaxBody, valueAt(strings.Split(s.Path, ".")))
	case "conversation":
		return jsonReader(o.MaxBody, conversation)
	}
	return nil
}

func pathReader(pattern *regexp.Regexp) reader {
	return func(r *http.Request) string {
		if match := pattern.FindStringSubmatch(r.URL.Path); match != nil {
			return match[1]
		}
		return ""
	}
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
func Cookie(request http.Header, name string) string {
	for _, line := range request["Cookie"] {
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

// Query joins a parameter's values with commas, as Caddy's query policy does,
// without building the map of all parameters.
func Query(r *http.Request, name string) string {
	values := make([]string, 0, 4)
	for pair := range strings.SplitSeq(r.URL.RawQuery, "&") {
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

// ClientIP follows the server's trusted_proxies.
func ClientIP(r *http.Request) string {
	address, known := caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey).(string)
	if !known {
		address = r.RemoteAddr
	}
	return withoutPort(address)
}
