package cookie

import (
	"net/http"
	"strconv"
	"strings"
	"time"
)

// cacheFields has the headers by which a response speaks to shared caches. The first is for all of them.
var cacheFields = []string{"Cache-Control", "Cdn-Cache-Control", "Cloudflare-Cdn-Cache-Control", "Surrogate-Control"}

const nginxField = "X-Accel-Expires"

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
	kept := []string{"private"}
	for _, line := range response[cacheFields[0]] {
		for directive := range strings.SplitSeq(line, ",") {
			name, _ := split(strings.ToLower(directive))
			if name != "" && name != "public" && name != "private" && name != "s-maxage" {
				kept = append(kept, strings.TrimSpace(directive))
			}
		}
	}
	for _, field := range cacheFields {
		delete(response, field)
	}
	delete(response, nginxField)
	response.Set(cacheFields[0], strings.Join(kept, ", "))
}
