package source

import (
	"net/http"
	"net/textproto"
	"net/url"
	"regexp"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// reader returns "" for a request that has no such key.
type reader func(*http.Request) string

func (s Source) reader(o Options) reader {
	switch s.Source {
	case "header":
		return headerReader(s.Name, o.Verbatim)
	case "cookie":
		return func(r *http.Request) string { return Cookie(r.Header, s.Name) }
	case "query":
		return queryReader(s.Name)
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

func queryReader(name string) reader {
	return func(r *http.Request) string { return Query(r, name) }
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

// CookieValue reads one "name=value" of a request or a response, so that what is learned is what will be looked up.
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
