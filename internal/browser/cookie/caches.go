package cookie

import (
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// cacheFields has the headers by which a response speaks to shared caches. The first is for all of them.
var cacheFields = []string{"Cache-Control", "Cdn-Cache-Control", "Cloudflare-Cdn-Cache-Control", surrogateField}

const (
	surrogateField = "Surrogate-Control"
	nginxField     = "X-Accel-Expires"
)

func directives(response http.Header, field string) map[string]string {
	found := map[string]string{}
	for _, line := range response[field] {
		for directive := range strings.SplitSeq(strings.ToLower(line), ",") {
			name, value := split(directive)
			found[name] = value
		}
	}
	return found
}

// IsShared reports whether a response gives shared caches a lifetime above 0. Strangers would get any cookie that it sets.
func IsShared(response http.Header, now time.Time) bool {
	if seconds, _ := strconv.Atoi(strings.TrimPrefix(response.Get(nginxField), "@")); seconds > 0 {
		return true
	}
	for i, field := range cacheFields {
		said := directives(response, field)
		// With the names of some headers, private and no-cache are about those alone.
		saysAlone := func(name string) bool {
			value, has := said[name]
			return has && value == ""
		}
		if saysAlone("private") || saysAlone("no-store") || saysAlone("no-cache") {
			continue
		}
		age, limited := said["s-maxage"]
		if !limited {
			age, limited = said["max-age"]
		}
		seconds, _ := strconv.ParseUint(age, 10, 64)
		expires, _ := http.ParseTime(response.Get("Expires"))
		if seconds > 0 || i == 0 && !limited && expires.After(now) {
			return true
		}
	}
	return false
}

// MakePrivate keeps a response out of shared caches, and leaves what it says to the browser's own.
func MakePrivate(response http.Header) {
	kept := directivesExcept(response[cacheFields[0]], "public", "private", "s-maxage")
	response.Set(cacheFields[0], strings.Join(append([]string{"private"}, kept...), ", "))
	KeepFromSurrogates(response)
}

// KeepFromSurrogates takes back what a response allows caches in other fields than Cache-Control.
// Directives of Surrogate-Control that are not about caching stay, such as the one that asks for ESI.
func KeepFromSurrogates(response http.Header) {
	kept := directivesExcept(response[surrogateField], cachingDirectives...)
	for _, field := range cacheFields[1:] {
		delete(response, field)
	}
	delete(response, nginxField)
	if len(kept) > 0 {
		// A cache that finds this field ignores Cache-Control.
		response.Set(surrogateField, strings.Join(append(kept, "no-store"), ", "))
	}
}

// cachingDirectives has the directives of Surrogate-Control that say whether to store a response, or for how long.
var cachingDirectives = strings.Fields(`max-age s-maxage public private no-store no-store-remote no-cache
	must-revalidate proxy-revalidate immutable stale-while-revalidate stale-if-error`)

// directivePattern matches one directive of a list. A comma between quotes does not end it.
var directivePattern = regexp.MustCompile(`(?:"[^"]*"|[^,])+`)

// directivesExcept returns the directives in a field's lines as they are written, but for those with the given names.
func directivesExcept(lines []string, names ...string) (kept []string) {
	for _, line := range lines {
		for _, directive := range directivePattern.FindAllString(line, -1) {
			// After a semicolon, Surrogate-Control names the cache that a directive is for.
			untargeted, _, _ := strings.Cut(strings.ToLower(directive), ";")
			if name, _ := split(untargeted); name != "" && !slices.Contains(names, name) {
				kept = append(kept, strings.TrimSpace(directive))
			}
		}
	}
	return kept
}
