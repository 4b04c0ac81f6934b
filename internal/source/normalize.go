package source

import (
	"encoding/hex"
	"net/url"
	"slices"
	"strings"
)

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

// ValueIn returns the value if an operator has typed "name=value" for one of the sources, perhaps among other cookies, and else the text.
func ValueIn(sources []string, text string) string {
	for _, spelled := range sources {
		kind, name, _ := strings.Cut(spelled, " ")
		for pair := range strings.SplitSeq(text, ";") {
			typed, value, isPair := strings.Cut(strings.TrimSpace(pair), "=")
			if isPair && strings.EqualFold(typed, name) && slices.Contains([]string{"cookie", "header", "query", "form"}, kind) {
				return strings.Trim(value, `" `)
			}
		}
	}
	return text
}

func normalizeHost(host string) string {
	return strings.ToLower(strings.TrimSuffix(withoutPort(host), "."))
}

func withoutPort(address string) string {
	if bareIPv6 := strings.Count(address, ":") > 1 && address[0] != '['; bareIPv6 {
		return address
	}
	return (&url.URL{Host: address}).Hostname()
}

// normalizeURI gives one spelling to URIs that differ only in percent-encoding,
// in the order of their parameters or in ignored parameters. The values of a
// repeated parameter keep their order, which can carry meaning.
func normalizeURI(uri string, ignore []string) string {
	path, rawQuery, _ := strings.Cut(normalizeEscapes(uri), "?")
	pairs := make([]string, 0, 16)
	for pair := range strings.SplitSeq(rawQuery, "&") {
		if pair != "" && !isIgnored(parameterName(pair), ignore) {
			pairs = append(pairs, pair)
		}
	}
	if len(pairs) == 0 {
		return path
	}
	slices.SortStableFunc(pairs, func(a, b string) int { return strings.Compare(parameterName(a), parameterName(b)) })
	normal := append(make([]byte, 0, 256), path...)
	separator := byte('?')
	for _, pair := range pairs {
		normal = append(append(normal, separator), pair...)
		separator = '&'
	}
	return string(normal)
}

func parameterName(pair string) string {
	name, _, _ := strings.Cut(pair, "=")
	return name
}

func isIgnored(name string, patterns []string) bool {
	if len(patterns) == 0 {
		return false
	}
	if decoded, err := url.QueryUnescape(name); err == nil {
		name = decoded
	}
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		prefix, wildcard := strings.CutSuffix(pattern, "*")
		return name == pattern || wildcard && strings.HasPrefix(name, prefix)
	})
}

// The character classes of RFC 3986, section 2.
const (
	unreserved = 1 + iota
	reserved
)

var characterClass = func() (class [256]uint8) {
	for _, c := range "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~" {
		class[c] = unreserved
	}
	for _, c := range ":/?#[]@!$&'()*+,;=" {
		class[c] = reserved
	}
	return class
}()

// normalizeEscapes decodes unreserved characters, writes other escapes in
// upper case, and escapes the bytes that a URI may not hold.
func normalizeEscapes(uri string) string {
	i := 0
	for i < len(uri) && characterClass[uri[i]] != 0 {
		i++
	}
	if i == len(uri) {
		return uri
	}
	const digits = "0123456789ABCDEF"
	normal := append(make([]byte, 0, 256), uri[:i]...)
	for ; i < len(uri); i++ {
		c, literal := uri[i], characterClass[uri[i]] != 0
		if c == '%' && i+2 < len(uri) {
			var decoded [1]byte
			if _, err := hex.Decode(decoded[:], []byte(uri[i+1:i+3])); err == nil {
				c, literal = decoded[0], characterClass[decoded[0]] == unreserved
				i += 2
			}
		}
		if literal {
			normal = append(normal, c)
		} else {
			normal = append(normal, '%', digits[c>>4], digits[c&15])
		}
	}
	return string(normal)
}
